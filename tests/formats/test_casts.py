"""The element codecs against ml_dtypes and gfloat, on every code and on both sides of every tie."""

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
from moeq.formats.layouts.values import VALUES_BY_BYTE, widen

FLOATS = {E2M1: ml_dtypes.float4_e2m1fn, E4M3: ml_dtypes.float8_e4m3fn, BF16: ml_dtypes.bfloat16, FP16: np.float16}
GFLOAT = {E2M1: gfloat.formats.format_info_ocp_e2m1, E4M3: gfloat.formats.format_info_ocp_e4m3}


def all_codes(number):
    return np.arange(2**number.bits, dtype=np.uint16 if number.bits == 16 else np.uint8)


def packed(codes, number):
    return torch.from_numpy(codes[0::2] | codes[1::2] << 4 if number.bits == 4 else codes.view(np.uint8))


def values_of(number):
    if number.is_integer:
        return np.arange(number.low, number.high + 1, dtype=np.float32)
    values = all_codes(number).view(FLOATS[number]).astype(np.float32)
    return np.unique(values[np.isfinite(values)])


def hard_cases(number):
    """Every value, every midpoint, the float32 on each side of those, and sizes past the ends."""
    values = values_of(number)
    ties = (values[:-1].astype(np.float64) / 2 + values[1:] / 2).astype(np.float32)
    beside = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
    cases = np.concatenate([values, ties, *beside, np.float32([3.4e38, -3.4e38, 1e-45, -1e-45])])
    return np.resize(cases, len(cases) + len(cases) % 2)


@pytest.mark.parametrize("number", FLOATS, ids=str)
def test_every_code_decodes_as_in_ml_dtypes(number):
    codes = all_codes(number)
    with np.errstate(invalid="ignore"):
        expected = codes.view(FLOATS[number]).astype(np.float32)
    np.testing.assert_array_equal(decode(packed(codes, number), number).numpy(), expected)
    if number.bits > 4:
        np.testing.assert_array_equal(widen(codes, number), expected)


def test_every_e8m0_scale_decodes_as_in_ml_dtypes():
    expected = all_codes(E8M0).view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
    np.testing.assert_array_equal(VALUES_BY_BYTE[E8M0], expected)


@pytest.mark.parametrize("number", FLOATS, ids=str)
def test_ties_and_their_neighbours_encode_as_in_ml_dtypes(number):
    x = hard_cases(number)
    expected = x.clip(number.low, number.high).astype(FLOATS[number]).view(all_codes(number).dtype)
    if number == E4M3:
        expected[expected == 0x80] = 0
    assert torch.equal(encode(torch.from_numpy(x), number), packed(expected, number))


@pytest.mark.parametrize("number", GFLOAT, ids=str)
def test_rounding_is_gfloats_nearest_even_with_saturation(number):
    x = hard_cases(number)
    expected = gfloat.round_ndarray(GFLOAT[number], x.astype(np.float64), gfloat.RoundMode.TiesToEven, sat=True)
    np.testing.assert_array_equal(round_to(torch.from_numpy(x), number).numpy(), expected)
    away = gfloat.round_ndarray(GFLOAT[number], x.astype(np.float64), gfloat.RoundMode.TiesToAway, sat=True)
    assert (away != expected).any(), "the cases must tell one rule for ties from another"


@pytest.mark.parametrize(("number", "dtype"), [(INT4, ml_dtypes.int4), (INT8, np.int8)], ids=str)
def test_integers_round_to_even_and_are_twos_complement(number, dtype):
    x = hard_cases(number)
    expected = np.rint(x.clip(number.low, number.high)).astype(np.int8)
    codes = encode(torch.from_numpy(x), number)
    assert torch.equal(codes, packed(expected.astype(dtype).view(np.uint8) & 2**number.bits - 1, number))
    np.testing.assert_array_equal(decode(codes, number).numpy(), expected)


@given(st.sampled_from([E2M1, E4M3, INT4, INT8]), st.floats(-1000, 1000, width=32))
def test_no_code_is_nearer_than_the_one_chosen(number, value):
    found = decode(encode(torch.tensor([value, 0.0]), number), number)[0].item()
    assert abs(found - value) == np.abs(values_of(number).astype(np.float64) - value).min()
