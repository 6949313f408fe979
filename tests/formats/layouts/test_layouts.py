import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moeq.formats.layouts import ascend, paddle, rocm, transpose_numba
from moeq.formats.layouts.base import ArrayType
from moeq.formats.layouts.shapes import Pad, Transposed
from moeq.formats.layouts.shuffle import ELEMENT, Shuffle
from moeq.formats.layouts.transpose import transpose, transpose_plainly
from moeq.formats.layouts.values import OnePerByte
from tests.support.layout_catalog import VENDOR_LAYOUTS

seeds = st.integers(0, 2**32)
quick = settings(deadline=None, derandomize=True)


def random_bytes(seed, *shape):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def valid_input(layout, seed, rows, columns):
    array = random_bytes(seed, rows, columns)
    if layout is rocm.FP8_FN_TO_FNUZ:
        array[array == 0x80] = 0
    if layout is paddle.FASTDEPLOY_W4AFP8_WEIGHT:
        array[(array & 15 == 8) | (array >> 4 == 8)] = 0
    if layout is ascend.ASCEND_SCALE_U64:
        return array[:, :4].copy().view(np.float32)
    return array


@pytest.mark.parametrize("layout", VENDOR_LAYOUTS.values(), ids=VENDOR_LAYOUTS)
@settings(quick, max_examples=8)
@given(seed=seeds, height=st.integers(1, 5), width=st.integers(1, 5), short=st.integers(0, 63), wide=st.booleans())
def test_undo_inverts_apply(layout, seed, height, width, short, wide):
    shuffles = isinstance(layout, Shuffle)
    short = 2 * short if shuffles and layout.fill is not None else 0
    array = valid_input(layout, seed, 128 * height - short, 128 * width - short)
    if wide and shuffles and layout.unit == ELEMENT:
        array = array.view(np.uint16)
    array.flags.writeable = False
    laid_out = layout.apply(array)
    assert layout.output_type(ArrayType.of(array)) == ArrayType.of(laid_out)
    laid_out.flags.writeable = False
    back = layout.undo(laid_out, ArrayType.of(array))
    assert (back.shape, back.dtype, back.tobytes()) == (array.shape, array.dtype, array.tobytes())


@pytest.mark.parametrize("layout", [rocm.AITER_TILE16, ascend.ASCEND_NZ_INT4, paddle.PADDLE_WINT8])
def test_strided_and_unaligned_input_gives_the_same_bytes(layout):
    array = random_bytes(0, 512, 512)
    unaligned = np.frombuffer(b"\0" + array.tobytes(), np.uint8, offset=1).reshape(array.shape)
    strided = np.hstack([array, array])[:, 512:]
    assert layout.apply(unaligned).tobytes() == layout.apply(strided).tobytes() == layout.apply(array).tobytes()


@settings(quick, max_examples=200)
@given(seeds, st.sampled_from([4, 8, 16, 32]), st.lists(st.sampled_from([1, 2, 3, 4, 8, 24]), max_size=3), st.data())
def test_every_route_equals_the_plain_transpose(seed, bits, sizes, data):
    sizes = (*sizes, 4, 2)
    order = tuple(data.draw(st.permutations(range(len(sizes)))))
    array = random_bytes(seed, math.prod(sizes) * bits // 8)
    expected = transpose_plainly(array, bits, sizes, order).tobytes()
    assert transpose(array, bits, sizes, order).tobytes() == expected
    if compiled := transpose_numba.plan_transpose(bits, sizes, order):
        assert compiled(array).tobytes() == expected


@quick
@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 8), st.integers(1, 8), st.sampled_from([1, 2]))
def test_pad_grows_each_part_at_its_own_end(rows, columns, row_multiple, column_multiple, parts):
    array = random_bytes(0, parts * rows, columns)
    pad = Pad(row_multiple, column_multiple, 0x7F, parts)
    extra = (0, -rows % row_multiple), (0, -columns % column_multiple)
    expected = np.vstack([np.pad(part, extra, constant_values=0x7F) for part in np.split(array, parts)])
    assert np.array_equal(pad.apply(array), expected)
    assert np.array_equal(pad.undo(expected, ArrayType.of(array)), array)


@pytest.mark.parametrize("shape", [(6, 10), (360, 264), (301, 263)], ids=["small", "whole words", "odd"])
@pytest.mark.parametrize("dtype", [np.uint16, np.uint32])
def test_transposed_equals_numpy(shape, dtype):
    array = np.random.default_rng(0).integers(2**16, size=shape, dtype=dtype)
    assert np.array_equal(Transposed(array.itemsize).apply(array.view(np.uint8)).view(dtype), array.T)


@pytest.mark.parametrize("layout", [OnePerByte(), Transposed(2), ascend.ASCEND_INT4_PACK, ascend.ASCEND_NZ_INT4])
def test_input_shape_gives_back_the_size_of_the_codes(layout):
    assert layout.input_shape(*layout.apply(random_bytes(0, 128, 48)).shape) == (128, 48)


def test_one_per_byte_extends_the_sign():
    codes = np.arange(256, dtype=np.uint8)[None]
    signed = [*range(8), *range(-8, 0)]
    assert OnePerByte().apply(codes).tolist() == [[value for high in signed for low in signed for value in (low, high)]]
    assert np.array_equal(OnePerByte().undo(OnePerByte().apply(codes), ArrayType.of(codes)), codes)


def test_fnuz_halves_every_finite_code():
    codes = np.arange(256, dtype=np.uint8)[None]
    before = codes.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    after = rocm.FP8_FN_TO_FNUZ.apply(codes).view(ml_dtypes.float8_e4m3fnuz).astype(np.float32)
    assert np.array_equal(2 * after[np.isfinite(before)], before[np.isfinite(before)])


@pytest.mark.parametrize(("columns", "chunks"), [(64, 1), (64, 16), (48, 16)])
def test_scale_bias_is_eight_times_the_sum_of_the_weights(columns, chunks):
    values = np.random.default_rng(0).integers(-8, 8, (6, columns))
    codes = (values[:, 0::2] & 15 | (values[:, 1::2] & 15) << 4).astype(np.uint8)
    scales = np.arange(1, 7, dtype=np.float32)[:, None] / 64
    expected = 8 * (values * scales).reshape(6, chunks, -1).sum(-1)
    assert np.array_equal(ascend.ascend_scale_bias(codes, scales, chunks), expected)


def test_a_layout_that_does_not_pad_refuses_partial_tiles():
    with pytest.raises(ValueError, match="aiter_tile16 needs multiples of 16 by 16"):
        rocm.AITER_TILE16.apply(random_bytes(0, 24, 32))
