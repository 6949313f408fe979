"""Inline PTX for what only Hopper does: its asynchronous tensor cores, overlapping launches, and prefetching."""

import triton
import triton.language as tl

from moeq.runtime.backends.triton.arch.interpreter import INTERPRETED

PREFETCH_BYTES = tl.constexpr(1024)
"""The unit, in bytes, in which a row is shared out among the threads that prefetch it."""


@triton.jit
def wait_for_dots(CAPS: tl.constexpr):
    """Wait until Hopper's tensor cores have finished every matrix product that this warp has started.

    Triton 3.6 lets a loop overwrite a left operand's registers while the tensor cores still read them
    (triton-lang/triton#9433). That only affects operands that are computed in registers. The portable path needs
    this wait too, if it runs on Hopper.
    """
    if CAPS.has_wgmma and not INTERPRETED:
        tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def gdc_wait(USE_PDL: tl.constexpr):
    """Wait until the previous kernel is complete, if programmatic dependent launch (PDL) started this one early.

    Every kernel calls this before it ends, and none writes before it. It is inline PTX because with the functions of
    `tl.extra.cuda`, Triton 3.9 compiles the code around it to other instructions than those that were timed.
    """
    if USE_PDL and not INTERPRETED:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def gdc_launch_dependents(USE_PDL: tl.constexpr):
    """Let the next kernel start while this one still runs, under programmatic dependent launch (PDL).

    If a kernel calls this only after `gdc_wait`, the next may read the results of all earlier kernels without waiting.
    """
    if USE_PDL and not INTERPRETED:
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
    if not INTERPRETED:
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; } // $0",
            "=r,l,r",
            [first + thread // THREADS_PER_ROW * stride + start, num_bytes],
            tl.int32,
            False,
            1,
        )
