"""The Hessian of a matrix's rounding error, estimated from calibration inputs. docs/accuracy.md has the method."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

OUTLIER_RATIO = 2.0
"""The multiple of the median norm of `down`'s inputs from which a token is an outlier, and is weighted up in step."""
MAX_OUTLIER_WEIGHT = 6.0
"""The largest factor by which an outlier token's input is scaled up in the Hessian.

Attention sinks, up to a thousand times the other tokens' size, decide much, but must not be all that counts.
"""
DAMPING = 0.35
"""The least damping of the Hessian of gate and up, relative to its mean diagonal."""
DOWN_DAMPING = 0.7
"""The least damping of the Hessian of `down`, relative to its mean diagonal.

Which channels fire together changes more from text to text than the layer's input does.
"""
SHRINKAGE_TOKENS = 16
"""The number of tokens at which the scale search may go half as far from RTN's scales as it can."""
MIN_GRAM_BLOCK = 128
"""The fewest columns in a block into which the Gram matrix's product is split."""


@dataclass(frozen=True)
class HessianStats:
    """The calibration inputs of a matrix, whose second moments plus damping are the Hessian of its rounding error."""

    rows: Tensor
    """The inputs [n, K], weighted, and scaled so that without outliers the undamped Hessian's mean diagonal is 1."""
    tokens: float
    """The effective sample size: how many equally weighted tokens would tell as much. At 0, `rows` means nothing."""
    damping: float
    """The constant added to the Hessian's diagonal, so that directions which the text never showed still count."""

    @classmethod
    def of(
        cls, rows: Tensor, topk_weights: Tensor, outlier_weights: Tensor | float = 1.0, damping: float = DAMPING
    ) -> "HessianStats":
        """Return the statistics of input rows [n, K], each normalised and then weighted.

        A token's router weight, in `topk_weights` [n], multiplies its output, and so its error.
        """
        norms, columns = torch.linalg.vector_norm(rows, dim=1), rows.shape[1]
        live = norms * topk_weights != 0
        if not live.any():
            return cls(rows, 0.0, float("inf"))
        gains = topk_weights.abs().where(live, 0)
        shares = (gains / gains.max()).square()
        shares /= shares.sum()
        tokens = 1 / float(shares.square().sum())
        lengths = (shares * columns).sqrt() * outlier_weights
        weighted = rows * torch.where(live, lengths / norms, 0)[:, None]
        # Sampling noise grows with columns per token, and as the damping swamps it, GPTQ becomes RTN.
        return cls(weighted, tokens, damping * (1 + 2 * columns / tokens))

    @property
    def shrinkage(self) -> float:
        """The factor that shrinks the scale search towards RTN's scales: 0 with no tokens, and near 1 with many."""
        return self.tokens / (self.tokens + SHRINKAGE_TOKENS)

    @cached_property
    def hessian_diag(self) -> Tensor:
        """The diagonal [K] of the damped Hessian."""
        return self.rows.square().sum(0) + self.damping

    def output_error(self, error: Tensor) -> Tensor:
        """Return the weighted sum of squares of the outputs' errors on these inputs, for the weights' error [N, K]."""
        return (self.rows @ error.T).square().sum()

    def hessian(self) -> Tensor:
        """Return the damped Hessian [K, K]."""
        out = self.rows.new_empty(self.rows.shape[1], self.rows.shape[1])
        _gram(self.rows, out)
        out.diagonal().add_(self.damping)
        return out


class SplitStats(NamedTuple):
    """The statistics of the inputs that a matrix's rounding is fitted to, and of those that it is then judged on."""

    fitted: HessianStats
    held_out: HessianStats

    @classmethod
    def of(
        cls, rows: Tensor, topk_weights: Tensor, outlier_weights: Tensor, is_held_out: Tensor, damping: float
    ) -> "SplitStats":
        """Return `HessianStats.of` the rows on either side of `is_held_out` [n]."""
        sides = (~is_held_out, is_held_out)
        return cls(*(HessianStats.of(rows[side], topk_weights[side], outlier_weights[side], damping) for side in sides))


def outlier_weights(norms: Tensor) -> Tensor:
    """Return the factor by which each token's inputs are scaled up in a Hessian, from the norms [n] of `down`'s."""
    return (norms / (OUTLIER_RATIO * norms.median())).nan_to_num(1).clamp(1, MAX_OUTLIER_WEIGHT)


def _gram(rows: Tensor, out: Tensor) -> None:
    """Write rowsᵀ rows to `out`, with little more than half a full product's work. torch has no symmetric product."""
    half = rows.shape[1] // 2
    if half < MIN_GRAM_BLOCK:
        out.copy_(rows.T @ rows)
        return
    corner = rows[:, half:].T @ rows[:, :half]
    out[half:, :half] = corner
    out[:half, half:] = corner.T
    _gram(rows[:, :half], out[:half, :half])
    _gram(rows[:, half:], out[half:, half:])
