"""One matrix to its stored tensors, and back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from moeq.errors import MoeqError
from moeq.formats.dtypes import BITS, DTYPE_OF, ELEMENT_OF, TensorType
from moeq.formats.elements import FP32, ElementType
from moeq.formats.layouts.base import Layout, Like, apply_chain, trace_chain, undo_chain
from moeq.formats.layouts.values import FLAT, Narrow, Transposed
from moeq.formats.naming import WeightName
from moeq.formats.schemes import Scheme
from moeq.formats.tensor import QuantizedTensor

Matrix = QuantizedTensor[np.ndarray]


@dataclass(frozen=True)
class Field:
    """One stored tensor: a part of the matrix, taken through a chain of layouts, its bytes labelled `dtype`."""

    suffix: str
    dtype: str
    part: str | Callable[[Matrix], np.ndarray]
    """A function derives a tensor that a kernel or an engine wants, and that reading does not need."""
    chain: tuple[Layout, ...] = ()
    fold: Callable[[Matrix, np.ndarray], Matrix] | None = None
    """How reading takes in a derived tensor that other writers fill otherwise, such as a second scale."""
    alternatives: tuple[tuple["Field", ...], ...] = ()
    """What other writers store in its place. The first tensor of each tells which it is."""

    @property
    def needed(self) -> bool:
        return isinstance(self.part, str) or self.fold is not None

    def source(self, matrix: Matrix) -> np.ndarray:
        return matrix.parts[self.part] if isinstance(self.part, str) else self.part(matrix)

    def then(self, *layouts: Layout) -> "Field":
        return replace(self, chain=(*self.chain, *layouts))

    def or_named(self, *suffixes: str) -> "Field":
        return replace(self, alternatives=tuple((replace(self, suffix=suffix),) for suffix in suffixes))

    def as_found(self, dtype: str) -> "Field":
        """Writers disagree on the float type of scales and biases, so these are read in the type that they have."""
        if dtype not in ELEMENT_OF or not self.chain or not isinstance(self.chain[0], Narrow):
            return self
        return replace(self, dtype=dtype, chain=(Narrow(ELEMENT_OF[dtype]), *self.chain[1:]))


@dataclass(frozen=True)
class Unread:
    """Stands for a derived tensor that another writer gave a type of its own."""

    stored: TensorType

    def __call__(self, matrix: Matrix) -> np.ndarray:
        return np.zeros(self.stored.shape, f"u{BITS[self.stored.dtype] // 8}")


def floats(suffix: str, part: str, element: ElementType, *layouts: Layout) -> Field:
    """Scales or a bias, stored as `element`."""
    return Field(suffix, DTYPE_OF[element], part, (Narrow(element), *layouts))


def scale_factor(suffix: str, ones: Callable[[Matrix], np.ndarray], *layouts: Layout) -> Field:
    """A second scale, which multiplies the first. moeq keeps the whole scale in the first."""
    return Field(suffix, "F32", ones, (Narrow(FP32), *layouts), _scaled)


def _scaled(matrix: Matrix, factor: np.ndarray) -> Matrix:
    return replace(matrix, scales=matrix.parts["scales"] * factor)


def plain_weight(element: ElementType, suffix: str = ".weight", transposed: bool = False) -> Field:
    """Return the field of an unquantized weight."""
    field = Field(suffix, DTYPE_OF[element], "codes")
    return field.then(Transposed(element.packed_bytes(1))) if transposed else field


def bias_fields(weight_name: WeightName, element: ElementType | None) -> tuple[Field, ...]:
    return () if element is None else (floats(weight_name.bias, "bias", element, FLAT),)


def blank(scheme: Scheme, rows: int, columns: int) -> Matrix:
    """A matrix of zeros with every part that `scheme` can have."""
    spec, one = scheme.weights, np.ones((1, 1), np.float32)
    return QuantizedTensor(
        spec,
        codes=np.zeros((rows, spec.element.packed_bytes(columns)), np.uint8),
        scales=np.ones(spec.scales_shape(rows, columns), np.float32) if scheme.quantized else None,
        global_scale=one if spec.has_global_scale else None,
        input_scale=one if scheme.static else None,
        bias=np.zeros((rows, 1), np.float32),
    )


class MatrixCodec:
    """The fields of matrices of one size. Stored shapes are learnt by sending `sample` through each chain."""

    def __init__(self, fields: Sequence[Field], sample: Matrix) -> None:
        self.fields, self.spec = tuple(fields), sample.spec
        self._traces = {field.suffix: trace_chain(field.chain, field.source(sample)) for field in fields}
        self.types = {field.suffix: _stored_type(field.dtype, self._traces[field.suffix][-1]) for field in fields}

    def encode(self, matrix: Matrix, module: str) -> dict[str, np.ndarray]:
        """The bytes of each tensor, by suffix. `module` names the matrix in errors."""
        stored = {}
        for field in self.fields:
            try:
                array = apply_chain(field.chain, field.source(matrix))
            except MoeqError as error:
                raise MoeqError(f"{module}{field.suffix}: {error}") from None
            stored[field.suffix] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        return stored

    def decode(self, read: Callable[[str], np.ndarray]) -> Matrix:
        """`read` gives the bytes of the tensor with a suffix."""

        def undone(field: Field) -> np.ndarray:
            trace = self._traces[field.suffix]
            return undo_chain(field.chain, read(field.suffix).view(trace[-1].dtype).reshape(trace[-1].shape), trace)

        parts = {field.part: undone(field) for field in self.fields if isinstance(field.part, str)}
        matrix = QuantizedTensor(self.spec, **parts)
        for field in self.fields:
            if field.fold is not None:
                matrix = field.fold(matrix, undone(field))
        return matrix


def _stored_type(dtype: str, like: Like) -> TensorType:
    if not like.shape:
        return TensorType(dtype, ())
    *leading, last = like.shape
    return TensorType(dtype, (*leading, last * like.dtype.itemsize * 8 // BITS[dtype]))


@cache
def linear_codec(fields: tuple[Field, ...], scheme: Scheme, rows: int, columns: int) -> MatrixCodec:
    return MatrixCodec(fields, blank(scheme, rows, columns))


def fields_as_found(fields: Sequence[Field], module: str, tensors: Mapping[str, TensorType]) -> tuple[Field, ...]:
    """`fields` as another writer stored them: in its names and types, and without derived tensors that it left out."""

    def spelling(usual: Field) -> tuple[Field, ...]:
        return next((one for one in ((usual,), *usual.alternatives) if module + one[0].suffix in tensors), (usual,))

    found = []
    for field in (field for usual in fields for field in spelling(usual)):
        stored = tensors.get(module + field.suffix)
        if field.needed:
            found.append(field.as_found(stored.dtype) if stored else field)
        elif stored:
            found.append(field if stored.dtype == field.dtype else Field(field.suffix, stored.dtype, Unread(stored)))
    return tuple(found)


def logical_shape(codes: Field, scheme: Scheme, stored: TensorType) -> tuple[int, int]:
    """[N, K] of the matrix whose codes are `stored`, from how `codes` packs a square one."""
    side = 256
    probe = linear_codec((codes,), scheme, side, side).types[codes.suffix]
    rows, row_bytes = stored.shape[0], stored.nbytes // max(stored.shape[0], 1)
    shape = rows * side // probe.shape[0], row_bytes * side // (probe.nbytes // probe.shape[0])
    return shape[::-1] if any(isinstance(step, Transposed) for step in codes.chain) else shape


def check_stored(expected: Mapping[str, TensorType], tensors: Mapping[str, TensorType]) -> None:
    """Axes of length one may come and go, and so may the sign of a byte: writers differ in both."""
    for name, wanted in expected.items():
        found = tensors.get(name)
        if found is None:
            raise MoeqError(f"Tensor {name} is missing. The checkpoint is incomplete: fetch or export it again.")
        if (found.dtype, found.shape) != (wanted.dtype, wanted.shape) and _essence(found) != _essence(wanted):
            raise MoeqError(
                f"Tensor {name} is {found}, but the config and the other tensors call for {wanted}. "
                "The checkpoint is damaged, or mixes files from different models: fetch or export it again."
            )


def _essence(tensor: TensorType) -> tuple[str, list[int]]:
    return {"I8": "U8"}.get(tensor.dtype, tensor.dtype), [size for size in tensor.shape if size != 1]
