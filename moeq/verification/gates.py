"""The limits on accuracy that fail a verify. They come from flags, from a recipe, or from the checkpoint's record."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import NamedTuple, Self

from moeq.errors import InvalidArgument
from moeq.pipeline.recipe import Recipe
from moeq.verification.result import Figures

NO_BASELINE = "none"
"""The value of `baseline` that sets a recipe's aside."""


class Limit(NamedTuple):
    """A gate on one figure."""

    figure: str
    words: str
    is_upper: bool


LIMITS = {
    "max_kl": Limit("kl", "KL from the source", is_upper=True),
    "max_kl_p99": Limit("kl_p99", "KL's 99th percentile", is_upper=True),
    "min_top1": Limit("top1_agreement", "Top-1 agreement", is_upper=False),
}


def flag_of(key: str) -> str:
    return f"--{key.replace('_', '-')}"


@dataclass(frozen=True)
class Gates:
    """The gates of one verify, each of which is None unless it is set."""

    max_kl: float | None = None
    max_kl_p99: float | None = None
    min_top1: float | None = None
    baseline: str | Path | None = None
    """A checkpoint that this one must not be worse than, beyond the noise."""

    def __post_init__(self) -> None:
        for key, value in self.limits.items():
            if not 0 <= value <= (math.inf if LIMITS[key].is_upper else 1):
                takes = "a number from 0 up" if LIMITS[key].is_upper else "a share from 0 to 1, such as 0.95"
                raise InvalidArgument(f"{flag_of(key)} is {value:g}, but must be {takes}.")

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        return cls(**{gate.name: getattr(recipe, gate.name) for gate in fields(cls)})

    def __bool__(self) -> bool:
        return bool(self.given)

    def __str__(self) -> str:
        """Return the flags that set these gates."""
        return " ".join(f"{flag_of(key)} {value}" for key, value in self.given.items())

    @property
    def given(self) -> dict[str, float | str]:
        """The gates that are set, by key."""
        return {**self.limits, "baseline": str(self.baseline)} if self.baseline is not None else {**self.limits}

    @property
    def limits(self) -> dict[str, float]:
        """The gates on figures that are set, by key."""
        return {key: getattr(self, key) for key in LIMITS if getattr(self, key) is not None}

    def over(self, others: "Gates") -> "Gates":
        """Return these gates, with `others` for those that are not set."""
        merged = replace(others, **self.given)  # type: ignore[arg-type]
        return replace(merged, baseline=None) if str(merged.baseline).lower() == NO_BASELINE else merged

    def unmet(self, figures: Figures, where: str = "") -> Iterator[tuple["Gates", str]]:
        """Yield each limit that the figures miss or lack, with its message. `where` names their text."""
        for key, bound in self.limits.items():
            limit = LIMITS[key]
            value = figures.get(limit.figure)
            if not isinstance(value, float):
                measured = "could not be measured"
            elif value > bound if limit.is_upper else value < bound:
                measured = f"is {value:.4g}"
            else:
                continue
            alone = Gates(**{key: bound})  # type: ignore[arg-type]
            yield alone, f"{limit.words} {measured}{where}, and {flag_of(key)} is {bound:g}."
