"""Layers whose caller adds up the ranks' outputs, as an engine does. They need no process group."""

from dataclasses import replace

import pytest
import torch

import moeq
from moeq import FusedMoE
from moeq.checkpoint.reader import Checkpoint
from moeq.errors import MoeqError
from tests.support.interop import relative_error
from tests.support.models import tiny_model

X = torch.randn(16, 64, generator=torch.Generator().manual_seed(0))
FLOAT32 = 1e-5


def quantized(model_type, folder):
    tiny_model(model_type, folder / "source", layers=1)
    moeq.quantize(folder / "source", folder / "out", scheme="mxfp4", target="rocm")
    return folder / "out"


def shares(folder, tp, ep, **options):
    options |= {"tp": tp, "ep": ep, "reduce_results": False}
    return [FusedMoE.from_checkpoint(folder, 0, "cpu", rank=rank, **options) for rank in range(tp * ep)]


@pytest.mark.parametrize("model_type", ["qwen2_moe", "gpt_oss", "llama4_text"])
@pytest.mark.parametrize(
    ("tp", "ep", "placement"),
    [(2, 1, None), (1, 3, None), (2, 2, [[1, 3, 5, 7], [0, 2, 4, 6]]), (1, 2, [[0, 1, 2, 3, 4], [3, 4, 5, 6, 7]])],
)
def test_the_ranks_outputs_add_up_to_the_layers(tmp_path, model_type, tp, ep, placement):
    folder = quantized(model_type, tmp_path)
    wanted = FusedMoE.from_checkpoint(folder, 0, "cpu")(X)
    partial_sums = [share(X) for share in shares(folder, tp, ep, placement=placement)]
    assert relative_error(sum(partial_sums), wanted) < FLOAT32 < relative_error(partial_sums[0], wanted)


@pytest.mark.parametrize(("dense", "holders"), [(None, 4), ("fp8-block", 2)])
def test_a_cut_shared_expert_adds_up_even_where_some_ranks_get_no_block(tmp_path, dense, holders):
    tiny_model("deepseek_v3", tmp_path / "source", hidden=128, intermediate=256)
    moeq.quantize(tmp_path / "source", tmp_path / "out", scheme="fp8-block", dense=dense, method="rtn")
    layer, x = Checkpoint.open(tmp_path / "out").layers[0].index, X.repeat(1, 2)
    options = {"ep": 4, "reduce_results": False, "cut_shared": True}
    layers = [FusedMoE.from_checkpoint(tmp_path / "out", layer, "cpu", rank=rank, **options) for rank in range(4)]
    assert sum(moe.shared is not None for moe in layers) == holders
    wanted = FusedMoE.from_checkpoint(tmp_path / "out", layer, "cpu")(x)
    assert relative_error(sum(moe(x) for moe in layers), wanted) < FLOAT32


@pytest.mark.parametrize("model_type", ["llama4_text", "longcat_flash"])
def test_routed_only_holds_no_other_tensor_and_still_weights_as_the_family_does(tmp_path, model_type):
    folder = quantized(model_type, tmp_path)
    ids, weights = torch.arange(16)[:, None] % 8, X[:, :1].sigmoid()
    wanted = FusedMoE.from_checkpoint(folder, 0, "cpu").run_experts(X, ids, weights)
    layers = shares(folder, 1, 2, routed_only=True)
    assert all(name.startswith("routed.") for name, _ in layers[0].named_buffers())
    assert relative_error(sum(layer.run_experts(X, ids, weights) for layer in layers), wanted) < FLOAT32


@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        ("mixtral", {"rank": 0}, "reduce_results=False"),
        ("mixtral", {"rank": 2, "reduce_results": False}, "from 0 to 1"),
        ("mixtral", {"rank": 0, "reduce_results": False, "dispatch": "all-to-all"}, "Leave out dispatch"),
        ("longcat_flash", {"rank": 0, "reduce_results": False}, "would not add up"),
    ],
)
def test_what_cannot_be_a_partial_sum_is_refused(tmp_path, model_type, options, message):
    with pytest.raises(MoeqError, match=message):
        FusedMoE.from_checkpoint(quantized(model_type, tmp_path), 0, "cpu", ep=2, **options)


def test_ranks_run_on_the_scales_that_calibration_gave_each_expert(tmp_path):
    tiny_model("qwen3_moe", tmp_path / "source", layers=1, hidden=128, intermediate=256, tokenizer=True)
    options = {"scheme": "w4a8", "target": "paddle", "tp": 2, "static_activations": True, "calibration_tokens": 512}
    moeq.quantize(tmp_path / "source", tmp_path / "out", device="cpu", **options)
    whole, x = FusedMoE.from_checkpoint(tmp_path / "out", 0, "cpu"), X.repeat(1, 2)
    experts = whole.routed.unpack()
    assert experts.has_own_input_scales and len(experts.weights.down.input_scale.unique()) > 1
    largest = FusedMoE(replace(experts, scheme=replace(experts.scheme, expert_input_scales=False)), whole.router)
    for tp in (1, 2):
        out = sum(share(x) for share in shares(tmp_path / "out", tp, 2))
        assert relative_error(out, whole(x)) < FLOAT32 < relative_error(out, largest(x))
