"""The writer of the tables in docs/support.md. Run it as `python -m scripts.support_page`."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from moeq.engines import ENGINES, support_rows
from moeq.engines.chips import CHIPS
from moeq.engines.engine import Engine, KnownBug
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
    rows = [
        [f"`{row['scheme']}`", f"`{row['format']}`", row["hardware"], row["evidence"], row["limits"]]
        for row in support_rows()
        if row["engine"] == engine.name
    ]
    table = markdown_table(["Scheme", "Format", "Hardware", "Evidence", "Limits"], rows)
    bullets = "\n".join(f"- {note}" for note in notes(engine))
    return f"## {engine.name} ({engine.version})\n\n{table}\n\n{bullets}"


def notes(engine: Engine) -> Iterator[str]:
    """Yield a sentence for each fact about an engine that is in none of its rows."""
    yield f"Layers may differ in scheme in: {quoted(engine.mixed_formats) or 'no format'}."
    yield f"Some may stay unquantized in: {quoted(engine.partial_formats) or 'no format'}."
    types_by_formats: dict[tuple[str, ...], list[str]] = {}
    for model_type in engine.formats_by_model_type:
        types_by_formats.setdefault(tuple(engine.formats_for(model_type)), []).append(model_type)
    for formats, model_types in types_by_formats.items():
        limit = f"only as {quoted(formats)}" if formats else "not known to load"
        yield f"{quoted(model_types)}: {limit}."
    if engine.default_formats is not None:
        yield f"Other model types: only as {quoted(engine.default_formats)}."
    if engine.shared_expert_flag:
        yield f"Where a shared expert has another scheme than its layer, the command has `{engine.shared_expert_flag}`."
    for bug in engine.known_bugs:
        yield f"{handling(engine, bug)} for {affected(bug)}: {bug.reason}."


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
