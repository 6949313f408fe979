"""The few operations that need PTX, or that Triton's interpreter gets wrong, each beside its portable twin."""

import torch
import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
"""Whether Triton's interpreter runs the kernels, whose conversions of narrow floats need help."""
HAS_PTX = tl.constexpr(not INTERPRETED and torch.version.hip is None)
"""Whether the kernels are compiled for NVIDIA, and so may hold inline PTX."""


@triton.jit
def widen(x):
    """Any element type to float32."""
    if INTERPRETED and x.dtype == tl.bfloat16:
        wide = (x.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif INTERPRETED and x.dtype == tl.float8e5:
        wide = (x.to(tl.int8, bitcast=True).to(tl.int16) << 8).to(tl.float16, bitcast=True).to(tl.float32)
    elif INTERPRETED and x.dtype == tl.float8e4nv:
        bits = x.to(tl.int8, bitcast=True).to(tl.int32)
        wide = ((bits >> 7 << 31) | (bits & 0x7F) << 20).to(tl.float32, bitcast=True) * 2.0**120
    else:
        wide = x.to(tl.float32)
    return wide


@triton.jit
def round_mantissa(x, BITS: tl.constexpr, SMALLEST_NORMAL: tl.constexpr):
    """Small float32 values to the nearest with BITS mantissa bits, ties to even."""
    binade = tl.maximum((x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True), SMALLEST_NORMAL)
    carrier = binade * (1.5 * 2.0 ** (23 - BITS))  # its last place is the step
    return (x + carrier) - carrier


@triton.jit
def narrow(x, DTYPE: tl.constexpr):
    """float32 to the nearest value of DTYPE, ties to even. The 8-bit types saturate."""
    if tl.int8 == DTYPE:
        carrier: tl.constexpr = 1.5 * 2.0**23
        small = (tl.clamp(x, -127.0, 127.0) + carrier).to(tl.int32, bitcast=True).to(tl.int8)
    elif INTERPRETED and tl.bfloat16 == DTYPE:
        bits = x.to(tl.int32, bitcast=True)
        small = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(tl.int16).to(DTYPE, bitcast=True)
    elif INTERPRETED and tl.float8e4nv == DTYPE:
        bits = (round_mantissa(tl.clamp(x, -448.0, 448.0), 3, 2.0**-6) * 2.0**-120).to(tl.int32, bitcast=True)
        small = (bits >> 24 & 0x80 | bits >> 20 & 0x7F).to(tl.int8).to(DTYPE, bitcast=True)
    else:
        small = x.to(DTYPE)
    return small


@triton.jit
def convert(x, DTYPE: tl.constexpr):
    """Any element type to a 16-bit one."""
    return narrow(widen(x), DTYPE) if INTERPRETED or x.dtype.primitive_bitwidth == 16 else x.to(DTYPE)


@triton.jit
def round_through(x, DTYPE: tl.constexpr):
    """float32 to the nearest value of a 16-bit type, as float32."""
    if HAS_PTX and tl.bfloat16 == DTYPE:  # the conversion of a pair is four times as fast as that of one
        x = tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $1, 0f00000000;", "=r,r", [x], tl.float32, True, 1)
    else:
        x = widen(narrow(x, DTYPE))
    return x


@triton.jit
def sigmoid(x, FACTOR: tl.constexpr):
    """Of x times FACTOR, with none of the care for denormals that triples the cost of the built-in one."""
    power = x * (FACTOR * -1.4426950408889634)  # log2(e)
    if not HAS_PTX:
        y = 1 / (1 + tl.exp2(tl.minimum(power, 127.0)))
    else:
        code: tl.constexpr = "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 0f3F800000; rcp.approx.ftz.f32 $0, $0;"
        y = tl.inline_asm_elementwise(code, "=f,f", [power], tl.float32, True, 1)
    return y


@triton.jit
def divide(x, step):
    """x / step, rounded as IEEE division rounds it: ties between two codes are common."""
    if INTERPRETED:
        quotient = x / step
    else:  # one Newton step on the product costs a third of a division
        reciprocal = tl.div_rn(tl.full(step.shape, 1.0, tl.float32), step)
        rough = x * reciprocal
        quotient = tl.fma(tl.fma(-rough, step, x), reciprocal, rough)
    return quotient


@triton.jit
def dot(a, b, total):
    if INTERPRETED and a.dtype != tl.int8:
        total = tl.dot(widen(a), widen(b), total)
    else:
        total = tl.dot(a, b, total, out_dtype=total.dtype)
    return total


@triton.jit
def wait_for_dots():
    """Triton 3.6 lets a loop overwrite a left operand's registers while Hopper's tensor cores still read them.

    That is triton-lang/triton#9433. It only affects operands that are computed in registers.
    """
    if HAS_PTX:  # noqa: SIM102
        if cuda_capability_geq(9) and not cuda_capability_geq(10):
            tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def fma_pairs(a, b, c, DTYPE: tl.constexpr):
    """a * b + c on the two halves of int32 words, each a DTYPE."""
    if not HAS_PTX:
        low = low_half(a, DTYPE) * low_half(b, DTYPE) + low_half(c, DTYPE)
        high = low_half(a >> 16, DTYPE) * low_half(b >> 16, DTYPE) + low_half(c >> 16, DTYPE)
        words = as_low_half(low, DTYPE) | as_low_half(high, DTYPE) << 16
    elif tl.float16 == DTYPE:
        words = tl.inline_asm_elementwise("fma.rn.f16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.int32, True, 1)
    else:
        words = tl.inline_asm_elementwise("fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.int32, True, 1)
    return words


@triton.jit
def low_half(words, DTYPE: tl.constexpr):
    return widen(words.to(tl.int16).to(DTYPE, bitcast=True))


@triton.jit
def as_low_half(x, DTYPE: tl.constexpr):
    return narrow(x, DTYPE).to(tl.uint16, bitcast=True).to(tl.int32)


@triton.jit
def and_or(words, KEEP: tl.constexpr, SET: tl.constexpr):
    """With two constants, the compiler would make two instructions of this."""
    if not HAS_PTX:
        words = words & KEEP | SET
    else:
        operands = [words, tl.full(words.shape, KEEP, tl.int32), tl.full(words.shape, SET, tl.int32)]
        words = tl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", operands, tl.int32, True, 1)
    return words


@triton.jit
def pick_bytes(low, high, selectors):
    """Byte i of the result is the byte of (high, low) that nibble i of `selectors` numbers, from 0 to 7."""
    if not HAS_PTX:
        words = 0
        for i in tl.static_range(4):
            number = selectors >> 4 * i & 7
            words = (tl.where(number < 4, low, high) >> 8 * (number & 3) & 0xFF) << 8 * i | words
    else:
        words = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selectors], tl.int32, True, 1
        )
    return words


@triton.jit
def wait_for_previous(OVERLAP: tl.constexpr):
    """Where launches overlap, block until the previous kernel is complete.

    Every kernel calls this before it ends, and none writes before it. A kernel that calls `start_next` only
    after it lets the next one read anything older than itself without waiting.
    """
    if OVERLAP and HAS_PTX:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def start_next(OVERLAP: tl.constexpr):
    if OVERLAP and HAS_PTX:
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def prefetch(first, stride, length, rows, ROWS: tl.constexpr, THREADS: tl.constexpr):
    """Ask L2 for the first `length` elements of `rows` rows, ROWS at most. All is in multiples of 16 bytes."""
    size: tl.constexpr = first.dtype.element_ty.primitive_bitwidth // 8
    pieces: tl.constexpr = max(THREADS // ROWS, 1)
    thread = tl.arange(0, ROWS * pieces)
    piece = tl.cdiv(length * size, pieces * 1024) * (1024 // size)
    start = thread % pieces * piece
    count = tl.where(thread // pieces < rows, tl.minimum(piece, length - start), 0) * size
    if HAS_PTX:
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; } // $0",
            "=r,l,r",
            [first + thread // pieces * stride + start, count],
            tl.int32,
            False,
            1,
        )
