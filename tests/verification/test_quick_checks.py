"""`verify --quick` passes what is right, and names each planted fault without help from the checksums."""

import json
import re
import shutil

import pytest
import torch

import moeq
from moeq.verification.layers import reference_experts
from tests.support.faults import plant
from tests.support.tiny import save_checkpoint, tiny_checkpoint, tiny_tensors

EXPERT = "model.layers.1.mlp.experts.2"


def swap(tensors, one, other):
    for name in [name for name in tensors if name.startswith(one)]:
        twin = name.replace(one, other)
        tensors[name], tensors[twin] = tensors[twin], tensors[name]


def codes_of(tensors, module):
    return tensors.get(f"{module}.weight_packed", tensors.get(f"{module}.weight")).view(torch.uint8)


def misplace_one_scale(tensors):
    scale = next(tensor for name, tensor in tensors.items() if name.startswith(f"{EXPERT}.down_proj.weight_scale"))
    wrong = scale + 1 if scale.dtype == torch.uint8 else (scale.float() / 2).to(scale.dtype)
    scale.view(-1)[-1] = wrong.view(-1)[-1]


FAULTS = {
    "gate and up swapped": lambda tensors: swap(tensors, f"{EXPERT}.gate_proj", f"{EXPERT}.up_proj"),
    "experts swapped": lambda tensors: swap(tensors, EXPERT, EXPERT[:-1] + "3"),
    "zeroed": lambda tensors: codes_of(tensors, f"{EXPERT}.up_proj").zero_(),
    "columns shuffled": lambda tensors: (codes := codes_of(tensors, f"{EXPERT}.down_proj")).copy_(codes.roll(4, 1)),
    "one scale off by two": misplace_one_scale,
}


@pytest.mark.parametrize("scheme", ["fp8-tensor", "fp8-block", "mxfp4", "nvfp4-a16", "w8a8", "w4a16"])
@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_a_wrong_expert_is_named(scheme, fault, tiny, tmp_path):
    moeq.quantize(tiny, out := tmp_path / "out", scheme=scheme)
    plant(out, fault)
    result = moeq.verify(out, quick=True)
    assert not result["passed"] and result["problems"][0].startswith("Expert 2 of layer 1")


def test_one_bad_expert_among_hundreds(tmp_path):
    source = tiny_checkpoint(tmp_path / "source", layers=1, experts=300, hidden=64, intermediate=32)
    moeq.quantize(source, out := tmp_path / "out", scheme="mxfp4", target="rocm-mi300")
    plant(out, lambda tensors: None)
    assert moeq.verify(out, quick=True)["passed"]
    plant(out, lambda tensors: tensors["model.layers.0.mlp.experts.w2_weight_scale"][217, :64, 0].add_(1))
    result = moeq.verify(out, quick=True)
    assert result["layers"][0]["worst_expert"] == 217
    assert [problem[:21] for problem in result["problems"]] == ["Expert 217 of layer 0"]


def test_the_error_reported_is_the_error_of_the_output(tiny, tmp_path):
    """Three matrices, each with E4M3's noise of about 2.7%, and two activations with the same."""
    moeq.quantize(tiny, tmp_path / "fp8", scheme="fp8")
    moeq.quantize(tiny, tmp_path / "bf16", scheme="bf16")
    fp8, bf16 = (moeq.verify(tmp_path / name, quick=True)["layers"] for name in ("fp8", "bf16"))
    assert all(0.05 < layer["relative_error"] < 0.08 for layer in fp8)
    assert all(layer["relative_error"] < 2**-7 for layer in bf16)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda tensors: tensors["model.norm.weight"][7].neg_(), "model.norm.weight should be a copy"),
        (lambda tensors: tensors.pop("model.norm.weight"), "model.norm.weight of the source is missing"),
        (lambda tensors: tensors.update(extra=torch.ones(1)), "extra is not in the source"),
        (lambda tensors: tensors.pop(f"{EXPERT}.up_proj.weight_scale"), f"{EXPERT}.up_proj.weight_scale is missing"),
        (lambda tensors: tensors[f"{EXPERT}.up_proj.weight_scale"][3].fill_(torch.inf), "NaN or infinite"),
    ],
)
def test_faults_of_structure(fault, message, tiny, tmp_path):
    moeq.quantize(tiny, out := tmp_path / "out", scheme="fp8")
    plant(out, fault)
    result = moeq.verify(out, quick=True)
    assert not result["passed"] and message in result["problems"][0]
    json.dumps(result, allow_nan=False)


def test_padding_must_be_zero(tiny, tmp_path):
    moeq.quantize(tiny, out := tmp_path / "out", scheme="mxfp4", target="rocm-mi300")
    plant(out, lambda tensors: tensors["model.layers.0.mlp.experts.w2_weight"][1, 0, -1].fill_(7))
    assert "padding" in moeq.verify(out, quick=True)["problems"][0]


def test_a_changed_config_fails(tiny, tmp_path):
    moeq.quantize(tiny, out := tmp_path / "out", scheme="fp8")
    config = json.loads((out / "config.json").read_text())
    (out / "config.json").write_text(json.dumps(config | {"norm_topk_prob": False}))
    assert "norm_topk_prob" in moeq.verify(out, quick=True)["problems"][0]


def test_another_model_as_the_source_fails(tiny, tmp_path):
    moeq.quantize(tiny, out := tmp_path / "out", scheme="mxfp4")
    assert not moeq.verify(out, quick=True, against=tiny_checkpoint(tmp_path / "other", seed=1))["passed"]
    assert not moeq.verify(out, quick=True, against=tiny_checkpoint(tmp_path / "deeper", layers=3))["passed"]


def test_experts_of_zeros_and_of_tiny_values_pass(tmp_path):
    tensors, config = tiny_tensors()
    tensors[f"{EXPERT}.down_proj.weight"].zero_()
    tensors["model.layers.0.mlp.experts.0.up_proj.weight"].mul_(1e-20)
    moeq.quantize(save_checkpoint(tmp_path / "source", tensors, config), tmp_path / "out", scheme="mxfp4-a8")
    assert moeq.verify(tmp_path / "out", quick=True)["problems"] == []


def test_without_its_source_a_checkpoint_is_held_to_its_checksums(tiny, tmp_path):
    moeq.quantize(shutil.copytree(tiny, tmp_path / "source"), out := tmp_path / "out", scheme="w8a8")
    shutil.rmtree(tmp_path / "source")
    result = moeq.verify(out)
    assert result["passed"] and "source is not at hand" in result["notes"][0]
    assert not moeq.verify(out, max_kl=1)["passed"]

    data = bytearray((out / "model.safetensors").read_bytes())
    data[len(data) // 2] ^= 1
    (out / "model.safetensors").write_bytes(data)
    assert "model.safetensors has changed" in moeq.verify(out)["problems"][0]


def tiny_expert(tensors):
    for name in ("gate", "up", "down"):
        tensors[f"{EXPERT}.{name}_proj.weight"].mul_(1e-12)


def outlier_channels(tensors):
    tensors[f"{EXPERT}.up_proj.weight"][::41].mul_(100)
    tensors[f"{EXPERT}.down_proj.weight"][:, ::41].div_(100)


@pytest.mark.parametrize(("scheme", "trait"), [("fp8-tensor", tiny_expert), ("w8a16", outlier_channels)])
def test_a_scheme_that_suits_an_expert_badly_is_a_warning_and_damage_to_it_still_fails(scheme, trait, tmp_path):
    tensors, config = tiny_tensors()
    trait(tensors)
    source = save_checkpoint(tmp_path / "source", tensors, config)
    moeq.quantize(source, out := tmp_path / "out", scheme=scheme)
    result = moeq.verify(out, quick=True)
    (warning,) = result["warnings"]
    assert result["passed"] and warning.startswith("Expert 2 of layer 1")
    assert result["verdict"]["headline"].startswith("PASSED with 1 warning")

    moeq.quantize(source, better := tmp_path / "better", scheme=re.search(r"--scheme (\S+)", warning)[1])
    result = moeq.verify(better, quick=True)
    assert result["passed"] and not result["warnings"]

    for number, fault in enumerate(FAULTS.values()):
        plant(damaged := shutil.copytree(out, tmp_path / str(number)), fault)
        assert moeq.verify(damaged, quick=True)["problems"][0].startswith("Expert 2 of layer 1")


def test_a_backend_that_computes_wrongly_is_not_blamed_on_the_scheme(tiny, tmp_path, monkeypatch):
    def doubling(*arguments, backend, real=reference_experts.MoELayer):
        moe = real(*arguments, backend=backend)
        if backend != reference_experts.REFERENCE_BACKEND:
            moe.run_experts = lambda *inputs, run=moe.run_experts: 2 * run(*inputs)
        return moe

    moeq.quantize(tiny, out := tmp_path / "out", scheme="fp8")
    monkeypatch.setattr(reference_experts, "MoELayer", doubling)
    result = moeq.verify(out, quick=True)
    assert "its output is off" in result["problems"][0] and not result["warnings"]
