"""The texts that a job calibrates on, and how they share its tokens."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from moeq.modeling.text.digest import text_digest
from moeq.modeling.text.files import CALIBRATION_TEXT, TextPath
from moeq.modeling.text.windows import WINDOW_TOKENS, Excerpt, read_excerpt

if TYPE_CHECKING:
    import torch

log = logging.getLogger("moeq")

CALIBRATION_TOKENS = 32768
"""The number of tokens that calibration reads, of all its texts together, unless the user gives another."""


@dataclass(frozen=True)
class CalibrationSet:
    """The start of each of several texts. Each has an equal share of the tokens, and a short one leaves the rest."""

    texts: Sequence[TextPath] = (CALIBRATION_TEXT,)
    tokens: int | None = None
    column: str | None = None
    """The one column to read of each record, if not all."""
    sequence_length: int | None = None
    """The number of tokens in a window, for a caller that names none."""

    def sha256(self) -> str:
        """Return the digest of each text, with spaces between, as a record holds them."""
        return " ".join(text_digest(text, self.column) for text in self.texts)

    def windows(self, tokenizer: Any, window: int | None = None, quiet: bool = False) -> torch.Tensor:
        """Return the token ids, int64 [windows, tokens in a window], with the texts' windows interleaved.

        Unless `quiet`, log how much of a user's text is read, and warn of a cut that the user did not ask for.
        """
        excerpts = self._excerpts(tokenizer, window or self.sequence_length or WINDOW_TOKENS)
        for text, excerpt in zip(self.texts, excerpts, strict=True):
            if text != CALIBRATION_TEXT and not quiet:
                level = logging.WARNING if excerpt.is_cut and self.tokens is None else logging.INFO
                log.log(level, excerpt.describe("--calibration-tokens"))
        return _interleaved([excerpt.windows for excerpt in excerpts])

    def _excerpts(self, tokenizer: Any, window: int) -> list[Excerpt]:
        """Return each text's share of the windows."""
        tokens = self.tokens or CALIBRATION_TOKENS
        if len(self.texts) == 1:
            return [read_excerpt(self.texts[0], tokenizer, tokens, window, self.column)]
        tokens = max(tokens, len(self.texts))
        window = min(window, tokens // len(self.texts))
        starts = (read_excerpt(text, tokenizer, tokens, window, self.column) for text in self.texts)
        excerpts = [_filling(excerpt, window) for excerpt in starts]
        shares = _equal_shares(tokens // window, [len(excerpt.windows) for excerpt in excerpts])
        return [
            replace(excerpt, windows=excerpt.windows[:share], is_cut=True, left_over=0)
            if share < len(excerpt.windows)
            else excerpt
            for excerpt, share in zip(excerpts, shares, strict=True)
        ]


def _filling(excerpt: Excerpt, window: int) -> Excerpt:
    """Return an excerpt whose windows have `window` tokens. A text that is shorter than one is repeated."""
    repeats = math.ceil(window / excerpt.windows.shape[1])
    return replace(excerpt, windows=excerpt.windows.repeat(1, repeats)[:, :window])


def _equal_shares(total: int, limits: list[int]) -> list[int]:
    """Return shares of `total` that are as equal as their `limits` allow."""
    shares = [0] * len(limits)
    for served, index in enumerate(sorted(range(len(limits)), key=limits.__getitem__)):
        shares[index] = min(limits[index], (total - sum(shares)) // (len(limits) - served))
    return shares


def _interleaved(by_text: list[torch.Tensor]) -> torch.Tensor:
    """Return all the texts' windows, each text's in their order, spread so that every n-th window is a fair sample.

    Taking turns would not do: of two texts, every fourth window would be the same one's. The multiples of an irrational
    number have no such period.
    """
    import torch

    windows = torch.cat(by_text)
    places = (torch.arange(len(windows), dtype=torch.float64) * math.sqrt(2)).frac().argsort()
    own_places = [own.sort().values for own in places.split([len(one) for one in by_text])]
    return windows[torch.cat(own_places).argsort()]
