"""Device functions that turn words of 4-bit codes and scales into what the tensor cores multiply, in registers.

`weight_format.py` describes the words. A *pair* is an int32 that holds two 16-bit floats, and a *quad* four bytes.
"""

import triton
import triton.language as tl

from moeq.runtime.backends.triton import weight_format
from moeq.runtime.backends.triton.arch.intrinsics import and_or, fma_pairs, permute_bytes
from moeq.runtime.backends.triton.arch.numerics import as_low_half, low_half


def _word(bits: int) -> tl.constexpr:
    """Return 32 bits as a compile-time constant: the signed int32 that has them."""
    return tl.constexpr(int.from_bytes(bits.to_bytes(4), signed=True))


SLAB_ROWS = tl.constexpr(weight_format.SLAB_ROWS)
HALF_SLAB = tl.constexpr(weight_format.HALF_SLAB)
RUN_COLUMNS = tl.constexpr(weight_format.RUN_COLUMNS)
THREADS_PER_ROW = tl.constexpr(weight_format.THREADS_PER_ROW)
WORDS_PER_COLUMN = tl.constexpr(weight_format.WORDS_PER_COLUMN)
E5M2_MIDDLE_BINADE = tl.constexpr(weight_format.E5M2_MIDDLE_BINADE)

# Pairs.
BOTH_HALVES = _word(0x00010001)
PAIR_SIGNS = _word(0x80008000)
PAIR_LOW_NIBBLES = _word(0x000F000F)
FP16_ONE, FP16_1024, FP16_MINUS_1032 = _word(0x3C003C00), _word(0x64006400), _word(0xE408E408)
BF16_ONE, BF16_128, BF16_MINUS_136 = _word(0x3F803F80), _word(0x43004300), _word(0xC308C308)
BF16_2_TO_THE_126 = _word(0x7E807E80)
BF16_MANTISSA_BITS = tl.constexpr(7)
E2M1_FIELDS = _word(0x81C081C0)
"""The bits of a pair of bf16 that an E2M1 code fills: the sign, the two lowest of the exponent, and one of mantissa."""
E2M1_EXPONENT_FIELDS, E2M1_MANTISSA_FIELDS = _word(0x01800180), _word(0x00400040)
E5M3_OFFSET_AS_BF16 = _word((weight_format.E5M3_OFFSET << 4) * 0x00010001)

# Quads.
QUAD_SIGNS = _word(0x80808080)
QUAD_HIGH_NIBBLES = _word(0xF0F0F0F0)
QUAD_LOW_BITS = _word(0x01010101)
QUAD_LOW_3_BITS = _word(0x07070707)
NIBBLE_MAGNITUDES = _word(0x77777777)
E4M3_SIGN_AND_ONE = tl.constexpr(0x81)
E5M2_TABLE_LOW, E5M2_TABLE_HIGH = _word(0x0A080400), _word(0x12100E0C)
"""E2M1's eight magnitudes as E5M2 bytes in the lowest binade: 0, 0.5, 1 and 1.5 (low), and 2, 3, 4 and 6 (high)."""
E5M2_BINADE_LOW, E5M2_BINADE_HIGH = _word(0x04040400), _word(0x04040404)
"""The addends that double each magnitude in the two E5M2 tables, and leave the zero as it is."""

# Selectors of `permute_bytes`, where byte 4 is a zero.
LOW_HALF_TWICE, HIGH_HALF_TWICE = _word(0x1010), _word(0x3232)
BYTE_0_ONCE, NEXT_BYTE_ONCE = _word(0x4440), _word(0x0001)
BYTE_0_IN_EACH_HALF, NEXT_BYTE_IN_EACH_HALF = _word(0x4040), _word(0x0101)


@triton.jit
def decode_words(words, scale_words, DTYPE: tl.constexpr, FORMAT: tl.constexpr, CAPS: tl.constexpr):
    """Decode words [slabs, 2 K] to a tile [16 slabs, K] for inputs of DTYPE, times `scale_words` if they are folded."""
    SLABS: tl.constexpr = words.shape[0]
    RUNS: tl.constexpr = words.shape[1] // (RUN_COLUMNS * WORDS_PER_COLUMN)
    words = words.reshape(SLABS, RUNS, HALF_SLAB, THREADS_PER_ROW, 2)  # slab, run, row, thread, half of the slab
    if FORMAT.word_layout == "int4-bf16":
        tile = _pairs_to_tile(_int4_to_pairs(words, scale_words, DTYPE, FORMAT, CAPS), DTYPE)
    elif FORMAT.word_layout == "e2m1-bf16":
        tile = _pairs_to_tile(_e2m1_to_pairs(words, scale_words, FORMAT, CAPS), tl.bfloat16)
    elif FORMAT.word_layout == "int4-int8":
        tile = _quads_to_tile(_int4_to_int8_quads(words), tl.int8)
    elif FORMAT.word_layout == "int4-e4m3":
        tile = _quads_to_tile(_int4_to_e4m3_quads(words), tl.float8e4nv)
    else:
        tile = _quads_to_tile(_e2m1_to_e5m2_quads(words, scale_words, FORMAT, CAPS), tl.float8e5)
    return tile


@triton.jit
def _pairs_to_tile(pairs, DTYPE: tl.constexpr):
    """Arrange pairs [slab, run, row, thread, half, 2, 2] as a tile of DTYPE, which moves nothing between threads."""
    values = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(DTYPE, bitcast=True)
    return values.permute(0, 4, 2, 1, 6, 5, 3, 7).reshape(pairs.shape[0] * SLAB_ROWS, pairs.shape[1] * RUN_COLUMNS)


@triton.jit
def _quads_to_tile(quads, DTYPE: tl.constexpr):
    """Arrange quads [slab, run, row, thread, half, 2] as a tile of DTYPE, which moves nothing between threads."""
    even = tl.join(quads.to(tl.int8), (quads >> 16).to(tl.int8))
    odd = tl.join((quads >> 8).to(tl.int8), (quads >> 24).to(tl.int8))
    values = tl.join(even, odd).permute(0, 4, 2, 1, 5, 3, 6, 7)
    return values.reshape(quads.shape[0] * SLAB_ROWS, quads.shape[1] * RUN_COLUMNS).to(DTYPE, bitcast=True)


@triton.jit
def _int4_to_pairs(words, scale_words, DTYPE: tl.constexpr, FORMAT: tl.constexpr, CAPS: tl.constexpr):
    """Decode each word of INT4 codes to four pairs of DTYPE, on two new axes."""
    a, b = _int4_low_pair(words, DTYPE, CAPS), _int4_low_pair(words >> 4, DTYPE, CAPS)
    c, d = _int4_low_pair(words >> 8, DTYPE, CAPS), _int4_low_pair(words >> 12, DTYPE, CAPS)
    if FORMAT.folded:
        left, right = _scale_pairs(scale_words, words.shape[1], FORMAT, CAPS)
        if tl.float16 == DTYPE:
            left = as_low_half(low_half(left, tl.bfloat16), DTYPE) * BOTH_HALVES
            right = as_low_half(low_half(right, tl.bfloat16), DTYPE) * BOTH_HALVES
        a, b = _multiply_pairs(a, left, DTYPE, CAPS), _multiply_pairs(b, left, DTYPE, CAPS)
        c, d = _multiply_pairs(c, right, DTYPE, CAPS), _multiply_pairs(d, right, DTYPE, CAPS)
    return tl.join(tl.join(a, b), tl.join(c, d))


@triton.jit
def _int4_low_pair(words, DTYPE: tl.constexpr, CAPS: tl.constexpr):
    """Decode the INT4 code in the lowest nibble of each half of a word to a pair of DTYPE.

    As the mantissa of a power of two whose last place is 1, a code reads as that power + 8 + its value.
    """
    ONE: tl.constexpr = FP16_ONE if tl.float16 == DTYPE else BF16_ONE
    POWER: tl.constexpr = FP16_1024 if tl.float16 == DTYPE else BF16_128
    OFFSET: tl.constexpr = FP16_MINUS_1032 if tl.float16 == DTYPE else BF16_MINUS_136
    one = tl.full(words.shape, ONE, tl.int32)
    shifted = and_or(words, PAIR_LOW_NIBBLES, POWER, CAPS)
    return fma_pairs(shifted, one, tl.full(words.shape, OFFSET, tl.int32), DTYPE, CAPS)


@triton.jit
def _e2m1_to_pairs(words, scale_words, FORMAT: tl.constexpr, CAPS: tl.constexpr):
    """Decode each word of E2M1 codes to four pairs of bf16, on two new axes.

    Moved into `E2M1_FIELDS`, a code reads as its value times 2^-126. The multiplication makes up for that.
    """
    a, b, c = words & E2M1_FIELDS, words << 3 & E2M1_FIELDS, words << 6 & E2M1_FIELDS
    d = words << 1 & PAIR_SIGNS | words >> 3 & E2M1_EXPONENT_FIELDS | words >> 7 & E2M1_MANTISSA_FIELDS
    if FORMAT.folded:
        left, right = _scale_pairs(scale_words, words.shape[1], FORMAT, CAPS)
    else:
        left = tl.full(words.shape, BF16_2_TO_THE_126, tl.int32)
        right = left
    a, b = _multiply_pairs(a, left, tl.bfloat16, CAPS), _multiply_pairs(b, left, tl.bfloat16, CAPS)
    c, d = _multiply_pairs(c, right, tl.bfloat16, CAPS), _multiply_pairs(d, right, tl.bfloat16, CAPS)
    return tl.join(tl.join(a, b), tl.join(c, d))


@triton.jit
def _multiply_pairs(a, b, DTYPE: tl.constexpr, CAPS: tl.constexpr):
    """Multiply pairs of DTYPE, by a fused multiply-add of -0, which changes no product."""
    return fma_pairs(a, b, tl.full(a.shape, PAIR_SIGNS, tl.int32), DTYPE, CAPS)


@triton.jit
def _int4_to_int8_quads(words):
    """Decode each word of INT4 codes to two quads of int8, on a new axis, at 16 times their values."""
    return tl.join(words << 4 & QUAD_HIGH_NIBBLES, words & QUAD_HIGH_NIBBLES)


@triton.jit
def _int4_to_e4m3_quads(words):
    """Decode each word of INT4 codes to two quads of E4M3, on a new axis, at 2^-9 times their values.

    E4M3's bytes 0 to 8 count in steps of 2^-9. A negative code stores its magnitude less one, which its sign adds back.
    """
    a = (words & QUAD_LOW_BITS) * E4M3_SIGN_AND_ONE + (words >> 1 & QUAD_LOW_3_BITS)
    b = (words >> 4 & QUAD_LOW_BITS) * E4M3_SIGN_AND_ONE + (words >> 5 & QUAD_LOW_3_BITS)
    return tl.join(a, b)


@triton.jit
def _e2m1_to_e5m2_quads(words, scale_words, FORMAT: tl.constexpr, CAPS: tl.constexpr):
    """Decode each word of E2M1 codes to two quads of E5M2, on a new axis.

    Each magnitude is looked up among the eight E5M2 values that its scale makes of E2M1's.
    """
    binade = tl.full(words.shape, E5M2_MIDDLE_BINADE, tl.int32)
    if FORMAT.folded:
        binade = _spread_scale_bytes(scale_words, BYTE_0_ONCE, NEXT_BYTE_ONCE, CAPS)
    low = binade * E5M2_BINADE_LOW + E5M2_TABLE_LOW
    high = binade * E5M2_BINADE_HIGH + E5M2_TABLE_HIGH
    magnitudes = words & NIBBLE_MAGNITUDES
    a = permute_bytes(low, high, magnitudes, CAPS) | words & QUAD_SIGNS
    b = permute_bytes(low, high, magnitudes >> 16, CAPS) | words << 4 & QUAD_SIGNS
    return tl.join(a, b)


@triton.jit
def _spread_scale_bytes(scale_words, BYTE_0: tl.constexpr, NEXT_BYTE: tl.constexpr, CAPS: tl.constexpr):
    """Give each one-byte scale of words [slabs, 4 groups] a word of its own, in [slabs, groups, 8, 1, 2].

    BYTE_0 is the selector that places a word's first byte, and adding NEXT_BYTE moves it on to the next.
    """
    SLABS: tl.constexpr = scale_words.shape[0]
    CELLS: tl.constexpr = scale_words.shape[1] // HALF_SLAB
    words = scale_words.reshape(SLABS, CELLS, HALF_SLAB, 1)
    zero = tl.zeros_like(words)
    byte_0 = zero + BYTE_0
    even_group = tl.join(permute_bytes(words, zero, byte_0, CAPS), permute_bytes(words, zero, byte_0 + NEXT_BYTE, CAPS))
    byte_2 = byte_0 + 2 * NEXT_BYTE
    odd_group = tl.join(permute_bytes(words, zero, byte_2, CAPS), permute_bytes(words, zero, byte_2 + NEXT_BYTE, CAPS))
    return tl.join(even_group, odd_group).permute(0, 1, 5, 2, 3, 4).reshape(SLABS, 2 * CELLS, HALF_SLAB, 1, 2)


@triton.jit
def _scale_pairs(scale_words, RUNS: tl.constexpr, FORMAT: tl.constexpr, CAPS: tl.constexpr):
    """Return the scales of the left and of the right 16 columns of each run, as bf16 pairs [slabs, RUNS, 8, 1, 2]."""
    SLABS: tl.constexpr = scale_words.shape[0]
    if FORMAT.scale_type == "bf16":
        words = scale_words.reshape(SLABS, scale_words.shape[1] // HALF_SLAB, HALF_SLAB, 1)
        zero = tl.zeros_like(words)
        pairs = tl.join(
            permute_bytes(words, zero, zero + LOW_HALF_TWICE, CAPS),
            permute_bytes(words, zero, zero + HIGH_HALF_TWICE, CAPS),
        )
    else:
        pairs = _spread_scale_bytes(scale_words, BYTE_0_IN_EACH_HALF, NEXT_BYTE_IN_EACH_HALF, CAPS)
        # e5m3 lacks four of bf16's mantissa bits.
        pairs = pairs << BF16_MANTISSA_BITS if FORMAT.scale_type == "e8m0" else pairs * 16 + E5M3_OFFSET_AS_BF16
    GROUPS: tl.constexpr = pairs.shape[1]
    if GROUPS > RUNS:
        left, right = pairs.reshape(SLABS, RUNS, 2, HALF_SLAB, 1, 2).permute(0, 1, 3, 4, 5, 2).split()
    else:
        pairs = pairs.reshape(SLABS, GROUPS, 1, HALF_SLAB, 1, 2)
        left = pairs.broadcast_to(SLABS, GROUPS, RUNS // GROUPS, HALF_SLAB, 1, 2).reshape(SLABS, RUNS, HALF_SLAB, 1, 2)
        right = left
    return left, right


@triton.jit
def decode_scales(scale_words, FORMAT: tl.constexpr):
    """Decode one group's scale words [slabs or blocks, words] to float32 [slabs or blocks, 2 halves, 8 rows or 1]."""
    if FORMAT.scale_type == "bf16":
        bits = tl.join(scale_words << 16, scale_words >> 16 << 16).permute(0, 2, 1)
    else:
        bits = scale_words.reshape(scale_words.shape[0], 2, scale_words.shape[1] // 2)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def expand_to_channels(scales, BLOCK_N: tl.constexpr):
    """Repeat the scales that `decode_scales` gives, so that each of BLOCK_N channels has one.

    Repeating them last lets products of repeated values be computed only once.
    """
    COUNT: tl.constexpr = scales.shape[0]
    return scales[:, None, :, :].broadcast_to(COUNT, BLOCK_N // SLAB_ROWS // COUNT, 2, HALF_SLAB).reshape(BLOCK_N)
