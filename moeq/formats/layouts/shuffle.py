"""The layout that most vendors' byte orders are: a permutation of tiles, written as a pattern of axes."""

import math
import re
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from moeq.formats.layouts.base import ArrayType, Layout, Shape
from moeq.formats.layouts.shapes import Pad
from moeq.formats.layouts.transpose import transpose
from moeq.formats.layouts.values import Recode

NIBBLE, BYTE, ELEMENT = 4, 8, 0
"""The widths in bits of what a `Shuffle` moves. ELEMENT stands for the width of the array's own dtype."""

Axes = list[str]


@dataclass(frozen=True)
class Shuffle(Layout):
    """A layout that splits the rows and the columns into axes, reorders those, and merges them again.

    `"N n16, B b16 -> N B n16 b16"` stores tiles of 16 by 16 one after another. Axes run from slowest to fastest. A
    number in a name is the axis's size, and the one axis without takes the rest. The result has the shape of the
    (padded) input, unless a comma parts its rows from its columns.
    """

    recorded_name: str
    pattern: str
    unit: int = ELEMENT
    """The width in bits of the items that the pattern counts."""
    fill: int | None = None
    """The value that pads the input to whole tiles, or None where the vendor's function does not pad."""
    then: Recode | None = None
    """A recoding that is applied last, so that padding is recoded too. It may overwrite the array that it gets."""
    label: str | None = None

    @property
    def name(self) -> str:
        return self.recorded_name

    def output_type(self, original: ArrayType) -> ArrayType:
        return ArrayType(_permutation(self, original).shape, original.dtype)

    def input_shape(self, rows: int, row_bytes: int) -> tuple[int, int]:
        source, result = _parse(self.pattern)
        if len(result) == 1:
            return rows, row_bytes
        columns = row_bytes * 8 // (self.unit or 8)
        sizes = _axis_sizes(result[0], rows) | _axis_sizes(result[1], columns)
        source_rows = math.prod(sizes[axis] for axis in source[0])
        return source_rows, rows * row_bytes // source_rows

    def apply(self, array: np.ndarray) -> np.ndarray:
        pad, bits, sizes, order, shape = _permutation(self, ArrayType.of(array))
        moved = transpose(pad.apply(array), bits, sizes, order)
        if self.then:
            moved = self.then.forward(moved)
        return moved.view(array.dtype).reshape(shape)

    def undo(self, array: np.ndarray, original: ArrayType) -> np.ndarray:
        pad, bits, sizes, order, _ = _permutation(self, original)
        if self.then:
            array = self.then.backward(array.view(np.uint8))
        moved_sizes = tuple(sizes[axis] for axis in order)
        inverse = tuple(order.index(axis) for axis in range(len(order)))
        padded = transpose(array, bits, moved_sizes, inverse)
        return pad.undo(padded.view(original.dtype).reshape(pad.padded(original.shape)), original)


class _Permutation(NamedTuple):
    """A shuffle's pattern, worked out for arrays of one type."""

    pad: Pad
    bits: int
    """The width of the items that move."""
    sizes: Shape
    """The size of each axis of the padded input."""
    order: Shape
    """The input's axes, in the order that they have in the result."""
    shape: Shape
    """The shape of the result."""


@lru_cache(maxsize=256)
def _permutation(shuffle: Shuffle, original: ArrayType) -> _Permutation:
    (row_axes, column_axes), result = _parse(shuffle.pattern)
    element_bits = 8 * original.dtype.itemsize
    bits = shuffle.unit or element_bits

    # Row axes that come before the free one, such as gate and up, are padded each on its own.
    parts = math.prod(takewhile(bool, map(_fixed_size, row_axes)))
    tile_rows, tile_columns = _tile(row_axes), max(_tile(column_axes) * bits // element_bits, 1)
    pad = Pad(tile_rows // parts, tile_columns, shuffle.fill or 0, parts)
    rows, columns = shape = pad.padded(original.shape)
    if shuffle.fill is None and shape != original.shape:
        raise ValueError(f"{shuffle.name} needs multiples of {tile_rows} by {tile_columns}, not {original.shape}")

    sizes = _axis_sizes(row_axes, rows) | _axis_sizes(column_axes, columns * element_bits // bits)
    if len(result) == 2:
        result_rows = math.prod(sizes[axis] for axis in result[0])
        shape = result_rows, rows * columns // result_rows
    order = tuple(list(sizes).index(axis) for group in result for axis in group)
    return _Permutation(pad, bits, tuple(sizes.values()), order, shape)


def _parse(pattern: str) -> tuple[list[Axes], list[Axes]]:
    """Return the axes on each side of a pattern's arrow, in the groups that commas part."""
    source, result = pattern.split("->")
    return [group.split() for group in source.split(",")], [group.split() for group in result.split(",")]


def _fixed_size(axis: str) -> int:
    """Return the number in the name of an axis, or 0 for a free axis, which has none."""
    return int(re.sub(r"\D", "", axis) or 0)


def _tile(axes: Axes) -> int:
    """Return the product of the fixed sizes among `axes`."""
    return math.prod(_fixed_size(axis) or 1 for axis in axes)


def _axis_sizes(axes: Axes, length: int) -> dict[str, int]:
    """Return the size of each of the `axes` that together hold `length` items."""
    return {axis: _fixed_size(axis) or length // _tile(axes) for axis in axes}
