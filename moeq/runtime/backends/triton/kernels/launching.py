"""Constants and options for a kernel's launch, in the forms that Triton takes on every chip and under every hook."""

from collections.abc import Hashable
from functools import cache


class Record(str):
    """A frozen dataclass as a kernel's constexpr: its repr, with its fields as attributes.

    Triton writes a kernel's constexprs as JSON for any compile hook, and JSON takes a string but no dataclass.
    """


@cache
def as_constexpr(fields: Hashable | None) -> Record | None:
    """Return the `Record` of a frozen dataclass, or None for None."""
    if fields is None:
        return None
    record = Record(repr(fields))
    vars(record).update(vars(fields))
    return record


def nvidia_options(use_pdl: bool, maxnreg: int | None = None) -> dict[str, int]:
    """Return those of NVIDIA's own launch options that are in use. AMD's compiler refuses even their defaults."""
    return {name: value for name, value in (("launch_pdl", use_pdl), ("maxnreg", maxnreg)) if value}
