"""The engines that load one checkpoint, and the whole support table as text."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from moeq.engines.base import HARDWARE, TP_SIZES, CheckpointTraits, Engine, Support
from moeq.engines.config_edits import is_guarded
from moeq.engines.support import ENGINES
from moeq.formats.schemes import SCHEMES, WHOLE
from moeq.json_types import Json

RUN, READ = "run", "read from source"


@dataclass(frozen=True)
class Loader:
    """An engine that loads a checkpoint rightly."""

    engine: str
    hardware: str
    tp: tuple[int, ...]
    evidence: str
    """One of "run", "run at TP 1" and "read from source"."""
    command: str
    """The command that serves the checkpoint, with `{model}` standing for its path or id."""
    note: str = ""


def loaders(traits: CheckpointTraits, config: Json, engine_name: str | None = None, tp: int = 1) -> list[Loader]:
    """Returns a loader for each engine and each set of hardware that is alike in everything else.

    `engine_name` and `tp` are what the checkpoint was made for.
    """
    hardware_of: dict[Loader, list[str]] = {}
    for engine in ENGINES.values():
        if engine.edit and (engine.name != engine_name or engine.edit(config) != config):
            continue
        for chip, hardware in HARDWARE.items():
            if loader := _loader(engine, traits, chip, tp):
                hardware_of.setdefault(loader, []).append(hardware)
    return [replace(loader, hardware=", ".join(hardware)) for loader, hardware in hardware_of.items()]


def _loader(engine: Engine, traits: CheckpointTraits, chip: str, made_for_tp: int) -> Loader | None:
    """Returns how the engine loads the checkpoint on one chip, with `hardware` left empty."""
    rows_by_tp = {}
    for tp in sorted({*TP_SIZES, made_for_tp}):
        if rows := engine.match(traits, chip, tp).rows:
            rows_by_tp[tp] = rows
    if not rows_by_tp:
        return None
    tp = made_for_tp if made_for_tp in rows_by_tp else min(rows_by_tp)
    rows = rows_by_tp[tp]
    if any(row.run != chip for row in rows):
        evidence = READ
    elif len(rows_by_tp) > 1:
        evidence = f"{RUN} at TP 1"
    else:
        evidence = RUN
    flags = engine.flags(traits, chip, rows)
    notes = [row.note for row in rows if row.note]
    if flags:
        notes.append(f"needs {' '.join(flags)}")
    command = _command(engine, flags, tp)
    return Loader(engine.name, "", tuple(rows_by_tp), evidence, command, ", ".join(dict.fromkeys(notes)))


def cautions(traits: CheckpointTraits, config: Json, engine_name: str | None = None) -> list[str]:
    """Returns a sentence for each engine that would misread a checkpoint in silence, or that is not known to load it.

    What moeq writes is guarded or refused, so the first kind is for older checkpoints and those of other writers.
    """
    sentences = []
    for engine in ENGINES.values():
        bugs = [
            bug for bug in engine.bugs(traits) if bug.silent and not bug.flag and not is_guarded(config, engine, bug)
        ]
        if bugs:
            remedy = f" To load it rightly, {engine.remedy}." if engine.remedy else ""
            reason = bugs[0].reason
            sentences.append(f"{engine.name} may load this without an error and compute garbage: {reason}.{remedy}")
    if engine_name and all(loader.engine != engine_name for loader in loaders(traits, config, engine_name)):
        sentences.append(f"{engine_name} is not known to load this in format {traits.format}.")
    return sentences


def support_rows() -> list[dict[str, str]]:
    """Returns the whole table as text, for `moeq list engines` and docs/support.md."""
    order = list(SCHEMES)
    return [
        {
            "engine": engine.name,
            "scheme": row.scheme,
            "format": row.format,
            "hardware": ", ".join(HARDWARE[chip] for chip in row.hardware),
            "evidence": f"{RUN} on {HARDWARE[row.run]}" if row.run else READ,
            "limits": "; ".join(_limits(row)),
        }
        for engine in ENGINES.values()
        for row in sorted(engine.rows, key=lambda row: order.index(row.scheme))
    ]


def _command(engine: Engine, flags: list[str], tp: int) -> str:
    variables, options = [flag for flag in flags if "=" in flag], [flag for flag in flags if "=" not in flag]
    return " ".join([*variables, engine.command.format(model="{model}", tp=tp), *options])


def _limits(row: Support) -> Iterator[str]:
    hidden, intermediate = row.multiples
    if True in row.static:
        yield "dynamic or static activations" if False in row.static else "static activations"
    if row.groups:
        yield "groups of " + " or ".join("a row" if size == WHOLE else str(size) for size in row.groups)
    if row.inputs:
        yield "MXFP8 activations"
    if hidden > 1:
        yield f"H % {hidden}"
    if intermediate > 1:
        yield f"I/TP % {intermediate}"
    if row.models:
        yield f"only {', '.join(row.models)}"
    if row.flags:
        yield f"`{row.flags}`"
    if row.note:
        yield row.note
