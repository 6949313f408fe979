"""How far rounding can move a weight or an output. These follow from the format, not from the quantizer's code."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from moeq.formats.casts import to_blocks
from moeq.formats.elements import BF16, E4M3, E8M0
from moeq.formats.schemes import SMALLEST_E4M3, SMALLEST_SCALE, QuantSpec

CALIBRATED_ALLOWANCE = 1.4
"""The factor on a bound for GPTQ, which moves weights further than RTN does to cancel errors in the output."""
BACKEND_ALLOWANCE = 1.1
"""The factor on the torch backend's error for the same codes in another, where some activations round the other way."""
GATE_GAIN = 1.5
"""The most by which a gated activation multiplies a small relative error in the gate."""
SQUARE_GAIN = 2.0
"""The same for an activation with no gate, of which the steepest is a square."""
FLOAT32_SUMS = 2.0**-16
"""The relative error allowed for float32 sums taken in another order."""
FAR_OFF = math.sqrt(0.5)
"""The relative error from which an output has lost half of the source's energy, so that noise matches signal."""
CLIPPING_ALLOWANCE = 2.0
"""The factor on a bound for static input scales, which may clip a text that they were not calibrated on."""


def relative_error(error_energy: float, signal_energy: float) -> float:
    """Return the ratio of two norms, given their squares. NaN becomes infinity, so that it sorts as the worst."""
    if error_energy == 0:
        return 0.0
    if signal_energy == 0 or math.isnan(error_energy):
        return math.inf
    return math.sqrt(error_energy / signal_energy)


def relative_step(spec: QuantSpec) -> float:
    """Return half the distance between neighbouring normal floats, relative to the lower one."""
    mantissa_bits = spec.element.mantissa_bits
    return 0.0 if mantissa_bits is None else 2.0 ** -(mantissa_bits + 1)


def absolute_step(spec: QuantSpec) -> float:
    """Return half the distance between the codes nearest to zero, relative to the block's absmax."""
    element, scale = spec.element, spec.scale
    if scale is None or scale.mantissa_bits is None:
        return 0.0
    if scale == E8M0:  # a power-of-two scale can leave the absmax at 0.875 of the top binade
        least_scaled_absmax = 0.875 * 2 ** int(math.log2(element.max))
    else:  # any other leaves it below the largest code only by the scale's own rounding
        least_scaled_absmax = element.max / (1 + 2.0**-scale.mantissa_bits)
    half_step = 0.5 if element.is_integer else relative_step(spec) * 2.0**element.min_exponent
    return half_step / least_scaled_absmax


def block_energies(x: Tensor, spec: QuantSpec) -> Tensor:
    """Return the sum of squares of each block of x [N, K]."""
    return to_blocks(x, spec).square().sum(-1).sum(-2)


def worst_block_energies(source: Tensor, spec: QuantSpec, absmax: float) -> Tensor:
    """Return the largest sum of squared errors that RTN can give each block of float32 [N, K].

    `absmax` is that of all the matrices that share a global or per-tensor scale with this one.
    """
    blocks = to_blocks(source, spec)
    block_absmax = source.new_full((1, 1), absmax) if spec.per_tensor else blocks.abs().amax(-1).amax(-2)
    floor = block_absmax * absolute_step(spec) + SMALLEST_SCALE
    if (
        spec.has_global_scale
    ):  # the block scales have a smallest step too, under a global scale up to twice the exact one
        floor += absmax * SMALLEST_E4M3 / E4M3.max
    count = blocks.shape[-3] * blocks.shape[-1]
    return relative_step(spec) ** 2 * block_energies(source, spec) + count * floor.square()


def activation_bound(spec: QuantSpec | None, columns: int, dtype: torch.dtype) -> float:
    """Return the worst relative error of a token's `columns` activations: that of a block with one outlier."""
    dtype_error = 0.0 if dtype == torch.float32 else 2.0 ** -(BF16.mantissa_bits or 0)
    if spec is None:
        return dtype_error
    return math.hypot(dtype_error, relative_step(spec), absolute_step(spec) * math.sqrt(spec.block[1] or columns))


def output_bound(weights: Mapping[str, float], inputs: float, hidden: float) -> float:
    """Return the bound on an expert's output, from those on its matrices and two activations, taken as independent."""
    gains = {"gate": GATE_GAIN, "up": 1.0} if "gate" in weights else {"up": SQUARE_GAIN}
    terms = [gain * math.hypot(weights[name], inputs) for name, gain in gains.items()]
    return math.hypot(*terms, weights["down"], hidden, FLOAT32_SUMS)


def real_text_bound(random_bound: float, static_scales: bool) -> float:
    """Return the bound on a layer's error on real text, given the one on random tokens.

    Real tokens have outlier channels that no format bounds, so right weights fail only when far off. Static input
    scales are held closer, since no other check compares them with real activations.
    """
    return min(CLIPPING_ALLOWANCE * random_bound, FAR_OFF) if static_scales else FAR_OFF
