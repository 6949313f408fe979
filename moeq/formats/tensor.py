"""The one logical form of quantized weights: numpy arrays on the way to disk, torch tensors at run time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from moeq.formats.schemes import WHOLE, QuantSpec

A = TypeVar("A", bound=Any)
B = TypeVar("B", bound=Any)

PARTS = ("codes", "scales", "global_scale", "input_scale", "bias")
PROJECTIONS = ("gate", "up", "down")


@dataclass(frozen=True)
class QuantizedTensor(Generic[A]):
    """A matrix [N outputs, K inputs] whose value is code x scale x outer. Leading axes stack experts.

    codes        uint8 [..., N, K * bits / 8]. Even k is the low nibble, integers are two's complement,
                 and plain floats are their little-endian bytes.
    scales       float32 [..., ceil(N / block rows), ceil(K / block columns)], each exact in the grid's scale type
    outer        float32 [..., 1, 1]
    input_scale  float32 [..., 1, 1], the static scale of the activations that this matrix reads
    bias         float32 [..., N, 1]
    """

    spec: QuantSpec
    codes: A
    scales: A | None = None
    global_scale: A | None = None
    input_scale: A | None = None
    bias: A | None = None

    @property
    def shape(self) -> tuple[int, int]:
        rows, width = self.codes.shape[-2:]
        return rows, width * 8 // self.spec.element.bits

    @property
    def parts(self) -> dict[str, A]:
        return {name: part for name in PARTS if (part := getattr(self, name)) is not None}

    def map(self, function: Callable[[A], B]) -> "QuantizedTensor[B]":
        return QuantizedTensor(self.spec, **{name: function(part) for name, part in self.parts.items()})

    def rows(self, start: int, stop: int) -> "QuantizedTensor[A]":
        """`start` must begin a block."""
        bias = None if self.bias is None else self.bias[..., start:stop, :]
        scales = None if self.scales is None else self.scales[..., _blocks(start, stop, self.spec.block[0]), :]
        return replace(self, codes=self.codes[..., start:stop, :], scales=scales, bias=bias)

    def columns(self, start: int, stop: int) -> "QuantizedTensor[A]":
        """`start` must begin a block and a byte. The bias stays whole."""
        bits = self.spec.element.bits
        scales = None if self.scales is None else self.scales[..., _blocks(start, stop, self.spec.block[1])]
        return replace(self, codes=self.codes[..., start * bits // 8 : stop * bits // 8], scales=scales)


def _blocks(start: int, stop: int, size: int) -> slice:
    return slice(None) if size == WHOLE else slice(-(-start // size), -(-stop // size))


@dataclass(frozen=True)
class Expert(Generic[A]):
    """gate and up [..., I, H], down [..., H, I]. An expert without a gate applies its activation to `up`."""

    gate: QuantizedTensor[A] | None
    up: QuantizedTensor[A]
    down: QuantizedTensor[A]

    @classmethod
    def of(cls, projections: Mapping[str, QuantizedTensor[A]]) -> "Expert[A]":
        return cls(projections.get("gate"), projections["up"], projections["down"])

    @property
    def projections(self) -> dict[str, QuantizedTensor[A]]:
        return {name: matrix for name in PROJECTIONS if (matrix := getattr(self, name)) is not None}

    def map(self, function: Callable[[A], B]) -> "Expert[B]":
        return Expert.of({name: matrix.map(function) for name, matrix in self.projections.items()})

    def channels(self, start: int, stop: int) -> "Expert[A]":
        """A tensor-parallel share: these of the I intermediate channels."""
        gate = self.gate and self.gate.rows(start, stop)
        return Expert(gate, self.up.rows(start, stop), self.down.columns(start, stop))


def stack(experts: Sequence[Expert[A]], stack_arrays: Callable[[list[A]], B]) -> Expert[B]:
    """Put experts on a new leading axis, with `np.stack` or `torch.stack`."""
    stacked = {}
    for name, first in experts[0].projections.items():
        matrices = [expert.projections[name] for expert in experts]
        parts = {part: stack_arrays([matrix.parts[part] for matrix in matrices]) for part in first.parts}
        stacked[name] = QuantizedTensor(first.spec, **parts)
    return Expert.of(stacked)
