"""What calibration learns about the inputs of a matrix, and how far to trust it."""

from dataclasses import dataclass

import torch
from torch import Tensor

LOUDEST_TOKEN = 4.0
"""In median norms. A few attention-sink tokens are a thousand times the rest, and would be all that counts."""
TRUSTED_TOKENS = 16
"""At this many tokens, the scale search goes half as far from nearest rounding's scales as it can."""
SMALLEST_HALF = 128


@dataclass(frozen=True)
class Inputs:
    """The rows that a matrix read. Their second moments, plus damping, weigh its rounding errors."""

    rows: Tensor
    """[n, K], weighted, and scaled so that a column's energy is 1 on average."""
    tokens: float
    """How many equally weighted tokens would tell as much. With none, `rows` means nothing."""
    damping: float
    """The energy that every direction is taken to have on top, whether or not the text showed it."""

    @classmethod
    def of(cls, rows: Tensor, weights: Tensor, least_damping: float) -> "Inputs":
        """rows [n, K], and the router's weights [n], which multiply each token's error."""
        norms = torch.linalg.vector_norm(rows, dim=1)
        live = norms * weights != 0
        if not live.any():
            return cls(rows, 0.0, float("inf"))
        weights = weights.abs() * live / weights[live].abs().max()
        tokens = float(weights.square().sum().square() / weights.pow(4).sum())
        loudness = (norms / norms[live].median()).clamp(max=LOUDEST_TOKEN) * weights
        lengths = loudness * (rows.shape[1] ** 0.5 / torch.linalg.vector_norm(loudness))
        scaled = rows * torch.where(live, lengths / norms, 0)[:, None]
        # Sampling noise grows with columns per token, and as the damping swamps it, GPTQ becomes nearest rounding.
        return cls(scaled, tokens, least_damping * (1 + rows.shape[1] / tokens))

    @property
    def trust(self) -> float:
        return self.tokens / (self.tokens + TRUSTED_TOKENS)

    def energy(self) -> Tensor:
        """[K], the diagonal of `hessian`."""
        return self.rows.square().sum(0) + self.damping

    def hessian(self, order: Tensor) -> Tensor:
        """[K, K] with its columns in `order`. Only the lower triangle is meant to be read."""
        columns = self.rows.index_select(1, order).T
        out = columns.new_zeros(len(order), len(order))
        _lower_gram(columns, out)
        out.diagonal().add_(self.damping)
        return out


def _lower_gram(columns: Tensor, out: Tensor) -> None:
    """torch has no symmetric product, and this does little more than half the work of a full one."""
    half = len(columns) // 2
    if half < SMALLEST_HALF:
        out.addmm_(columns, columns.T)
        return
    out[half:, :half].addmm_(columns[half:], columns[:half].T)
    _lower_gram(columns[:half], out[:half, :half])
    _lower_gram(columns[half:], out[half:, half:])
