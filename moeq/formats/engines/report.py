"""What the support table says of one checkpoint, and the whole of it as text."""

from dataclasses import dataclass

from moeq.formats.dialects.base import Contents, Dialect
from moeq.formats.engines.base import HARDWARE, TP_SIZES, Engine, Row
from moeq.formats.engines.table import ENGINES
from moeq.formats.schemes import SCHEMES, WHOLE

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
    """Serves the checkpoint, with `{model}` standing for its path or id."""
    note: str = ""


def loaders(model_type: str, dialect: Dialect, contents: Contents) -> list[Loader]:
    """One for each engine and set of hardware that is alike in everything else."""
    layers = list(dict.fromkeys((codec.scheme, codec.shape) for codec in contents.layers.values()))
    found: dict[tuple[str, tuple[int, ...], str, str, str], list[str]] = {}
    for engine in ENGINES.values():
        if engine.edit and engine.name != contents.engine:
            continue
        for chip, hardware in HARDWARE.items():
            matches = {tp: engine.match(model_type, dialect.name, chip, layers, tp) for tp in TP_SIZES}
            by_size = {tp: rows for tp, rows in matches.items() if isinstance(rows, list)}
            beside = (engine.loads_linear(model_type, dialect.name, chip, scheme) for scheme in contents.modules)
            if by_size and all(beside):
                rows = by_size[min(by_size)]
                evidence = RUN + " at TP 1" * (len(by_size) > 1) if all(row.run == chip for row in rows) else READ
                flags = " ".join(dict.fromkeys(row.flags for row in rows))
                note = ", ".join(dict.fromkeys(row.note for row in rows if row.note))
                key = engine.name, tuple(by_size), evidence, _command(engine, flags, min(by_size)), note
                found.setdefault(key, []).append(hardware)
    return [Loader(engine, ", ".join(hardware), *rest) for (engine, *rest), hardware in found.items()]  # type: ignore[arg-type]


def cautions(model_type: str, dialect: Dialect, contents: Contents) -> list[str]:
    """A sentence for each engine that would load this without an error and compute garbage."""
    schemes = [codec.scheme for codec in contents.layers.values()]
    sentences = [
        f"{engine.name} may load this without an error and compute garbage: {case.reason}."
        + f" To load it rightly, {engine.remedy}." * bool(engine.remedy)
        for engine in ENGINES.values()
        if (case := engine.misreading(model_type, dialect.name, schemes)) and case.silent
    ]
    if contents.engine and all(one.engine != contents.engine for one in loaders(model_type, dialect, contents)):
        sentences.append(f"{contents.engine} is not known to load this in format {dialect.name}. Leave out --format.")
    return sentences


def support_rows() -> list[dict[str, str]]:
    """The whole table, for `moeq list engines` and docs/support.md."""
    order = list(SCHEMES)
    return [
        {
            "engine": engine.name,
            "scheme": row.scheme,
            "format": row.dialect,
            "hardware": ", ".join(HARDWARE[chip] for chip in row.hardware),
            "evidence": f"{RUN} on {HARDWARE[row.run]}" if row.run else READ,
            "limits": "; ".join(_limits(row)),
        }
        for engine in ENGINES.values()
        for row in sorted(engine.rows, key=lambda row: order.index(row.scheme))
    ]


def _command(engine: Engine, flags: str, tp: int) -> str:
    words = flags.split()
    variables, options = [word for word in words if "=" in word], [word for word in words if "=" not in word]
    return " ".join([*variables, engine.command.format(model="{model}", tp=tp), *options])


def _limits(row: Row) -> list[str]:
    hidden, intermediate = row.multiples
    groups = " or ".join("a row" if size == WHOLE else str(size) for size in row.groups)
    limits = [
        {(True,): "static activations", (False, True): "dynamic or static activations"}.get(row.static),
        groups and f"groups of {groups}",
        row.inputs and "MXFP8 activations",
        hidden > 1 and f"H % {hidden}",
        intermediate > 1 and f"I/TP % {intermediate}",
        row.models and f"only {', '.join(row.models)}",
        row.flags and f"`{row.flags}`",
        row.note,
    ]
    return [limit for limit in limits if limit and isinstance(limit, str)]
