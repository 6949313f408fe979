"""The rules of docs/schemes.md."""

import pytest
import torch

from moeq.formats.casts import dequantize, round_to
from moeq.formats.elements import BF16
from moeq.formats.schemes import SCHEMES
from moeq.quantizers.hadamard import rotate
from moeq.quantizers.rtn import quantize, quantize_mlp, round_activations
from moeq.verification.layers.weight_deviation import weight_deviation
from tests.support.quantizer_cases import VARIANTS, hard_expert, hard_matrix

SPECS = {name: scheme.weights for name, scheme in VARIANTS.items() if scheme.quantized}
each_spec = pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)


@each_spec
def test_zeros_stay_zeros_under_a_positive_scale(spec):
    matrix = quantize(torch.zeros(4, 64), spec)
    assert not matrix.codes.any() and (matrix.scales > 0).all() and not dequantize(matrix).any()


@each_spec
@pytest.mark.parametrize("size", [2.0**-133, 2.0**-120, 1.0, BF16.max])
def test_denormal_and_huge_blocks_are_finite_and_as_near_as_the_format_allows(spec, size):
    x = (hard_matrix(32, 160, torch.float32, huge=False).clamp(-1, 1) * size).bfloat16().float()
    found = dequantize(quantize(x, spec))
    assert found.bfloat16().isfinite().all()
    assert (found * x.sign() >= 0).all()
    if size < BF16.max:
        assert weight_deviation(found, x, spec, is_rtn=True).problem is None
    else:  # the scale is capped, so that the largest code times it is still a bf16
        assert (found / size - x / size).abs().max() <= 0.26


@each_spec
def test_scales_are_exact_in_the_type_that_holds_them(spec):
    scales = quantize(hard_matrix(32, 160, torch.bfloat16), spec).scales
    exact = 2.0 ** scales.log2().round() if spec.scale.mantissa_bits == 0 else round_to(scales, spec.scale)
    assert torch.equal(scales, exact)


@pytest.mark.parametrize(("absmax", "scale"), [(3.49, 0.5), (3.5, 1), (6, 1), (6.99, 1), (7, 2)])
def test_the_mx_exponent_steps_up_where_the_maximum_would_round_past_the_largest_code(absmax, scale):
    assert quantize(torch.full((1, 32), -absmax), SPECS["mxfp4"]).scales.item() == scale


def test_int4_uses_its_lowest_code():
    x = torch.zeros(2, 128)
    x[0, :2], x[1, :2] = torch.tensor([-8.0, 3]), torch.tensor([-3.0, 7])
    assert torch.equal(dequantize(quantize(x, SCHEMES["w4a16"].weights)), x)


@pytest.mark.parametrize(("name", "part"), [("fp8-tensor", "scales"), ("nvfp4", "global_scale")])
def test_gate_and_up_share_the_scale_of_a_whole_matrix(name, part):
    matrices = hard_expert(64, 32, torch.bfloat16, huge=False)
    rounded = quantize_mlp(matrices, SCHEMES[name])
    alone = quantize(dequantize(matrices["up"]), SCHEMES[name].weights)
    assert rounded["gate"].parts[part] == rounded["up"].parts[part] > alone.parts[part]


def test_static_activations_saturate_at_the_stored_scale():
    spec = SCHEMES["w8a8"].with_static_activations().activations
    found = round_activations(torch.tensor([[1.2, -1000.0, 0.25]]), spec, torch.tensor(0.5))
    assert found.tolist() == [[1.0, -63.5, 0.0]]


def test_the_rotation_is_sylvesters_matrix():
    matrix = torch.ones(1, 1)
    for _ in range(4):
        matrix = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), matrix)
    assert torch.equal(rotate(torch.eye(32), 16), torch.block_diag(matrix, matrix) / 4)
