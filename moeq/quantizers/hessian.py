"""What calibration learns about the inputs of a matrix, and how far to trust it. docs/accuracy.md has the method."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

LOUD = 2.0
"""A token whose input of `down` is over this many times the median size counts for more, in proportion,"""
MOST_EMPHASIS = 6.0
"""up to this. Attention sinks, up to a thousand times the rest, decide much, but must not be all that counts."""
DAMPING = 0.35
DOWN_DAMPING = 0.7
"""Which channels fire together changes more from text to text than the layer's input does."""
TRUSTED_TOKENS = 16
"""At this many tokens, the scale search goes half as far from nearest rounding's scales as it can."""
SMALLEST_HALF = 128


@dataclass(frozen=True)
class Inputs:
    """The rows that a matrix read. Their second moments, plus damping, weigh its rounding errors."""

    rows: Tensor
    """[n, K], weighted, and scaled so that without emphasis a column's energy is 1 on average."""
    tokens: float
    """How many equally weighted tokens would tell as much. With none, `rows` means nothing."""
    damping: float
    """The energy that every direction is taken to have on top, whether or not the text showed it."""

    @classmethod
    def of(cls, rows: Tensor, gains: Tensor, emphasis: Tensor | float = 1.0, damping: float = DAMPING) -> "Inputs":
        """Only the directions of rows [n, K] count. `gains` [n] multiply each token's output, and so its error."""
        norms = torch.linalg.vector_norm(rows, dim=1)
        live = norms * gains != 0
        if not live.any():
            return cls(rows, 0.0, float("inf"))
        gains = gains.abs() * live
        shares = (gains / gains.max()).square()
        shares /= shares.sum()
        tokens = 1 / float(shares.square().sum())
        lengths = (shares * rows.shape[1]).sqrt() * emphasis
        # Sampling noise grows with columns per token, and as the damping swamps it, GPTQ becomes nearest rounding.
        return cls(
            rows * torch.where(live, lengths / norms, 0)[:, None], tokens, damping * (1 + 2 * rows.shape[1] / tokens)
        )

    @property
    def trust(self) -> float:
        return self.tokens / (self.tokens + TRUSTED_TOKENS)

    @cached_property
    def energy(self) -> Tensor:
        """[K], the diagonal of `hessian`."""
        return self.rows.square().sum(0) + self.damping

    def hessian(self) -> Tensor:
        """[K, K]"""
        out = self.rows.new_empty(self.rows.shape[1], self.rows.shape[1])
        _gram(self.rows, out)
        out.diagonal().add_(self.damping)
        return out


def expert_inputs(rows: Tensor, hidden: Tensor, gains: Tensor) -> tuple[Inputs, Inputs]:
    """Of gate and up, which read rows [n, H], and of down, which read hidden [n, I].

    Normalisation hides a sink's size from the rows, so the emphasis of both comes from `hidden`.
    """
    sizes = torch.linalg.vector_norm(hidden, dim=1)
    emphasis = (sizes / (LOUD * sizes.median())).nan_to_num(1).clamp(1, MOST_EMPHASIS)
    return Inputs.of(rows, gains, emphasis), Inputs.of(hidden, gains, emphasis, DOWN_DAMPING)


def _gram(rows: Tensor, out: Tensor) -> None:
    """torch has no symmetric product, and this does little more than half the work of a full one."""
    half = rows.shape[1] // 2
    if half < SMALLEST_HALF:
        out.copy_(rows.T @ rows)
        return
    out[half:, :half] = corner = rows[:, half:].T @ rows[:, :half]
    out[:half, half:] = corner.T
    _gram(rows[:, :half], out[:half, :half])
    _gram(rows[:, half:], out[half:, half:])
