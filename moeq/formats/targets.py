"""Targets: for each chip, a table from scheme to the padding and the layouts that its kernel reads."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from moeq.errors import look_up
from moeq.formats.dialects.codec import ExpertShape
from moeq.formats.dialects.fields import Field
from moeq.formats.schemes import SCHEMES, Scheme


@dataclass(frozen=True)
class Site:
    """The matrix being laid out: w13 (gate and up, or up alone) or w2 (down). Sizes are padded, and per rank."""

    scheme: Scheme
    projections: tuple[str, ...]
    hidden: int
    intermediate: int
    tp: int


@dataclass(frozen=True)
class Kernel:
    arrange: Callable[[Mapping[str, Field], Site], tuple[Field, ...]] = lambda fields, _: tuple(fields.values())
    """From the plain fields, by part, to those that are stored."""
    multiples: tuple[int, int] = (1, 1)
    """Of H, and of I per rank."""


@dataclass(frozen=True)
class Target:
    name: str
    chips: str
    kernels: Mapping[str, Kernel]
    """By the scheme's name."""

    def __hash__(self) -> int:
        return hash(self.name)

    def kernel(self, scheme: Scheme) -> Kernel:
        return self.kernels[scheme.name]

    def adapt(self, scheme: Scheme, shape: ExpertShape, tp: int) -> Scheme:
        """The variant of `scheme` that the kernel takes. Adapting twice changes nothing."""
        return scheme

    def refusal(self, scheme: Scheme, shape: ExpertShape) -> str | None:
        if scheme.name not in self.kernels:
            return f"target {self.name} has no kernel for {scheme.name}; it has {', '.join(self.kernels)}"
        return None


TARGETS = {"rocm": Target("rocm", "gfx950", dict.fromkeys(SCHEMES, Kernel()))}
ALIASES = {"mi355": "rocm"}


def target_named(name: str) -> Target:
    return look_up("target", name, TARGETS, ALIASES)
