"""The casts against ml_dtypes and gfloat, on every code and on both sides of every tie."""

import gfloat
import gfloat.formats
import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moeq.formats.casts import decode, encode, round_to
from moeq.formats.elements import BF16, E2M1, E4M3, E8M0, FP16, INT4, INT8
from moeq.formats.layouts.values import to_float32
from tests.support.quantizer_cases import E2M3, E3M2

FLOATS = {
    E2M1: ml_dtypes.float4_e2m1fn,
    E2M3: ml_dtypes.float6_e2m3fn,
    E3M2: ml_dtypes.float6_e3m2fn,
    E4M3: ml_dtypes.float8_e4m3fn,
    BF16: ml_dtypes.bfloat16,
    FP16: np.float16,
}
GFLOAT = {
    E2M1: gfloat.formats.format_info_ocp_e2m1,
    E2M3: gfloat.formats.format_info_ocp_e2m3,
    E3M2: gfloat.formats.format_info_ocp_e3m2,
    E4M3: gfloat.formats.format_info_ocp_e4m3,
}


def all_codes(element):
    return np.arange(2**element.bits, dtype=np.uint16 if element.bits == 16 else np.uint8)


def packed(codes, element):
    """The codes as one little-endian stream of bits, by numpy's own bit packing."""
    bits = np.unpackbits(codes.view(np.uint8).reshape(len(codes), -1), axis=1, bitorder="little")
    return torch.from_numpy(np.packbits(bits[:, : element.bits], bitorder="little"))


def values_of(element):
    if element.is_integer:
        return np.arange(element.min, element.max + 1, dtype=np.float32)
    values = all_codes(element).view(FLOATS[element]).astype(np.float32)
    return np.unique(values[np.isfinite(values)])


def hard_cases(element):
    """Every value, every midpoint, the float32 on each side of those, and sizes past the ends."""
    values = values_of(element)
    ties = (values[:-1].astype(np.float64) / 2 + values[1:] / 2).astype(np.float32)
    beside = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
    cases = np.concatenate([values, ties, *beside, np.float32([3.4e38, -3.4e38, 1e-45, -1e-45])])
    return np.resize(cases, len(cases) + -len(cases) % 4)


@pytest.mark.parametrize("element", FLOATS, ids=str)
def test_every_code_decodes_as_in_ml_dtypes(element):
    codes = all_codes(element)
    with np.errstate(invalid="ignore"):
        expected = codes.view(FLOATS[element]).astype(np.float32)
    np.testing.assert_array_equal(decode(packed(codes, element), element).numpy(), expected)
    if element.bits >= 8:
        np.testing.assert_array_equal(to_float32(codes, element), expected)


def test_every_e8m0_scale_decodes_as_in_ml_dtypes():
    expected = all_codes(E8M0).view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
    np.testing.assert_array_equal(to_float32(all_codes(E8M0), E8M0), expected)


@pytest.mark.parametrize("element", FLOATS, ids=str)
def test_ties_and_their_neighbours_encode_as_in_ml_dtypes(element):
    x = hard_cases(element)
    expected = x.clip(element.min, element.max).astype(FLOATS[element]).view(all_codes(element).dtype)
    if element == E4M3:
        expected[expected == 0x80] = 0
    assert torch.equal(encode(torch.from_numpy(x), element), packed(expected, element))


@pytest.mark.parametrize("element", GFLOAT, ids=str)
def test_rounding_is_gfloats_nearest_even_with_saturation(element):
    x = hard_cases(element)
    expected = gfloat.round_ndarray(GFLOAT[element], x.astype(np.float64), gfloat.RoundMode.TiesToEven, sat=True)
    np.testing.assert_array_equal(round_to(torch.from_numpy(x), element).numpy(), expected)
    away = gfloat.round_ndarray(GFLOAT[element], x.astype(np.float64), gfloat.RoundMode.TiesToAway, sat=True)
    assert (away != expected).any(), "the cases must tell one rule for ties from another"


@pytest.mark.parametrize(("element", "dtype"), [(INT4, ml_dtypes.int4), (INT8, np.int8)], ids=str)
def test_integers_round_to_even_and_are_twos_complement(element, dtype):
    x = hard_cases(element)
    expected = np.rint(x.clip(element.min, element.max)).astype(np.int8)
    codes = encode(torch.from_numpy(x), element)
    assert torch.equal(codes, packed(expected.astype(dtype).view(np.uint8) & 2**element.bits - 1, element))
    np.testing.assert_array_equal(decode(codes, element).numpy(), expected)


@given(st.sampled_from([E2M1, E4M3, INT4, INT8]), st.floats(-1000, 1000, width=32))
def test_no_code_is_nearer_than_the_one_chosen(element, value):
    found = decode(encode(torch.tensor([value, 0.0]), element), element)[0].item()
    assert abs(found - value) == np.abs(values_of(element).astype(np.float64) - value).min()
