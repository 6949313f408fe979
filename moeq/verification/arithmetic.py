"""The arithmetic that a verify measures: an engine's on one chip, or else that of the checkpoint's own schemes."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Self

from moeq.checkpoint.reader import Checkpoint
from moeq.engines import ENGINES, CheckpointTraits, Served, as_served
from moeq.engines.arithmetic import Arithmetic
from moeq.engines.chips import CHIPS, USUAL_FIRST, chips_named
from moeq.engines.served import KERNEL_READY_ENGINE
from moeq.errors import MoeqError
from moeq.formats.schemes import Scheme
from moeq.inspection import made_for, traits_of
from moeq.verification.dense_arithmetic import DenseArithmetic


@dataclass(frozen=True)
class VerifiedArithmetic:
    """What a verify computes a checkpoint with, and whose arithmetic that is."""

    schemes: Mapping[Scheme, Scheme] = field(default_factory=dict)
    """The scheme that routed experts are computed in, for each stored one."""
    dense: DenseArithmetic = field(default_factory=DenseArithmetic)
    engine: str | None = None
    hardware: str | None = None
    """The chip's name as users see it, which `--target` takes too."""
    is_default: bool = True
    """Whether a verify with no --engine and no --target computes the same."""
    note: str | None = None
    """What the user should know of how the default was chosen."""

    @classmethod
    def of(cls, traits: CheckpointTraits, served: Served) -> Self:
        return cls(served.schemes, DenseArithmetic.of(traits, served), served.engine, CHIPS[served.chip])

    def weights_only(self) -> "VerifiedArithmetic":
        """Return the arithmetic of the stored weights on unquantized activations, which is no engine's."""
        schemes = {stored: replace(stored, activations=None) for stored in self.schemes}
        return VerifiedArithmetic(schemes, self.dense.weights_only())

    def computes_as(self, other: "VerifiedArithmetic") -> bool:
        """Return whether two arithmetics give the same figures, whoever's they are."""
        return (self.schemes, self.dense) == (other.schemes, other.dense)

    @property
    def operands(self) -> str:
        """The stored schemes and what is done with each, and with a quantized KV cache, in words."""
        parts = [operands_text(stored, served) for stored, served in self.schemes.items()]
        parts += [f"other linears in {operands_text(stored, served)}" for stored, served in self.dense.schemes.items()]
        return ", and ".join([*parts, self.dense.cache] if self.dense.cache else parts)


def operands_text(stored: Scheme, served: Scheme) -> str:
    """Return what is done with one stored scheme, such as "mxfp4 with MXFP8 activations"."""
    weights = None if served.weights == stored.weights else served.weights
    return f"{stored} with {Arithmetic(served.activations, weights=weights)}"


def choose_arithmetic(checkpoint: Checkpoint, engine: str | None, target: str | None) -> VerifiedArithmetic:
    """Return the arithmetic that the flags ask for. What they leave out is what the checkpoint was made for."""
    traits = traits_of(checkpoint)
    own_engine, own_target, _ = made_for(checkpoint)
    if checkpoint.format.kernel_ready:
        own_engine = KERNEL_READY_ENGINE
    default = _default_arithmetic(traits, own_engine, own_target)
    if engine is None and target is None:
        return default

    engine = own_engine if engine is None else engine
    target = own_target if target is None else target
    if engine is None:
        raise MoeqError(_engine_needed(traits, str(target)))
    served = as_served(traits, engine, target)
    if target is None and _chips_that_differ(traits, served):
        chips = ", ".join(other.chip for other in _on_each_chip(traits, engine))
        raise MoeqError(f"What {served.engine} computes depends on the chip. Add --target, with one of: {chips}.")
    asked = VerifiedArithmetic.of(traits, served)
    return replace(asked, is_default=asked.computes_as(default))


def _default_arithmetic(traits: CheckpointTraits, engine: str | None, target: str | None) -> VerifiedArithmetic:
    """Return the arithmetic of the engine and target that a checkpoint was made for, or else its schemes' own."""
    own = VerifiedArithmetic({scheme: scheme for scheme in traits.schemes}, DenseArithmetic.of(traits))
    if engine is None:
        return own
    try:
        served = as_served(traits, engine, target)
    except MoeqError as error:
        return replace(own, note=f"The scheme's own arithmetic was used. {error}")
    if target is not None:
        return VerifiedArithmetic.of(traits, served)

    # A chip that has the scheme's own arithmetic is the likeliest reason for choosing that scheme.
    served = next((other for other in _on_each_chip(traits, engine) if other.schemes == own.schemes), served)
    note = None
    if chips := _chips_that_differ(traits, served):
        note = f"{engine} computes otherwise on {' and '.join(chips)}. Give --target to measure that."
    return replace(VerifiedArithmetic.of(traits, served), note=note)


def _on_each_chip(traits: CheckpointTraits, engine: str) -> list[Served]:
    """Return how an engine serves a checkpoint on each chip where it loads it, the most usual chip first."""
    found = []
    for chip in USUAL_FIRST:
        with suppress(MoeqError):
            found.append(as_served(traits, engine, chip))
    return found


def _chips_that_differ(traits: CheckpointTraits, served: Served) -> list[str]:
    """Return the names of the chips on which the same engine computes with other schemes."""
    chosen = VerifiedArithmetic.of(traits, served)
    others = (VerifiedArithmetic.of(traits, other) for other in _on_each_chip(traits, served.engine))
    return [str(other.hardware) for other in others if not other.computes_as(chosen)]


def _engine_needed(traits: CheckpointTraits, target: str) -> str:
    """Return the refusal of a --target that comes with no engine, from the flags or from the record."""
    chips = chips_named(target)
    hardware = " or ".join(CHIPS[chip] for chip in chips)
    engines = [name for name in ENGINES if any(served.chip in chips for served in _on_each_chip(traits, name))]
    if not engines:
        return f"No engine is known to load this checkpoint on {hardware}. `moeq inspect` says where it loads."
    return (
        f"The checkpoint names no engine, so --target needs --engine. On {hardware}, it loads in: {', '.join(engines)}."
    )
