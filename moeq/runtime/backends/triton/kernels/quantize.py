"""Device functions that quantize a tile of activations and store it with its scales."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from moeq.formats import schemes
from moeq.runtime.backends.triton.arch.float_bits import (
    E2M1_MAX,
    E4M3_MAX,
    FNUZ_FACTOR,
    FP32_MAGNITUDE_MASK,
    FP32_MANTISSA_BITS,
    round_to_e2m1,
    round_to_e4m3,
)
from moeq.runtime.backends.triton.arch.numerics import divide, from_float32
from moeq.runtime.backends.triton.kernels.activation import KEEP_NAN

SMALLEST_SCALE = tl.constexpr(schemes.SMALLEST_SCALE)
SMALLEST_E4M3 = tl.constexpr(schemes.SMALLEST_E4M3)
E8M0_CARRY = tl.constexpr(schemes.E8M0_CARRY)
E2M1_MAX_EXPONENT = tl.constexpr(2)
E4M3_MAX_EXPONENT = tl.constexpr(8)


class ActivationBuffer(NamedTuple):
    """The input or the output of a matmul, with its scales if it is quantized."""

    data: Tensor
    """The values or codes, [rows, width]."""
    scales: Tensor | None
    """The dynamic scales of rows or groups, float32 [rows, groups]."""
    scale_or_absmax: Tensor | None
    """The float32 static scale, or one for each expert, or the absmax from which one dynamic scale is made."""
    width: int

    @classmethod
    def unquantized(cls, data: Tensor) -> "ActivationBuffer":
        """Return a buffer of the plain floats `data`."""
        return cls(data, scales=None, scale_or_absmax=None, width=data.shape[1])


@triton.jit
def quantize_and_store(x, out, row, row_mask, first_column, expert, QUANT: tl.constexpr, CAPS: tl.constexpr):
    """Write the float32 tile x to these rows of the `ActivationBuffer` `out`, quantized unless QUANT is None.

    `expert` gives each row's expert if each has its own static scale, and is otherwise None.
    """
    M: tl.constexpr = x.shape[0]
    N: tl.constexpr = x.shape[1]
    if QUANT is not None:
        GROUP_SIZE: tl.constexpr = QUANT.group_size or N
        GROUPS: tl.constexpr = N // GROUP_SIZE
        x = x.reshape(M, GROUPS, GROUP_SIZE)
        scale_or_absmax = tl.full([M, GROUPS], 1.0, tl.float32)
        if expert is not None:
            scale_or_absmax *= tl.load(out.scale_or_absmax + expert)[:, None]
        elif out.scale_or_absmax is not None:
            scale_or_absmax *= tl.load(out.scale_or_absmax)
        if QUANT.scaling == "static":
            scale = scale_or_absmax
        elif QUANT.scaling == "tensor":
            scale = _scale_from_absmax(absmax=scale_or_absmax, global_scale=None, QUANT=QUANT)
        else:
            scale = _scale_from_absmax(absmax=_absmax(x, 2), global_scale=scale_or_absmax, QUANT=QUANT)
        divisor = scale * scale_or_absmax if QUANT.scaling == "e4m3" else scale
        x = divide(x, divisor[:, :, None])
        if QUANT.emulated_fp4:
            x = round_to_e2m1(tl.clamp(x, -E2M1_MAX, E2M1_MAX, KEEP_NAN)) * scale[:, :, None]
        elif out.data.dtype.element_ty != tl.int8 and not CAPS.has_ptx:  # PTX's conversion is known to saturate
            x = tl.clamp(x, -E4M3_MAX, E4M3_MAX, KEEP_NAN)
            if CAPS.fp8_is_fnuz:  # the halves round to the bytes that the values have in E4M3
                x *= 1 / FNUZ_FACTOR
        x = x.reshape(M, N)
        if out.scales is not None:
            groups_per_row = tl.cdiv(out.width, QUANT.group_size) if QUANT.group_size else 1
            group = first_column // GROUP_SIZE + tl.arange(0, GROUPS)
            scale_pointers = out.scales + row[:, None] * groups_per_row + group
            tl.store(scale_pointers, scale, row_mask[:, None] & (group < groups_per_row))
    column = first_column + tl.arange(0, N)
    pointers = out.data + row[:, None].to(tl.int64) * out.width + column
    tl.store(pointers, from_float32(x, out.data.dtype.element_ty), row_mask[:, None] & (column < out.width))


@triton.jit
def _absmax(x, AXIS: tl.constexpr):
    """Return the largest magnitude along an axis, or NaN if there is one.

    The values are compared as integers so that NaN wins: int8 has no code for it, and only a scale can pass it on.
    """
    return tl.max(x.to(tl.int32, bitcast=True) & FP32_MAGNITUDE_MASK, AXIS).to(tl.float32, bitcast=True)


@triton.jit
def _scale_from_absmax(absmax, global_scale, QUANT: tl.constexpr):
    """Return the scale for a group with this absmax, by the rule of `quantizers/rtn.py`."""
    if QUANT.scaling == "e8m0":
        MAX_EXPONENT: tl.constexpr = E2M1_MAX_EXPONENT if QUANT.emulated_fp4 else E4M3_MAX_EXPONENT
        exponent = ((absmax.to(tl.int32, bitcast=True) + E8M0_CARRY) >> FP32_MANTISSA_BITS) - MAX_EXPONENT
        scale = (tl.maximum(exponent, 1) << FP32_MANTISSA_BITS).to(tl.float32, bitcast=True)
        scale = tl.minimum(scale, QUANT.largest_scale)
    else:
        scale = tl.div_rn(absmax, tl.full(absmax.shape, QUANT.element_max, tl.float32))
        scale = tl.clamp(scale, SMALLEST_SCALE, QUANT.largest_scale, KEEP_NAN)
        if QUANT.scaling == "e4m3":
            scale = round_to_e4m3(tl.minimum(tl.div_rn(scale, global_scale), E4M3_MAX))
            scale = tl.maximum(scale, SMALLEST_E4M3)
    return scale
