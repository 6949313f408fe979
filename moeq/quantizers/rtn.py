"""Nearest rounding in plain torch, for weights and for activations. docs/schemes.md states the rules.

The results are the same bits on every device, so every divisor is a tensor: on CUDA, torch turns
a division by a Python number into a multiplication by its reciprocal.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from moeq.formats.casts import EXPONENT_BITS, block_steps, dequantize, encode, from_blocks, round_to, to_blocks
from moeq.formats.elements import E4M3, E8M0
from moeq.formats.schemes import SMALLEST_E4M3, SMALLEST_OUTER_SCALE, SMALLEST_SCALE, Grid, Scheme
from moeq.formats.tensor import Expert, QuantizedTensor
from moeq.quantizers.hadamard import rotate

Matrix = QuantizedTensor[Tensor]


def largest_magnitude(x: Tensor) -> Tensor:
    """[..., N, K] to [..., 1, 1]."""
    return x.abs().amax((-2, -1), keepdim=True)


def outer_scale(peak: Tensor, grid: Grid) -> Tensor:
    """The smallest power of two that fits `peak` under the largest code and block scale.

    Dialects store either this or its reciprocal, and only for a power of two are both exact.
    """
    wanted = (peak / peak.new_tensor(grid.element.high * E4M3.high)).clamp(min=SMALLEST_OUTER_SCALE)
    return ((wanted.view(torch.int32) + 0x7FFFFF) & EXPONENT_BITS).view(torch.float32)


def scales_for(lowest: Tensor, highest: Tensor, grid: Grid, outer: Tensor | None = None) -> Tensor:
    """The scales of blocks whose values run from `lowest` to `highest`, rounded to the grid's scale type."""
    assert grid.scale is not None
    if grid.scale == E8M0:
        # Adding a quarter to the mantissa carries into the exponent from 1.75 up.
        peak = torch.maximum(lowest.abs(), highest.abs())
        exponent = ((peak.view(torch.int32) + (1 << 21)) >> 23) - int(math.log2(grid.element.high))
        return (exponent.clamp(min=1) << 23).view(torch.float32).clamp(max=grid.largest_scale)
    low, high = lowest.new_tensor(grid.element.low), lowest.new_tensor(grid.element.high)
    wanted = torch.maximum(lowest / low, highest / high).clamp(SMALLEST_SCALE, grid.largest_scale)
    if outer is None:
        return round_to(wanted, grid.scale)
    return round_to(wanted / outer, grid.scale).clamp(min=SMALLEST_E4M3)


def choose_scales(x: Tensor, grid: Grid, peak: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    """The block scales and the outer scale of float32 [..., N, K].

    `peak` [..., 1, 1] stands in for the matrix's own largest magnitude, so that gate and up can share a scale.
    """
    if grid.per_tensor or grid.outer:
        peak = largest_magnitude(x) if peak is None else peak
        if grid.per_tensor:
            return scales_for(-peak, peak, grid), None
    outer = outer_scale(peak, grid) if grid.outer and peak is not None else None
    return _block_scales(x, grid, outer), outer


def _block_scales(x: Tensor, grid: Grid, outer: Tensor | None) -> Tensor:
    blocks = to_blocks(x, grid)
    return scales_for(blocks.amin((-3, -1)), blocks.amax((-3, -1)), grid, outer)


def quantize_with(x: Tensor, grid: Grid, scales: Tensor, outer: Tensor | None) -> Matrix:
    """The nearest codes of float32 [..., N, K] under the given scales."""
    scaled = from_blocks(to_blocks(x, grid) / block_steps(scales, outer), *x.shape[-2:])
    return QuantizedTensor(grid, encode(scaled, grid.element), scales, outer)


def quantize(x: Tensor, grid: Grid, peak: Tensor | None = None) -> Matrix:
    """[..., N, K] of any float type, by nearest rounding."""
    x = x.float()
    if grid.scale is None:
        return QuantizedTensor(grid, encode(x, grid.element))
    return quantize_with(x, grid, *choose_scales(x, grid, peak))


def quantize_together(matrices: Mapping[str, Matrix], scheme: Scheme) -> dict[str, Matrix]:
    """Round the unrotated matrices of one MLP to `scheme`, keeping their biases.

    The one called "down" is rotated if the scheme says so. The others read the same input and
    run as one matmul, so they share any scale that covers a whole matrix.
    """
    grid = scheme.weights
    weights = {name: dequantize(matrix) for name, matrix in matrices.items()}
    if "down" in weights:
        weights["down"] = rotate(weights["down"], scheme.down_rotation)
    peaks = {}
    if (grid.per_tensor or grid.outer) and (shared := weights.keys() - {"down"}):
        peaks = dict.fromkeys(shared, torch.stack([largest_magnitude(weights[name]) for name in shared]).amax(0))
    return {name: replace(quantize(weights[name], grid, peaks.get(name)), bias=matrices[name].bias) for name in weights}


def quantize_expert(expert: Expert[Tensor], scheme: Scheme) -> Expert[Tensor]:
    """One expert, or a stack of them."""
    return Expert.of(quantize_together(expert.projections, scheme))


def round_activations(x: Tensor, grid: Grid | None, input_scale: Tensor | None = None) -> Tensor:
    """What a kernel that quantizes activations [T, K] to `grid` computes with, as float32."""
    x = x.float()
    if grid is None or not len(x):
        return x
    if not grid.static:
        scales, outer = choose_scales(x, grid)
    else:
        assert input_scale is not None
        stored = input_scale.reshape(1, 1)
        scales, outer = (_block_scales(x, grid, stored), stored) if grid.outer else (stored, None)
    steps = block_steps(scales, outer)
    return from_blocks(round_to(to_blocks(x, grid) / steps, grid.element) * steps, *x.shape)
