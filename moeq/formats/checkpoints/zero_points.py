"""The zero points of compressed-tensors' asymmetric weights, which are read but never written."""

from dataclasses import dataclass

import numpy as np

from moeq.formats.checkpoints.stored_matrix import StoredMatrix
from moeq.formats.fields import Constant, Field
from moeq.formats.layouts.base import ArrayType, Layout
from moeq.formats.widening import less_zero_points

ZERO_POINT = ".weight_zero_point"


@dataclass(frozen=True)
class RowsInWords(Layout):
    """A layout that packs each column's integers into 32-bit words, in offset binary and with the first lowest."""

    bits: int
    name = "rows_in_words"

    @property
    def shifts(self) -> np.ndarray:
        return np.arange(0, 32, self.bits, dtype=np.uint32)[:, None]

    def output_type(self, original: ArrayType) -> ArrayType:
        rows, columns = original.shape
        return ArrayType((-(-rows // len(self.shifts)), columns), np.dtype(np.uint32))

    def apply(self, array: np.ndarray) -> np.ndarray:
        codes = np.pad(array.astype(np.int32) + 2 ** (self.bits - 1), ((0, -len(array) % len(self.shifts)), (0, 0)))
        return (codes.reshape(-1, len(self.shifts), array.shape[1]) << self.shifts).sum(1).astype(np.uint32)

    def undo(self, array: np.ndarray, original: ArrayType) -> np.ndarray:
        codes = (array[:, None] >> self.shifts & (2**self.bits - 1)).reshape(-1, array.shape[1])
        return (codes[: original.shape[0]] - 2 ** (self.bits - 1)).astype(np.int8)


def zero_point_field(matrix: StoredMatrix, bits: int) -> Field:
    """Return the field of a matrix's zero points, which are packed if its codes are."""
    field = Field(ZERO_POINT, "I8", Constant(0, shaped_like="scales", dtype=np.int8), fold=less_zero_points)
    if matrix.tensors[ZERO_POINT].dtype == "I32":
        return Field(ZERO_POINT, "I32", field.part, (RowsInWords(bits),), field.fold)
    return field
