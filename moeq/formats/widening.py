"""Reading as float32 what no one scheme describes: a layer whose experts differ, or codes that no kernel takes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from moeq.errors import MoeqError
from moeq.formats.codec import ExpertCodec, Read
from moeq.formats.elements import FP32
from moeq.formats.fields import Matrix, MatrixCodec
from moeq.formats.layouts.values import to_float32
from moeq.formats.naming import WeightName
from moeq.formats.schemes import QuantSpec, Scheme
from moeq.formats.tensor import QuantizedTensor

WIDENED = Scheme("read as fp32", QuantSpec(FP32))
"""The scheme of all that the codecs here read, whatever its stored types are."""


def widened(matrix: Matrix) -> Matrix:
    """Return a matrix with its values as float32, and with its bias. `casts.dequantize` is its twin in torch."""
    element, (rows, columns) = matrix.spec.element, matrix.shape
    if element.values:
        codes = element.unpack(matrix.codes, np.stack) if element.is_packed else matrix.codes
        values = np.array(element.values, np.float32).take(codes)
    else:
        values = to_float32(matrix.codes.view(f"u{element.packed_bytes(1)}"), element)
    if matrix.scales is not None:
        height, width = matrix.spec.block_shape(rows, columns)
        steps = matrix.scales if matrix.global_scale is None else matrix.scales * matrix.global_scale
        values *= steps.repeat(height, axis=0)[:rows].repeat(width, axis=1)[:, :columns]
    return QuantizedTensor(WIDENED.weights, np.ascontiguousarray(values).view(np.uint8), bias=matrix.bias)


class WideningCodec(MatrixCodec):
    """The reader of a matrix that gives float32 values in place of the stored codes and scales."""

    def decode(self, read: Callable[[str], np.ndarray]) -> Matrix:
        return widened(super().decode(read))

    def encode(self, matrix: Matrix, module: str) -> dict[str, np.ndarray]:
        raise MoeqError(f"{module} is stored in a way that moeq reads, but does not write.")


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
