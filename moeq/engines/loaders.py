"""The engines that load a given checkpoint, with their commands, and the engines that would misread it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from moeq.engines.chips import CHIPS
from moeq.engines.config_edits import is_guarded
from moeq.engines.engine import TP_SIZES, Engine
from moeq.engines.support import ENGINES
from moeq.engines.support_text import PARSED, READ, RUN, evidence_for
from moeq.engines.traits import CheckpointTraits
from moeq.formats.checkpoints.registry import READ_FORMATS
from moeq.json_types import Json


@dataclass(frozen=True)
class Loader:
    """An engine that loads a checkpoint rightly, as an entry of a summary's `loads_in` describes it."""

    engine: str
    hardware: str
    """The names of the chips on which the engine loads the checkpoint, such as "Ampere, Hopper"."""
    tp: tuple[int, ...]
    """The tensor-parallel sizes at which the engine loads the checkpoint."""
    evidence: str
    """How the claim was checked: "run", "run at TP 1", "parsed by the engine's code" or "read from source"."""
    command: str
    """The command that serves the checkpoint, with `{model}` standing for its path or id."""
    note: str = ""


def loaders(traits: CheckpointTraits, config: Json, tp: int = 1) -> list[Loader]:
    """Return the engines that load a checkpoint, with one entry for all the chips on which an engine behaves alike.

    `tp` is the tensor-parallel size that the checkpoint was made for.
    """
    chip_names: dict[Loader, list[str]] = {}
    for engine in ENGINES.values():
        if engine.edit_config and engine.edit_config(config) != config:
            continue
        for chip, chip_name in CHIPS.items():
            if loader := loader_on_chip(engine, traits, chip, tp):
                chip_names.setdefault(loader, []).append(chip_name)
    return [replace(loader, hardware=", ".join(names)) for loader, names in chip_names.items()]


def cautions(traits: CheckpointTraits, config: Json, engine_name: str | None = None) -> list[str]:
    """Return a warning for each engine that would misread a checkpoint in silence.

    What moeq writes is guarded or refused, so these are for older checkpoints and those of other writers. One more
    warning says so if `engine_name`, for which the checkpoint was made, is not known to load it or to use its
    KV cache's scales.
    """
    sentences = []
    for engine in ENGINES.values():
        if not engine.formats_for(traits.base_type):
            continue
        silent_bugs = [bug for bug in engine.bugs(traits) if bug.silent and not bug.flag]
        unguarded = [bug for bug in silent_bugs if not is_guarded(config, engine, bug)]
        if unguarded:
            sentence = f"{engine.name} may load this without an error and compute garbage: {unguarded[0].reason}."
            if engine.remedy:
                sentence += f" To load it rightly, {engine.remedy}."
            sentences.append(sentence)
    if engine_name and all(loader.engine != engine_name for loader in loaders(traits, config)):
        sentences.append(f"{engine_name} is not known to load this in format {traits.format}.")
    if engine_name and (note := ENGINES[engine_name].kv_cache.note(traits.kv_cache)):
        sentences.append(f"{engine_name} {note}.")
    return sentences


def loader_on_chip(engine: Engine, traits: CheckpointTraits, chip: str, made_for_tp: int) -> Loader | None:
    """Return how an engine loads a checkpoint on one chip, with `hardware` left empty, or None if it does not."""
    matches = {tp: engine.match(traits, chip, tp) for tp in sorted({*TP_SIZES, made_for_tp})}
    tp_sizes = tuple(tp for tp, match in matches.items() if match.loads)
    if not tp_sizes:
        return None
    tp = made_for_tp if made_for_tp in tp_sizes else tp_sizes[0]
    rows = matches[tp].rows

    flags = [flag for row in rows for flag in engine.row_flags(row, chip, traits.base_type)]
    flags += [*engine.safety_flags(traits, chip), engine.kv_cache.flag_for(traits.kv_cache)]
    evidence = evidence_for(engine, rows, chip)
    if traits.modules and evidence != READ and not READ_FORMATS[traits.format].kernel_ready:
        evidence = PARSED if engine.parses_linears else READ
    return Loader(
        engine.name,
        hardware="",
        tp=tp_sizes,
        evidence=f"{RUN} at TP 1" if evidence == RUN and len(tp_sizes) > 1 else evidence,
        command=engine.command_with(flags, tp),
        note=", ".join(dict.fromkeys(filter(None, _notes(engine, traits, chip)))),
    )


def _notes(engine: Engine, traits: CheckpointTraits, chip: str) -> Iterator[str]:
    """Yield a phrase, which may be empty, for each thing that users should know of an engine that loads on `chip`."""
    if traits.base_type not in engine.model_types:
        yield f"if it has a model for {traits.model_type}"
    for scheme in traits.schemes:
        if row := engine.row_for(traits, chip, scheme):
            yield row.note
            if arithmetic := row.arithmetic_for(scheme, traits.base_type, chip):
                yield f"computes with {arithmetic}"
    yield engine.kv_cache.note(traits.kv_cache)
    if flags := engine.safety_flags(traits, chip):
        yield f"needs {' '.join(flags)}"
