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
from moeq.formats.schemes import SMALLEST_E4M3, SMALLEST_GLOBAL_SCALE, SMALLEST_SCALE, QuantSpec, Scheme
from moeq.formats.tensor import Expert, QuantizedTensor
from moeq.quantizers.hadamard import rotate

Matrix = QuantizedTensor[Tensor]


def absmax(x: Tensor) -> Tensor:
    """[..., N, K] to [..., 1, 1]."""
    return x.abs().amax((-2, -1), keepdim=True)


def global_scale_for(amax: Tensor, spec: QuantSpec) -> Tensor:
    """The smallest power of two that fits `amax` under the largest code and block scale.

    Formats store either this or its reciprocal, and only for a power of two are both exact.
    """
    wanted = (amax / amax.new_tensor(spec.element.max * E4M3.max)).clamp(min=SMALLEST_GLOBAL_SCALE)
    return ((wanted.view(torch.int32) + 0x7FFFFF) & EXPONENT_BITS).view(torch.float32)


def scales_for(lowest: Tensor, highest: Tensor, spec: QuantSpec, global_scale: Tensor | None = None) -> Tensor:
    """The scales of blocks whose values run from `lowest` to `highest`, rounded to the grid's scale type."""
    assert spec.scale is not None
    if spec.scale == E8M0:
        # Adding a quarter to the mantissa carries into the exponent from 1.75 up.
        amax = torch.maximum(lowest.abs(), highest.abs())
        exponent = ((amax.view(torch.int32) + (1 << 21)) >> 23) - int(math.log2(spec.element.max))
        return (exponent.clamp(min=1) << 23).view(torch.float32).clamp(max=spec.largest_scale)
    low, high = lowest.new_tensor(spec.element.min), lowest.new_tensor(spec.element.max)
    wanted = torch.maximum(lowest / low, highest / high).clamp(SMALLEST_SCALE, spec.largest_scale)
    if global_scale is None:
        return round_to(wanted, spec.scale)
    return round_to(wanted / global_scale, spec.scale).clamp(min=SMALLEST_E4M3)


def choose_scales(x: Tensor, spec: QuantSpec, amax: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    """The block scales and the global scale of float32 [..., N, K].

    `amax` [..., 1, 1] stands in for the matrix's own largest magnitude, so that gate and up can share a scale.
    """
    if spec.per_tensor or spec.has_global_scale:
        amax = absmax(x) if amax is None else amax
        if spec.per_tensor:
            return scales_for(-amax, amax, spec), None
    global_scale = global_scale_for(amax, spec) if spec.has_global_scale and amax is not None else None
    return _block_scales(x, spec, global_scale), global_scale


def _block_scales(x: Tensor, spec: QuantSpec, global_scale: Tensor | None) -> Tensor:
    blocks = to_blocks(x, spec)
    return scales_for(blocks.amin((-3, -1)), blocks.amax((-3, -1)), spec, global_scale)


def quantize_with(x: Tensor, spec: QuantSpec, scales: Tensor, global_scale: Tensor | None) -> Matrix:
    """The nearest codes of float32 [..., N, K] under the given scales."""
    scaled = from_blocks(to_blocks(x, spec) / block_steps(scales, global_scale), *x.shape[-2:])
    return QuantizedTensor(spec, encode(scaled, spec.element), scales, global_scale)


def quantize(x: Tensor, spec: QuantSpec, amax: Tensor | None = None) -> Matrix:
    """[..., N, K] of any float type, by nearest rounding."""
    x = x.float()
    if spec.scale is None:
        return QuantizedTensor(spec, encode(x, spec.element))
    return quantize_with(x, spec, *choose_scales(x, spec, amax))


def quantize_mlp(matrices: Mapping[str, Matrix], scheme: Scheme) -> dict[str, Matrix]:
    """Round the unrotated matrices of one MLP to `scheme`, keeping their biases.

    The one called "down" is rotated if the scheme says so. The others read the same input and
    run as one matmul, so they share any scale that covers a whole matrix.
    """
    spec = scheme.weights
    weights = {name: dequantize(matrix) for name, matrix in matrices.items()}
    if "down" in weights:
        weights["down"] = rotate(weights["down"], scheme.down_rotation)
    amaxes = {}
    if (spec.per_tensor or spec.has_global_scale) and (shared := weights.keys() - {"down"}):
        amaxes = dict.fromkeys(shared, torch.stack([absmax(weights[name]) for name in shared]).amax(0))
    return {
        name: replace(quantize(weights[name], spec, amaxes.get(name)), bias=matrices[name].bias) for name in weights
    }


def quantize_expert(expert: Expert[Tensor], scheme: Scheme) -> Expert[Tensor]:
    """One expert, or a stack of them."""
    return Expert.of(quantize_mlp(expert.projections, scheme))


def round_activations(x: Tensor, spec: QuantSpec | None, input_scale: Tensor | None = None) -> Tensor:
    """What a kernel that quantizes activations [T, K] to `spec` computes with, as float32."""
    x = x.float()
    if spec is None or not len(x):
        return x
    if not spec.static:
        scales, global_scale = choose_scales(x, spec)
    else:
        assert input_scale is not None
        stored = input_scale.reshape(1, 1)
        scales, global_scale = (_block_scales(x, spec, stored), stored) if spec.has_global_scale else (stored, None)
    steps = block_steps(scales, global_scale)
    return from_blocks(round_to(to_blocks(x, spec) / steps, spec.element) * steps, *x.shape)
