"""Smoothed checkpoints: when they are made, what other programs compute from them, and what verify finds in them."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import moeq
from moeq.calibration import layer_smoothing
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.record import ACCURACY, RECORD, SMOOTHING, read_record
from moeq.modeling.layerwise import LayerwiseModel
from tests.support.calibration import interrupted_at, windows_of
from tests.support.fake_quantized import load_source
from tests.support.smoothing import with_outlier_channels
from tests.support.tiny import file_bytes, load_all

TEXT = {"calibration": "default", "calibration_tokens": 1024}
A4 = TEXT | {"scheme": "mxfp4-a4", "device": "cpu"}
NORM = "model.layers.1.post_attention_layernorm.weight"
ROUTER = "model.layers.1.mlp.gate.weight"
TOKENS = torch.randint(250, (2, 24), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return with_outlier_channels(tmp_path_factory.mktemp("source"), hidden=128, intermediate=128)


@pytest.fixture(scope="module")
def smoothed(source, tmp_path_factory):
    out = tmp_path_factory.mktemp("smoothed") / "out"
    assert moeq.quantize(source, out, **A4)["smoothed_layers"] == 2
    return out


@pytest.fixture
def copy(smoothed, tmp_path):
    return shutil.copytree(smoothed, tmp_path / "copy")


def verified(folder, **flags):
    result = moeq.verify(folder, **{"device": "cpu", "tokens": 256} | flags)
    assert result["passed"], result["problems"]
    return result


@pytest.mark.parametrize(
    ("flags", "layers"),
    [
        (TEXT | {"scheme": "w8a8"}, 2),
        (TEXT | {"scheme": "mxfp4"}, 0),
        (TEXT | {"scheme": "mxfp4", "smooth": True}, 2),
        (A4 | {"smooth": False}, 0),
        (A4 | {"method": "nearest"}, 0),
        (A4 | {"recipe": {"layers": {0: "mxfp8"}}}, 1),
        ({"scheme": "w8a8", "smooth": True, "calibration_tokens": 512}, 2),
    ],
)
def test_it_is_the_default_where_it_helps_and_verify_judges_every_matrix(flags, layers, source, tmp_path):
    assert moeq.quantize(source, tmp_path / "out", **flags)["smoothed_layers"] == layers
    assert (tmp_path / "out" / SMOOTHING).exists() == bool(layers)
    assert load_all(tmp_path / "out")[NORM].equal(load_all(source)[NORM]) == (layers == 0)
    assert not verified(tmp_path / "out", quick=True)["warnings"]


def test_an_engine_that_rounds_activations_to_four_bits_makes_it_the_default(tmp_path):
    source = with_outlier_channels(tmp_path / "source", "qwen3_moe", hidden=256, intermediate=256, layers=1)
    assert moeq.quantize(source, tmp_path / "out", scheme="mxfp4", engine="atom", target="mi355", **TEXT)[
        "smoothed_layers"
    ]


def test_it_lowers_the_error_of_layers_with_outlier_channels(source, smoothed, tmp_path):
    moeq.quantize(source, tmp_path / "plain", smooth=False, **A4)
    with_it, without = verified(smoothed), verified(tmp_path / "plain")
    assert with_it["kl"] < without["kl"]
    for ours, theirs in zip(with_it["layers"], without["layers"], strict=True):
        assert ours["real_error"] < theirs["real_error"] / 1.5


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_device_finds_the_cpus_transforms_and_gains_as_much_from_them(device, source, smoothed, tmp_path):
    flags = A4 | {"device": device, "shared_experts": True}
    summary = moeq.quantize(source, tmp_path / "out", **flags)
    assert summary["smoothed_layers"] == 2 and summary["device"].startswith(device)
    found, expected = load_file(tmp_path / "out" / SMOOTHING), load_file(smoothed / SMOOTHING)
    for name in ("model.layers.0.mlp.input_scales", "model.layers.1.mlp.input_scales"):
        torch.testing.assert_close(found[name], expected[name], rtol=torch.finfo(torch.bfloat16).eps, atol=0)
    moeq.quantize(source, tmp_path / "plain", smooth=False, **flags)
    with_it, without = (verified(tmp_path / name, device=device)["layers"] for name in ("out", "plain"))
    for ours, theirs in zip(with_it, without, strict=True):
        assert ours["real_error"] < theirs["real_error"] / 1.5


def test_a_layer_that_it_harms_is_left_as_it_was(source, tmp_path, monkeypatch):
    scales_for = layer_smoothing.input_scales_for
    monkeypatch.setattr(layer_smoothing, "input_scales_for", lambda *energies: scales_for(*energies) ** -1)
    assert moeq.quantize(source, tmp_path / "out", **A4)["smoothed_layers"] == 0
    moeq.quantize(source, tmp_path / "plain", smooth=False, **A4)
    assert all(tensor.equal(load_all(tmp_path / "plain")[name]) for name, tensor in load_all(tmp_path / "out").items())


@torch.no_grad()
def test_stock_transformers_gives_the_sources_logits_but_for_the_rounding_to_bf16(tmp_path):
    source = with_outlier_channels(tmp_path / "source", top_k=4)  # no near tie can change the routing
    moeq.quantize(source, tmp_path / "out", scheme="bf16", smooth=True, calibration_tokens=512)
    assert not load_all(tmp_path / "out")[ROUTER].equal(load_all(source)[ROUTER])
    found, expected = (load_source(folder)(TOKENS).logits for folder in (tmp_path / "out", source))
    assert (found - expected).norm() < torch.finfo(torch.bfloat16).eps * expected.norm()


@torch.no_grad()
def test_stock_transformers_reads_smoothed_codes_as_moeq_does(source, tmp_path):
    moeq.quantize(source, tmp_path / "out", scheme="w8a16", smooth=True, engine="transformers", **TEXT)
    with LayerwiseModel(Checkpoint.open(tmp_path / "out")).start(TOKENS) as run:
        (ours,) = run.logits()
    found = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.float32)(TOKENS).logits
    assert (found.flatten(0, 1) - ours.values).norm() < torch.finfo(torch.bfloat16).eps * ours.values.norm()


@torch.no_grad()
def test_static_scales_are_those_of_the_smoothed_model(source, tmp_path):
    flags = {"smooth": True, "calibration_tokens": 512}
    moeq.quantize(source, tmp_path / "bf16", scheme="bf16", **flags)
    static = {"scheme": "fp8-tensor", "static_activations": True, "shared_experts": True}
    moeq.quantize(source, tmp_path / "out", **static | flags)
    model, seen = load_source(tmp_path / "bf16"), []
    model.model.layers[0].mlp.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].abs().max()))
    model(windows_of(Checkpoint.open(source)))
    for module in ("experts.0", "shared_expert"):
        scale = load_all(tmp_path / "out")[f"model.layers.0.mlp.{module}.up_proj.input_scale"]
        assert 448 * scale.item() == pytest.approx(float(seen[0]), rel=1e-4)
    verified(tmp_path / "out")


@pytest.mark.parametrize("shared", [False, True])
def test_codes_that_are_kept_from_the_source_are_not_rounded_again(shared, source, tmp_path):
    moeq.quantize(source, tmp_path / "fp8", scheme="fp8-channel", shared_experts=True)
    moeq.quantize(tmp_path / "fp8", tmp_path / "out", smooth=True, shared_experts=shared, **A4)
    assert all((fold is not None) == shared for fold in read_record(tmp_path / "out").smoothing.values())
    verified(tmp_path / "out")


def test_convert_carries_the_transforms_and_quantize_does_not(smoothed, tmp_path):
    moeq.convert(smoothed, tmp_path / "converted", target="rocm")
    assert (tmp_path / "converted" / SMOOTHING).read_bytes() == (smoothed / SMOOTHING).read_bytes()
    assert verified(tmp_path / "converted", weights_only=True)["kl"] == verified(smoothed, weights_only=True)["kl"]
    verified(tmp_path / "converted", quick=True, against=smoothed)
    moeq.quantize(smoothed, tmp_path / "again", scheme="mxfp8")
    assert not (tmp_path / "again" / SMOOTHING).exists()
    verified(tmp_path / "again", quick=True)


@pytest.mark.parametrize("name", [NORM, ROUTER])
def test_verify_names_a_tensor_that_missed_its_scales(name, source, copy):
    save_file(load_file(copy / "model.safetensors") | {name: load_all(source)[name]}, copy / "model.safetensors")
    assert name in moeq.verify(copy, quick=True)["problems"][0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda order: order.flip(1), "Expert 0 of layer 1"),
        (torch.zeros_like, "no valid transforms for model.layers.1.mlp"),
        (lambda order: order[:, :-1], "no valid transforms for model.layers.1.mlp"),
    ],
)
def test_verify_fails_transforms_that_are_not_the_checkpoints(change, message, copy):
    tensors, name = load_file(copy / SMOOTHING), "model.layers.1.mlp.order"
    save_file(tensors | {name: change(tensors[name].int()).to(torch.uint16).contiguous()}, copy / SMOOTHING)
    assert message in moeq.verify(copy, quick=True)["problems"][0]


def test_verify_names_missing_transforms_and_a_fold_into_no_tensor(copy):
    record = (copy / RECORD).read_text()
    (copy / RECORD).write_text(record.replace(ROUTER, "elsewhere"))
    assert "model.layers.1.mlp" in moeq.verify(copy, quick=True)["problems"][0]
    (copy / RECORD).write_text(record)
    (copy / SMOOTHING).unlink()
    assert SMOOTHING in moeq.verify(copy, quick=True)["problems"][0]


def test_a_resumed_run_keeps_the_transforms_that_its_finished_bytes_have(source, smoothed, tmp_path, monkeypatch):
    with interrupted_at("model.layers.1.mlp.experts.2"):
        moeq.quantize(source, tmp_path / "out", **A4)
    monkeypatch.setattr(layer_smoothing, "input_scales_for", lambda rows, _: torch.full([rows.shape[1]], 2.0))
    moeq.quantize(source, tmp_path / "out", **A4)
    assert file_bytes(tmp_path / "out") == {
        name: data for name, data in file_bytes(smoothed).items() if name != ACCURACY
    }


def test_the_record_counts_the_texts_tokens_for_each_expert(smoothed):
    counts = json.loads((smoothed / RECORD).read_text())["expert_counts"]
    assert {name: sum(layer) for name, layer in counts.items()} == {f"model.layers.{n}.mlp": 2 * 1024 for n in (0, 1)}
