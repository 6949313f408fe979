"""The flags of `moeq tune`, and the GPU that it needs."""

from collections.abc import Sequence
from dataclasses import dataclass

from moeq.device import choose_device
from moeq.errors import MoeqError

DEFAULT_TOKENS = tuple(2**power for power in range(14))


@dataclass(frozen=True)
class TuneOptions:
    """The keywords of `moeq.tune`, checked when they are given. `Partition` checks `tp` and `ep` for each layer."""

    tp: int | None
    ep: int
    tokens: Sequence[int]
    seconds: float

    def __post_init__(self) -> None:
        if any(count < 1 for count in self.tokens):
            raise MoeqError(f"--tokens takes numbers of tokens, each 1 or more; not {self.tokens!r}.")
        if not 0 < self.seconds <= 24 * 60 * 60:
            raise MoeqError(f"--seconds is the time for the search, above 0 and up to a day; not {self.seconds!r}.")

    @property
    def token_counts(self) -> list[int]:
        return sorted(set(self.tokens or DEFAULT_TOKENS))


def tuning_device() -> str:
    """Return the name of the GPU to tune on, or refuse if there is none."""
    device = choose_device("auto")
    if device == "cpu":
        raise MoeqError(
            "tune times kernels on a GPU, and torch sees none. Run it on a machine with the card that will serve."
        )
    return device
