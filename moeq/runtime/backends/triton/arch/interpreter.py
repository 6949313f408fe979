"""Conversions of narrow floats by bit operations, for Triton's interpreter, whose own conversions are wrong."""

import triton
import triton.language as tl

from moeq.runtime.backends.triton.arch.float_bits import E4M3_MAX, FNUZ_FACTOR, FP8_SIGN_ALONE, round_to_e4m3

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
"""Whether Triton's interpreter runs the kernels, in place of a GPU."""

E4M3_REBIAS = tl.constexpr(2.0 ** (127 - 7))
"""The factor between an E4M3 value and the float32 that has the same exponent and mantissa fields."""


@triton.jit
def to_float32_by_bits(x):
    """Convert values of any element type to float32."""
    if x.dtype == tl.bfloat16:
        wide = (x.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif x.dtype == tl.float8e5:
        wide = (x.to(tl.int8, bitcast=True).to(tl.int16) << 8).to(tl.float16, bitcast=True).to(tl.float32)
    elif x.dtype == tl.float8e4nv:
        bits = x.to(tl.int8, bitcast=True).to(tl.int32)
        wide = ((bits >> 7 << 31) | (bits & 0x7F) << 20).to(tl.float32, bitcast=True) * E4M3_REBIAS
    elif x.dtype == tl.float8e4b8 or x.dtype == tl.float8e5b16:
        bits = x.to(tl.int8, bitcast=True)
        usual = bits.to(tl.float8e4nv if x.dtype == tl.float8e4b8 else tl.float8e5, bitcast=True)
        wide = tl.where(bits == FP8_SIGN_ALONE, float("nan"), to_float32_by_bits(usual) / FNUZ_FACTOR)
    else:
        wide = x.to(tl.float32)
    return wide


@triton.jit
def from_float32_by_bits(x, DTYPE: tl.constexpr):
    """Convert float32 to the nearest values of the float type DTYPE, ties to even. E4M3 saturates."""
    if tl.bfloat16 == DTYPE:
        bits = x.to(tl.int32, bitcast=True)
        narrow = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(tl.int16).to(DTYPE, bitcast=True)
    elif tl.float8e4nv == DTYPE:
        bits = (round_to_e4m3(tl.clamp(x, -E4M3_MAX, E4M3_MAX)) / E4M3_REBIAS).to(tl.int32, bitcast=True)
        narrow = (bits >> 24 & 0x80 | bits >> 20 & 0x7F).to(tl.int8).to(DTYPE, bitcast=True)
    elif tl.float8e4b8 == DTYPE:  # a value past the largest becomes NaN, as it may on a chip
        bits = from_float32_by_bits(x * FNUZ_FACTOR, tl.float8e4nv).to(tl.int8, bitcast=True)
        bits = tl.where(bits == FP8_SIGN_ALONE, 0, bits)
        narrow = tl.where(tl.abs(x) * FNUZ_FACTOR <= E4M3_MAX, bits, FP8_SIGN_ALONE).to(tl.int8).to(DTYPE, bitcast=True)
    else:
        narrow = x.to(DTYPE)
    return narrow
