"""Intrinsics for NVIDIA GPUs, mostly in inline PTX. `portable.py` has a twin of each in plain Triton."""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from moeq.runtime.backends.triton.arch.numerics import from_float32, to_float32

WARP_SIZE = tl.constexpr(32)
PREFETCH_BYTES = tl.constexpr(1024)
"""The unit, in bytes, in which a row is shared out among the threads that prefetch it."""


@triton.jit
def round_through(x, DTYPE: tl.constexpr):
    """Round float32 values to the nearest of a 16-bit type, and return them as float32."""
    if tl.bfloat16 == DTYPE:  # the conversion of a pair is four times as fast as that of one
        x = tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $1, 0f00000000;", "=r,r", [x], tl.float32, True, 1)
    else:
        x = to_float32(from_float32(x, DTYPE))
    return x


@triton.jit
def logistic_exp2(x):
    """Return 1 / (1 + 2^x), without the care for denormals that triples the cost of `tl.sigmoid`."""
    ptx: tl.constexpr = "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 0f3F800000; rcp.approx.ftz.f32 $0, $0;"
    return tl.inline_asm_elementwise(ptx, "=f,f", [x], tl.float32, True, 1)


@triton.jit
def fma_pairs(a, b, c, DTYPE: tl.constexpr):
    """Return a * b + c for int32 words that each hold two values of the 16-bit DTYPE."""
    ptx: tl.constexpr = "fma.rn.f16x2 $0, $1, $2, $3;" if tl.float16 == DTYPE else "fma.rn.bf16x2 $0, $1, $2, $3;"
    return tl.inline_asm_elementwise(ptx, "=r,r,r,r", [a, b, c], tl.int32, True, 1)


@triton.jit
def and_or(words, KEEP: tl.constexpr, SET: tl.constexpr):
    """Return words & KEEP | SET in one instruction, where the compiler would make two."""
    operands = [words, tl.full(words.shape, KEEP, tl.int32), tl.full(words.shape, SET, tl.int32)]
    return tl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", operands, tl.int32, True, 1)


@triton.jit
def permute_bytes(low, high, selectors):
    """Return words whose byte i is the one of (high, low)'s eight bytes that nibble i of `selectors` numbers."""
    return tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selectors], tl.int32, True, 1)


@triton.jit
def wait_for_dots():
    """Wait until Hopper's tensor cores have finished every matrix product that this warp has started.

    Triton 3.6 lets a loop overwrite a left operand's registers while the tensor cores still read them
    (triton-lang/triton#9433). That only affects operands that are computed in registers.
    """
    if cuda_capability_geq(9) and not cuda_capability_geq(10):
        tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def gdc_wait(USE_PDL: tl.constexpr):
    """Wait until the previous kernel is complete, if programmatic dependent launch (PDL) started this one early.

    Every kernel calls this before it ends, and none writes before it. It is inline PTX because with the functions of
    `tl.extra.cuda`, Triton 3.9 compiles the code around it to other instructions than those that were timed.
    """
    if USE_PDL:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def gdc_launch_dependents(USE_PDL: tl.constexpr):
    """Let the next kernel start while this one still runs, under programmatic dependent launch (PDL).

    If a kernel calls this only after `gdc_wait`, the next may read the results of all earlier kernels without waiting.
    """
    if USE_PDL:
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def prefetch_to_l2(first, stride, length, num_rows, MAX_ROWS: tl.constexpr, NUM_THREADS: tl.constexpr):
    """Ask the L2 cache for `length` elements of each of `num_rows` rows, of which the first starts at `first`.

    Addresses and sizes must be multiples of 16 bytes.
    """
    ELEMENT_BYTES: tl.constexpr = first.dtype.element_ty.primitive_bitwidth // 8
    THREADS_PER_ROW: tl.constexpr = max(NUM_THREADS // MAX_ROWS, 1)
    thread = tl.arange(0, MAX_ROWS * THREADS_PER_ROW)
    share = tl.cdiv(length * ELEMENT_BYTES, THREADS_PER_ROW * PREFETCH_BYTES) * (PREFETCH_BYTES // ELEMENT_BYTES)
    start = thread % THREADS_PER_ROW * share
    num_bytes = tl.where(thread // THREADS_PER_ROW < num_rows, tl.minimum(share, length - start), 0) * ELEMENT_BYTES
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; } // $0",
        "=r,l,r",
        [first + thread // THREADS_PER_ROW * stride + start, num_bytes],
        tl.int32,
        False,
        1,
    )
