"""The few kinds of step that every vendor's layouts are made of."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile

import numpy as np

from moeq.formats.layouts.base import Like
from moeq.formats.layouts.transpose import Sizes, transpose

NIBBLE, BYTE, ELEMENT = 4, 8, 0
"""What a `Shuffle` moves, in bits. An element is as wide as the array's own."""


def call(name: str, **arguments: int) -> str:
    """The recorded name of a layout that takes arguments."""
    return f"{name}({', '.join(f'{key}={int(value)}' for key, value in arguments.items())})"


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


@dataclass(frozen=True)
class Pad:
    """Extend both axes to a multiple. Each of `parts` equal runs of rows, such as gate and up, grows at its own end."""

    rows: int = 1
    columns: int = 1
    fill: int = 0
    parts: int = 1

    @property
    def name(self) -> str:
        return call("pad", rows=self.rows, columns=self.columns, fill=self.fill, parts=self.parts)

    def padded(self, shape: tuple[int, ...]) -> tuple[int, int]:
        return self.parts * round_up(shape[0] // self.parts, self.rows), round_up(shape[1], self.columns)

    def apply(self, array: np.ndarray) -> np.ndarray:
        shape = self.padded(array.shape)
        if shape == array.shape:
            return array
        rows, columns = len(array) // self.parts, array.shape[1]
        padded = np.empty((self.parts, shape[0] // self.parts, shape[1]), array.dtype)
        padded[:, :rows, :columns] = array.reshape(self.parts, rows, columns)
        padded[:, :rows, columns:] = padded[:, rows:] = self.fill
        return padded.reshape(shape)

    def undo(self, array: np.ndarray, like: Like) -> np.ndarray:
        rows, columns = like.shape
        return array.reshape(self.parts, -1, array.shape[1])[:, : rows // self.parts, :columns].reshape(like.shape)


@dataclass(frozen=True)
class Recode:
    """A function and its inverse. The inverse need only get the bytes right."""

    name: str
    forward: Callable[[np.ndarray], np.ndarray]
    backward: Callable[[np.ndarray], np.ndarray]

    def apply(self, array: np.ndarray) -> np.ndarray:
        return self.forward(array)

    def undo(self, array: np.ndarray, like: Like) -> np.ndarray:
        return self.backward(array).view(like.dtype).reshape(like.shape)


@dataclass(frozen=True)
class Shuffle:
    """Split the rows and the columns into axes, reorder those and merge them again.

    `"N n16, B b16 -> N B n16 b16"` stores tiles of 16 by 16 one after another. Axes run from slowest to fastest. A
    number in a name is the axis's size, and the one axis without takes the rest. The result has the shape of the
    (padded) input, unless a comma parts its rows from its columns.
    """

    name: str
    pattern: str
    unit: int = ELEMENT
    fill: int | None = None
    """Pads to whole tiles. None where the vendor's function does not pad."""
    then: Recode | None = None
    """Applied last, so that padding is recoded too, to a copy of the bytes that it may overwrite."""

    def apply(self, array: np.ndarray) -> np.ndarray:
        pad, bits, sizes, order, shape = _plan(self, Like(array.shape, array.dtype))
        moved = transpose(pad.apply(array), bits, sizes, order)
        return (self.then.forward(moved) if self.then else moved).view(array.dtype).reshape(shape)

    def undo(self, array: np.ndarray, like: Like) -> np.ndarray:
        pad, bits, sizes, order, _ = _plan(self, like)
        moved = self.then.backward(array.view(np.uint8)) if self.then else array
        back = transpose(moved, bits, tuple(sizes[axis] for axis in order), tuple(map(order.index, range(len(order)))))
        return pad.undo(back.view(like.dtype).reshape(pad.padded(like.shape)), like)


@lru_cache(maxsize=256)
def _plan(shuffle: Shuffle, like: Like) -> tuple[Pad, int, Sizes, Sizes, Sizes]:
    """The padding, the unit's bits, the size of each source axis, their new order and the result's shape."""
    source, result = ([group.split() for group in side.split(",")] for side in shuffle.pattern.split("->"))
    element_bits = 8 * like.dtype.itemsize
    bits = shuffle.unit or element_bits
    sizes = {axis: int(re.sub(r"\D", "", axis) or 0) for group in source for axis in group}
    height, width = (math.prod(sizes[axis] or 1 for axis in group) for group in source)
    parts = math.prod(takewhile(bool, (sizes[axis] for axis in source[0])))
    pad = Pad(height // parts, max(width * bits // element_bits, 1), shuffle.fill or 0, parts)
    rows, columns = shape = pad.padded(like.shape)
    if shuffle.fill is None and shape != like.shape:
        raise ValueError(f"{shuffle.name} needs multiples of {height} by {pad.columns}, not {like.shape}")
    for group, rest in zip(source, (rows // height, columns * element_bits // bits // width), strict=True):
        sizes |= {axis: rest for axis in group if not sizes[axis]}
    if len(result) == 2:
        new_rows = math.prod(sizes[axis] for axis in result[0])
        shape = new_rows, rows * columns // new_rows
    order = tuple(list(sizes).index(axis) for group in result for axis in group)
    return pad, bits, tuple(sizes.values()), order, shape
