"""Packed weights and scales back to what the tensor cores multiply. `packing.py` describes the order."""

import triton
import triton.language as tl

from moeq.runtime.backends.triton.primitives import and_or, as_low_half, fma_pairs, low_half, pick_bytes


@triton.constexpr_function
def word(bits):
    """32 bits as the int32 that holds them."""
    return bits - (bits >> 31 << 32)


@triton.jit
def unpack(words, scales, DTYPE: tl.constexpr, FORM: tl.constexpr):
    """words [slabs, 2 K], with their folded scales or None, to a tile [16 slabs, K] for inputs of DTYPE."""
    slabs: tl.constexpr = words.shape[0]
    runs: tl.constexpr = words.shape[1] // 64
    words = words.reshape(slabs, runs, 8, 4, 2)  # slab, run of 32 columns, row, thread, half of the slab
    if FORM.codec == "int4-bf16" or FORM.codec == "e2m1-bf16":
        half: tl.constexpr = DTYPE if FORM.codec == "int4-bf16" else tl.bfloat16
        pairs = (
            _int4_pairs(words, scales, half, FORM) if FORM.codec == "int4-bf16" else _e2m1_pairs(words, scales, FORM)
        )
        values = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(half, bitcast=True)
        tile = values.permute(0, 4, 2, 1, 6, 5, 3, 7).reshape(slabs * 16, runs * 32)
    else:
        quads = _to_bytes(words, scales, FORM)
        even, odd = (
            tl.join(quads.to(tl.int8), (quads >> 16).to(tl.int8)),
            tl.join((quads >> 8).to(tl.int8), (quads >> 24).to(tl.int8)),
        )
        tile = tl.join(even, odd).permute(0, 4, 2, 1, 5, 3, 6, 7).reshape(slabs * 16, runs * 32)
        if FORM.codec != "int4-int8":
            tile = tile.to(tl.float8e4nv if FORM.codec == "int4-e4m3" else tl.float8e5, bitcast=True)
    return tile


@triton.jit
def _int4_pairs(words, scales, DTYPE: tl.constexpr, FORM: tl.constexpr):
    """Each word to four words of two DTYPE, on two new axes."""
    a, b = _int4_pair(words, DTYPE), _int4_pair(words >> 4, DTYPE)
    c, d = _int4_pair(words >> 8, DTYPE), _int4_pair(words >> 12, DTYPE)
    if FORM.folded:
        early, late = _multipliers(scales, words.shape[1], FORM)
        if tl.float16 == DTYPE:
            early = as_low_half(low_half(early, tl.bfloat16), DTYPE) * 0x10001
            late = as_low_half(low_half(late, tl.bfloat16), DTYPE) * 0x10001
        a, b, c, d = _times(a, early, DTYPE), _times(b, early, DTYPE), _times(c, late, DTYPE), _times(d, late, DTYPE)
    return tl.join(tl.join(a, b), tl.join(c, d))


@triton.jit
def _int4_pair(words, DTYPE: tl.constexpr):
    """As the mantissa of a power of two whose last place is 1, a code reads that power + 8 + its value."""
    power: tl.constexpr = 0x64006400 if tl.float16 == DTYPE else 0x43004300
    one = tl.full(words.shape, 0x3C003C00 if tl.float16 == DTYPE else 0x3F803F80, tl.int32)
    return fma_pairs(
        and_or(words, 0x000F000F, power), one, tl.full(words.shape, word(power + 0x80088008), tl.int32), DTYPE
    )


@triton.jit
def _e2m1_pairs(words, scales, FORM: tl.constexpr):
    """As sign, lowest exponent bits and highest mantissa bit of a bf16, a code reads its value times 2^-126."""
    fields: tl.constexpr = word(0x81C081C0)
    a, b, c = words & fields, words << 3 & fields, words << 6 & fields
    d = words << 1 & word(0x80008000) | words >> 3 & 0x01800180 | words >> 7 & 0x00400040
    if FORM.folded:
        early, late = _multipliers(scales, words.shape[1], FORM)
    else:
        early = tl.full(words.shape, 0x7E807E80, tl.int32)
        late = early
    a, b = _times(a, early, tl.bfloat16), _times(b, early, tl.bfloat16)
    c, d = _times(c, late, tl.bfloat16), _times(d, late, tl.bfloat16)
    return tl.join(tl.join(a, b), tl.join(c, d))


@triton.jit
def _times(pairs, factors, DTYPE: tl.constexpr):
    return fma_pairs(
        pairs, factors, tl.full(pairs.shape, word(0x80008000), tl.int32), DTYPE
    )  # adding -0 changes nothing


@triton.jit
def _to_bytes(words, scales, FORM: tl.constexpr):
    """Each word to two words of four 8-bit values, on a new axis."""
    if FORM.codec == "int4-int8":  # 16 times the value
        a, b = words << 4 & word(0xF0F0F0F0), words & word(0xF0F0F0F0)
    elif FORM.codec == "int4-e4m3":  # E4M3 counts from 0 to 8 in steps of 2^-9; a sign adds one to the magnitude
        a = (words & 0x01010101) * 0x81 + (words >> 1 & 0x07070707)
        b = (words >> 4 & 0x01010101) * 0x81 + (words >> 5 & 0x07070707)
    else:  # look each magnitude up among the eight E5M2 values that its scale makes of E2M1's
        binades = tl.full(words.shape, 13, tl.int32)
        if FORM.folded:
            binades = _scale_bytes(scales, 0x4440, 1)
        low, high = binades * 0x04040400 + 0x0A080400, binades * 0x04040404 + 0x12100E0C
        magnitudes = words & 0x77777777
        a = pick_bytes(low, high, magnitudes) | words & word(0x80808080)
        b = pick_bytes(low, high, magnitudes >> 16) | words << 4 & word(0x80808080)
    return tl.join(a, b)


@triton.jit
def _scale_bytes(scales, SELECTORS: tl.constexpr, COPIES: tl.constexpr):
    """words [slabs, 4 groups] to [slabs, groups, 8, 1, 2], each byte at the nibbles of COPIES and zeros elsewhere."""
    slabs: tl.constexpr = scales.shape[0]
    twos: tl.constexpr = scales.shape[1] // 8
    scales = scales.reshape(slabs, twos, 8, 1)
    zero = tl.zeros_like(scales)
    first = tl.join(pick_bytes(scales, zero, zero + SELECTORS), pick_bytes(scales, zero, zero + SELECTORS + COPIES))
    later = zero + SELECTORS + 2 * COPIES
    second = tl.join(pick_bytes(scales, zero, later), pick_bytes(scales, zero, later + COPIES))
    return tl.join(first, second).permute(0, 1, 5, 2, 3, 4).reshape(slabs, 2 * twos, 8, 1, 2)


@triton.jit
def _multipliers(scales, RUNS: tl.constexpr, FORM: tl.constexpr):
    """Each scale as two equal bf16, [slabs, RUNS, 8, 1, 2]: for the first 16 columns of a run, and for the last."""
    slabs: tl.constexpr = scales.shape[0]
    if FORM.scales == "bf16":
        scales = scales.reshape(slabs, scales.shape[1] // 8, 8, 1)
        zero = tl.zeros_like(scales)
        pairs = tl.join(pick_bytes(scales, zero, zero + 0x1010), pick_bytes(scales, zero, zero + 0x3232))
    elif FORM.scales == "e8m0":
        pairs = _scale_bytes(scales, 0x4040, 0x0101) << 7
    else:
        pairs = _scale_bytes(scales, 0x4040, 0x0101) * 16 + 0x70007000
    groups: tl.constexpr = pairs.shape[1]
    if groups > RUNS:
        early, late = pairs.reshape(slabs, RUNS, 2, 8, 1, 2).permute(0, 1, 3, 4, 5, 2).split()
    else:
        early = pairs.reshape(slabs, groups, 1, 8, 1, 2).broadcast_to(slabs, groups, RUNS // groups, 8, 1, 2)
        early = early.reshape(slabs, RUNS, 8, 1, 2)
        late = early
    return early, late


@triton.jit
def scale_values(words, FORM: tl.constexpr):
    """One group's stored scales [slabs or blocks, words] to float32 [slabs or blocks, 2 halves, 8 rows or 1]."""
    if FORM.scales == "bf16":
        words = tl.join(words << 16, words >> 16 << 16).permute(0, 2, 1)
    else:
        words = words.reshape(words.shape[0], 2, words.shape[1] // 2)
    return words.to(tl.float32, bitcast=True)


@triton.jit
def for_each_row(values, ROWS: tl.constexpr):
    """What `scale_values` gives, to [ROWS]. Products with repeated values are computed only once."""
    count: tl.constexpr = values.shape[0]
    return values[:, None, :, :].broadcast_to(count, ROWS // 16 // count, 2, 8).reshape(ROWS)
