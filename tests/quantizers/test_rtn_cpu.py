"""The numba kernels give the bits of their torch twins."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moeq.errors import NotFinite
from moeq.formats.casts import unquantized
from moeq.formats.schemes import SCHEMES
from moeq.quantizers import rtn, rtn_cpu
from tests.support.quantizer_cases import VARIANTS, assert_twin, hard_expert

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
