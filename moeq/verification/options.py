"""The flags of `verify`, and the combinations of them that are refused."""

from dataclasses import dataclass
from pathlib import Path

from moeq.errors import MoeqError

DEFAULT_TOKENS = 4096


@dataclass(frozen=True)
class VerifyOptions:
    """The flags of one `verify`, checked against each other when they are built."""

    against: str | Path | None
    quick: bool
    text: str | Path | None
    tokens: int
    max_kl: float | None
    weights_only: bool
    tp: int
    ep: int
    device: str
    engine: str | None = None
    target: str | None = None
    stream: bool | None = None

    def __post_init__(self) -> None:
        if self.quick and (self.text or self.max_kl is not None or self.weights_only):
            raise MoeqError("--text, --max-kl and --weights-only belong to the whole-model pass. Leave out --quick.")
        if min(self.tp, self.ep) < 1 or self.tokens < 2 or not (self.max_kl is None or self.max_kl >= 0):
            raise MoeqError("--tp and --ep start from 1, --tokens from 2, and --max-kl from 0.")

    @property
    def asks_for_figures(self) -> bool:
        """Whether a flag was given that means nothing unless the whole model is run."""
        if self.quick:
            return False
        return bool(self.text) or self.max_kl is not None or self.weights_only or self.tokens != DEFAULT_TOKENS
