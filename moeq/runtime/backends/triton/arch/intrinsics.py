"""Small operations that are inline PTX where the `DeviceCaps` CAPS allow it, and plain Triton everywhere else."""

import triton
import triton.language as tl

from moeq.runtime.backends.triton.arch.interpreter import INTERPRETED
from moeq.runtime.backends.triton.arch.numerics import as_low_half, from_float32, low_half, to_float32


@triton.jit
def round_through(x, DTYPE: tl.constexpr, CAPS: tl.constexpr):
    """Round float32 values to the nearest of a 16-bit type, and return them as float32."""
    if CAPS.has_ptx and not INTERPRETED and tl.bfloat16 == DTYPE:  # a pair converts four times as fast as one value
        x = tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $1, 0f00000000;", "=r,r", [x], tl.float32, True, 1)
    else:
        x = to_float32(from_float32(x, DTYPE))
    return x


@triton.jit
def logistic_exp2(x, CAPS: tl.constexpr):
    """Return 1 / (1 + 2^x), without the care for denormals that triples the cost of `tl.sigmoid`."""
    if CAPS.has_ptx and not INTERPRETED:
        ptx: tl.constexpr = "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 0f3F800000; rcp.approx.ftz.f32 $0, $0;"
        y = tl.inline_asm_elementwise(ptx, "=f,f", [x], tl.float32, True, 1)
    else:  # the cap keeps the power finite
        y = 1 / (1 + tl.exp2(tl.minimum(x, 127.0)))
    return y


@triton.jit
def scale_ratio(a, b, CAPS: tl.constexpr):
    """Return a / b for normal float32 scales below 2^126, without the care for others that costs nine instructions."""
    if CAPS.has_ptx and not INTERPRETED:
        ratio = tl.inline_asm_elementwise("div.approx.ftz.f32 $0, $1, $2;", "=f,f,f", [a, b], tl.float32, True, 1)
    else:
        ratio = a / b
    return ratio


@triton.jit
def fma_pairs(a, b, c, DTYPE: tl.constexpr, CAPS: tl.constexpr):
    """Return a * b + c for int32 words that each hold two values of the 16-bit DTYPE."""
    if CAPS.has_ptx and not INTERPRETED:
        ptx: tl.constexpr = "fma.rn.f16x2 $0, $1, $2, $3;" if tl.float16 == DTYPE else "fma.rn.bf16x2 $0, $1, $2, $3;"
        pairs = tl.inline_asm_elementwise(ptx, "=r,r,r,r", [a, b, c], tl.int32, True, 1)
    else:
        low = low_half(a, DTYPE) * low_half(b, DTYPE) + low_half(c, DTYPE)
        high = low_half(a >> 16, DTYPE) * low_half(b >> 16, DTYPE) + low_half(c >> 16, DTYPE)
        pairs = as_low_half(low, DTYPE) | as_low_half(high, DTYPE) << 16
    return pairs


@triton.jit
def and_or(words, KEEP: tl.constexpr, SET: tl.constexpr, CAPS: tl.constexpr):
    """Return words & KEEP | SET, which is one instruction in PTX, where the compiler would make two."""
    if CAPS.has_ptx and not INTERPRETED:
        operands = [words, tl.full(words.shape, KEEP, tl.int32), tl.full(words.shape, SET, tl.int32)]
        words = tl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", operands, tl.int32, True, 1)
    else:
        words = words & KEEP | SET
    return words


@triton.jit
def permute_bytes(low, high, selectors, CAPS: tl.constexpr):
    """Return words whose byte i is the one of (high, low)'s eight bytes that nibble i of `selectors` numbers."""
    if CAPS.has_ptx and not INTERPRETED:
        operands = [low, high, selectors]
        words = tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", operands, tl.int32, True, 1)
    else:
        words = 0
        for i in tl.static_range(4):
            number = selectors >> 4 * i & 7
            byte = tl.where(number < 4, low, high) >> 8 * (number & 3) & 0xFF
            words = byte << 8 * i | words
    return words
