"""Conversions, division and matrix products that give the same values on a GPU and in Triton's interpreter."""

import triton
import triton.language as tl

from moeq.runtime.backends.triton.arch.float_bits import FP8_SIGN_ALONE, INT8_MAX
from moeq.runtime.backends.triton.arch.interpreter import INTERPRETED, from_float32_by_bits, to_float32_by_bits

INTEGER_MAGIC = tl.constexpr(1.5 * 2.0**23)
"""The number whose addition rounds a small float32 to an integer, and leaves that integer in the sum's low bits."""


@triton.jit
def to_float32(x):
    """Convert values of any element type to float32."""
    return to_float32_by_bits(x) if INTERPRETED else x.to(tl.float32)


@triton.jit
def from_float32(x, DTYPE: tl.constexpr):
    """Convert float32 to the nearest values of DTYPE, ties to even. The 8-bit types saturate."""
    if tl.int8 == DTYPE:
        narrow = (tl.clamp(x, -INT8_MAX, INT8_MAX) + INTEGER_MAGIC).to(tl.int32, bitcast=True).to(tl.int8)
    elif INTERPRETED:
        narrow = from_float32_by_bits(x, DTYPE)
    else:
        narrow = x.to(DTYPE)
    return narrow


@triton.jit
def to_16_bits(x, DTYPE: tl.constexpr):
    """Convert values of any element type to DTYPE, which is bf16 or fp16."""
    return from_float32(to_float32(x), DTYPE) if INTERPRETED or x.dtype.primitive_bitwidth == 16 else x.to(DTYPE)


@triton.jit
def as_fnuz(x):
    """Return the bytes of E4M3 or E5M2 values as the fnuz kind of that type, at half their values. -0 becomes 0."""
    bits = x.to(tl.int8, bitcast=True)
    bits = tl.where(bits == FP8_SIGN_ALONE, tl.zeros_like(bits), bits)
    return bits.to(tl.float8e4b8 if x.dtype == tl.float8e4nv else tl.float8e5b16, bitcast=True)


@triton.jit
def low_half(words, DTYPE: tl.constexpr):
    """Return, as float32, the value of the 16-bit DTYPE that the low half of each int32 word holds."""
    return to_float32(words.to(tl.int16).to(DTYPE, bitcast=True))


@triton.jit
def as_low_half(x, DTYPE: tl.constexpr):
    """Return int32 words whose low halves hold the float32 values x, rounded to the 16-bit DTYPE."""
    return from_float32(x, DTYPE).to(tl.uint16, bitcast=True).to(tl.int32)


@triton.jit
def divide(x, divisor):
    """Return x / divisor, rounded as IEEE division rounds it, since ties between two codes are common."""
    if INTERPRETED:
        quotient = x / divisor
    else:  # one Newton step on the product costs a third of a division
        reciprocal = tl.div_rn(tl.full(divisor.shape, 1.0, tl.float32), divisor)
        estimate = x * reciprocal
        quotient = tl.fma(tl.fma(-estimate, divisor, x), reciprocal, estimate)
    return quotient


@triton.jit
def dot(a, b, acc):
    """Return acc + a @ b, in the type of `acc`."""
    if INTERPRETED and a.dtype != tl.int8:
        acc = tl.dot(to_float32(a), to_float32(b), acc)
    else:
        acc = tl.dot(a, b, acc, out_dtype=acc.dtype)
    return acc
