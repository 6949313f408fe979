"""The error of a dequantized matrix against the source's, beside the bound that its spec allows."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from moeq.formats.schemes import QuantSpec
from moeq.verification.bounds import CALIBRATED_ALLOWANCE, worst_block_energies
from moeq.verification.layers.block_sums import BlockSums, block_sums


@dataclass(frozen=True)
class WeightDeviation:
    """The relative error of one matrix, and its bound."""

    error: float
    bound: float
    bad_block: tuple[int, int] | None
    """The first row and column of a block that RTN cannot have produced."""

    @property
    def problem(self) -> str | None:
        """A phrase such as "is off by 0.3 of its size" if the matrix is past a bound, or else None."""
        if not self.error <= self.bound:
            return f"is off by {self.error:.3g} of its size, where the scheme allows {self.bound:.3g}"
        if self.bad_block is not None:
            row, column = self.bad_block
            return f"is further from the source than rounding allows, from row {row}, column {column}"
        return None


def projection_deviations(
    found: Mapping[str, Tensor], source: Mapping[str, Tensor], specs: Mapping[str, QuantSpec], is_rtn: bool
) -> dict[str, WeightDeviation]:
    """Return the error of each float32 matrix of one expert. Gate and up share any per-tensor or global scale."""
    sums = {name: _sums_in_range(found[name], weight, specs[name]) for name, weight in source.items()}
    absmaxes = {name: float(one.source_absmax.max()) for name, one in sums.items()}
    w13 = [name for name in source if name != "down"]
    absmaxes |= dict.fromkeys(w13, max(absmaxes[name] for name in w13))
    return {name: _deviation(sums[name], specs[name], source[name].shape, is_rtn, absmaxes[name]) for name in source}


def weight_deviation(
    found: Tensor, source: Tensor, spec: QuantSpec, is_rtn: bool, absmax: float | None = None
) -> WeightDeviation:
    """Return the error of one float32 matrix against the source's. After RTN, each block is held to its own bound too.

    `absmax` stands in for the matrix's own where it shares a scale with another.
    """
    sums = _sums_in_range(found, source, spec)
    return _deviation(sums, spec, source.shape, is_rtn, float(sums.source_absmax.max()) if absmax is None else absmax)


def _sums_in_range(found: Tensor, source: Tensor, spec: QuantSpec) -> BlockSums:
    """Return the blocks' sums, in float64 where squares would leave float32's range."""
    sums = block_sums(found, source, spec)
    return sums if _squares_fit(float(sums.source_absmax.max())) else block_sums(found.double(), source.double(), spec)


def _squares_fit(absmax: float) -> bool:
    return 2.0**-30 < absmax < 2.0**30


def _deviation(sums: BlockSums, spec: QuantSpec, shape: torch.Size, is_rtn: bool, absmax: float) -> WeightDeviation:
    errors, energies, absmaxes = sums if _squares_fit(absmax) else map(Tensor.double, sums)
    height, width = spec.block_shape(*shape)
    worst = worst_block_energies(energies, absmaxes, spec, height * width, absmax)
    norm = math.sqrt(energies.sum()) or 1.0
    error, bound = math.sqrt(errors.sum()) / norm, math.sqrt(worst.sum()) / norm
    if not is_rtn:
        return WeightDeviation(error, bound * CALIBRATED_ALLOWANCE, None)
    bad_blocks = (errors > worst + torch.finfo(worst.dtype).tiny).nonzero()
    if not len(bad_blocks):
        return WeightDeviation(error, bound, None)
    row, column = bad_blocks[0].tolist()
    return WeightDeviation(error, bound, (row * height, column * width))


def absmax_of(weight: Tensor) -> float:
    """Return a matrix's largest magnitude."""
    lowest, highest = weight.aminmax()
    return max(abs(float(lowest)), abs(float(highest)))
