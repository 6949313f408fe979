"""The class of targets, and the building blocks that their tables are written in."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from moeq.formats.elements import BF16, FP16
from moeq.formats.fields import Field
from moeq.formats.layouts.base import Layout
from moeq.formats.layouts.shapes import round_up
from moeq.formats.moe import ExpertShape
from moeq.formats.schemes import MXFP8, SCHEMES, WHOLE, Scheme


@dataclass(frozen=True)
class MatrixInfo:
    """The matrix being laid out: w13 (gate and up, or up alone) or w2 (down). Sizes are padded, and per rank."""

    scheme: Scheme
    projections: tuple[str, ...]
    hidden: int
    intermediate: int

    @property
    def gated(self) -> bool:
        return "gate" in self.projections

    @property
    def down(self) -> bool:
        return "down" in self.projections

    @property
    def columns(self) -> int:
        return self.intermediate if self.down else self.hidden


Fields = Mapping[str, Field]
"""The stored tensors of a matrix, each by the name of its part (such as "scales") or of what it derives."""
FieldEdit = Callable[[Fields, MatrixInfo], Fields]
"""A function that returns a matrix's fields with one change that a kernel wants, such as one more layout."""
Variant = Callable[[Scheme, ExpertShape, int], Scheme]
"""A function that returns the variant of a scheme that a kernel takes, given the experts' shape and the TP size.

Applying it twice changes nothing.
"""


def with_layout(**layouts: Layout | Callable[[MatrixInfo], Layout | None]) -> FieldEdit:
    """Return an edit that adds a layout to each named field that a matrix has. A function may choose the layout."""

    def edit(fields: Fields, info: MatrixInfo) -> Fields:
        edited = dict(fields)
        for name, choice in layouts.items():
            layout = choice if isinstance(choice, Layout) else choice(info)
            if layout is not None and name in fields:
                edited[name] = fields[name].then(layout)
        return edited

    return edit


def as_fp32(part: str) -> FieldEdit:
    """Return an edit that stores a float part, if the matrix has it, as float32."""

    def edit(fields: Fields, info: MatrixInfo) -> Fields:
        return {name: field.stored_as("F32") if name == part else field for name, field in fields.items()}

    return edit


def mxfp8_activations(scheme: Scheme, shape: ExpertShape, tp: int) -> Scheme:
    """Return the variant of `scheme` with MXFP8 activations, unless its activations are static."""
    return scheme if scheme.static else replace(scheme, activations=MXFP8)


@dataclass(frozen=True)
class KernelLayout:
    """The padding, layouts and variant of a scheme that one of a vendor's kernels reads."""

    edits: tuple[FieldEdit, ...] = ()
    """The changes, in order, from a matrix's plain fields to those that the kernel reads."""
    multiples: tuple[int, int] | Callable[[ExpertShape], tuple[int, int]] = (1, 1)
    """The multiples that the hidden size and a rank's intermediate size are padded to, or a function of its share."""
    groups: tuple[int, ...] = ()
    """The group sizes that the kernel takes, the usual one first; empty if it takes only the preset's."""
    variant: Variant = lambda scheme, shape, tp: scheme
    rotates: bool = False
    """Whether the kernel multiplies the input of down by a Hadamard matrix."""
    refusal: Callable[[Scheme, ExpertShape], str | None] = lambda scheme, shape: None
    """The function that says why the kernel would compute experts of its own variant wrongly, if it would."""
    takes_fp16_scales: bool = False
    """Whether the scales may be fp16 in place of the preset's bf16, as those of an fp16 model's integers are."""

    def padded(self, scheme: Scheme, share: ExpertShape) -> tuple[int, int]:
        """Return the hidden and intermediate sizes of a rank's share, padded to `multiples` and to whole blocks."""
        blocks = math.lcm(*(size for size in scheme.weights.block if size != WHOLE))
        hidden, intermediate = self.multiples(share) if callable(self.multiples) else self.multiples
        return (
            round_up(share.hidden, math.lcm(hidden, blocks)),
            round_up(share.intermediate, math.lcm(intermediate, blocks)),
        )

    def arrange(self, fields: Fields, info: MatrixInfo) -> Fields:
        """Return a matrix's plain `fields` as the kernel reads them."""
        for edit in self.edits:
            fields = edit(fields, info)
        return fields


@dataclass(frozen=True, eq=False)
class Target:
    """A family of chips with a library of kernels, and what those kernels read for each scheme."""

    name: str
    chips: str
    """The chips that the kernels run on, as `moeq list targets` shows them."""
    kernels: Mapping[str, KernelLayout]
    """What the kernel for each scheme reads, by the preset's name. The entry "bf16" takes all unquantized experts."""

    def kernel(self, scheme: Scheme) -> KernelLayout | None:
        """Return what the target's kernel for `scheme` reads, or None if it has no such kernel."""
        named = self.kernels.get(scheme.name)
        if scheme.weights.scale == FP16 and named and named.takes_fp16_scales:
            scheme = replace(scheme, weights=replace(scheme.weights, scale=BF16))
        preset = scheme.preset if scheme.quantized else "bf16"
        return None if preset is None else self.kernels.get(preset)

    def adapt(self, scheme: Scheme, shape: ExpertShape, tp: int) -> Scheme:
        """Return the variant of `scheme` that the target's kernel takes. Adapting twice changes nothing."""
        kernel = self.kernel(scheme)
        if kernel is None or not scheme.quantized:
            return scheme
        blocks = [(1, group) for group in kernel.groups] or [SCHEMES[scheme.name].weights.block]
        if scheme.weights.block not in blocks:
            scheme = replace(scheme, weights=replace(scheme.weights, block=blocks[0]))
        if not kernel.rotates:
            scheme = scheme.without_kernel_traits()
        return kernel.variant(scheme, shape, tp)

    def unsupported_reason(self, scheme: Scheme) -> str | None:
        """Return a refusal that lists the target's schemes if it has no kernel for `scheme`, and otherwise None."""
        if self.kernel(scheme) is not None:
            return None
        known = ", ".join(name for name in SCHEMES if name in self.kernels)
        return f"target {self.name} has no kernel for {scheme.preset or scheme}; it has {known}"
