"""Tables, labelled lines, sizes and counts as plain text."""

import io
import shutil
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from rich.filesize import decimal

Result = Mapping[str, Any]
"""The dictionary that a command returns, or a row of it."""

UNWRAPPED = 10_000
"""A console width at which no cell of a table is wrapped."""
WIDTHS = (80, 100)
"""The fewest and the most columns that sentences are wrapped at. A file or a pipe gets the most."""


def table(rows: Sequence[Result]) -> str:
    """Return the rows in aligned columns, under their keys."""
    from rich.console import Console
    from rich.table import Table

    columns = Table(*rows[0], box=None, pad_edge=False)
    for row in rows:
        columns.add_row(*map(_cell, row.values()))
    text = io.StringIO()
    console = Console(file=text, width=UNWRAPPED, markup=False, emoji=False, color_system=None, force_jupyter=False)
    console.print(columns)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _cell(value: Any) -> str:
    return ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def labelled_lines(values: Mapping[str, str | None]) -> str:
    """Return the lines of each value that is not empty, with its label in a column of its own."""
    lines = []
    for label, value in values.items():
        margin = f"{label:<9} "
        for line in value.split("\n") if value else ():
            lines.append(wrapped(line, margin))
            margin = " " * len(margin)
    return "\n".join(lines)


def wrapped(text: str, margin: str = "") -> str:
    """Return `margin` and a line that is broken between words to fit the terminal. Later parts are indented."""
    narrowest, widest = WIDTHS
    width = min(max(shutil.get_terminal_size((widest, 0)).columns, narrowest), widest)
    wrapper = textwrap.TextWrapper(
        width, margin, " " * (len(margin) + 2), break_long_words=False, break_on_hyphens=False
    )
    return wrapper.fill(text)


def size_text(nbytes: float) -> str:
    """Return a size in decimal units, as the Hub counts."""
    return decimal(int(nbytes), precision=2)


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 shard" or "2 shards"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
