"""Quantized matrices and experts in plain order: numpy arrays on the way to disk, torch tensors at run time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Generic, TypeVar

from moeq.formats.schemes import WHOLE, QuantSpec

A = TypeVar("A", bound=Any)
B = TypeVar("B", bound=Any)

ROWS, COLUMNS = -2, -1
"""The two axes of a matrix, counted from the end because leading axes stack experts."""
PROJECTIONS = ("gate", "up", "down")
"""The names of an expert's matrices."""


class Axis(Enum):
    """What one axis of a part counts: a matrix's elements, their packed bytes, its blocks, or nothing (length 1)."""

    ELEMENTS = auto()
    BYTES = auto()
    BLOCKS = auto()
    ONE = auto()


PART_AXES = {
    "codes": (Axis.ELEMENTS, Axis.BYTES),
    "scales": (Axis.BLOCKS, Axis.BLOCKS),
    "global_scale": (Axis.ONE, Axis.ONE),
    "input_scale": (Axis.ONE, Axis.ONE),
    "bias": (Axis.ELEMENTS, Axis.ONE),
}
"""The last two axes of each part of a `QuantizedTensor`. Slicing, joining and padding all follow from this table."""


def _part_length(spec: QuantSpec, part: str, axis: int, size: int) -> int | None:
    """Return a part's length for `size` rows or columns of the matrix, or None if one entry covers the whole axis."""
    match PART_AXES[part][axis]:
        case Axis.ELEMENTS:
            return size
        case Axis.BYTES:
            return spec.element.packed_bytes(size)
        case Axis.BLOCKS if spec.block[axis] != WHOLE:
            return -(-size // spec.block[axis])
    return None


def part_shape(spec: QuantSpec, part: str, rows: int, columns: int) -> tuple[int, int]:
    """Return the shape of one part, such as "scales", of a matrix of this size."""
    height, width = _part_length(spec, part, ROWS, rows), _part_length(spec, part, COLUMNS, columns)
    return 1 if height is None else height, 1 if width is None else width


@dataclass(frozen=True)
class QuantizedTensor(Generic[A]):
    """A matrix [N outputs, K inputs] whose value is code x scale x global scale. Leading axes stack experts.

    codes         uint8 [..., N, bytes of K codes], packed as the element type says
    scales        float32 [..., ceil(N / block rows), ceil(K / block columns)], each exact in the spec's scale type
    global_scale  float32 [..., 1, 1]
    input_scale   float32 [..., 1, 1], the static scale of the activations that this matrix reads
    bias          float32 [..., N, 1]
    """

    spec: QuantSpec
    codes: A
    scales: A | None = None
    global_scale: A | None = None
    input_scale: A | None = None
    bias: A | None = None

    @property
    def shape(self) -> tuple[int, int]:
        """The matrix's numbers of outputs and inputs, (N, K)."""
        rows, row_bytes = self.codes.shape[-2:]
        return rows, self.spec.element.code_count(row_bytes)

    @property
    def parts(self) -> dict[str, A]:
        """The arrays that this matrix has, by field name."""
        return {name: getattr(self, name) for name in PART_AXES if getattr(self, name) is not None}

    @property
    def shared_input_scale(self) -> A | None:
        """The largest static input scale of the stacked experts, which is the only one that engines keep."""
        return None if self.input_scale is None else self.input_scale.max()

    def parts_along(self, axis: int) -> list[str]:
        """Return the names of the parts that grow with `ROWS` or `COLUMNS`. The others cover that whole axis."""
        return [name for name in self.parts if _part_length(self.spec, name, axis, 0) is not None]

    def with_parts(self, parts: Mapping[str, A]) -> "QuantizedTensor[A]":
        """Return the matrix with some of its parts replaced."""
        return QuantizedTensor(self.spec, **{**self.parts, **parts})

    def map(self, function: Callable[[A], B]) -> "QuantizedTensor[B]":
        """Return the matrix with `function` applied to each part."""
        return QuantizedTensor(self.spec, **{name: function(part) for name, part in self.parts.items()})

    def rows(self, start: int, stop: int) -> "QuantizedTensor[A]":
        """Return a view of some rows. `start` must begin a block."""
        return self.with_parts({name: self.parts[name][..., cut, :] for name, cut in self._cuts(ROWS, start, stop)})

    def columns(self, start: int, stop: int) -> "QuantizedTensor[A]":
        """Return a view of some columns, with the whole bias. `start` must begin a block and a byte."""
        return self.with_parts({name: self.parts[name][..., cut] for name, cut in self._cuts(COLUMNS, start, stop)})

    def _cuts(self, axis: int, start: int, stop: int) -> list[tuple[str, slice]]:
        """Return each part that grows with `axis`, and its slice for that range of the matrix's rows or columns."""
        return [
            (name, slice(_part_length(self.spec, name, axis, start), _part_length(self.spec, name, axis, stop)))
            for name in self.parts_along(axis)
        ]


@dataclass(frozen=True)
class Expert(Generic[A]):
    """The matrices of one expert MLP, or of a stack of them: gate and up [..., I, H], and down [..., H, I].

    An expert without a gate applies its activation to `up`.
    """

    gate: QuantizedTensor[A] | None
    up: QuantizedTensor[A]
    down: QuantizedTensor[A]

    @classmethod
    def of(cls, projections: Mapping[str, QuantizedTensor[A]]) -> "Expert[A]":
        """Return the expert that has these matrices, by their names in `PROJECTIONS`."""
        return cls(projections.get("gate"), projections["up"], projections["down"])

    @property
    def projections(self) -> dict[str, QuantizedTensor[A]]:
        """The matrices that this expert has, by name."""
        return {name: getattr(self, name) for name in PROJECTIONS if getattr(self, name) is not None}

    def map(self, function: Callable[[A], B]) -> "Expert[B]":
        """Return the expert with `function` applied to each part of each matrix."""
        return Expert.of({name: matrix.map(function) for name, matrix in self.projections.items()})

    def channels(self, start: int, stop: int) -> "Expert[A]":
        """Return a view of some of the I intermediate channels, such as a tensor-parallel rank's share."""
        gate = None if self.gate is None else self.gate.rows(start, stop)
        return Expert(gate, self.up.rows(start, stop), self.down.columns(start, stop))


def stack(experts: Sequence[Expert[A]], stack_arrays: Callable[[list[A]], B]) -> Expert[B]:
    """Put experts on a new leading axis, with `np.stack` or `torch.stack`."""
    stacked = {}
    for name, first in experts[0].projections.items():
        matrices = [expert.projections[name] for expert in experts]
        parts = {part: stack_arrays([matrix.parts[part] for matrix in matrices]) for part in first.parts}
        stacked[name] = QuantizedTensor(first.spec, **parts)
    return Expert.of(stacked)
