"""Calibration of the linear modules outside the routed experts, judged by hooks on transformers' own forward."""

import weakref

import pytest
import torch

import moeq
from moeq.calibration.dense_observer import DenseObserver
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.to_torch import load_tensor
from tests.support.calibration import TOKENS, interrupted_at, windows_of
from tests.support.fake_quantized import load_source
from tests.support.models import tiny_model
from tests.support.tiny import file_bytes, load_all

STATIC = {"scheme": "fp8-tensor", "dense": "fp8-tensor", "static_activations": True, "calibration_tokens": TOKENS}
GPTQ = {"scheme": "nvfp4", "dense": "nvfp4", "method": "gptq", "calibration_tokens": TOKENS, "format": "modelopt"}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A dense layer, then one with a shared expert. q has twice the rows of k and v."""
    folder = tmp_path_factory.mktemp("source")
    tiny_model("qwen2_moe", folder, 128, 128, 4, tokenizer=True, mlp_only_layers=[0], num_key_value_heads=1)
    return folder


@pytest.fixture(scope="module")
def inputs(source):
    """What each linear module reads on the calibration text."""
    model, seen = load_source(source), {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, args, name=name: seen.update({name: args[0].flatten(0, -2)}))
    model(windows_of(Checkpoint.open(source)))
    return seen


def test_a_static_scale_is_the_largest_input_over_448(source, inputs, tmp_path):
    (tmp_path / "head.yaml").write_text("modules: {head: fp8-tensor}")
    moeq.quantize(source, tmp_path / "out", recipe=tmp_path / "head.yaml", format="modelopt", **STATIC)
    tensors, modules = load_all(tmp_path / "out"), Checkpoint.open(tmp_path / "out").linears
    assert len(modules) == 2 * (4 + 3) + 1
    for module in modules:
        absmax = inputs[module].abs().max().item()
        assert 448 * tensors[f"{module}.input_scale"].item() == pytest.approx(absmax, rel=1e-4), module


def test_a_static_int8_scale_is_the_largest_input_over_127(source, inputs, tmp_path):
    moeq.quantize(source, tmp_path / "out", **STATIC | {"scheme": "w8a8", "dense": "w8a8", "target": "hopper"})
    checkpoint = Checkpoint.open(tmp_path / "out")
    assert len(checkpoint.linears) == 14
    for module in checkpoint.linears:
        absmax = inputs[module].abs().max().item()
        assert 127 * checkpoint.read_linear(module).input_scale.item() == pytest.approx(absmax, rel=1e-4), module
    assert moeq.verify(tmp_path / "out", tokens=128, device="cpu")["passed"]


@pytest.mark.parametrize("method", ["search", "gptq"])
def test_calibrated_rounding_brings_every_output_closer(source, inputs, method, tmp_path):
    errors = {}
    for name in ("nearest", method):
        moeq.quantize(source, tmp_path / name, **GPTQ | {"method": name})
        checkpoint, original = Checkpoint.open(tmp_path / name), load_all(source)
        for module in checkpoint.linears:
            difference = load_tensor(checkpoint, f"{module}.weight") - original[f"{module}.weight"].float()
            errors.setdefault(module, []).append((inputs[module] @ difference.T).norm())
    assert len(errors) == 14 and all(calibrated < nearest for nearest, calibrated in errors.values())
    tensors = load_all(tmp_path / method)
    assert len({tensors[f"model.layers.0.self_attn.{one}_proj.weight_scale_2"].item() for one in "qkv"}) == 1
    for module in errors:  # NVFP4's input scale is rounded up to a power of two
        assert 1 <= 448 * 6 * tensors[f"{module}.input_scale"] / inputs[module].abs().max() < 2
    assert moeq.verify(tmp_path / method, tokens=128, device="cpu")["passed"]


def test_only_one_layers_inputs_are_held(source, tmp_path, monkeypatch):
    record, held = DenseObserver._record_input, []

    def counted(self, group, x):
        assert all(rows() is None for layer, rows in held if layer != group.layer)
        record(self, group, x)
        held.append((group.layer, weakref.ref(self._rows[group][-1])))
        return x

    monkeypatch.setattr(DenseObserver, "_record_input", counted)
    moeq.quantize(source, tmp_path / "out", **GPTQ)
    assert {layer for layer, _ in held} == {0, 1}


def test_a_resumed_run_gives_the_same_bytes(source, tmp_path):
    moeq.quantize(source, tmp_path / "whole", **GPTQ)
    with interrupted_at("model.layers.1.self_attn.o_proj"):
        moeq.quantize(source, tmp_path / "resumed", **GPTQ)
    moeq.quantize(source, tmp_path / "resumed", **GPTQ)
    assert file_bytes(tmp_path / "whole") == file_bytes(tmp_path / "resumed")
