"""Round-to-nearest (RTN) quantization in plain torch, for weights and activations. docs/schemes.md states the rules.

The results are the same bits on every device, so every divisor is a tensor: on CUDA, torch turns a division by a
Python number into a multiplication by its reciprocal. Block scales' divisors are filled on the device, since a CUDA
graph cannot capture a copy from the host.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from moeq.formats.casts import EXPONENT_MASK, block_steps, dequantize, encode, from_blocks, round_to, to_blocks
from moeq.formats.elements import E4M3, E8M0
from moeq.formats.schemes import E8M0_CARRY, SMALLEST_E4M3, SMALLEST_GLOBAL_SCALE, SMALLEST_SCALE, QuantSpec, Scheme
from moeq.formats.tensor import Expert, QuantizedTensor
from moeq.quantizers.hadamard import rotate

MANTISSA_MASK = 0x007FFFFF
"""The mask of a float32's mantissa."""


def absmax_of(x: Tensor) -> Tensor:
    """Return the largest magnitude of each matrix of [..., N, K], as [..., 1, 1]."""
    return x.abs().amax((-2, -1), keepdim=True)


def global_scale_for(absmax: Tensor, spec: QuantSpec) -> Tensor:
    """Return the global scale: the smallest power of two that fits `absmax` under the largest code and block scale.

    Some formats store the global scale and others its reciprocal, and both are exact only for a power of two.
    """
    wanted = (absmax / absmax.new_tensor(spec.element.max * E4M3.max)).clamp(min=SMALLEST_GLOBAL_SCALE)
    return ((wanted.view(torch.int32) + MANTISSA_MASK) & EXPONENT_MASK).view(torch.float32)


def scales_for(lowest: Tensor, highest: Tensor, spec: QuantSpec, global_scale: Tensor | None = None) -> Tensor:
    """Return the scales of blocks whose values run from `lowest` to `highest`, rounded to the spec's scale type."""
    assert spec.scale is not None
    if spec.scale == E8M0:
        absmax = torch.maximum(lowest.abs(), highest.abs())
        exponent = ((absmax.view(torch.int32) + E8M0_CARRY) >> 23) - int(math.log2(spec.element.max))
        return (exponent.clamp(min=1) << 23).view(torch.float32).clamp(max=spec.largest_scale)
    low, high = lowest.new_full((), spec.element.min), lowest.new_full((), spec.element.max)
    wanted = torch.maximum(lowest / low, highest / high).clamp(SMALLEST_SCALE, spec.largest_scale)
    if global_scale is None:
        return round_to(wanted, spec.scale)
    return round_to(wanted / global_scale, spec.scale).clamp(min=SMALLEST_E4M3)


def choose_scales(x: Tensor, spec: QuantSpec, absmax: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    """Return RTN's block scales of float32 [..., N, K], and its global scale if the spec has one.

    `absmax` [..., 1, 1] stands in for the matrix's own absmax, so that gate and up can share a scale.
    """
    if not (spec.per_tensor or spec.has_global_scale):
        return _block_scales(x, spec, None), None
    if absmax is None:
        absmax = absmax_of(x)
    if spec.per_tensor:
        return scales_for(-absmax, absmax, spec), None
    global_scale = global_scale_for(absmax, spec)
    return _block_scales(x, spec, global_scale), global_scale


def _block_scales(x: Tensor, spec: QuantSpec, global_scale: Tensor | None) -> Tensor:
    blocks = to_blocks(x, spec)
    return scales_for(blocks.amin((-3, -1)), blocks.amax((-3, -1)), spec, global_scale)


def quantize_with(x: Tensor, spec: QuantSpec, scales: Tensor, global_scale: Tensor | None) -> QuantizedTensor[Tensor]:
    """Quantize float32 [..., N, K] to the nearest codes under the given scales."""
    scaled = from_blocks(to_blocks(x, spec) / block_steps(scales, global_scale), *x.shape[-2:])
    return QuantizedTensor(spec, encode(scaled, spec.element), scales, global_scale)


def quantize(x: Tensor, spec: QuantSpec, absmax: Tensor | None = None) -> QuantizedTensor[Tensor]:
    """Quantize [..., N, K] of any float type by RTN. `absmax` is as in `choose_scales`."""
    x = x.float()
    if spec.scale is None:
        return QuantizedTensor(spec, encode(x, spec.element))
    scales, global_scale = choose_scales(x, spec, absmax)
    return quantize_with(x, spec, scales, global_scale)


def quantize_mlp(matrices: Mapping[str, QuantizedTensor[Tensor]], scheme: Scheme) -> dict[str, QuantizedTensor[Tensor]]:
    """Quantize the unrotated matrices of one MLP to `scheme` by RTN, keeping their biases.

    The matrix called "down" is rotated if the scheme says so. The others read the same input and run as one matmul,
    so they share any scale that covers a whole matrix.
    """
    spec = scheme.weights
    weights = {name: dequantize(matrix) for name, matrix in matrices.items()}
    if "down" in weights:
        weights["down"] = rotate(weights["down"], scheme.down_rotation)
    absmaxes, sharing = {}, weights.keys() - {"down"}
    if sharing and (spec.per_tensor or spec.has_global_scale):
        absmaxes = dict.fromkeys(sharing, torch.stack([absmax_of(weights[name]) for name in sharing]).amax(0))
    return {
        name: replace(quantize(weight, spec, absmaxes.get(name)), bias=matrices[name].bias)
        for name, weight in weights.items()
    }


def quantize_expert(expert: Expert[Tensor], scheme: Scheme) -> Expert[Tensor]:
    """Quantize one expert, or a stack of them, to `scheme` by RTN."""
    return Expert.of(quantize_mlp(expert.projections, scheme))


def input_scale_for(absmax: Tensor, spec: QuantSpec) -> Tensor:
    """Return the static input scale [1, 1] to store for activations whose calibrated absmax is `absmax`."""
    absmax = absmax.reshape(1, 1)
    return global_scale_for(absmax, spec) if spec.has_global_scale else scales_for(-absmax, absmax, spec)


def activation_scales(x: Tensor, spec: QuantSpec, input_scale: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Return the block scales and the global scale of float32 activations [T, K], dynamic or static.

    A static spec's stored `input_scale` is its global scale if it has one, and otherwise its only scale.
    """
    if not spec.static:
        return choose_scales(x, spec)
    assert input_scale is not None
    input_scale = input_scale.reshape(1, 1)
    if spec.has_global_scale:
        return _block_scales(x, spec, input_scale), input_scale
    return input_scale, None


def round_activations(x: Tensor, spec: QuantSpec | None, input_scale: Tensor | None = None) -> Tensor:
    """Fake-quantize activations [T, K] to `spec`, and return the float32 values that a kernel would compute with."""
    x = x.float()
    if spec is None or not len(x):
        return x
    scales, global_scale = activation_scales(x, spec, input_scale)
    steps = block_steps(scales, global_scale)
    return from_blocks(round_to(to_blocks(x, spec) / steps, spec.element) * steps, *x.shape)
