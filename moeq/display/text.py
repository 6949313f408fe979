"""Tables, labelled lines and counts."""

from collections.abc import Mapping, Sequence
from typing import Any

Result = Mapping[str, Any]


def table(rows: Sequence[Result]) -> str:
    def cell(value: Any) -> str:
        return ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)

    lines = [list(rows[0]), *([cell(value) for value in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def fields(**values: str | None) -> str:
    return "\n".join(f"{name.capitalize():<9} {value}" for name, value in values.items() if value)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
