"""The tables of docs/support.md. `python -m scripts.support_page` rewrites them."""

from pathlib import Path

from moeq.engines import ENGINES, support_rows
from moeq.engines.base import HARDWARE
from moeq.engines.support import SERVING_ENGINES
from moeq.formats.schemes import SCHEMES

PAGE = Path(__file__).parents[1] / "docs" / "support.md"
MARK = "<!-- What follows is written by `python -m scripts.support_page`. -->\n"


def table(header, rows):
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])


def names(words):
    return ", ".join(f"`{word}`" for word in words)


def formats(engine, scheme):
    rows = [row for row in engine.rows if row.scheme == scheme]
    run = {row.format for row in rows if row.run}
    return ", ".join(f"**{name}**" if name in run else name for name in dict.fromkeys(row.format for row in rows))


def notes(engine):
    yield f"Layers may differ in scheme in: {names(engine.mixes) or 'no format'}."
    yield f"Some may stay unquantized in: {names(engine.leaves_layers) or 'no format'}."
    families = {model: tuple(engine.formats_for(model)) for model in engine.families}
    for formats in dict.fromkeys(families.values()):
        models = names(name for name, allowed in families.items() if allowed == formats)
        yield f"{models}: {f'only as {names(formats)}' if formats else 'not known to load'}."
    if engine.other_families is not None:
        yield f"Other model types: only as {names(engine.other_families)}."
    if engine.shared_expert_flag:
        yield f"Where a shared expert has another scheme than its layer, the command has `{engine.shared_expert_flag}`."
    for bug in engine.known_bugs:
        yield f"{handling(engine, bug)} for {affected(bug)}: {bug.reason}."


def handling(engine, bug):
    if bug.flag:
        return f"**Needs `{bug.flag}`**"
    return "**Guarded**" if bug.guard or engine not in SERVING_ENGINES else "**Never written**"


def affected(bug):
    text = names(bug.formats) or "every format"
    if bug.schemes:
        text = f"{names(bug.schemes)} in {text}"
    if bug.models:
        text += f" ({names(bug.models)})"
    if bug.except_models:
        text += f" (all but {names(bug.except_models)})"
    if bug.hardware:
        text += f" on {' and '.join(HARDWARE[chip] for chip in bug.hardware)}"
    return text


def section(engine):
    rows = [list(row.values())[1:] for row in support_rows() if row["engine"] == engine.name]
    cells = [[f"`{scheme}`", f"`{format}`", *rest] for scheme, format, *rest in rows]
    listed = "\n".join(f"- {note}" for note in notes(engine))
    header = ["Scheme", "Format", "Hardware", "Evidence", "Limits"]
    return f"## {engine.name} ({engine.version})\n\n{table(header, cells)}\n\n{listed}"


def current():
    matrix = [[f"`{scheme}`", *(formats(engine, scheme) for engine in ENGINES.values())] for scheme in SCHEMES]
    parts = [table(["Scheme", *ENGINES], matrix), *map(section, ENGINES.values())]
    return PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK + "\n" + "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(current(), encoding="utf-8")
