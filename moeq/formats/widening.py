"""Reading as float32 what no one scheme describes: a layer whose experts differ, or codes that no kernel takes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from moeq.errors import MoeqError
from moeq.formats.codec import ExpertCodec, Read
from moeq.formats.elements import FP32
from moeq.formats.fields import Derived, Field, Matrix, MatrixCodec
from moeq.formats.layouts.base import ArrayType
from moeq.formats.layouts.shapes import SwapAxes
from moeq.formats.layouts.values import to_float32
from moeq.formats.naming import WeightName
from moeq.formats.schemes import QuantSpec, Scheme
from moeq.formats.tensor import QuantizedTensor

WIDENED = Scheme("read as fp32", QuantSpec(FP32))
"""The scheme of all that the codecs here read, whatever its stored types are."""
PIECE_VALUES = 1 << 22
"""About the most values of a linear module that are widened at once."""
ROWS_IN_A_WORD = 8
"""The most rows whose zero points are packed together."""


@dataclass(frozen=True)
class ZeroPoints(Derived):
    """The code that stands for zero under each scale, which is 0 in symmetric weights."""

    other_values = (
        "the weights are not symmetric. Set `sym` to false, or for AWQ `zero_point` to true, and `moeq quantize` reads "
        "them as they are stored."
    )

    def compute(self, matrix: Matrix) -> np.ndarray:
        return np.zeros(*self.array_type(matrix.spec, *matrix.shape))

    def array_type(self, spec: QuantSpec, rows: int, columns: int) -> ArrayType:
        return ArrayType(spec.scales_shape(rows, columns), np.dtype(np.int8))


@dataclass(frozen=True)
class GroupIndex(Derived):
    """GPTQ's `g_idx`: the group that each input belongs to. Groups are runs of inputs unless they were reordered."""

    other_values = (
        "the groups are out of order. Set `desc_act` to true and `static_groups` to false, and `moeq quantize` reads "
        "them as they are stored."
    )

    def compute(self, matrix: Matrix) -> np.ndarray:
        return np.arange(matrix.shape[1], dtype=np.int32) // matrix.spec.block_shape(*matrix.shape)[1]

    def array_type(self, spec: QuantSpec, rows: int, columns: int) -> ArrayType:
        return ArrayType((columns,), np.dtype(np.int32))


def widened(matrix: Matrix, zero_points: np.ndarray | None = None, groups: np.ndarray | None = None) -> Matrix:
    """Return a matrix with its values as float32, and with its bias. `casts.dequantize` is its twin in torch.

    An asymmetric matrix has a zero point for each scale. `groups` is its `GroupIndex`, if that is out of order.
    """
    element = matrix.spec.element
    if element.values:
        codes = element.unpack(matrix.codes, np.stack) if element.is_packed else matrix.codes
        values = np.array(element.values, np.float32).take(codes)
    else:
        values = to_float32(matrix.codes.view(f"u{element.packed_bytes(1)}"), element)
    if zero_points is not None:
        values -= _spread(zero_points, matrix, groups)
    if matrix.scales is not None:
        steps = matrix.scales if matrix.global_scale is None else matrix.scales * matrix.global_scale
        values *= _spread(steps, matrix, groups)
    return QuantizedTensor(WIDENED.weights, np.ascontiguousarray(values).view(np.uint8), bias=matrix.bias)


def _spread(of_blocks: np.ndarray, matrix: Matrix, groups: np.ndarray | None) -> np.ndarray:
    """Return an array with an entry for each block of `matrix` as one with an entry for each value."""
    (rows, columns), (height, width) = matrix.shape, matrix.spec.block_shape(*matrix.shape)
    of_rows = of_blocks.repeat(height, axis=0)[:rows]
    return of_rows.repeat(width, axis=1)[:, :columns] if groups is None else of_rows.take(groups, axis=1)


class WideningCodec(MatrixCodec):
    """The reader of a matrix that gives float32 values in place of the stored codes and scales."""

    def __init__(self, fields: Sequence[Field], spec: QuantSpec, rows: int, columns: int) -> None:
        super().__init__(fields, spec, rows, columns)
        self.rows, self.columns = rows, columns

    @property
    def pieces(self) -> list[range]:
        """The runs of rows in which a linear module is read, since a table may be larger than memory."""
        if any(SwapAxes() in field.chain for field in self.fields):  # no run of bytes holds a run of rows
            return [range(self.rows)]
        unit = math.lcm(self.spec.block[0] or 1, ROWS_IN_A_WORD)
        step = unit * max(PIECE_VALUES // (unit * self.columns), 1)
        return [range(start, min(start + step, self.rows)) for start in range(0, self.rows, step)]

    def piece_ranges(self, piece: range) -> dict[str, tuple[int, int]]:
        """Return the offset and length of one of `pieces` in each stored tensor, by the tensor's suffix."""
        own, to_its_end = self._of_rows(len(piece)).types, self._of_rows(piece.stop).types
        return {suffix: (to_its_end[suffix].nbytes - one.nbytes, one.nbytes) for suffix, one in own.items()}

    def decode_piece(self, piece: range, read: Read, module: str) -> Matrix:
        """Return the rows in one of `pieces` of the linear `module`."""
        ranges = self.piece_ranges(piece)
        return self._of_rows(len(piece)).decode(lambda suffix: read(module + suffix, *ranges[suffix]), module)

    def _of_rows(self, rows: int) -> "WideningCodec":
        return WideningCodec(self.fields, self.spec, rows, self.columns)

    def decode(self, read: Callable[[str], np.ndarray], module: str = "") -> Matrix:
        matrix, zero_points, groups = self.decode_parts(read), None, None
        for field in self.fields:
            if field.part == ZeroPoints():
                zero_points = self.decode_field(field, read)
            elif field.part == GroupIndex():
                groups = _checked_groups(self.decode_field(field, read), matrix, module + field.suffix)
        return widened(matrix, zero_points, groups)

    def encode(self, matrix: Matrix, module: str) -> dict[str, np.ndarray]:
        raise MoeqError(f"{module} is stored in a way that moeq reads, but does not write.")


def _checked_groups(groups: np.ndarray, matrix: Matrix, name: str) -> np.ndarray | None:
    """Return the group index in the tensor `name`, or None for the -1s with which compressed-tensors means none."""
    if (groups == -1).all():
        return None
    count = matrix.spec.scales_shape(*matrix.shape)[1]
    if groups.min() < 0 or groups.max() >= count:
        raise MoeqError(f"Tensor {name} names groups that are not among its {count}. Fetch the checkpoint again.")
    return groups


@dataclass(frozen=True)
class WideningExpertCodec(ExpertCodec):
    """The reader of an MoE layer in which each matrix may be stored in a way of its own."""

    codecs: tuple[tuple[WideningCodec, ...], ...] = ()
    """For each of `weight_names`, the codec of each expert's matrix. A stack has only one."""

    @cached_property
    def matrices(self) -> dict[WeightName, MatrixCodec]:
        return {weight_name: self.matrix(weight_name, 0) for weight_name in self.weight_names}

    def matrix(self, weight_name: WeightName, index: int) -> MatrixCodec:
        return self.codecs[self.weight_names.index(weight_name)][index if weight_name.per_expert else 0]

    def largest_input_scales(self, prefix: str, read: Read) -> dict[str, float]:
        return {}
