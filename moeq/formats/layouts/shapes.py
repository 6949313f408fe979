"""Layouts that change the shape of an array and leave its values alone."""

import math
from dataclasses import dataclass

import numpy as np

from moeq.formats.layouts.base import ArrayType, Layout, Shape, with_arguments
from moeq.formats.layouts.transpose import transpose


def round_up(size: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `size`."""
    return -(-size // multiple) * multiple


@dataclass(frozen=True)
class Pad(Layout):
    """A layout that extends the rows and the columns to multiples, with the value `fill`."""

    rows: int = 1
    columns: int = 1
    fill: int = 0
    parts: int = 1
    """The number of equal runs of rows, such as gate and up, that each grow at their own end."""

    @property
    def name(self) -> str:
        return with_arguments("pad", rows=self.rows, columns=self.columns, fill=self.fill, parts=self.parts)

    def padded(self, shape: Shape) -> tuple[int, int]:
        """Return the shape that an array of `shape` is extended to."""
        rows, columns = shape
        return self.parts * round_up(rows // self.parts, self.rows), round_up(columns, self.columns)

    def output_type(self, original: ArrayType) -> ArrayType:
        return ArrayType(self.padded(original.shape), original.dtype)

    def apply(self, array: np.ndarray) -> np.ndarray:
        shape = self.padded(array.shape)
        if shape == array.shape:
            return array
        rows, columns = len(array) // self.parts, array.shape[1]
        padded = np.empty((self.parts, shape[0] // self.parts, shape[1]), array.dtype)
        padded[:, :rows, :columns] = array.reshape(self.parts, rows, columns)
        padded[:, :rows, columns:] = self.fill
        padded[:, rows:] = self.fill
        return padded.reshape(shape)

    def undo(self, array: np.ndarray, original: ArrayType) -> np.ndarray:
        rows, columns = original.shape
        parts = array.reshape(self.parts, -1, array.shape[1])
        return parts[:, : rows // self.parts, :columns].reshape(original.shape)


@dataclass(frozen=True)
class Reshape(Layout):
    """A layout that gives an array a new shape, in which one size may be -1 as in numpy."""

    shape: Shape

    @property
    def name(self) -> str:
        return f"reshape({','.join(map(str, self.shape))})"

    def output_type(self, original: ArrayType) -> ArrayType:
        size = math.prod(original.shape)
        rest = size // abs(math.prod(self.shape))
        shape = tuple(rest if length == -1 else length for length in self.shape)
        if math.prod(shape) != size:
            raise ValueError(f"{self.name} does not fit the shape {original.shape}")
        return ArrayType(shape, original.dtype)

    def apply(self, array: np.ndarray) -> np.ndarray:
        return array.reshape(self.shape)

    def undo(self, array: np.ndarray, original: ArrayType) -> np.ndarray:
        return array.reshape(original.shape)


FLAT = Reshape((-1,))
SCALAR = Reshape(())


@dataclass(frozen=True)
class RepeatRows(Layout):
    """A layout that repeats each row, so that the scale of a block becomes a scale for each of its rows."""

    times: int

    @property
    def name(self) -> str:
        return f"repeat_rows({self.times})"

    def output_type(self, original: ArrayType) -> ArrayType:
        rows, columns = original.shape
        return ArrayType((rows * self.times, columns), original.dtype)

    def apply(self, array: np.ndarray) -> np.ndarray:
        return array.repeat(self.times, axis=0)

    def undo(self, array: np.ndarray, original: ArrayType) -> np.ndarray:
        return array[:: self.times]


@dataclass(frozen=True)
class SwapAxes(Layout):
    """A layout that transposes a small array, such as the scales of a matrix that is stored as [K, N]."""

    name = "swap_axes"

    def output_type(self, original: ArrayType) -> ArrayType:
        return ArrayType(original.shape[::-1], original.dtype)

    def apply(self, array: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(array.T)

    def undo(self, array: np.ndarray, original: ArrayType) -> np.ndarray:
        return self.apply(array)


@dataclass(frozen=True)
class Transposed(Layout):
    """A layout that turns the bytes of an [N, K] matrix into those of [K, N]. Elements are `itemsize` bytes wide."""

    itemsize: int
    name = "transposed"

    def input_shape(self, rows: int, row_bytes: int) -> tuple[int, int]:
        return row_bytes // self.itemsize, rows * self.itemsize

    def output_type(self, original: ArrayType) -> ArrayType:
        return ArrayType(self.input_shape(*original.shape), original.dtype)  # a transposition is its own inverse

    def apply(self, array: np.ndarray) -> np.ndarray:
        columns = array.shape[1] // self.itemsize
        return transpose(array, 8 * self.itemsize, (len(array), columns), (1, 0)).reshape(columns, -1)

    def undo(self, array: np.ndarray, original: ArrayType) -> np.ndarray:
        return self.apply(array)
