"""The limits of the narrow number formats, and rounding to those formats within float32."""

import triton
import triton.language as tl

from moeq.formats.elements import E2M1, E4M3, INT8

E4M3_MAX = tl.constexpr(E4M3.max)
E2M1_MAX = tl.constexpr(E2M1.max)
INT8_MAX = tl.constexpr(INT8.max)
FNUZ_FACTOR = tl.constexpr(2.0)
"""The value of an FP8 byte, over the value of the same byte in the fnuz kind of its type."""
FP8_SIGN_ALONE = tl.constexpr(-128)
"""The byte 0x80 as an int8, which is -0 in FP8, and NaN in its fnuz kind."""
FP32_MANTISSA_BITS = tl.constexpr(23)
FP32_EXPONENT_MASK = tl.constexpr(0x7F800000)
FP32_MAGNITUDE_MASK = tl.constexpr(0x7FFFFFFF)


@triton.jit
def round_to_e4m3(x):
    """Round float32 values within E4M3's range to the nearest E4M3 value, and return them as float32."""
    return _round_mantissa(x, MANTISSA_BITS=3, SMALLEST_NORMAL=2.0**-6)


@triton.jit
def round_to_e2m1(x):
    """Round float32 values within E2M1's range to the nearest E2M1 value, and return them as float32."""
    return _round_mantissa(x, MANTISSA_BITS=1, SMALLEST_NORMAL=1.0)


@triton.jit
def _round_mantissa(x, MANTISSA_BITS: tl.constexpr, SMALLEST_NORMAL: tl.constexpr):
    """Round small float32 values to MANTISSA_BITS bits of mantissa, ties to even."""
    binade = (x.to(tl.int32, bitcast=True) & FP32_EXPONENT_MASK).to(tl.float32, bitcast=True)
    binade = tl.maximum(binade, SMALLEST_NORMAL)
    magic = binade * (1.5 * 2.0 ** (FP32_MANTISSA_BITS - MANTISSA_BITS))  # its last place is the step to round to
    return (x + magic) - magic
