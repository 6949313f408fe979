"""The zero points and group indexes of other writers' integer weights, which are read but never written."""

from dataclasses import dataclass

import numpy as np

from moeq.formats.checkpoints.stored_matrix import StoredMatrix
from moeq.formats.fields import Field
from moeq.formats.layouts.base import ArrayType, Layout
from moeq.formats.widening import GroupIndex, ZeroPoints

ZERO_POINT = ".weight_zero_point"
G_IDX = Field(".weight_g_idx", "I32", GroupIndex())


@dataclass(frozen=True)
class RowsInWords(Layout):
    """A layout that packs each column's integers into 32-bit words, in offset binary."""

    bits: int
    slots: tuple[int, ...] = ()
    """The place in a word of each of its rows, counted from the low end. If empty, they are in order."""
    less: int = 0
    """The number that is taken from each integer. It is taken from the word as a whole, so a zero borrows."""
    name = "rows_in_words"

    @property
    def shifts(self) -> np.ndarray:
        return self.bits * np.array(self.slots or range(32 // self.bits), np.uint32)[:, None]

    @property
    def taken_from_word(self) -> np.uint32:
        return (self.less << self.shifts).sum(dtype=np.uint32)

    def output_type(self, original: ArrayType) -> ArrayType:
        rows, columns = original.shape
        return ArrayType((-(-rows // len(self.shifts)), columns), np.dtype(np.uint32))

    def apply(self, array: np.ndarray) -> np.ndarray:
        codes = np.pad(array.astype(np.int32) + 2 ** (self.bits - 1), ((0, -len(array) % len(self.shifts)), (0, 0)))
        words = (codes.reshape(-1, len(self.shifts), array.shape[1]) << self.shifts).sum(1).astype(np.uint32)
        return words - self.taken_from_word

    def undo(self, array: np.ndarray, original: ArrayType) -> np.ndarray:
        words = array + self.taken_from_word
        codes = (words[:, None] >> self.shifts & (2**self.bits - 1)).reshape(-1, array.shape[1])
        return (codes[: original.shape[0]] - 2 ** (self.bits - 1)).astype(np.int8)


def zero_point_field(matrix: StoredMatrix, bits: int) -> Field:
    """Return the field of compressed-tensors' zero points, which are packed if the matrix's codes are."""
    if matrix.tensors[ZERO_POINT].dtype == "I32":
        return Field(ZERO_POINT, "I32", ZeroPoints(), (RowsInWords(bits),))
    return Field(ZERO_POINT, "I8", ZeroPoints())
