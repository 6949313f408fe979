"""One stored matrix, seen as a linear module however its tensors are named, stacked and transposed."""

from collections import ChainMap
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from moeq.formats.checkpoints.metadata import CheckpointMetadata
from moeq.formats.dtypes import BITS, TensorType
from moeq.formats.fields import Field, Unread, fields_as_found, linear_codec, matrix_shape, same_type
from moeq.formats.layouts.shapes import SwapAxes, Transposed
from moeq.formats.naming import WeightName
from moeq.formats.schemes import Scheme

LINEAR = WeightName("{e}", ())
"""The arrangement of a module outside the experts, which has tensors of its own."""
NOT_OF_THE_WEIGHT = (".bias", ".k_", ".v_", ".q_", ".output_")
"""The starts of the suffixes that say nothing of a module's weight: its bias, and the scales of a KV cache."""


@dataclass(frozen=True)
class StoredMatrix:
    """The tensors of a linear module, or of one expert's matrix.

    Formats know only linear modules. So one expert's piece of `gate_up_proj_scale` [E, 1, N] is shown to them as
    `gate_up_proj.weight_scale` [N, 1], and `as_stored` takes the fields that they give back to the real tensors.
    """

    checkpoint: CheckpointMetadata
    module: str
    weight_name: WeightName = LINEAR
    count: int = 1
    """The number of experts that share the tensors, unless each has its own."""

    @cached_property
    def stored(self) -> dict[str, TensorType]:
        """The module's tensors by their real suffixes."""
        return self.checkpoint.tensors_of(self.module, is_parameter=not self.weight_name.weight)

    @cached_property
    def _real_suffixes(self) -> dict[str, str]:
        """The real suffix of each tensor, both by itself and by what it would be in a linear module."""
        return {_linear_suffix(suffix): suffix for suffix in self.stored} | {suffix: suffix for suffix in self.stored}

    @cached_property
    def tensors(self) -> dict[str, TensorType]:
        """One expert's piece of each tensor, with its outputs first, by a linear module's suffixes."""
        return {suffix: self._piece(self.stored[real]) for suffix, real in self._real_suffixes.items()}

    @cached_property
    def metadata(self) -> CheckpointMetadata:
        """The checkpoint's metadata, as it would be if this matrix were a linear module."""
        own = {self.module + suffix: tensor for suffix, tensor in self.tensors.items()}
        return CheckpointMetadata(self.checkpoint.documents, ChainMap(own, self.checkpoint.tensors))  # type: ignore[arg-type]

    def as_stored(self, field: Field) -> Field:
        """Return a linear module's field under its real suffix, and with this matrix's order of axes."""
        if field.suffix not in self.tensors:
            usual = {".weight": self.weight_name.weight, ".bias": self.weight_name.bias}
            return replace(field, suffix=usual.get(field.suffix, field.suffix))
        shape, suffix = self.tensors[field.suffix].shape, self._real_suffixes[field.suffix]
        if self.weight_name.transposed and field.part == "codes":
            field = field.then(Transposed(BITS[field.dtype] // 8))
        elif self.weight_name.transposed and len(shape) == 2 and min(shape) > 1:
            field = field.then(SwapAxes())
        return replace(field, suffix=suffix, shared=self._is_shared(self.stored[suffix]))

    def unexplained(self, fields: Iterable[Field]) -> set[str]:
        """Return the suffixes of the tensors that may bear on the weight's values, and are none of `fields`."""
        known = {self._real_suffixes.get(field.suffix) for field in fields}
        return {one for one in self.stored.keys() - known if not _linear_suffix(one).startswith(NOT_OF_THE_WEIGHT)}

    def _is_shared(self, tensor: TensorType) -> bool:
        """Return whether a tensor is one for the whole stack, with no piece for each expert."""
        return not self.weight_name.per_expert and (not tensor.shape or tensor.shape[0] % self.count != 0)

    def _piece(self, tensor: TensorType) -> TensorType:
        shape = tensor.shape
        if not self.weight_name.per_expert and not self._is_shared(tensor):
            shape = shape[1:] if self.weight_name.stacked else (shape[0] // self.count, *shape[1:])
        return TensorType(tensor.dtype, shape[::-1] if self.weight_name.transposed else shape)


def _linear_suffix(suffix: str) -> str:
    """Return a linear module's suffix for that of a bare parameter: `_scale_inv` gives `.weight_scale_inv`."""
    if suffix.startswith("."):
        return suffix
    if suffix.startswith(("_weight", "_input_", "_activation_", "_bias")):
        return f".{suffix[1:]}"
    return f".weight{suffix}"


@dataclass(frozen=True)
class Reading:
    """One account of a stored matrix: its scheme, and its tensors as a linear module's fields."""

    matrix: StoredMatrix
    scheme: Scheme
    fields: tuple[Field, ...]
    """The fields, with the codes first and without the bias."""
    widens: bool = False
    """Whether the matrix must be read as float32, since neither a format nor a kernel takes its codes as they are."""

    @classmethod
    def of(cls, matrix: StoredMatrix, scheme: Scheme, fields: Iterable[Field]) -> "Reading":
        """Return the reading with `fields` in the names and float types in which `matrix` has them."""
        return cls(matrix, scheme, fields_as_found(tuple(fields), "", matrix.tensors))

    def applied_to(self, other: StoredMatrix) -> "Reading":
        """Return this account for another matrix, whose derived tensors are taken as they come."""
        fields = [field for field in self.fields if field.needed]
        for field in self.fields:
            if not field.needed and (stored := other.tensors.get(field.suffix)):
                fields.append(Field(field.suffix, stored.dtype, Unread(stored)))
        return replace(self, matrix=other, fields=tuple(fields))

    @cached_property
    def shape(self) -> tuple[int, int] | None:
        """The outputs and inputs, (N, K), as the codes show them, or None if these are no matrix."""
        codes = self.matrix.tensors.get(self.fields[0].suffix)
        if codes is None or len(codes.shape) < 2 or not codes.nbytes:
            return None
        return matrix_shape(self.fields[0], self.scheme, codes)

    @cached_property
    def fits(self) -> bool:
        """Whether each field is there, with the type and shape that the codes call for."""
        if self.shape is None:
            return False
        wanted = linear_codec(self.fields, self.scheme, *self.shape).types
        return all(same_type(self.matrix.tensors.get(suffix), one) for suffix, one in wanted.items())

    @property
    def is_complete(self) -> bool:
        """Whether the reading fits, and leaves no tensor over that might change the weight's values."""
        return self.fits and not self.matrix.unexplained(self.fields)
