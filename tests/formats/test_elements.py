"""Element types' packing against numpy's bit packing, and their ranges against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moeq.formats.elements import BF16, E2M1, E4M3, ELEMENT_TYPES, FP16, FP32, INT4, INT8, integer
from tests.support.quantizer_cases import E2M3


@given(bits=st.integers(2, 8), packs=st.integers(0, 5), seed=st.integers(0, 1000))
def test_codes_of_any_width_are_one_little_endian_stream_of_bits(bits, packs, seed):
    element = integer("any", bits, min=-1, max=1)
    count = packs * element.codes_per_pack
    codes = np.random.default_rng(seed).integers(0, 2**bits, (3, count), np.uint8)
    stream = np.unpackbits(codes[..., None], axis=-1, count=bits, bitorder="little").reshape(3, count * bits)
    expected = np.packbits(stream, axis=-1, bitorder="little")
    assert expected.shape[1] == element.packed_bytes(count)
    assert element.code_count(expected.shape[1]) == count
    for convert, stack in ((np.array, np.stack), (torch.tensor, torch.stack)):
        np.testing.assert_array_equal(element.pack(convert(codes), stack), expected)
        np.testing.assert_array_equal(element.unpack(convert(expected), stack), codes)


@pytest.mark.parametrize(
    ("element", "dtype"),
    [
        (FP32, np.float32),
        (FP16, np.float16),
        (BF16, ml_dtypes.bfloat16),
        (E4M3, ml_dtypes.float8_e4m3fn),
        (E2M1, ml_dtypes.float4_e2m1fn),
    ],
    ids=str,
)
def test_a_float_type_has_the_range_that_ml_dtypes_gives_it(element, dtype):
    info = ml_dtypes.finfo(dtype)
    found = element.bits, element.min, element.max, element.mantissa_bits, element.min_exponent
    assert found == (info.bits, float(info.min), float(info.max), info.nmant, info.minexp)


def test_only_integers_and_e2m1_have_no_code_for_nan():
    finite = {name for name, element in ELEMENT_TYPES.items() if element.is_always_finite}
    assert finite >= {"e2m1", "int8", "int4", "int4-balanced"}
    assert finite.isdisjoint({"fp32", "bf16", "fp16", "e4m3", "e8m0"})


def test_a_row_must_fill_whole_bytes():
    assert INT8.unpackable_reason(33) is INT4.unpackable_reason(34, 64) is E2M3.unpackable_reason(36) is None
    assert "by 2, not 33" in INT4.unpackable_reason(64, 33)
    assert "by 4, not 34" in E2M3.unpackable_reason(34, 64)
