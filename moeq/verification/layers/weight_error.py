"""The distance of stored matrices from the source's, beside what their scheme allows."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from moeq.formats.schemes import QuantSpec
from moeq.verification.bounds import CALIBRATED_ALLOWANCE, block_energies, worst_block_energies


@dataclass(frozen=True)
class Deviation:
    """The relative error of one matrix, and its bound."""

    error: float
    bound: float
    bad_block: tuple[int, int] | None
    """The first row and column of a block that RTN cannot have produced."""

    @property
    def problem(self) -> str | None:
        """The end of a sentence about the matrix, if it is past a bound."""
        if not self.error <= self.bound:
            return f"is off by {self.error:.3g} of its size, where the scheme allows {self.bound:.3g}"
        if self.bad_block is not None:
            return "is further from the source than rounding allows, from row {}, column {}".format(*self.bad_block)
        return None


def deviations(
    found: Mapping[str, Tensor], source: Mapping[str, Tensor], spec: QuantSpec, rounded_nearest: bool
) -> dict[str, Deviation]:
    """Compare the float32 matrices of one expert, by projection. Gate and up share any whole-matrix scale."""
    shared_absmax = max(_absmax(source[name]) for name in ("gate", "up") if name in source)
    return {
        name: deviation(found[name], weight, spec, rounded_nearest, None if name == "down" else shared_absmax)
        for name, weight in source.items()
    }


def deviation(
    found: Tensor, source: Tensor, spec: QuantSpec, rounded_nearest: bool, absmax: float | None = None
) -> Deviation:
    """Compare one float32 matrix with the source's. Only after RTN is each single block held to its bound.

    `absmax` stands in for the matrix's own where it shares a scale with another.
    """
    if absmax is None:
        absmax = _absmax(source)
    if not 2.0**-30 < absmax < 2.0**30:  # squares would leave float32's range
        found, source = found.double(), source.double()
    errors, worst = block_energies(found - source, spec), worst_block_energies(source, spec, absmax)
    norm = float(torch.linalg.vector_norm(source)) or 1.0
    error, bound = math.sqrt(errors.sum()) / norm, math.sqrt(worst.sum()) / norm
    if not rounded_nearest:
        return Deviation(error, bound * CALIBRATED_ALLOWANCE, None)
    bad_blocks = (errors > worst + torch.finfo(worst.dtype).tiny).nonzero()
    if not len(bad_blocks):
        return Deviation(error, bound, None)
    (row, column), (height, width) = bad_blocks[0].tolist(), spec.block_shape(*source.shape)
    return Deviation(error, bound, (row * height, column * width))


def _absmax(weight: Tensor) -> float:
    lowest, highest = weight.aminmax()
    return max(abs(float(lowest)), abs(float(highest)))
