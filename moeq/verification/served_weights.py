"""The weights that an engine computes with, where it rounds the stored ones again as it loads them."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from moeq.checkpoint.layers import Layer
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.to_torch import as_tensor, load_experts, load_tensor
from moeq.formats.casts import decode, dequantize, encode, round_to
from moeq.formats.elements import E4M3
from moeq.formats.schemes import FP8_PER_ROW, QuantSpec, Scheme, identify
from moeq.formats.tensor import Expert, QuantizedTensor, stack
from moeq.quantizers.rtn import quantize


def load_served_experts(
    checkpoint: Checkpoint, layer: Layer, served: Scheme, device: torch.device
) -> tuple[Expert[Tensor], Scheme]:
    """Return `served_weights` of all a layer's experts, of which only one at a time is ever in float32."""
    if served.weights == layer.scheme.weights:
        return load_experts(checkpoint, layer, device=device), served
    stored = (load_experts(checkpoint, layer, [index], device) for index in range(layer.shape.count))
    experts, schemes = zip(*(served_weights(expert, layer.scheme, served) for expert in stored), strict=True)
    return stack(experts, torch.cat), schemes[0]


def load_served_tensor(checkpoint: Checkpoint, served: Mapping[Scheme, Scheme], name: str) -> Tensor:
    """Return `load_tensor`, or a quantized linear's weight as an engine holds it for its `served` scheme."""
    module = name.removesuffix(".weight")
    linear = checkpoint.linears.get(module)
    if linear is None or served[linear.scheme].weights == linear.scheme.weights:
        return load_tensor(checkpoint, name)
    return dequantize(_rounded_again(checkpoint.read_linear(module).map(as_tensor), served[linear.scheme].weights))


def served_weights(weights: Expert[Tensor], stored: Scheme, served: Scheme) -> tuple[Expert[Tensor], Scheme]:
    """Return `stored` weights as an engine holds them for the scheme `served`, and the scheme that runs them."""
    if served.weights == stored.weights:
        return weights, served
    matrices = {
        name: replace(_rounded_again(matrix, served.weights), bias=matrix.bias, input_scale=matrix.input_scale)
        for name, matrix in weights.projections.items()
    }
    held_as = identify(matrices["down"].spec, served.activations)
    return Expert.of(matrices), replace(held_as, down_rotation=served.down_rotation)


def _rounded_again(matrix: QuantizedTensor[Tensor], spec: QuantSpec) -> QuantizedTensor[Tensor]:
    if spec.element.is_integer and spec.scale == E4M3:
        return _with_fp8_scales(matrix)
    return quantize(dequantize(matrix), spec)


def _with_fp8_scales(matrix: QuantizedTensor[Tensor]) -> QuantizedTensor[Tensor]:
    """Return integer weights as CUTLASS's mixed-input kernel sees them: FP8, with one scale for each row.

    The codes are kept. Each row's group scales are rounded to FP8, leaving room for the largest code, and the kernel
    looks up each product of a code and its scale in a table of FP8 values.
    """
    assert matrix.scales is not None
    largest_code = -matrix.spec.element.min
    rounded = quantize(matrix.scales, FP8_PER_ROW)
    assert rounded.scales is not None
    group_scales = round_to(decode(rounded.codes, E4M3) / largest_code, E4M3)
    products = dequantize(replace(matrix, scales=group_scales))
    return QuantizedTensor(FP8_PER_ROW, encode(products, E4M3), rounded.scales * largest_code)
