"""The stored tensors of one matrix, and the codec that writes and reads them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from moeq.errors import MoeqError
from moeq.formats.dtypes import BITS, DTYPE_OF, ELEMENT_OF, TensorType
from moeq.formats.elements import FP32, ElementType
from moeq.formats.layouts.base import ArrayType, Layout, apply_chain, chain_types, undo_chain
from moeq.formats.layouts.shapes import FLAT, Transposed
from moeq.formats.layouts.values import Narrow
from moeq.formats.naming import WeightName
from moeq.formats.schemes import QuantSpec, Scheme
from moeq.formats.tensor import QuantizedTensor, part_shape

Matrix = QuantizedTensor[np.ndarray]
"""A quantized matrix whose parts are numpy arrays."""


def part_type(spec: QuantSpec, part: str, rows: int, columns: int) -> ArrayType:
    """Return the shape and dtype of one part, such as "scales", of a matrix of this size."""
    return ArrayType(part_shape(spec, part, rows, columns), np.dtype(np.uint8 if part == "codes" else np.float32))


class Derived(ABC):
    """An array that a kernel or an engine wants stored, and that follows from a matrix's own parts."""

    reads_bias = False
    """Whether the array follows from the module's bias too."""
    other_values: str | None = None
    """What it means if the stored array is not the computed one, where the weight's values then change with it."""

    @abstractmethod
    def compute(self, matrix: Matrix) -> np.ndarray:
        """Return the array for `matrix`."""

    @abstractmethod
    def array_type(self, spec: QuantSpec, rows: int, columns: int) -> ArrayType:
        """Return the shape and dtype that `compute` gives for a matrix of this size."""


@dataclass(frozen=True)
class Constant(Derived):
    """An array that is filled with one value, such as the zero points of symmetric weights."""

    value: float
    shaped_like: str
    """The part whose shape the array has: "bias" for a value per row, "global_scale" for a single one."""
    dtype: type = np.float32

    def compute(self, matrix: Matrix) -> np.ndarray:
        return np.full(part_shape(matrix.spec, self.shaped_like, *matrix.shape), self.value, self.dtype)

    def array_type(self, spec: QuantSpec, rows: int, columns: int) -> ArrayType:
        return ArrayType(part_shape(spec, self.shaped_like, rows, columns), np.dtype(self.dtype))


@dataclass(frozen=True)
class Unread(Derived):
    """A placeholder for a derived tensor that another writer gave a type of its own, and that reading skips."""

    stored: TensorType

    def compute(self, matrix: Matrix) -> np.ndarray:
        return np.zeros(*self.array_type(matrix.spec, *matrix.shape))

    def array_type(self, spec: QuantSpec, rows: int, columns: int) -> ArrayType:
        return ArrayType(self.stored.shape, np.dtype(f"u{BITS[self.stored.dtype] // 8}"))


@dataclass(frozen=True)
class Field:
    """One stored tensor of a matrix: a part of it, taken through a chain of layouts, with a safetensors dtype."""

    suffix: str
    """What follows the module's name in the tensor's name."""
    dtype: str
    part: str | Derived
    """The name of a part of the `QuantizedTensor`, or an array that is derived from its parts."""
    chain: tuple[Layout, ...] = ()
    fold: Callable[[Matrix, np.ndarray], Matrix] | None = None
    """The function by which reading takes in a derived tensor that other writers fill otherwise, as a second scale."""
    alternatives: tuple[tuple["Field", ...], ...] = ()
    """The sets of tensors that other writers store in place of this field, each known by its first tensor."""
    shared: bool = False
    """Whether the tensor is one for a whole stack of experts, and has no piece for each."""

    @property
    def needed(self) -> bool:
        """Whether reading the matrix needs this tensor."""
        return isinstance(self.part, str) or self.fold is not None or self.part.other_values is not None

    def source(self, matrix: Matrix) -> np.ndarray:
        """Return the array that goes into the chain of layouts."""
        return matrix.parts[self.part] if isinstance(self.part, str) else self.part.compute(matrix)

    def source_type(self, spec: QuantSpec, rows: int, columns: int) -> ArrayType:
        """Return the shape and dtype of the array that `source` gives for a matrix of this size."""
        if isinstance(self.part, str):
            return part_type(spec, self.part, rows, columns)
        return self.part.array_type(spec, rows, columns)

    def then(self, *layouts: Layout) -> "Field":
        """Return the field with more layouts at the end of its chain, and with the dtype that they give it."""
        dtype = self.dtype
        for layout in layouts:
            dtype = layout.label or dtype
        return replace(self, dtype=dtype, chain=(*self.chain, *layouts))

    def or_named(self, *suffixes: str) -> "Field":
        """Return the field with other suffixes under which it is read, but never written."""
        return replace(self, alternatives=tuple((replace(self, suffix=suffix),) for suffix in suffixes))

    def stored_as(self, dtype: str) -> "Field":
        """Return a field of scales or biases in the float type `dtype`. Any other field is returned as it is."""
        if dtype not in ELEMENT_OF or not self.chain or not isinstance(self.chain[0], Narrow):
            return self
        return replace(self, dtype=dtype, chain=(Narrow(ELEMENT_OF[dtype]), *self.chain[1:]))


def floats(suffix: str, part: str, element: ElementType, *layouts: Layout) -> Field:
    """Return the field of a float part, such as the scales or the bias, that is stored as `element`."""
    return Field(suffix, DTYPE_OF[element], part).then(Narrow(element), *layouts)


def scale_factor(suffix: str, shaped_like: str, *layouts: Layout) -> Field:
    """Return the field of a second scale, which multiplies the first. moeq writes ones in it."""
    return Field(suffix, "F32", Constant(1, shaped_like), (Narrow(FP32), *layouts), fold=_scaled)


def _scaled(matrix: Matrix, factor: np.ndarray) -> Matrix:
    return replace(matrix, scales=matrix.parts["scales"] * factor)


def plain_weight(element: ElementType, suffix: str = ".weight", transposed: bool = False) -> Field:
    """Return the field of an unquantized weight."""
    field = Field(suffix, DTYPE_OF[element], "codes")
    return field.then(Transposed(element.packed_bytes(1))) if transposed else field


def bias_fields(weight_name: WeightName, element: ElementType | None) -> tuple[Field, ...]:
    """Return the field of a matrix's bias, or no field if `element`, the bias's type, is None."""
    return () if element is None else (floats(weight_name.bias, "bias", element, FLAT),)


class MatrixCodec:
    """The writer and reader of the stored tensors of matrices that have one size and spec."""

    def __init__(self, fields: Sequence[Field], spec: QuantSpec, rows: int, columns: int) -> None:
        self.fields, self.spec = tuple(fields), spec
        self._chain_types = {
            field.suffix: chain_types(field.chain, field.source_type(spec, rows, columns)) for field in fields
        }
        self.types = {field.suffix: _stored_type(field.dtype, self._chain_types[field.suffix][-1]) for field in fields}
        """The dtype and shape of each stored tensor, by its suffix."""
        self.shared = {field.suffix for field in fields if field.shared}
        self.reads_bias = any(isinstance(field.part, Derived) and field.part.reads_bias for field in fields)

    def encode(self, matrix: Matrix, module: str) -> dict[str, np.ndarray]:
        """Return the bytes of each stored tensor, by its suffix. `module` names the matrix in errors."""
        stored = {}
        for field in self.fields:
            try:
                array = apply_chain(field.chain, field.source(matrix))
            except MoeqError as error:
                raise MoeqError(f"{module}{field.suffix}: {error}") from None
            assert ArrayType.of(array) == self._chain_types[field.suffix][-1], f"{module}{field.suffix} is misplanned"
            stored[field.suffix] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        return stored

    def decode(self, read: Callable[[str], np.ndarray], module: str = "") -> Matrix:
        """Return the matrix in plain order, given a function that reads a stored tensor's bytes by its suffix."""
        matrix = self.decode_parts(read)
        for field in self.fields:
            meaning = field.part.other_values if isinstance(field.part, Derived) else None
            if meaning and not np.array_equal(self.decode_field(field, read), field.source(matrix)):
                raise MoeqError(f"Tensor {module}{field.suffix} contradicts config.json: {meaning}")
        return matrix

    def decode_parts(self, read: Callable[[str], np.ndarray]) -> Matrix:
        """Return the matrix's codes and scales, without regard to any zero points or order of its groups."""
        parts = {field.part: self.decode_field(field, read) for field in self.fields if isinstance(field.part, str)}
        matrix = QuantizedTensor(self.spec, **parts)
        for field in self.fields:
            if field.fold is not None:
                matrix = field.fold(matrix, self.decode_field(field, read))
        return matrix

    def decode_field(self, field: Field, read: Callable[[str], np.ndarray]) -> np.ndarray:
        """Return one of the matrix's fields, with its layouts undone."""
        types = self._chain_types[field.suffix]
        return undo_chain(field.chain, read(field.suffix).view(types[-1].dtype).reshape(types[-1].shape), types)


def _stored_type(dtype: str, array: ArrayType) -> TensorType:
    """Return the type of the tensor that holds an array's bytes under the safetensors `dtype`."""
    if not array.shape:
        return TensorType(dtype, ())
    *leading, last = array.shape
    return TensorType(dtype, (*leading, last * array.dtype.itemsize * 8 // BITS[dtype]))


@cache
def linear_codec(fields: tuple[Field, ...], scheme: Scheme, rows: int, columns: int) -> MatrixCodec:
    """Return the codec of a linear module. Modules that are stored alike share one."""
    return MatrixCodec(fields, scheme.weights, rows, columns)


def fields_as_found(fields: Sequence[Field], module: str, tensors: Mapping[str, TensorType]) -> tuple[Field, ...]:
    """Return `fields` as another writer stored them: in its names and float types, less derived tensors it left out."""
    found = []
    for field in _present_alternatives(fields, module, tensors):
        stored = tensors.get(module + field.suffix)
        if stored is None:
            if field.needed:
                found.append(field)  # `check_stored` reports it as missing
        elif field.needed:
            found.append(field.stored_as(stored.dtype))
        elif stored.dtype == field.dtype:
            found.append(field)
        else:
            found.append(Field(field.suffix, stored.dtype, Unread(stored)))
    return tuple(found)


def _present_alternatives(fields: Sequence[Field], module: str, tensors: Mapping[str, TensorType]) -> Iterator[Field]:
    """Yield each field, or in its place the first of its alternatives that `module` has if it lacks the field."""
    for field in fields:
        present = [one for one in [(field,), *field.alternatives] if module + one[0].suffix in tensors]
        yield from present[0] if present else (field,)


def matrix_shape(codes: Field, scheme: Scheme, stored: TensorType) -> tuple[int, int]:
    """Return the outputs and inputs, (N, K), of the matrix whose `codes` are a tensor of type `stored`."""
    rows, row_bytes = stored.shape[0], stored.nbytes // stored.shape[0]
    for layout in reversed(codes.chain):
        rows, row_bytes = layout.input_shape(rows, row_bytes)
    return rows, scheme.weights.element.code_count(row_bytes)


def check_stored(expected: Mapping[str, TensorType], tensors: Mapping[str, TensorType]) -> None:
    """Refuse a checkpoint that lacks one of the `expected` tensors, or has it in another type or shape."""
    for name, wanted in expected.items():
        found = tensors.get(name)
        if found is None:
            raise MoeqError(f"Tensor {name} is missing. The checkpoint is incomplete: fetch or export it again.")
        if not same_type(found, wanted):
            raise MoeqError(
                f"Tensor {name} is {found}, but the config and the other tensors call for {wanted}. "
                "The checkpoint is damaged, or mixes files from different models: fetch or export it again."
            )


def same_type(found: TensorType | None, wanted: TensorType) -> bool:
    """Return whether a tensor is there, and is of the type `wanted`.

    Axes of length one may come and go, and so may the sign of a byte: writers differ in both.
    """
    if found is None:
        return False
    return (found.dtype, found.shape) == (wanted.dtype, wanted.shape) or _squeezed(found) == _squeezed(wanted)


def _squeezed(tensor: TensorType) -> TensorType:
    """Return a tensor's type without its axes of length one, and with U8 for I8."""
    dtype = "U8" if tensor.dtype == "I8" else tensor.dtype
    return TensorType(dtype, tuple(size for size in tensor.shape if size != 1))
