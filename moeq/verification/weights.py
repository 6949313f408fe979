"""Stored matrices against the source's."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from moeq.formats.schemes import Grid
from moeq.verification.bounds import CALIBRATED_ALLOWANCE, block_energies, worst_block_energies


@dataclass(frozen=True)
class Deviation:
    """Relative errors of one matrix."""

    error: float
    bound: float
    bad_block: tuple[int, int] | None
    """The first row and column of a block that nearest rounding cannot have produced."""

    @property
    def problem(self) -> str | None:
        if not self.error <= self.bound:
            return f"is off by {self.error:.3g} of its size, where the scheme allows {self.bound:.3g}"
        if self.bad_block is not None:
            return "is further from the source than rounding allows, from row {}, column {}".format(*self.bad_block)
        return None


def deviations(
    found: Mapping[str, Tensor], source: Mapping[str, Tensor], grid: Grid, rounded_nearest: bool
) -> dict[str, Deviation]:
    """For float32 matrices of one MLP, by projection. Only nearest rounding answers for each single block."""
    peaks = {name: max(map(abs, map(float, weight.aminmax()))) for name, weight in source.items()}
    shared = max((peak for name, peak in peaks.items() if name != "down"), default=0.0)
    return {
        name: _deviation(found[name], weight, grid, peaks[name] if name == "down" else shared, rounded_nearest)
        for name, weight in source.items()
    }


def _deviation(found: Tensor, source: Tensor, grid: Grid, peak: float, rounded_nearest: bool) -> Deviation:
    if not 2.0**-30 < peak < 2.0**30:  # squares would leave float32's range
        found, source = found.double(), source.double()
    errors, worst = block_energies(found - source, grid), worst_block_energies(source, grid, peak)
    size = float(torch.linalg.vector_norm(source))
    error, bound = (math.sqrt(energies.sum()) / (size or 1) for energies in (errors, worst))
    if not rounded_nearest:
        return Deviation(error, bound * CALIBRATED_ALLOWANCE, None)
    height, width = grid.block_shape(*source.shape)
    bad = (errors > worst + torch.finfo(worst.dtype).tiny).nonzero()[:1].tolist()
    return Deviation(error, bound, (bad[0][0] * height, bad[0][1] * width) if bad else None)
