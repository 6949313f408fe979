"""The writer of the tables in docs/support.md. Run it as `python -m scripts.support_page`."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from moeq.engines import ENGINES, support_rows
from moeq.engines.chips import CHIPS
from moeq.engines.engine import Engine, Flag
from moeq.engines.known_bug import KnownBug
from moeq.engines.row import Support
from moeq.engines.support import SERVING_ENGINES
from moeq.formats.schemes import SCHEMES

PAGE = Path(__file__).parents[1] / "docs" / "support.md"
MARK = "<!-- What follows is written by `python -m scripts.support_page`. -->\n"


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---"] * len(header)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, rule, *rows])


def quoted(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def overview() -> str:
    """Return the table that has a row for each scheme and a column for each engine."""
    rows = []
    for scheme in SCHEMES:
        cells = [formats_cell(engine, scheme) for engine in ENGINES.values()]
        rows.append([f"`{scheme}`", *cells])
    return markdown_table(["Scheme", *ENGINES], rows)


def formats_cell(engine: Engine, scheme: str) -> str:
    """Return the formats in which an engine loads a scheme, with those that were run in bold."""
    rows = [row for row in engine.rows if row.scheme == scheme]
    formats = dict.fromkeys(row.format for row in rows)
    run = {row.format for row in rows if row.run_on}
    return ", ".join(f"**{name}**" if name in run else name for name in formats)


def section(engine: Engine) -> str:
    """Return an engine's section of the page: its heading, its rows and its notes."""
    plain_command = engine.command_with([], tp=1)
    schemes_alike: dict[tuple[str, ...], list[str]] = {}
    for row in support_rows():
        if row["engine"] == engine.name:
            flags = " ".join(row["command"].replace(plain_command, "").split())
            cells = (f"`{row['format']}`", row["hardware"], row["evidence"], row["computes_with"], row["limits"])
            schemes_alike.setdefault((*cells, f"`{flags}`" if flags else ""), []).append(row["scheme"])
    rows = [[quoted(schemes), *cells] for cells, schemes in schemes_alike.items()]
    table = markdown_table(["Schemes", "Format", "Hardware", "Evidence", "Computes with", "Limits", "Flags"], rows)
    bullets = "\n".join(f"- {note}" for note in notes(engine))
    return f"## {engine.name} ({engine.version})\n\n`{plain_command}`\n\n{table}\n\n{bullets}"


def linear_cell(row: Support) -> str:
    """Return the words for a row that holds only outside the routed experts."""
    cell = f"{'static ' if all(row.static) else ''}`{row.scheme}` in `{row.format}`"
    if row.roles:
        cell += f" for {' and '.join(row.roles)}"
    return f"{cell} ({quoted(row.model_types)})" if row.model_types else cell


def notes(engine: Engine) -> Iterator[str]:
    """Yield a sentence for each fact about an engine that is in none of its rows."""
    yield f"Model types: {quoted(engine.model_types)}."
    if engine.unlisted_formats:
        yield f"A type that no family lists, if the engine has it: as {quoted(engine.unlisted_formats)}."
    yield f"Layers may differ in scheme in: {quoted(engine.mixed_formats) or 'no format'}."
    yield f"Some may stay unquantized in: {quoted(engine.partial_formats) or 'no format'}."
    types_by_formats: dict[tuple[str, ...], list[str]] = {}
    for model_type in engine.model_types:
        if engine.formats_for(model_type) != engine.formats:
            types_by_formats.setdefault(tuple(engine.formats_for(model_type)), []).append(model_type)
    for formats, model_types in types_by_formats.items():
        yield f"{quoted(model_types)}: only as {quoted(formats)}."
    if added := dict.fromkeys(map(linear_cell, engine.linear_rows)):
        yield f"Outside the routed experts, also: {', '.join(added)}."
    if lacking := dict.fromkeys(f"`{row.scheme}` in `{row.format}`" for row in engine.rows if row.experts_only):
        yield f"Only for routed experts: {', '.join(lacking)}."
    if engine.unchecked_rows:
        cells = ", ".join(f"`{row.scheme}` in `{row.format}`" for row in engine.unchecked_rows)
        yield f"Its parser also takes {cells}, but its models may not. `--format` writes these, with a caution."
    for flag in engine.chip_flags:
        yield f"Without `{flag.text}` {needed_for(flag)}, {flag.reason}."
    if engine.shared_expert_flag:
        yield f"Where a shared expert has another scheme than its layer, the command has `{engine.shared_expert_flag}`."
    for bug in engine.known_bugs:
        yield f"{handling(engine, bug)} for {affected(bug)}: {bug.reason}."


def needed_for(flag: Flag) -> str:
    """Return the words for where an engine needs a flag."""
    text = f"on {' and '.join(CHIPS[chip] for chip in flag.chips)}"
    if flag.formats:
        text += f" for {quoted(flag.formats)}"
    if flag.model_types:
        text += f" ({quoted(flag.model_types)})"
    return text


def handling(engine: Engine, bug: KnownBug) -> str:
    """Return the words for how moeq keeps users from an engine's bug."""
    if bug.flag:
        return f"**Needs `{bug.flag}`**"
    if bug.guard or engine not in SERVING_ENGINES:
        return "**Guarded**"
    return "**Never written**"


def affected(bug: KnownBug) -> str:
    """Return the words for the checkpoints that a bug hits."""
    text = quoted(bug.formats) or "every format"
    if bug.schemes:
        text = f"{quoted(bug.schemes)} in {text}"
    if bug.model_types:
        text += f" ({quoted(bug.model_types)})"
    if bug.except_model_types:
        text += f" (all but {quoted(bug.except_model_types)})"
    if bug.chips:
        text += f" on {' and '.join(CHIPS[chip] for chip in bug.chips)}"
    return text


def current_page() -> str:
    """Return docs/support.md with its hand-written opening as it is, and the rest made from the support table."""
    opening = PAGE.read_text(encoding="utf-8").partition(MARK)[0]
    tables = "\n\n".join([overview(), *map(section, ENGINES.values())])
    return f"{opening}{MARK}\n{tables}\n"


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
