"""The arithmetic in which an engine serves a checkpoint on a chip."""

from dataclasses import dataclass

from moeq.engines.chips import CHIPS, USUAL_FIRST, chips_named
from moeq.engines.engine import Engine
from moeq.engines.loaders import loader_on_chip
from moeq.engines.support import ALIASES, ENGINES
from moeq.engines.traits import CheckpointTraits
from moeq.errors import MoeqError, look_up
from moeq.formats.checkpoints.registry import READ_FORMATS
from moeq.formats.schemes import Scheme
from moeq.json_types import Json

KERNEL_READY_ENGINE = "vllm"
"""The engine that a kernel-ready checkpoint is made for, since moeq's plug-in serves it there."""


@dataclass(frozen=True)
class Served:
    """What an engine computes with, on one chip, for each scheme of a checkpoint's routed experts."""

    engine: str
    chip: str
    """The chip's key in `CHIPS`."""
    schemes: dict[Scheme, Scheme]
    """The served scheme for each stored one. If their weights differ, the engine rounds the stored values again."""
    sentence: str | None
    """What to tell users, if any served scheme is not the stored one."""

    def to_json(self, traits: CheckpointTraits, tp: int) -> Json:
        """Return the entry `served` of a summary, for a checkpoint that was made for `tp` ranks."""
        loader = loader_on_chip(ENGINES[self.engine], traits, self.chip, tp)
        assert loader is not None
        return {
            "engine": self.engine,
            "hardware": CHIPS[self.chip],
            "schemes": {str(stored): str(served) for stored, served in self.schemes.items()},
            "note": self.sentence,
            "command": loader.command,
        }


def as_served(traits: CheckpointTraits, engine: str, target: str | None = None) -> Served:
    """Return what `engine` computes a checkpoint with, or raise MoeqError if it is not known to load it.

    `target` names a target or a chip. Without one, the answer is for the most usual chip on which the engine loads it.
    """
    known = look_up("engine", engine, ENGINES, ALIASES)
    chips = USUAL_FIRST if target is None else chips_named(target)
    matches = {chip: known.match(traits, chip, traits.cut_for or 1) for chip in USUAL_FIRST if chip in chips}
    for chip, match in matches.items():
        if match.loads:
            return served_on(traits, known, chip)
    where = f" on {' or '.join(CHIPS[chip] for chip in chips)}" if target else ""
    no_row = f"it has no loader for {' with '.join(map(str, traits.schemes))} in format {traits.format}"
    reason = next((match.reason for match in matches.values() if match.reason), no_row)
    raise MoeqError(
        f"{known.name} is not known to load this checkpoint{where}: {reason}. `moeq inspect` lists the engines that "
        f"do, and `moeq convert --engine {known.name}` rewrites it for this one or says what is needed."
    )


def as_made_for(traits: CheckpointTraits, engine: str | None, target: str | None) -> Served | None:
    """Return how a checkpoint is served by the engine and target that it was made for, or None if it has no such."""
    if READ_FORMATS[traits.format].kernel_ready:
        engine = KERNEL_READY_ENGINE
    try:
        return as_served(traits, engine, target) if engine else None
    except MoeqError:
        return None


def served_on(traits: CheckpointTraits, engine: Engine, chip: str) -> Served:
    """Return what an engine computes a checkpoint with on a chip where it loads it."""
    schemes, clauses = {}, []
    for stored in traits.schemes:
        row = engine.row_for(traits, chip, stored)
        arithmetic = row.arithmetic_for(stored, traits.base_type, chip) if row else None
        schemes[stored] = arithmetic.apply(stored) if arithmetic else stored
        if arithmetic:
            clauses.append(f"{stored} with {arithmetic}")
    sentence = f"{engine.name} on {CHIPS[chip]} computes {', and '.join(clauses)}." if clauses else None
    return Served(engine.name, chip, schemes, sentence)
