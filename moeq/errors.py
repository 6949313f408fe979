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
"""The words in which torch, C++, threads and the dynamic loader report a failed allocation, with no common class."""


class MoeqError(Exception):
    """A refusal of the input or the flags, whose message names the cause and the way out."""

    exit_code = 2
    code = "refused"
    """The kind of error, as `--json` gives it. Scripts rely on it, so it never changes."""


class RunError(MoeqError):
    """A failure of a run whose input was accepted."""

    exit_code = 1
    code = "run_failed"


class OutOfMemory(RunError):
    """A failure to allocate memory, as the command line reports it."""

    code = "out_of_memory"


class InvalidArgument(MoeqError):
    """A refusal of a flag or a keyword that is unknown, missing, of the wrong kind, or at odds with another."""

    code = "invalid_argument"


class NotFound(MoeqError):
    """A refusal of a model, or of a checkpoint's source, that is not where it was said to be."""

    code = "not_found"


class NotFinite(MoeqError):
    """A refusal of a tensor that holds NaN or infinity.

    A caller that knows the tensor's full name raises it again with that.
    """

    code = "not_finite"

    def __init__(self, name: str) -> None:
        super().__init__(f"{name} holds NaN or infinite values. The model is damaged: fetch or export it again.")
        self.name = name


def is_out_of_memory(error: BaseException) -> bool:
    """Say whether an error, or one that led to it, comes from a failed allocation."""
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return True
    return bool(OUT_OF_MEMORY.search(str(error))) or (error.__cause__ is not None and is_out_of_memory(error.__cause__))


def suggestion(typed: str, choices: Iterable[str]) -> str:
    """Return the sentences that offer `choices`, and the closest of them, for a name that is not among them."""
    choices = list(choices)
    close = difflib.get_close_matches(typed, choices, n=1)
    offer = f"Choose from: {', '.join(choices)}."
    return f"Did you mean {close[0]}? {offer}" if close else offer


def look_up(kind: str, typed: str, table: Mapping[str, T], aliases: Mapping[str, str] | None = None) -> T:
    """Return the row of `table` that `typed` names, in any letter case and with `_` for `-`."""
    name = str(typed).strip().lower().replace("_", "-")
    name = (aliases or {}).get(name, name)
    if name not in table:
        raise InvalidArgument(f"Unknown {kind} {typed!r}. {suggestion(name, table)}")
    return table[name]
