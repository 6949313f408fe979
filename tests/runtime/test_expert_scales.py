"""Each expert's own static scales, and its smoothing scales, against layers of one expert and plain arithmetic."""

from dataclasses import replace

import pytest
import torch

from moeq import FusedMoE, MoeqError
from moeq.formats.moe import Activation
from moeq.formats.schemes import SCHEMES
from moeq.loading.from_floats import build_experts
from moeq.runtime.backends.triton import backend as triton_backend
from moeq.runtime.backends.triton.tiles import KernelConfig, TileConfig, fit_config
from moeq.runtime.router import Router, Routing
from tests.support.kernel_cases import (
    DEVICE,
    RAGGED,
    Twins,
    assert_same_bits,
    errors,
    every_backend_here,
    every_shape,
    inputs_of,
    own_input_scales_of,
    root_mean_square,
    smooth_scales_of,
    weights_of,
)

BF16_STEP = torch.finfo(torch.bfloat16).eps


def stack_of(shape, name, own_scales=False, smoothed=(), rotation=0):
    scheme, input_scales = replace(SCHEMES[name], down_rotation=rotation), None
    if own_scales:
        scheme = replace(scheme.with_static_activations(), expert_input_scales=True)
        input_scales = own_input_scales_of(shape, name)
    smooth_scales = [scales if at in smoothed else None for at, scales in enumerate(smooth_scales_of(shape))]
    return build_experts(weights_of(shape), None, scheme, Activation(), input_scales, smooth_scales)


@every_backend_here
@pytest.mark.parametrize("scheme", ["w4a8", "w4a8-fp8", "fp8-tensor", "nvfp4"])
def test_own_scales_give_what_layers_of_one_expert_do(scheme, backend):
    weights, scales, x = weights_of(RAGGED), own_input_scales_of(RAGGED, scheme), inputs_of(RAGGED, 3)[0]
    ids, ones = torch.tensor([[2], [0], [1]], device=DEVICE), torch.ones(3, 1, device=DEVICE)

    def layer(experts, input_scales):
        return FusedMoE.from_tensors(
            *(weight[experts] for weight in weights), scheme=scheme, input_scales=input_scales, backend=backend
        )

    alone = [layer([expert], [float(one[expert]) for one in scales]) for expert in ids.flatten().tolist()]
    expected = torch.cat([moe.run_experts(x[[at]], 0 * ids[:1], ones[:1]) for at, moe in enumerate(alone)])
    assert errors(layer([0, 1, 2], scales).run_experts(x, ids, ones), expected).max() <= BF16_STEP
    largest = layer([0, 1, 2], [one.max() for one in scales])
    assert errors(largest.run_experts(x, ids, ones), expected).max() > 10 * BF16_STEP


def test_smoothing_scales_multiply_the_inputs_of_weights_that_come_as_codes():
    """The arithmetic of SmoothQuant with int8, written out for one token of each expert."""
    codes = torch.randint(-127, 128, (3, 64 + 32, 32), generator=torch.Generator().manual_seed(0), dtype=torch.int8)
    (w13, w2), scale = codes.split([64, 32], 1), 0.002
    fc1, fc2 = (scales.cpu()[:, None] for scales in smooth_scales_of(replace(RAGGED, hidden=32, inner=32)))
    x = torch.randn(3, 1, 32, generator=torch.Generator().manual_seed(1))

    def matmul(rows, weights):
        step = rows.abs().amax(-1, keepdim=True) / 127
        return (rows / step).round() @ weights.float().mT * step * scale

    gate, up = matmul(x * fc1, w13).chunk(2, -1)
    expected = matmul(torch.nn.functional.silu(gate) * up * fc2, w2)
    for backend in ("torch", "cpu"):
        w13_scale, w2_scale = torch.full((3, 64), scale), torch.full((3, 32), scale)
        moe = FusedMoE.from_quantized(
            w13, w13_scale, w2, w2_scale, scheme="w8a8", smooth_scales=(fc1, fc2), backend=backend
        )
        assert errors(moe.run_batched(x, torch.ones(3, dtype=torch.int32)), expected).max() < 1e-5


def test_smoothing_floats_keeps_their_function_and_tames_an_outlier():
    (gate, up, down), (x, *topk) = weights_of(RAGGED), inputs_of(RAGGED, 64)
    x[:, 5], gate[..., 5], up[..., 5] = 64 * x[:, 5], gate[..., 5] / 64, up[..., 5] / 64
    fc1 = torch.ones(RAGGED.experts, RAGGED.hidden).index_fill(1, torch.tensor(5), 1 / 64)
    exact = FusedMoE.from_tensors(gate, up, down, backend="torch").run_experts(x, *topk)

    def error(**options):
        moe = FusedMoE.from_tensors(gate, up, down, scheme="w8a8", backend="torch", **options)
        return root_mean_square(errors(moe.run_experts(x, *topk), exact))

    assert error(smooth_scales=(fc1, torch.full((RAGGED.experts, RAGGED.inner), 3))) < error() / 3


CASES = {
    "own scales": {"name": "w4a8", "own_scales": True},
    "own global scales": {"name": "nvfp4", "own_scales": True},
    "smoothed": {"name": "w8a8", "smoothed": (0, 1)},
    "smoothed groups": {"name": "fp8-block", "smoothed": (0, 1)},
    "smoothed per tensor": {"name": "fp8-tensor", "smoothed": (0, 1)},
    "smoothed weights only": {"name": "w4a16", "smoothed": (0, 1)},
    "down smoothed": {"name": "fp8-channel", "smoothed": (1,)},
    "all at once": {"name": "w4a8-fp8", "own_scales": True, "smoothed": (0, 1), "rotation": 8},
}


@pytest.mark.parametrize(("sort", "split_k"), [(True, 1), (False, 2)])
@pytest.mark.parametrize("case", CASES)
def test_triton_follows_torch_with_absent_experts_and_padding(case, sort, split_k, monkeypatch):
    config = KernelConfig(TileConfig(16, 64, 128, SPLIT_K=split_k), TileConfig(16, 64, 128), sort=sort)
    monkeypatch.setattr(triton_backend, "choose_config", lambda info, num_slots, caps: fit_config(config, info, caps))
    x, topk_ids, topk_weights = inputs_of(replace(RAGGED, experts=4), 9 if sort else 3)
    x[1], topk_ids[1], topk_ids[2, 0] = torch.nan, -1, -1
    router = Router(Routing(2, weight_on_input=case == "all at once"), None)
    twins = Twins(stack_of(RAGGED, **CASES[case]), router, expert_map=torch.tensor([2, -1, 0, 1]))
    twins.check(x, topk_ids, topk_weights)


@pytest.mark.gpu
@every_shape
@pytest.mark.parametrize("case", CASES)
def test_triton_follows_torch_at_every_size(case, shape):
    twins = Twins(stack_of(shape, **CASES[case]))
    for count in shape.tokens:
        twins.check(*inputs_of(shape, count))


@every_backend_here
def test_a_state_holds_these_scales(backend):
    experts = stack_of(RAGGED, **CASES["all at once"])
    state = FusedMoE(experts, backend="torch").state_dict()
    loaded = FusedMoE(experts.select([2, 1, 0]), backend=backend)
    loaded.load_state_dict(state)
    assert_same_bits(loaded.half().state_dict(), state)
    assert_same_bits(dict(loaded.named_buffers()), dict(FusedMoE(experts, backend=backend).named_buffers()))
    with pytest.raises(MoeqError, match="another variant"):
        FusedMoE(replace(experts, smooth_scales={}), backend=backend).load_state_dict(state, strict=False)


def test_a_shared_expert_is_not_smoothed_with_the_routed_ones():
    weights, options = weights_of(RAGGED), {"scheme": "w8a8", "quantize_shared": True, "backend": "torch"}
    moe = FusedMoE.from_tensors(
        *weights, shared=[one[0] for one in weights], smooth_scales=smooth_scales_of(RAGGED), **options
    )
    assert not moe.num_fused_shared and not moe.shared.template.smooth_scales


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_scales": (torch.ones(2), 1.0)}, r"two tensors \[3\]"),
        ({"input_scales": (torch.zeros(3), 1.0)}, "two positive numbers"),
        ({"smooth_scales": torch.ones(3, 168)}, "must be two things"),
        ({"smooth_scales": (torch.ones(3, 88), None)}, r"needs \[3, 168\]"),
        ({"smooth_scales": (None, torch.zeros(3, 88))}, "must be positive"),
        ({"smooth_scales": (None, torch.ones(3, 88)), "scheme": None}, "needs a scheme that quantizes"),
    ],
)
def test_bad_scales_are_refused(options, message):
    with pytest.raises(MoeqError, match=message):
        FusedMoE.from_tensors(*weights_of(RAGGED), **{"scheme": "w8a8"} | options)
