"""The errors that moeq raises on purpose, and how it matches the names that users type."""

import difflib
import errno
import re
from collections.abc import Iterable, Mapping
from typing import TypeVar

T = TypeVar("T")

OUT_OF_MEMORY = re.compile(
    r"out of memory|can(not|'t) allocate memory|bad_alloc|can't start new thread|failed to map segment"
    r"|DefaultCPUAllocator|ALLOC_FAILED|MemoryError",
    re.IGNORECASE,
)
"""How torch's allocators, C++, threads and the dynamic loader say so. They share no exception class."""


class MoeqError(Exception):
    """The input or the flags were refused. The message names the cause and the way out."""

    exit_code = 2


class RunError(MoeqError):
    """The input was accepted, but the run could not finish."""

    exit_code = 1


class NotFinite(MoeqError):
    """A matrix holds NaN or infinity. Whoever knows the tensor's full name raises it again with that."""

    def __init__(self, name: str) -> None:
        super().__init__(f"{name} holds NaN or infinite values. The model is damaged: fetch or export it again.")
        self.name = name


def is_out_of_memory(error: BaseException) -> bool:
    """Say whether an error, or one that led to it, comes from a failed allocation."""
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return True
    return bool(OUT_OF_MEMORY.search(str(error))) or (error.__cause__ is not None and is_out_of_memory(error.__cause__))


def suggestion(typed: str, choices: Iterable[str]) -> str:
    """The end of a message about a name that is not among `choices`."""
    choices = list(choices)
    close = difflib.get_close_matches(typed, choices, n=1)
    return (f"Did you mean {close[0]}? " if close else "") + f"Choose from: {', '.join(choices)}."


def look_up(kind: str, typed: str, table: Mapping[str, T], aliases: Mapping[str, str] | None = None) -> T:
    """The row of `table` that `typed` names, in any letter case and with `_` for `-`."""
    name = str(typed).strip().lower().replace("_", "-")
    name = (aliases or {}).get(name, name)
    if name not in table:
        raise MoeqError(f"Unknown {kind} {typed!r}. {suggestion(name, table)}")
    return table[name]
