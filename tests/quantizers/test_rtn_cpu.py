"""The numba kernels give the bits of their torch twins."""

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moeq.errors import NotFinite
from moeq.formats.casts import dequantize, unquantized
from moeq.formats.elements import E8M0, FP16, FP32, INT8
from moeq.formats.schemes import SCHEMES, QuantSpec, Scheme
from moeq.quantizers import rtn, rtn_cpu, rtn_numba
from tests.support.quantizer_cases import E2M3, VARIANTS, assert_twin, hard_expert

each_variant = pytest.mark.parametrize("scheme", VARIANTS.values(), ids=VARIANTS)


@each_variant
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("huge", [False, True])
def test_hard_weights_with_partial_blocks(scheme, dtype, huge):
    assert_twin(rtn_cpu.quantize_mlp, hard_expert(330, 288, dtype, huge=huge and not scheme.down_rotation), scheme)


@each_variant
def test_every_finite_bf16(scheme):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16).nan_to_num(0, 0, 0)
    assert_twin(rtn_cpu.quantize_mlp, {"up": unquantized(values.reshape(256, 256))}, scheme)


@pytest.mark.parametrize("source", VARIANTS.values(), ids=VARIANTS)
@pytest.mark.parametrize("name", ["bf16", "mxfp4", "fp8-block", "nvfp4"])
def test_quantized_sources(source, name):
    matrices = rtn.quantize_mlp(hard_expert(330, 288, torch.bfloat16, huge=False), source)
    assert_twin(rtn_cpu.quantize_mlp, matrices, SCHEMES[name])


@settings(max_examples=200)
@given(st.sampled_from(list(VARIANTS)), st.integers(1, 4), st.integers(1, 70), st.data())
def test_any_finite_floats(name, rows, pairs, data):
    values = data.draw(st.lists(st.floats(allow_nan=False, allow_infinity=False, width=32), min_size=1, max_size=12))
    weight = torch.from_numpy(np.resize(np.float32(values), (rows, 2 * pairs)))
    assert_twin(rtn_cpu.quantize_mlp, {"up": unquantized(weight)}, VARIANTS[name])


@each_variant
@pytest.mark.parametrize("poison", [float("nan"), float("inf"), -float("inf"), -float("nan")])
def test_a_value_that_is_not_finite_is_refused(scheme, poison):
    weight = torch.ones(130, 160, dtype=torch.bfloat16)
    weight[-1, -1] = poison
    with pytest.raises(NotFinite, match="down"):
        rtn_cpu.quantize_mlp({"down": unquantized(weight).map(torch.Tensor.numpy)}, scheme)


def test_the_comparison_sees_one_wrong_code():
    def faulty(matrices, scheme):
        rounded = rtn_cpu.quantize_mlp(matrices, scheme)
        rounded["down"].codes[5, 7] ^= 1
        return rounded

    with pytest.raises(AssertionError, match="down codes"):
        assert_twin(faulty, hard_expert(64, 32, torch.bfloat16), SCHEMES["mxfp4"])


SIX_BITS = Scheme("six-bits", QuantSpec(E2M3, (1, 32), E8M0))
BEYOND_THE_KERNELS = [SIX_BITS, Scheme("fp16-scales", QuantSpec(INT8, (1, 32), FP16)), Scheme("fp32", QuantSpec(FP32))]


@pytest.mark.parametrize("scheme", BEYOND_THE_KERNELS, ids=str)
def test_a_type_that_the_kernels_lack_never_reaches_them(scheme):
    with pytest.raises(ValueError, match="No numba kernel"):
        rtn_numba.quantize_kernel(scheme.weights, input_bits=16)
    assert_twin(rtn_cpu.quantize_mlp, hard_expert(328, 288, torch.bfloat16), scheme)
    with pytest.raises(NotFinite, match="up"):
        rtn_cpu.quantize_mlp({"up": unquantized(torch.full((2, 32), torch.nan)).map(torch.Tensor.numpy)}, scheme)


def test_six_bit_codes_are_those_of_ml_dtypes_and_can_be_read_back():
    weight = torch.randn(16, 64, generator=torch.Generator().manual_seed(0))
    stored = rtn_cpu.quantize_mlp({"up": unquantized(weight).map(torch.Tensor.numpy)}, SIX_BITS)["up"]
    assert stored.codes.shape == (16, 48)
    scales = stored.scales.repeat(32, axis=1)
    expected = (weight.numpy() / scales).astype(ml_dtypes.float6_e2m3fn).astype(np.float32) * scales
    np.testing.assert_array_equal(dequantize(stored.map(torch.from_numpy)).numpy(), expected)
    assert_twin(rtn_cpu.quantize_mlp, {"up": stored.map(torch.from_numpy)}, SCHEMES["mxfp4"])
