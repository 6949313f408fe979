import pytest
import torch

from moeq.formats.casts import dequantize, round_to, to_blocks
from moeq.formats.elements import E8M0
from moeq.quantizers import scale_search
from moeq.quantizers.rtn import quantize, quantize_with
from tests.support.quantizer_samples import ELEMENTS, SPECS, random

WEIGHT, HESSIAN_DIAG = random(150, 168), random(168, seed=1).mul(2).exp()


def block_costs(matrix):
    return to_blocks((dequantize(matrix) - WEIGHT).double().square() * HESSIAN_DIAG, matrix.spec).sum((1, 3))


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_no_block_does_worse_than_with_rtns_scale(spec):
    nearest = quantize(WEIGHT, spec)
    scales = scale_search.search_scales(WEIGHT, spec, nearest.global_scale, HESSIAN_DIAG)
    before, after = block_costs(nearest), block_costs(quantize_with(WEIGHT, spec, scales, nearest.global_scale))
    assert (after <= before * (1 + 1e-4)).all()  # the search adds in float32
    assert spec.element.bits == 8 or after.sum() < 0.95 * before.sum()
    stored = 2 ** scales.log2().round() if spec.scale == E8M0 else round_to(scales, spec.scale)
    assert torch.equal(scales, stored)


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_with_no_strength_the_scales_are_rtns(spec):
    nearest = quantize(WEIGHT, spec)
    assert torch.equal(
        scale_search.search_scales(WEIGHT, spec, nearest.global_scale, HESSIAN_DIAG, strength=0), nearest.scales
    )


def test_a_large_weight_is_clipped_only_if_its_input_is_quiet():
    spec, weight = SPECS["mxfp4-a4"], torch.tensor([[4.0] + [0.25] * 31])
    loud, quiet = (torch.tensor([first] + [1.0] * 31) for first in (10.0, 0.1))
    assert scale_search.search_scales(weight, spec, None, loud) == 1
    assert scale_search.search_scales(weight, spec, None, quiet) == 0.5


@pytest.mark.parametrize("element", ELEMENTS)
def test_the_fused_kernel_equals_its_torch_twin(element):
    arguments = WEIGHT.T.contiguous(), HESSIAN_DIAG, (2 + random(6, 150, seed=2).abs()) / element.max, 32, element
    torch.testing.assert_close(
        scale_search.block_errors_in_numba(*arguments), scale_search.block_errors(*arguments), rtol=1e-5, atol=0
    )
