"""Intrinsics in plain Triton, for wherever there is no PTX. Each is the twin of one in `nvidia.py`."""

import triton
import triton.language as tl

from moeq.runtime.backends.triton.arch.numerics import as_low_half, from_float32, low_half, to_float32


@triton.jit
def round_through(x, DTYPE: tl.constexpr):
    """Round float32 values to the nearest of a 16-bit type, and return them as float32."""
    return to_float32(from_float32(x, DTYPE))


@triton.jit
def logistic_exp2(x):
    """Return 1 / (1 + 2^x), with x capped so that the power stays finite."""
    return 1 / (1 + tl.exp2(tl.minimum(x, 127.0)))


@triton.jit
def fma_pairs(a, b, c, DTYPE: tl.constexpr):
    """Return a * b + c for int32 words that each hold two values of the 16-bit DTYPE."""
    low = low_half(a, DTYPE) * low_half(b, DTYPE) + low_half(c, DTYPE)
    high = low_half(a >> 16, DTYPE) * low_half(b >> 16, DTYPE) + low_half(c >> 16, DTYPE)
    return as_low_half(low, DTYPE) | as_low_half(high, DTYPE) << 16


@triton.jit
def and_or(words, KEEP: tl.constexpr, SET: tl.constexpr):
    """Return words & KEEP | SET."""
    return words & KEEP | SET


@triton.jit
def permute_bytes(low, high, selectors):
    """Return words whose byte i is the one of (high, low)'s eight bytes that nibble i of `selectors` numbers."""
    words = 0
    for i in tl.static_range(4):
        number = selectors >> 4 * i & 7
        byte = tl.where(number < 4, low, high) >> 8 * (number & 3) & 0xFF
        words = byte << 8 * i | words
    return words


@triton.jit
def wait_for_dots():
    """Do nothing, since only Hopper's tensor cores need a wait."""


@triton.jit
def gdc_wait(USE_PDL: tl.constexpr):
    """Do nothing, since without programmatic dependent launch the previous kernel is already complete."""


@triton.jit
def gdc_launch_dependents(USE_PDL: tl.constexpr):
    """Do nothing, since without programmatic dependent launch the next kernel cannot start early."""


@triton.jit
def prefetch_to_l2(first, stride, length, num_rows, MAX_ROWS: tl.constexpr, NUM_THREADS: tl.constexpr):
    """Do nothing, since plain Triton has no prefetch."""
