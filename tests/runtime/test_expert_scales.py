"""Each expert's own static scales, and its smoothing scales, against layers of one expert and plain arithmetic."""

from dataclasses import replace

import pytest
import torch

from moeq import FusedMoE, MoeqError
from tests.support.kernel_cases import (
    DEVICE,
    RAGGED,
    errors,
    every_backend_here,
    inputs_of,
    own_input_scales_of,
    root_mean_square,
    smooth_scales_of,
    weights_of,
)

BF16_STEP = torch.finfo(torch.bfloat16).eps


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
