"""Quantization schemes as data: the spec of one operand, the scheme of a layer, and the table of presets."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from moeq.errors import MoeqError, look_up
from moeq.formats.elements import BF16, E2M1, E4M3, E8M0, ELEMENT_TYPES, FP16, FP32, INT4, INT8, ElementType
from moeq.json_types import Json

WHOLE = 0
"""The block size that stands for a whole axis."""

PLAIN_FLOATS = (BF16, FP16, FP32)
"""The element types that are used without a scale."""
SMALLEST_SCALE = 2.0**-126
"""The scale of a block of zeros or denormals. It is a normal number, so dividing by it is safe everywhere."""
SMALLEST_E4M3 = 2.0**-9
"""The smallest block scale under a global scale, which is the smallest positive E4M3 value."""
SMALLEST_GLOBAL_SCALE = SMALLEST_SCALE / SMALLEST_E4M3
"""The smallest global scale, whose product with any block scale is still a normal number."""
E8M0_CARRY = 1 << 21
"""A quarter in a float32's mantissa, which is added to a block's absmax before its E8M0 exponent is taken.

It carries into the exponent from a mantissa of 1.75 up, so the scaled absmax stays under 7 for E2M1 and 448 for E4M3.
"""


class InvalidScheme(MoeqError, ValueError):
    """The error for a spec or a scheme whose fields contradict one another.

    It is also a ValueError, so that the reader of a config reports it under that file's name.
    """


@dataclass(frozen=True)
class QuantSpec:
    """How one operand is quantized: each value is code x scale (x global scale). Rows are outputs, or tokens."""

    element: ElementType
    block: tuple[int, int] = (WHOLE, WHOLE)
    """The numbers of rows and columns that share a scale. Blocks at the edges may be partial."""
    scale: ElementType | None = None
    """The element type of the scales, or None for unquantized floats."""
    has_global_scale: bool = False
    """Whether one more FP32 scale multiplies the whole matrix, as in NVFP4."""
    static: bool = False
    """Whether the activation scale that covers the whole matrix is calibrated and stored, not computed at run time."""

    def __post_init__(self) -> None:
        if len(self.block) != 2 or min(self.block) < 0:
            raise InvalidScheme(f"A block is two sizes from 0 (the whole axis) up, not {list(self.block)}.")
        if self.scale is None:
            if self.element not in PLAIN_FLOATS:
                raise InvalidScheme(f"{self.element} codes need a scale.")
            if self.block != (WHOLE, WHOLE) or self.has_global_scale or self.static:
                raise InvalidScheme(f"Unquantized {self.element} has no blocks, and no global or static scale.")
        elif self.element.bits > 8 or self.element.min >= 0:
            raise InvalidScheme(f"Scaled codes are signed and at most 8 bits wide, which {self.element} is not.")
        elif self.scale.is_integer or self.scale.is_packed:
            raise InvalidScheme(f"Scales are floats of whole bytes, which {self.scale} is not.")
        elif self.scale == E4M3 and not self.has_global_scale:
            raise InvalidScheme(f"{self.scale} scales have too small a range without a global scale.")

    @property
    def granularity(self) -> Literal["tensor", "row", "group", "block"]:
        """What shares a scale: the whole tensor, a row (a channel or a token), a group in a row, or a 2-D block."""
        rows, columns = self.block
        if rows == 1:
            return "row" if columns == WHOLE else "group"
        return "tensor" if self.block == (WHOLE, WHOLE) else "block"

    @property
    def per_tensor(self) -> bool:
        """Whether the operand is quantized, with a single scale."""
        return self.scale is not None and self.granularity == "tensor"

    def block_shape(self, rows: int, columns: int) -> tuple[int, int]:
        """Return the rows and columns of one block in a matrix of this size, with `WHOLE` filled in."""
        return self.block[0] or max(rows, 1), self.block[1] or max(columns, 1)

    def scales_shape(self, rows: int, columns: int) -> tuple[int, int]:
        """Return the shape of the block scales of a matrix of this size."""
        height, width = self.block_shape(rows, columns)
        return -(-rows // height), -(-columns // width)

    def stored_bits(self, rows: int, columns: int) -> int:
        """Return the bits that the codes and block scales of a matrix of this size take, without any padding."""
        bits = rows * columns * self.element.bits
        if self.scale is not None:
            bits += math.prod(self.scales_shape(rows, columns)) * self.scale.bits
        return bits

    @property
    def bits_per_weight(self) -> float:
        """The bits of a code and its share of a scale, in a matrix so large that a row's scale does not count."""
        side = 2**64
        return self.stored_bits(side, side) / side**2

    @property
    def largest_scale(self) -> float:
        """The largest scale (times the global one) under which every code still decodes to a finite bf16."""
        assert self.scale is not None and self.scale.mantissa_bits is not None
        fraction, exponent = math.frexp(BF16.max / -self.element.min)
        digits = self.scale.mantissa_bits + 1
        return math.ldexp(math.floor(fraction * 2**digits), exponent - digits)

    def to_json(self) -> Json:
        """Return the spec as a kernel-ready checkpoint's config records it."""
        return {
            "element": self.element.name,
            "scale": None if self.scale is None else self.scale.name,
            "block": list(self.block),
            "outer": self.has_global_scale,  # the key of format version 1
            "static": self.static,
        }

    @classmethod
    def from_json(cls, saved: Json) -> "QuantSpec":
        """Return the spec that `to_json` recorded."""
        rows, columns = (int(size) for size in saved["block"])
        scale = None if saved["scale"] is None else ELEMENT_TYPES[saved["scale"]]
        return cls(ELEMENT_TYPES[saved["element"]], (rows, columns), scale, bool(saved["outer"]), bool(saved["static"]))


@dataclass(frozen=True)
class Scheme:
    """How a layer's weights and activations are quantized: a preset of `SCHEMES`, or a variant of one.

    A variant, such as one with another group size or static activations, keeps its preset's name.
    """

    name: str
    """The name that people see. To look a scheme up in a table of kernels, use `preset`."""
    weights: QuantSpec
    activations: QuantSpec | None = None
    """The spec of the activations, or None if they stay in the model's own type."""
    down_rotation: int = 0
    """The size of the Hadamard matrix that multiplies each run of columns of `down` and of its input, or 0 for none."""
    expert_input_scales: bool = False
    """Whether each expert rounds its inputs by its own static scales, if it has any, and not by the layer's largest."""

    def __post_init__(self) -> None:
        if self.weights.static:
            raise InvalidScheme(f"The weights of {self.name} are marked static, which only activations can be.")
        if self.activations is not None and (self.activations.scale is None or not self.quantized):
            raise InvalidScheme(f"{self.name} gives its activations a spec, so they and its weights need scales.")
        if self.down_rotation < 0 or self.down_rotation.bit_count() > 1:
            raise InvalidScheme(f"A Hadamard rotation's size is a power of two, not {self.down_rotation}.")

    def __str__(self) -> str:
        """Return the name, followed by how this variant differs from the row of that name."""
        row, notes = SCHEMES.get(self.name, self), []
        if self.weights.block != row.weights.block:
            notes.append(_block_text(*self.weights.block))
        if self.weights.scale != row.weights.scale:
            notes.append(f"{self.weights.scale} scales")
        if self.static and not row.static:
            notes.append("static activations")
        if self.expert_input_scales:
            notes.append("input scales per expert")
        if self.down_rotation:
            notes.append(f"down rotated by {self.down_rotation}")
        return f"{self.name} ({', '.join(notes)})" if notes else self.name

    @property
    def quantized(self) -> bool:
        return self.weights.scale is not None

    @property
    def static(self) -> bool:
        """Whether the activations have a static (calibrated and stored) scale."""
        return self.activations is not None and self.activations.static

    @property
    def preset(self) -> str | None:
        """The name of the row of `SCHEMES` whose types of codes and scales these weights have, or None.

        FP8 in groups with FP32 scales is shown as a variant of fp8-channel, but has no preset, since no kernel with a
        scale for each row could read it.
        """
        row = SCHEMES.get(self.name)
        if row is None or _stored_types(row.weights) != _stored_types(self.weights):
            return None
        return None if _is_fp8_in_groups(self.weights) else self.name

    def takes_group_size(self, size: int) -> bool:
        """Return whether a user may choose this group size: an even one or `WHOLE`, for integers or FP8 by row."""
        return (self.weights.element.is_integer or self.weights == FP8_PER_ROW) and size >= 0 and size % 2 == 0

    def with_group(self, size: int) -> "Scheme":
        """Return the variant in which `size` weights of a row share a scale, and as many inputs if all is FP8."""
        weights = replace(self.weights, block=(1, size))
        return replace(
            self, weights=weights, activations=weights if self == SCHEMES["fp8-channel"] else self.activations
        )

    def without_kernel_traits(self) -> "Scheme":
        """Return the variant without what only some MoE kernels do: rotate down, and keep input scales by expert."""
        return replace(self, down_rotation=0, expert_input_scales=False)

    def with_static_activations(self) -> "Scheme":
        """Return the variant with one stored activation scale. Block scales under a global scale stay dynamic."""
        assert self.activations is not None
        if self.activations.has_global_scale:
            return replace(self, activations=replace(self.activations, static=True))
        return replace(self, activations=QuantSpec(self.activations.element, scale=FP32, static=True))

    def to_json(self) -> Json:
        """Return the scheme as a kernel-ready checkpoint's config records it."""
        saved: Json = {
            "name": self.name,
            "weights": self.weights.to_json(),
            "activations": None if self.activations is None else self.activations.to_json(),
            "down_rotation": self.down_rotation,
        }
        if self.expert_input_scales:
            saved["expert_input_scales"] = True
        return saved

    @classmethod
    def from_json(cls, saved: Json) -> "Scheme":
        """Return the scheme that `to_json` recorded."""
        activations = None if saved["activations"] is None else QuantSpec.from_json(saved["activations"])
        return cls(
            str(saved["name"]),
            QuantSpec.from_json(saved["weights"]),
            activations,
            int(saved["down_rotation"]),
            bool(saved.get("expert_input_scales", False)),
        )


def _block_text(rows: int, columns: int) -> str:
    if rows > 1:
        return f"blocks of {rows}x{columns}"
    return f"groups of {columns}" if columns else "per row"


def _is_fp8_in_groups(spec: QuantSpec) -> bool:
    return (spec.element, spec.scale, spec.granularity) == (E4M3, FP32, "group")


def _stored_types(spec: QuantSpec) -> tuple:
    """Return what a kernel must know to read a spec's codes and scales. A narrower range of codes does not matter."""
    return spec.element.bits, spec.element.mantissa_bits, spec.scale, spec.has_global_scale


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
"""The presets, by the name that `--scheme` takes."""
ALIASES = {"fp8": "fp8-channel"}
"""Other names that users may type for a preset."""

PLAIN = {element: Scheme(element.name, QuantSpec(element)) for element in PLAIN_FLOATS}
"""The scheme of unquantized weights, by their element type."""


def scheme_named(name: str) -> Scheme:
    """Return the preset that a user's text names."""
    return look_up("scheme", name, SCHEMES, ALIASES)


def identify(weights: QuantSpec, activations: QuantSpec | None) -> Scheme:
    """Return the scheme with the specs that a config declares, under the name of the most similar preset.

    The name is only a label: `Scheme.preset` says whether that preset's kernels can read the weights.
    """
    if weights.element.is_integer:  # configs do not say that the scales of integers are bf16
        weights = replace(weights, scale=BF16)
    if _is_fp8_in_groups(weights):
        return Scheme("fp8-channel", weights, activations)

    def similarity(row: Scheme) -> tuple[bool, ...]:
        return (
            row.weights.element == weights.element,
            row.weights.has_global_scale == weights.has_global_scale,
            row.weights.granularity == weights.granularity,
            _element_of(row.activations) == _element_of(activations),
            row.weights.scale == weights.scale,
        )

    return Scheme(max(SCHEMES.values(), key=similarity).name, weights, activations)


def _element_of(spec: QuantSpec | None) -> ElementType | None:
    return None if spec is None else spec.element


def rotation_between(old: Scheme, new: Scheme) -> int:
    """Return the size of the Hadamard rotation that takes `down` from one scheme to another, or 0 for none.

    The rotation is its own inverse, so it is applied when exactly one side has it.
    """
    if old.down_rotation == new.down_rotation:
        return 0
    if old.down_rotation and new.down_rotation:
        raise MoeqError("The source's down_proj is rotated by another Hadamard size. Start from the original model.")
    return old.down_rotation or new.down_rotation
