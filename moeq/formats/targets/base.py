"""What a target is, and the words that its table is written in."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from moeq.formats.fields import Field
from moeq.formats.layouts.base import Layout
from moeq.formats.moe import ExpertShape
from moeq.formats.schemes import MXFP8, SCHEMES, Scheme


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
"""A matrix's tensors by part: codes, scales, outer, input_scale and bias, as far as it has them, then derived ones."""
Step = Callable[[Fields, MatrixInfo], Fields]
Variant = Callable[[Scheme, ExpertShape, int], Scheme]
"""From a scheme, the experts' shape and the tensor-parallel size. A second application changes nothing."""


def with_layout(**layouts: Layout | Callable[[MatrixInfo], Layout | None]) -> Step:
    """Add a layout to the chain of each named part."""

    def step(fields: Fields, info: MatrixInfo) -> Fields:
        chosen = {part: layout(info) if callable(layout) else layout for part, layout in layouts.items()}
        return {part: field.then(layout) if (layout := chosen.get(part)) else field for part, field in fields.items()}

    return step


def label(part: str, dtype: str) -> Step:
    """Declare the same bytes as another type."""
    return lambda fields, _: {**fields, part: replace(fields[part], dtype=dtype)}


def as_fp32(part: str) -> Step:
    return lambda fields, _: {name: one.as_found("F32") if name == part else one for name, one in fields.items()}


def mxfp8_activations(scheme: Scheme, shape: ExpertShape, tp: int) -> Scheme:
    return scheme if scheme.static else replace(scheme, activations=MXFP8)


@dataclass(frozen=True)
class KernelLayout:
    """What one of a vendor's kernels reads."""

    steps: tuple[Step, ...] = ()
    multiples: tuple[int, int] | Callable[[ExpertShape], tuple[int, int]] = (1, 1)
    """Of H, and of I per rank. A function is given the shape of a rank's share."""
    groups: tuple[int, ...] = ()
    """The inputs that may share a scale, the usual number first. If empty, only the scheme's own."""
    variant: Variant = lambda scheme, shape, tp: scheme
    rotates: bool = False
    """It applies the Hadamard matrix to the input of down."""

    def padding(self, scheme: Scheme, share: ExpertShape) -> tuple[int, int]:
        """`multiples`, raised to whole blocks."""
        blocks = [size for size in scheme.weights.block if size]
        hidden, intermediate = self.multiples(share) if callable(self.multiples) else self.multiples
        return math.lcm(hidden, *blocks), math.lcm(intermediate, *blocks)

    def arrange(self, fields: Fields, info: MatrixInfo) -> tuple[Field, ...]:
        for step in self.steps:
            fields = step(fields, info)
        return tuple(fields.values())


@dataclass(frozen=True, eq=False)
class Target:
    name: str
    chips: str
    kernels: Mapping[str, KernelLayout]
    """By the scheme's name. That of bf16 takes all unquantized experts."""

    def kernel(self, scheme: Scheme) -> KernelLayout:
        return self.kernels[scheme.name if scheme.quantized else "bf16"]

    def adapt(self, scheme: Scheme, shape: ExpertShape, tp: int) -> Scheme:
        """The variant of `scheme` that the kernel takes. Adapting twice changes nothing."""
        if not scheme.quantized or self.unsupported_reason(scheme, shape):
            return scheme
        kernel = self.kernel(scheme)
        blocks = [(1, group) for group in kernel.groups] or [SCHEMES[scheme.name].weights.block]
        if scheme.weights.block not in blocks:
            scheme = replace(scheme, weights=replace(scheme.weights, block=blocks[0]))
        return kernel.variant(scheme if kernel.rotates else replace(scheme, down_rotation=0), shape, tp)

    def unsupported_reason(self, scheme: Scheme, shape: ExpertShape) -> str | None:
        if scheme.quantized and scheme.preset not in self.kernels:
            known = ", ".join(name for name in SCHEMES if name in self.kernels)
            return f"target {self.name} has no kernel for {scheme.preset or scheme}; it has {known}"
        return None
