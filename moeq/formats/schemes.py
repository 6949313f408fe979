"""Schemes: how weights and activations are rounded, as data."""

import math
from dataclasses import dataclass, replace
from typing import Any

from moeq.errors import look_up
from moeq.formats.elements import BF16, E2M1, E4M3, E8M0, ELEMENT_TYPES, FP16, FP32, INT4, INT8, ElementType

WHOLE = 0
"""As a block size: the whole axis."""

SMALLEST_SCALE = 2.0**-126
"""A block of zeros or denormals gets this scale: a normal number, so dividing by it is safe everywhere."""
SMALLEST_E4M3 = 2.0**-9
SMALLEST_GLOBAL_SCALE = SMALLEST_SCALE / SMALLEST_E4M3


@dataclass(frozen=True)
class QuantSpec:
    """The values that one operand can take: code x scale (x global scale). Rows are outputs, or tokens."""

    element: ElementType
    block: tuple[int, int] = (WHOLE, WHOLE)
    """Rows and columns that share a scale. Blocks at the edges may be partial."""
    scale: ElementType | None = None
    """None for plain floats."""
    has_global_scale: bool = False
    """One more FP32 scale multiplies the whole matrix."""
    static: bool = False
    """Activations only: the scale that covers the whole matrix is calibrated and stored."""

    def block_shape(self, rows: int, columns: int) -> tuple[int, int]:
        return self.block[0] or max(rows, 1), self.block[1] or max(columns, 1)

    def scales_shape(self, rows: int, columns: int) -> tuple[int, int]:
        height, width = self.block_shape(rows, columns)
        return -(-rows // height), -(-columns // width)

    @property
    def per_tensor(self) -> bool:
        return self.scale is not None and self.block == (WHOLE, WHOLE)

    @property
    def largest_scale(self) -> float:
        """The largest scale (times the global one) under which every code still decodes to a finite bf16."""
        assert self.scale is not None and self.scale.mantissa_bits is not None
        fraction, exponent = math.frexp(BF16.max / -self.element.min)
        digits = self.scale.mantissa_bits + 1
        return math.ldexp(math.floor(fraction * 2**digits), exponent - digits)

    def to_json(self) -> dict[str, Any]:
        names = {"element": self.element.name, "scale": self.scale and self.scale.name}
        return names | {"block": list(self.block), "outer": self.has_global_scale, "static": self.static}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "QuantSpec":
        rows, columns = (int(size) for size in saved["block"])
        if min(rows, columns) < 0:
            raise ValueError(f"negative block {saved['block']}")
        scale = None if saved["scale"] is None else ELEMENT_TYPES[saved["scale"]]
        return cls(ELEMENT_TYPES[saved["element"]], (rows, columns), scale, bool(saved["outer"]), bool(saved["static"]))


@dataclass(frozen=True)
class Scheme:
    """A row of `SCHEMES`, or a variant of one that keeps its name: another group size, static activations."""

    name: str
    weights: QuantSpec
    activations: QuantSpec | None = None
    """None: they stay in the model's own type."""
    down_rotation: int = 0
    """Each run of this many columns of `down` is multiplied by the orthonormal Hadamard matrix; so is its input."""

    @property
    def quantized(self) -> bool:
        return self.weights.scale is not None

    @property
    def static(self) -> bool:
        return self.activations is not None and self.activations.static

    def __str__(self) -> str:
        """The name, and how this variant differs from the table's row."""
        row, (rows, columns) = SCHEMES.get(self.name, self), self.weights.block
        blocks = f"blocks of {rows}x{columns}" if rows > 1 else f"groups of {columns}" if columns else "per row"
        differences = {
            blocks: self.weights.block != row.weights.block,
            "static activations": self.static and not row.static,
            f"down rotated by {self.down_rotation}": self.down_rotation > 0,
        }
        notes = ", ".join(note for note, differs in differences.items() if differs)
        return f"{self.name} ({notes})" if notes else self.name

    def with_group(self, size: int) -> "Scheme":
        return replace(self, weights=replace(self.weights, block=(1, size)))

    def with_static_activations(self) -> "Scheme":
        """Static means one stored scale for all tokens; under a global scale, the blocks' own stay dynamic."""
        assert self.activations is not None
        static = (
            self.activations if self.activations.has_global_scale else QuantSpec(self.activations.element, scale=FP32)
        )
        return replace(self, activations=replace(static, static=True))

    def to_json(self) -> dict[str, Any]:
        specs = {"weights": self.weights.to_json(), "activations": self.activations and self.activations.to_json()}
        return {"name": self.name, **specs, "down_rotation": self.down_rotation}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Scheme":
        activations = None if saved["activations"] is None else QuantSpec.from_json(saved["activations"])
        return cls(str(saved["name"]), QuantSpec.from_json(saved["weights"]), activations, int(saved["down_rotation"]))


FP8_PER_TENSOR = QuantSpec(E4M3, (WHOLE, WHOLE), FP32)
FP8_PER_ROW = QuantSpec(E4M3, (1, WHOLE), FP32)
INT8_PER_TOKEN = QuantSpec(INT8, (1, WHOLE), FP32)
MXFP8 = QuantSpec(E4M3, (1, 32), E8M0)
MXFP4 = QuantSpec(E2M1, (1, 32), E8M0)
NVFP4 = QuantSpec(E2M1, (1, 16), E4M3, has_global_scale=True)
# Engines hold the scales of integer weights in the model's 16-bit type, so they are rounded to it here.
INT8_PER_ROW = QuantSpec(INT8, (1, WHOLE), BF16)
INT4_PER_128 = QuantSpec(INT4, (1, 128), BF16)

SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme("fp8-tensor", FP8_PER_TENSOR, FP8_PER_TENSOR),
        Scheme("fp8-channel", FP8_PER_ROW, FP8_PER_ROW),
        Scheme("fp8-block", QuantSpec(E4M3, (128, 128), FP32), QuantSpec(E4M3, (1, 128), FP32)),
        Scheme("fp8-block-ue8m0", QuantSpec(E4M3, (128, 128), E8M0), QuantSpec(E4M3, (1, 128), E8M0)),
        Scheme("mxfp8", MXFP8, MXFP8),
        Scheme("mxfp4", MXFP4),
        Scheme("mxfp4-a8", MXFP4, FP8_PER_ROW),
        Scheme("mxfp4-a4", MXFP4, MXFP4),
        Scheme("nvfp4-a16", NVFP4),
        Scheme("nvfp4", NVFP4, replace(NVFP4, static=True)),
        Scheme("w8a8", INT8_PER_ROW, INT8_PER_TOKEN),
        Scheme("w8a16", INT8_PER_ROW),
        Scheme("w4a8", INT4_PER_128, INT8_PER_TOKEN),
        Scheme("w4a8-fp8", INT4_PER_128, FP8_PER_ROW),
        Scheme("w4a16", INT4_PER_128),
        Scheme("bf16", QuantSpec(BF16)),
    )
}
ALIASES = {"fp8": "fp8-channel"}

PLAIN = {element: Scheme(element.name, QuantSpec(element)) for element in (BF16, FP16, FP32)}
"""What unquantized experts are read as."""


def scheme_named(name: str) -> Scheme:
    return look_up("scheme", name, SCHEMES, ALIASES)


def identify(weights: QuantSpec, activations: QuantSpec | None) -> Scheme:
    """The scheme that a config describes by its grids. Configs do not say that integer scales are bf16."""
    if weights.element.is_integer:
        weights = replace(weights, scale=BF16)

    def likeness(scheme: Scheme) -> tuple[bool, ...]:
        ours, inputs = scheme.weights, scheme.activations
        return (
            (ours.element.bits, ours.element.is_integer) == (weights.element.bits, weights.element.is_integer),
            ours.has_global_scale == weights.has_global_scale,
            ours.element != E4M3 or [min(size, 2) for size in ours.block] == [min(size, 2) for size in weights.block],
            (inputs and inputs.element) == (activations and activations.element),
            ours.scale == weights.scale,
        )

    return Scheme(max(SCHEMES.values(), key=likeness).name, weights, activations)
