"""Bounds on how far rounding can move a weight or an expert's output.

They follow from the declared properties of the element and scale types, not from the quantizer's code.
An energy is a sum of squares.
"""

import math
from collections.abc import Mapping
from typing import SupportsFloat

import torch
from torch import Tensor

from moeq.formats.schemes import SMALLEST_SCALE, QuantSpec

CALIBRATED_ALLOWANCE = 1.4
"""The factor on a bound for GPTQ, which moves weights further than RTN does to cancel errors in the output."""
BACKEND_ALLOWANCE = 1.1
"""The factor by which a backend's error may exceed the torch backend's, since some activations round the other way."""
GATE_GAIN = 1.5
"""The most by which a gated activation multiplies a small relative error in the gate."""
SQUARE_GAIN = 2.0
"""The most by which an ungated activation multiplies a small relative error. The steepest one is a square."""
FLOAT32_SUMS = 2.0**-16
"""The relative error allowed for float32 sums taken in another order."""
FAR_OFF = math.sqrt(0.5)
"""The relative error at which a layer fails on real text. An error of this size has half the energy of the signal."""
SIZE_RATIO = math.sqrt(2)
"""The factor by which an output's norm may differ from the source's. Noise as large as `FAR_OFF` adds only 22%."""
UNROUNDED_LIMIT = 2.0**-3
"""The relative error allowed to a transformed part that is not quantized: twice what rounding it to FP8 could give.

Storing it in bf16 gives 32 times less, but attention magnifies that by a factor that no format bounds.
"""
CLIPPING_ALLOWANCE = 2.0
"""The factor on a bound for static input scales, which may clip a text that they were not calibrated on."""


def nan_as_inf(value: SupportsFloat) -> float:
    """Return a value as a float, with infinity for NaN, which would pass every test of the form `value > limit`."""
    return math.inf if math.isnan(value) else float(value)


def relative_error(error_energy: float, signal_energy: float) -> float:
    """Return the ratio of two norms, given their squares. NaN becomes infinity, so that it sorts as the worst."""
    if error_energy == 0:
        return 0.0
    if signal_energy == 0:
        return math.inf
    return nan_as_inf(math.sqrt(error_energy / signal_energy))


def relative_distance(found: Tensor, expected: Tensor) -> float:
    """Return the norm of the difference between two tensors, divided by the norm of the second."""
    return relative_error(float((found - expected).double().square().sum()), float(expected.double().square().sum()))


def median_token_error(errors: Tensor, signals: Tensor) -> float:
    """Return the median relative error, given each token's energy of the error and of the signal [T]."""
    return nan_as_inf((errors / signals).where(errors != 0, 0).sqrt().median())


def relative_step(spec: QuantSpec) -> float:
    """Return half the distance between neighbouring normal floats, relative to the lower one."""
    mantissa_bits = spec.element.mantissa_bits
    if mantissa_bits is None:
        return 0.0
    return 2.0 ** -(mantissa_bits + 1)


def absolute_step(spec: QuantSpec) -> float:
    """Return half the distance between the codes nearest to zero, relative to the block's absmax."""
    element, scale = spec.element, spec.scale
    if scale is None or scale.mantissa_bits is None:
        return 0.0
    if scale.mantissa_bits == 0:  # a power-of-two scale can leave the absmax at 0.875 of the top binade
        least_scaled_absmax = 0.875 * 2 ** int(math.log2(element.max))
    else:  # any other leaves it below the largest code only by the scale's own rounding
        least_scaled_absmax = element.max / (1 + 2.0**-scale.mantissa_bits)
    half_step = 0.5 if element.is_integer else relative_step(spec) * 2.0**element.min_exponent
    return half_step / least_scaled_absmax


def worst_block_energies(energies: Tensor, absmaxes: Tensor, spec: QuantSpec, block_size: int, absmax: float) -> Tensor:
    """Return the largest sum of squared errors that RTN can give each block, from the blocks' energies and absmaxes.

    `absmax` is that of all the matrices that share a global or per-tensor scale with this one.
    """
    block_absmax = absmaxes.new_full((1, 1), absmax) if spec.per_tensor else absmaxes
    absolute_error = block_absmax * absolute_step(spec) + SMALLEST_SCALE
    if spec.has_global_scale:
        # The block scales have a smallest step too, under a global scale of up to twice the exact one.
        assert spec.scale is not None and spec.scale.mantissa_bits is not None
        smallest_block_scale = 2.0 ** (spec.scale.min_exponent - spec.scale.mantissa_bits)
        absolute_error += absmax * smallest_block_scale / spec.scale.max
    return relative_step(spec) ** 2 * energies + block_size * absolute_error.square()


def activation_bound(spec: QuantSpec | None, columns: int, dtype: torch.dtype) -> float:
    """Return the worst relative error of a token's `columns` activations: that of a block with one outlier."""
    dtype_error = 0.0 if dtype == torch.float32 else torch.finfo(dtype).eps
    if spec is None:
        return dtype_error
    _, block_size = spec.block_shape(1, columns)
    return math.hypot(dtype_error, relative_step(spec), absolute_step(spec) * math.sqrt(block_size))


def output_bound(weight_bounds: Mapping[str, float], input_bound: float, intermediate_bound: float) -> float:
    """Return the bound on an expert's output, from those on its matrices and their inputs, taken as independent."""
    gains = {"gate": GATE_GAIN, "up": 1.0} if "gate" in weight_bounds else {"up": SQUARE_GAIN}
    terms = [gain * math.hypot(weight_bounds[name], input_bound) for name, gain in gains.items()]
    return math.hypot(*terms, weight_bounds["down"], intermediate_bound, FLOAT32_SUMS)


def real_text_bound(random_bound: float, static_scales: bool) -> float:
    """Return the bound on a layer's error on real text, given the one on random tokens.

    Real tokens have outlier channels that no format bounds, so right weights fail only when far off. Static input
    scales are held closer, since no other check compares them with real activations.
    """
    return min(CLIPPING_ALLOWANCE * random_bound, FAR_OFF) if static_scales else FAR_OFF
