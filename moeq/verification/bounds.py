"""How far rounding can move a weight or an output. These follow from the format, not from the quantizer's code."""

import math

import torch
from torch import Tensor

from moeq.formats.codecs import to_blocks
from moeq.formats.numbers import BF16, E4M3, E8M0
from moeq.formats.schemes import SMALLEST_E4M3, SMALLEST_SCALE, Grid

CALIBRATED_ALLOWANCE = 1.4
"""GPTQ moves weights further than rounding does, to cancel errors in the output."""
GATE_GAIN = 1.5
"""The activations turn a small relative error in the gate into at most about this much more; squaring doubles it."""


def relative_step(grid: Grid) -> float:
    """Half the distance between neighbouring normal floats, relative to the lower one."""
    mantissa_bits = grid.element.mantissa_bits
    return 0.0 if mantissa_bits is None else 2.0 ** -(mantissa_bits + 1)


def absolute_step(grid: Grid) -> float:
    """Half the distance between the codes nearest to zero, relative to the block's largest magnitude."""
    element, scale = grid.element, grid.scale
    if scale is None or scale.mantissa_bits is None:
        return 0.0
    # A power-of-two scale can leave the maximum at 0.875 of the top binade; any other only by its own rounding.
    reach = (
        0.875 * 2 ** int(math.log2(element.high)) if scale == E8M0 else element.high / (1 + 2.0**-scale.mantissa_bits)
    )
    return (0.5 if element.is_integer else relative_step(grid) * 2.0**element.min_exponent) / reach


def block_energies(x: Tensor, grid: Grid) -> Tensor:
    """[N, K] to each block's sum of squares."""
    return to_blocks(x, grid).square().sum(-1).sum(-2)


def worst_block_energies(source: Tensor, grid: Grid, peak: float) -> Tensor:
    """The most that nearest rounding of float32 [N, K] can add to each block, as a sum of squared errors.

    `peak` is the largest magnitude of all the matrices that share an outer or per-tensor scale with it.
    """
    blocks = to_blocks(source, grid)
    largest = source.new_full((1, 1), peak) if grid.per_tensor else blocks.abs().amax(-1).amax(-2)
    floor = largest * absolute_step(grid) + SMALLEST_SCALE
    if grid.outer:  # the block scales have a smallest step too, under an outer scale up to twice the exact one
        floor += peak * SMALLEST_E4M3 / E4M3.high
    count = blocks.shape[-3] * blocks.shape[-1]
    return relative_step(grid) ** 2 * block_energies(source, grid) + count * floor.square()


def activation_error(grid: Grid | None, columns: int, dtype: torch.dtype) -> float:
    """The worst relative error of a token's `columns` activations: that of a block with one spike in it."""
    carrier = 0.0 if dtype == torch.float32 else 2.0 ** -(BF16.mantissa_bits or 0)
    if grid is None:
        return carrier
    return math.hypot(carrier, relative_step(grid), absolute_step(grid) * math.sqrt(grid.block[1] or columns))


def output_error(weights: dict[str, float], inputs: float, hidden: float) -> float:
    """An expert's, from the relative errors of its matrices and of its two activations, taken as independent."""
    gains = {"gate": GATE_GAIN, "up": 1.0} if "gate" in weights else {"up": 2.0}
    terms = [gain * math.hypot(weights[name], inputs) for name, gain in gains.items()]
    return math.hypot(*terms, weights["down"], hidden, 2.0**-16)
