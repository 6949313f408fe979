"""The kernel that makes a matmul's input row by row, wherever the previous matmul's epilogue cannot."""

import triton
import triton.language as tl

from moeq.runtime.backends.triton.arch.hopper import gdc_launch_dependents, gdc_wait
from moeq.runtime.backends.triton.arch.intrinsics import round_through
from moeq.runtime.backends.triton.arch.numerics import to_float32
from moeq.runtime.backends.triton.kernels.activation import activate
from moeq.runtime.backends.triton.kernels.quantize import quantize_and_store
from moeq.runtime.backends.triton.kernels.topk_ids import is_routed, load_local_expert

MAX_HADAMARD_LEVELS = tl.constexpr(16)


@triton.jit(do_not_specialize=["num_rows", "top_k", "num_global_experts"])
def prepare_input(
    source,
    out,
    topk_ids,
    expert_map,
    topk_weights,
    sorted_token_ids,
    smooth_scales,
    num_rows,
    source_width,
    top_k,
    num_global_experts,
    DTYPE: tl.constexpr,
    GATHER: tl.constexpr,
    EXPERT_INPUT_SCALES: tl.constexpr,
    SPLIT_K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    HADAMARD_SIZE: tl.constexpr,
    QUANT: tl.constexpr,
    ABSMAX_ONLY: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    LAUNCH_NEXT_EARLY: tl.constexpr,
    USE_PDL: tl.constexpr,
    CAPS: tl.constexpr,
):
    """Copy the rows of `source` to the `ActivationBuffer` `out`, through whichever of these steps are asked for.

    1. With GATHER, row r is token r // top_k, times slot r's weight if there are `topk_weights`. Without it, padding is
       skipped if there are `topk_ids` and no step needs a row's expert.
    2. With SPLIT_K > 1, `source` holds w13's partial sums [SPLIT_K, rows, N], which are added up and activated.
    3. With `smooth_scales` [E, width], a row is multiplied by its expert's. `sorted_token_ids` give the rows' slots.
    4. With HADAMARD_SIZE, each run of that many columns is rotated.
    5. With QUANT, the rows are quantized, with EXPERT_INPUT_SCALES by their experts' own static scales. ABSMAX_ONLY
       stores no rows, and raises `out.scale_or_absmax` to their absmax.
    """
    gdc_launch_dependents(USE_PDL and LAUNCH_NEXT_EARLY)
    gdc_wait(USE_PDL)
    gdc_launch_dependents(USE_PDL and not LAUNCH_NEXT_EARLY)
    row = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    row_mask = row < num_rows
    SOURCE_BLOCK_N: tl.constexpr = 2 * BLOCK_N if SPLIT_K > 1 and GATED else BLOCK_N
    column = tl.program_id(1) * SOURCE_BLOCK_N + tl.arange(0, SOURCE_BLOCK_N)
    BY_EXPERT: tl.constexpr = smooth_scales is not None or EXPERT_INPUT_SCALES
    if GATHER:
        pointers = source + (row // top_k)[:, None].to(tl.int64) * source_width + column
        expert = load_local_expert(topk_ids, expert_map, row, row_mask, num_global_experts)
        is_local = expert >= 0
        mask = is_local[:, None] & (column < source_width)
    else:
        if BY_EXPERT:  # past the last local slot, `sorted_token_ids` hold anything, and no matmul reads the rows
            slot = row if sorted_token_ids is None else tl.load(sorted_token_ids + row, row_mask, -1)
            expert = load_local_expert(topk_ids, expert_map, slot, (slot >= 0) & (slot < num_rows), num_global_experts)
        elif topk_ids is not None:
            row_mask = is_routed(topk_ids, row, row_mask, top_k, num_global_experts)
        pointers = source + row[:, None].to(tl.int64) * source_width + column
        mask = row_mask[:, None] & (column < source_width)
    x = to_float32(tl.load(pointers, mask, 0.0))
    if topk_weights is not None:
        x = round_through(x * to_float32(tl.load(topk_weights + row, is_local, 0.0))[:, None], DTYPE, CAPS)
    if SPLIT_K > 1:
        for _ in tl.static_range(1, SPLIT_K):
            pointers += num_rows.to(tl.int64) * source_width
            x += tl.load(pointers, mask, 0.0)
        x = round_through(activate(x, ACTIVATION, GATED, CAPS), DTYPE, CAPS)
    if smooth_scales is not None:
        channel = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
        has_scale = (expert >= 0)[:, None] & (channel < out.width)
        x *= tl.load(smooth_scales + expert[:, None] * out.width + channel, has_scale, 0.0)
    if HADAMARD_SIZE:
        x = _hadamard(x, HADAMARD_SIZE)
    if ABSMAX_ONLY:
        tl.atomic_max(out.scale_or_absmax, tl.max(tl.abs(x)), sem="relaxed")
    elif EXPERT_INPUT_SCALES:
        quantize_and_store(x, out, row, row_mask, tl.program_id(1) * BLOCK_N, tl.maximum(expert, 0), QUANT, CAPS)
    else:
        quantize_and_store(x, out, row, row_mask, tl.program_id(1) * BLOCK_N, None, QUANT, CAPS)


@triton.jit
def _hadamard(x, SIZE: tl.constexpr):
    """Multiply each run of SIZE columns by the orthonormal Hadamard matrix, one level of butterflies at a time."""
    M: tl.constexpr = x.shape[0]
    N: tl.constexpr = x.shape[1]
    for level in tl.static_range(MAX_HADAMARD_LEVELS):
        if 2 << level <= SIZE:
            left, right = x.reshape(M, N // (2 << level), 2, 1 << level).permute(0, 1, 3, 2).split()
            x = tl.join(left + right, left - right).permute(0, 1, 3, 2).reshape(M, N)
    return x * SIZE**-0.5
