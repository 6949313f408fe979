"""A verify's figures are those of the engine's rounding, by a plain transformers forward that rounds by hand."""

from functools import partial

import pytest
import torch
import transformers

import moeq
from moeq.checkpoint.reader import Checkpoint
from moeq.modeling.text.files import VERIFY_TEXT
from moeq.modeling.text.tokenizer import load_tokenizer
from moeq.modeling.text.windows import token_windows
from tests.support.faults import plant
from tests.support.models import tiny_model

TOKENS = 64
FP4_BY_PREFERENCE = torch.tensor([0, 1, 2, 4, 0.5, 1.5, 3, 6])
"""The even codes come first, so that they win ties."""


def fp4(x):
    return x.sign() * FP4_BY_PREFERENCE[(x.abs()[..., None] - FP4_BY_PREFERENCE).abs().argmin(-1)]


def fp8(x):
    return x.clamp(-448, 448).to(torch.float8_e4m3fn).float()


def in_groups(x, size, cast, scale_of):
    groups = x.unflatten(-1, (-1, size))
    scale = scale_of(groups.abs().amax(-1, keepdim=True))
    return (cast(groups / scale) * scale).flatten(-2)


def power_of_two(absmax):
    return (absmax / 448).log2().ceil().exp2()


def fp8_blocks(weight, scale_of=lambda absmax: absmax / 448):
    blocks = weight.unflatten(-1, (-1, 128)).unflatten(-3, (-1, 128))
    scale = scale_of(blocks.abs().amax((-3, -1), keepdim=True))
    return (fp8(blocks / scale) * scale).view_as(weight)


def int4(weight, fp8_scales=False):
    groups = weight.unflatten(-1, (-1, 128))
    scale = torch.maximum(groups.amin(-1, keepdim=True) / -8, groups.amax(-1, keepdim=True) / 7).bfloat16().float()
    codes = (groups / scale).round().clamp(-8, 7)
    if not fp8_scales:
        return (codes * scale).view_as(weight)
    row_scale = scale.amax(-2, keepdim=True) / 448
    return (fp8(codes * fp8(fp8(scale / row_scale) / 8)) * (8 * row_scale)).view_as(weight)


mxfp4 = partial(in_groups, size=32, cast=fp4, scale_of=lambda absmax: ((absmax / 7).log2().floor() + 1).exp2())
mxfp8 = partial(in_groups, size=32, cast=fp8, scale_of=lambda absmax: ((absmax / 448).log2().floor() + 1).exp2())
fp8_per_token = partial(in_groups, size=256, cast=fp8, scale_of=lambda absmax: absmax / 448)
fp8_ue8m0 = partial(in_groups, size=128, cast=fp8, scale_of=power_of_two)


def unrounded(x):
    return x


def fp8_blocks_twice(weight):
    return fp8_blocks(fp8_blocks(weight), power_of_two)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served") / "source"
    tiny_model("qwen3_moe", folder, hidden=256, intermediate=256, experts=4, layers=1, tokenizer=True)
    return folder


@torch.no_grad()
def kl_by_hand(source, round_weights, round_activations):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    ids = token_windows(VERIFY_TEXT, load_tokenizer(Checkpoint.open(source)), TOKENS)
    p = model(ids).logits[0].double().log_softmax(1)
    experts = model.model.layers[0].mlp.experts
    w13, w2 = round_weights(experts.gate_up_proj), round_weights(experts.down_proj)

    def forward(x, topk_ids, topk_weights):
        gate, up = torch.einsum("th,enh->ten", round_activations(x), w13).chunk(2, -1)
        outputs = torch.einsum("tei,ehi->teh", round_activations(torch.nn.functional.silu(gate) * up), w2)
        return (outputs[torch.arange(len(x))[:, None], topk_ids] * topk_weights[..., None]).sum(1)

    experts.forward = forward
    q = model(ids).logits[0].double().log_softmax(1)
    return float((p.exp() * (p - q)).sum(1).mean())


AMD = {"scheme": "mxfp4", "format": "quark"}
CASES = {
    "kernel-ready": ({"scheme": "mxfp4", "target": "rocm"}, {}, mxfp4, mxfp8),
    "vllm on MI355": (AMD, {"engine": "vllm", "target": "rocm"}, mxfp4, mxfp8),
    "atom": (AMD, {"engine": "atom", "target": "rocm"}, mxfp4, mxfp4),
    "made for nothing": (AMD, {}, mxfp4, unrounded),
    "weights only": (AMD, {"engine": "atom", "target": "rocm", "weights_only": True}, mxfp4, unrounded),
    "less rounding": (
        {"scheme": "mxfp4-a4", "format": "compressed-tensors"},
        {"engine": "vllm", "target": "hopper"},
        mxfp4,
        unrounded,
    ),
    "weights again": ({"scheme": "fp8-block"}, {"engine": "vllm", "target": "blackwell"}, fp8_blocks_twice, fp8_ue8m0),
    "stored weights only": (
        {"scheme": "fp8-block"},
        {"engine": "vllm", "target": "blackwell", "weights_only": True},
        fp8_blocks,
        unrounded,
    ),
    "scales again": (
        {"scheme": "w4a8-fp8", "engine": "vllm", "target": "hopper"},
        {},
        partial(int4, fp8_scales=True),
        fp8_per_token,
    ),
}
SAME_KL = 2e-3
"""Float32 sums in another order can tip a few activations to the next code."""


@pytest.mark.parametrize(("made", "flags", "weights", "activations"), CASES.values(), ids=CASES)
def test_the_kl_is_that_of_rounding_by_hand(source, tmp_path, made, flags, weights, activations):
    moeq.quantize(source, tmp_path / "out", **made)
    result = moeq.verify(tmp_path / "out", tokens=TOKENS, **flags)
    assert result["passed"] and not result["warnings"]
    assert result["kl"] == pytest.approx(kl_by_hand(source, weights, activations), rel=SAME_KL)


@pytest.mark.parametrize(
    ("served", "skipped"),
    [
        ((mxfp4, mxfp8), (mxfp4, unrounded)),
        ((mxfp4, mxfp4), (mxfp4, mxfp8)),
        ((fp8_blocks_twice, fp8_ue8m0), (fp8_blocks, fp8_ue8m0)),
        ((partial(int4, fp8_scales=True), fp8_per_token), (int4, fp8_per_token)),
    ],
)
def test_that_comparison_sees_a_rounding_that_is_skipped(source, served, skipped):
    assert kl_by_hand(source, *skipped) != pytest.approx(kl_by_hand(source, *served), rel=2 * SAME_KL)


@pytest.mark.parametrize(
    ("made", "flags", "twin"),
    [
        (AMD, {"engine": "atom", "target": "rocm"}, "mxfp4-a4"),
        (
            {"scheme": "nvfp4", "calibration": "default", "calibration_tokens": 64, "method": "nearest"},
            {"engine": "vllm", "target": "hopper"},
            "nvfp4-a16",
        ),
    ],
)
def test_errors_and_bounds_are_those_of_a_checkpoint_in_the_served_scheme(source, tmp_path, made, flags, twin):
    moeq.quantize(source, tmp_path / "out", **made)
    moeq.quantize(source, tmp_path / "twin", scheme=twin)
    own, served = (moeq.verify(tmp_path / "out", tokens=TOKENS, **given) for given in ({}, flags))
    expected = moeq.verify(tmp_path / "twin", tokens=TOKENS)
    assert served["kl"] == expected["kl"] != own["kl"]
    (layer,), (twin_layer,) = served["layers"], expected["layers"]
    assert {key for key in layer if layer[key] != twin_layer[key]} == {"scheme", "arithmetic"}
    assert layer["bound"] != own["layers"][0]["bound"]
    assert served["verdict"]["loss"].endswith(f"for {twin} (nearest).")


def test_a_second_rounding_adds_to_the_error_on_random_tokens_and_to_its_bound(source, tmp_path):
    """Two of E4M3's errors in each matrix and one in each input are 8 in all, where the scheme itself has 5."""
    moeq.quantize(source, tmp_path / "out", scheme="fp8-block")
    (once,), (twice,) = (
        moeq.verify(tmp_path / "out", quick=True, engine="vllm", target=chip)["layers"]
        for chip in ("hopper", "blackwell")
    )
    for key in ("relative_error", "bound"):
        assert twice[key] / once[key] == pytest.approx((8 / 5) ** 0.5, rel=0.1)


def test_coarser_activations_hide_no_wrong_weight(source, tmp_path):
    moeq.quantize(source, out := tmp_path / "out", **AMD)
    plant(out, lambda tensors: tensors["model.layers.0.mlp.experts.2.down_proj.weight_scale"][7, 3].add_(1))
    assert moeq.verify(out, quick=True, engine="atom", target="rocm")["problems"][0].startswith("Expert 2 of layer 0")
