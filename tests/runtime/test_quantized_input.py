"""Tokens that come as codes, and the entry point over [E, capacity, H], in the backends that run here."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from moeq import FusedMoE, MoeqError
from moeq.formats.schemes import SCHEMES
from moeq.runtime.activations import activate
from moeq.runtime.router import Router, Routing
from tests.support.kernel_cases import (
    DEVICE,
    RAGGED,
    VARIANTS,
    assert_close,
    errors,
    every_backend_here,
    every_shape,
    experts_of,
    inputs_of,
    own_input_scales_of,
    poison_free_memory,
    randn,
    smooth_scales_of,
    tokens_of,
    weights_of,
)
from tests.support.waits import Waits

ROUNDING = {name: scheme for name, scheme in (SCHEMES | VARIANTS).items() if scheme.activations}
SHAPE = replace(RAGGED, hidden=160, inner=96)
"""Its last group of 128 is partial, and padding adds a whole group of 32."""


@every_backend_here
@pytest.mark.parametrize("scheme", ROUNDING)
def test_codes_give_the_bits_of_the_floats_that_round_to_them(scheme, backend):
    moe, (x, *topk) = FusedMoE(experts_of(SHAPE, ROUNDING[scheme]), backend=backend), inputs_of(SHAPE, 2)
    codes, x_scale = moe.quantize_input(x)
    poison_free_memory()
    assert torch.equal(moe.run_experts(codes, *topk, x_scale=x_scale), moe.run_experts(x, *topk))


@pytest.mark.gpu
@every_shape
@pytest.mark.parametrize("scheme", ["fp8-block", "fp8-static", "w4a8", "mxfp8", "nvfp4"])
def test_codes_at_every_size_and_in_a_cuda_graph(scheme, shape):
    moe = FusedMoE(experts_of(shape, ROUNDING[scheme]), backend="triton")
    for count in shape.tokens:
        x, *topk = inputs_of(shape, count)
        expected, graph = moe.run_experts(-x, *topk), torch.cuda.CUDAGraph()
        for context in (torch.no_grad(), torch.cuda.graph(graph)):  # the first call compiles
            with context:
                codes, x_scale = moe.quantize_input(x)
                out = moe.run_experts(codes, *topk, x_scale=x_scale)
        x.neg_()
        graph.replay()
        assert_close(out, expected)


@every_backend_here
@pytest.mark.parametrize("input_scales", [None, (0.03, 0.07), own_input_scales_of(SHAPE, "w8a8")], ids=range(3))
def test_any_codes_and_scales_are_used_as_they_are(input_scales, backend):
    """The layer's own rounding would give other codes: it would clip these, or stretch them to 127."""
    gate, up, down = weights_of(SHAPE)
    moe = FusedMoE.from_tensors(gate, up, down, scheme="w8a8", input_scales=input_scales, backend=backend)
    codes = randn(3, SHAPE.hidden, deviation=3).round().to(torch.int8)
    x_scale, ids = torch.tensor([0.11, 0.23, 0.7], device=DEVICE), torch.arange(3, device=DEVICE)[:, None]
    out = moe.run_experts(codes, ids, torch.ones_like(ids).float(), x_scale=x_scale, out_dtype=torch.float16)

    experts = moe.routed.unpack()
    gate, up, down = (one.codes.view(torch.int8) * one.scales for one in experts.weights.projections.values())
    x = (codes * x_scale[:, None])[..., None]
    hidden = activate(gate @ x, up @ x, experts.activation).half().float()
    step = experts.weights.down.input_scale if input_scales else hidden.abs().amax(1, keepdim=True) / 127
    expected = down @ ((hidden / step).round().clamp(-127, 127) * step)
    assert errors(out, expected[..., 0].half()).max() < 2 * torch.finfo(torch.float16).eps


def test_scales_come_in_any_usual_shape_and_type():
    x, *topk = (tensor.unflatten(0, (2, 3)).cpu() for tensor in inputs_of(SHAPE, 6))
    per_tensor, mx = (FusedMoE(experts_of(SHAPE, name), backend="torch").cpu() for name in ("fp8-tensor", "mxfp8"))
    codes, x_scale = per_tensor.quantize_input(x)
    for scale in (x_scale, x_scale[..., 0], x_scale[0, 0, 0]):
        assert torch.equal(per_tensor.run_experts(codes, *topk, x_scale=scale), per_tensor.run_experts(x, *topk))
    codes, x_scale = mx.quantize_input(x)
    for scale in (x_scale.view(torch.float8_e8m0fnu), x_scale.view(torch.float8_e8m0fnu).float()):
        assert torch.equal(mx.run_experts(codes.view(torch.uint8), *topk, x_scale=scale), mx.run_experts(x, *topk))


@every_backend_here
def test_no_codes_at_all(backend):
    moe, (x, *topk) = FusedMoE(experts_of(SHAPE, "fp8-block"), backend=backend), inputs_of(SHAPE, 0)
    codes, x_scale = moe.quantize_input(x)
    out = moe.run_experts(codes, *topk, x_scale=x_scale)
    assert (out.shape, out.dtype) == (x.shape, x.dtype)


@every_backend_here
@pytest.mark.parametrize("scheme", ["bf16", "fp8-block"])
def test_batched_rows_go_to_their_own_expert_and_the_rest_are_never_read(scheme, backend):
    shared = [weight[0] for weight in weights_of(SHAPE, seed=7)]
    moe = FusedMoE.from_tensors(*weights_of(SHAPE), scheme=scheme, shared=shared, quantize_shared=True, backend=backend)
    x, counts = tokens_of(SHAPE, 6).view(3, 2, -1), torch.tensor([2, 0, 1], device=DEVICE)
    is_used = torch.tensor([[1, 1], [0, 0], [1, 0]], device=DEVICE).bool()
    ids = torch.tensor([[0], [0], [2]], device=DEVICE)
    expected = moe.run_experts(x[is_used], ids, torch.ones_like(ids).float())
    x[~is_used] = torch.nan
    x, x_scale = (x, None) if scheme == "bf16" else moe.quantize_input(x)
    out = moe.run_batched(x, counts, x_scale=x_scale)
    assert_close(out[is_used], expected)
    assert moe.num_fused_shared and not out[~is_used].any()


def test_a_batched_call_never_waits_for_its_counts():
    moe = FusedMoE(experts_of(SHAPE), backend="torch").to("meta")
    moe.routed.forward = lambda x, *_: x
    x, counts = torch.empty(3, 4, SHAPE.hidden, device="meta"), torch.empty(3, dtype=torch.int32, device="meta")
    with Waits() as waits:
        assert moe.run_batched(x, counts).shape == x.shape
    assert not waits.found


def test_what_cannot_be_used_as_it_is_is_refused():
    layer = partial(FusedMoE.from_tensors, *weights_of(SHAPE), backend="torch")
    moe, (x, *topk) = layer(scheme="fp8-block"), inputs_of(SHAPE, 2)
    codes, x_scale = moe.quantize_input(x)
    weighted = FusedMoE(experts_of(SHAPE, "fp8-block"), Router(Routing(1, weight_on_input=True), None), backend="torch")
    fp4, counts = layer(scheme="mxfp4-a4"), torch.tensor([0, 3, 0], device=DEVICE)
    for refusing, tokens, options, message in [
        (moe, codes, {}, "For codes, give run_experts their x_scale"),
        (moe, x, {"x_scale": x_scale}, "must be e4m3 codes"),
        (moe, codes.view(torch.int8), {"x_scale": x_scale}, "must be e4m3 codes"),
        (moe, codes, {"x_scale": x_scale[:, :1]}, "2 tokens need 2 values each"),
        (moe, codes, {"x_scale": x_scale.half()}, "takes torch.float32"),
        (moe, codes, {"x_scale": x_scale, "out_dtype": torch.int8}, "out_dtype is torch.int8"),
        (moe, x, {"out_dtype": torch.float16}, "goes with x_scale"),
        (fp4, fp4.quantize_input(x)[0], {"x_scale": x_scale}, "takes torch.float8_e8m0fnu or torch.uint8"),
        (layer(scheme="w4a16"), codes, {"x_scale": x_scale}, "w4a16 does not quantize activations"),
        (layer(scheme="fp8-block", smooth_scales=smooth_scales_of(SHAPE)), codes, {"x_scale": x_scale}, "before"),
        (weighted, codes, {"x_scale": x_scale}, "before rounding it"),
    ]:
        with pytest.raises(MoeqError, match=message):
            refusing.run_experts(tokens, *topk, **options)
    with pytest.raises(MoeqError, match="each expert has its own static scale"):
        layer(scheme="w8a8", input_scales=own_input_scales_of(SHAPE, "w8a8")).quantize_input(x)
    with pytest.raises(MoeqError, match="holds 3 experts"):
        moe.run_batched(x.expand(2, -1, -1), counts)
    with pytest.raises(MoeqError, match="from 0 to the capacity, 2"):
        moe.cpu().run_batched(x.expand(3, -1, -1).cpu(), counts.cpu())
