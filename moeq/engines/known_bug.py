"""A kind of checkpoint that an engine gets wrong, and the flag or the guard that keeps users from it."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

from moeq.engines.traits import CheckpointTraits
from moeq.json_types import Json


@dataclass(frozen=True)
class KnownBug:
    """A kind of checkpoint that an engine gets wrong, whatever its rows say.

    An empty field matches everything. A serving engine's bug has a `flag` or a `guard`, or else moeq refuses to write
    such a checkpoint.
    """

    reason: str
    """What the engine does wrong, as a clause in which "it" is the engine."""
    _: KW_ONLY
    formats: tuple[str, ...] = ()
    schemes: tuple[str, ...] = ()
    model_types: tuple[str, ...] = ()
    except_model_types: tuple[str, ...] = ()
    chips: tuple[str, ...] = ()
    when: Callable[[CheckpointTraits], bool] | None = None
    """A further condition on the checkpoint, which `reason` puts into words."""
    silent: bool = True
    """Whether the engine computes wrong values without an error. If not, it raises."""
    flag: str = ""
    """The option with which the engine avoids the bug."""
    guard: Json | None = None
    """The keys of quantization_config that make this engine raise, and that the other engines ignore."""

    def affects(self, traits: CheckpointTraits, chip: str | None = None) -> bool:
        """Return whether the bug hits a checkpoint, on `chip` or else on any."""
        if self.formats and traits.format not in self.formats:
            return False
        if self.schemes and not any(scheme.name in self.schemes for scheme in traits.schemes):
            return False
        if self.model_types and traits.base_type not in self.model_types:
            return False
        if traits.base_type in self.except_model_types:
            return False
        if chip and self.chips and chip not in self.chips:
            return False
        return self.when is None or self.when(traits)
