"""The one grouped matmul kernel, for w13 and w2 and for every scheme.

This file gives each program its work. `mainloop.py` multiplies, and `epilogue.py` finishes and stores a tile.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from moeq.runtime.backends.triton.arch.hopper import gdc_launch_dependents, gdc_wait
from moeq.runtime.backends.triton.kernels.epilogue import finish_tile, load_channel_terms, load_vector
from moeq.runtime.backends.triton.kernels.load_weights import prefetch_weights
from moeq.runtime.backends.triton.kernels.mainloop import accumulate
from moeq.runtime.backends.triton.kernels.sort_by_expert import ENTRY_SIZE
from moeq.runtime.backends.triton.kernels.topk_ids import load_local_expert


class ProblemSize(NamedTuple):
    """The sizes that all programs of one matmul share."""

    num_slots: tl.tensor
    slots_per_x_row: tl.tensor
    N: tl.tensor
    K: tl.tensor
    num_channel_scales: tl.tensor


class WorkTile(NamedTuple):
    """The part of a matmul that one program computes."""

    expert: tl.tensor
    first_row: tl.tensor
    num_rows: tl.tensor
    """The rows left in the tile's group, from `first_row` on. The program takes at most BLOCK_M of them."""
    n_start: tl.tensor
    n_tiles: tl.tensor
    k_start: tl.tensor
    k_steps: tl.tensor


@triton.jit(do_not_specialize=["num_slots", "slots_per_x_row", "num_global_experts", "n_tiles_per_cta", "prefetch_k"])
def grouped_matmul(
    x,
    x_tma,
    w,
    w_tma,
    out,
    topk_ids,
    expert_map,
    sorted_token_ids,
    tile_table,
    prefetch_k,
    num_slots,
    slots_per_x_row,
    num_global_experts,
    n_tiles_per_cta,
    N,
    K,
    num_channel_scales,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
    MAINLOOP: tl.constexpr,
    EPILOGUE: tl.constexpr,
    ROUTING_IS_READY: tl.constexpr,
    USE_PDL: tl.constexpr,
    CAPS: tl.constexpr,
):
    """Multiply each row of x by the weights [N, K] of its expert, and write the result to `out`.

    x and `out` are `ActivationBuffer`s, and w is a `MatmulWeights`. `x_tma` and `w_tma` are TMA descriptors, or None.
    Program (p, s) takes one M tile through `n_tiles_per_cta` N tiles, over split s of K. Without a `tile_table`
    nothing was sorted, and each slot of `topk_ids` is an M tile of its own.

    ROUTING_IS_READY says that the previous kernel writes neither the ids nor the table. A program then finds its
    expert, and prefetches `prefetch_k` columns of the weights, while that kernel still runs.
    """
    gdc_wait(USE_PDL and not ROUTING_IS_READY)
    n_tiles = n_tiles_per_cta if TILE.N_TILES_PER_CTA > 1 else 1
    num_pid_n = tl.cdiv(N, TILE.BLOCK_N * n_tiles)
    m_tile = tl.program_id(0) // num_pid_n
    if tile_table is None:
        expert = load_local_expert(topk_ids, expert_map, m_tile, True, num_global_experts)
        first_row = m_tile
        num_rows = 1
        pid_n = tl.program_id(0) % num_pid_n
    else:  # within a group of up to GROUP_M tiles, neighbouring programs take the same weights and different rows
        entry = tile_table + m_tile * ENTRY_SIZE
        expert = tl.load(entry)
        group_first_row = tl.load(entry + 1)
        group_rows = tl.load(entry + 2)
        group_first_tile = tl.load(entry + 3)
        group_size_m = tl.maximum(tl.cdiv(group_rows, TILE.BLOCK_M), 1)
        pid_in_group = tl.program_id(0) - group_first_tile * num_pid_n
        rows_before = pid_in_group % group_size_m * TILE.BLOCK_M
        first_row = group_first_row + rows_before
        num_rows = group_rows - rows_before
        pid_n = pid_in_group // group_size_m

    if TILE.SPLIT_K > 1:
        k_per_split = tl.cdiv(tl.cdiv(K, TILE.BLOCK_K), tl.num_programs(1)) * TILE.BLOCK_K
        k_start = tl.program_id(1) * k_per_split
        k_stop = tl.minimum(k_start + k_per_split, K)
    else:
        k_start = 0
        k_stop = K
    # Unless the compiler sees that the loop runs, it may serialise the tensor cores' work (ptxas C7515).
    k_steps = tl.maximum(tl.cdiv(k_stop - k_start, TILE.BLOCK_K), 1)
    n_start = pid_n * TILE.BLOCK_N * n_tiles
    if prefetch_k is not None and expert >= 0:
        prefetch_stop = tl.minimum(k_start + prefetch_k, k_stop)
        prefetch_weights(w, expert, n_start, k_start, prefetch_stop, N, K, FORMAT, TILE, CAPS)
    gdc_wait(USE_PDL and ROUTING_IS_READY)
    gdc_launch_dependents(USE_PDL)

    if expert >= 0:
        work = WorkTile(expert, first_row, num_rows, n_start, n_tiles, k_start, k_steps)
        size = ProblemSize(num_slots, slots_per_x_row, N, K, num_channel_scales)
        if TILE.TAIL_BLOCK_M == 0 or num_rows > TILE.TAIL_BLOCK_M:
            _compute(
                x,
                x_tma,
                w,
                w_tma,
                out,
                sorted_token_ids,
                work,
                size,
                TILE.BLOCK_M,
                FORMAT,
                TILE,
                MAINLOOP,
                EPILOGUE,
                CAPS,
            )
        else:  # x's descriptor is for tiles of the full height
            _compute(
                x,
                None,
                w,
                w_tma,
                out,
                sorted_token_ids,
                work,
                size,
                TILE.TAIL_BLOCK_M,
                FORMAT,
                TILE,
                MAINLOOP,
                EPILOGUE,
                CAPS,
            )


@triton.jit
def _compute(
    x,
    x_tma,
    w,
    w_tma,
    out,
    sorted_token_ids,
    work,
    size,
    BLOCK_M: tl.constexpr,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
    MAINLOOP: tl.constexpr,
    EPILOGUE: tl.constexpr,
    CAPS: tl.constexpr,
):
    """Run the mainloop and the epilogue for each N tile of a program's `WorkTile`."""
    row = work.first_row + tl.arange(0, BLOCK_M)
    row_mask = tl.arange(0, BLOCK_M) < work.num_rows
    slot = row if sorted_token_ids is None else tl.load(sorted_token_ids + row, row_mask, 0)
    if MAINLOOP.gather_tokens:
        x_row = (slot.to(tl.uint32) // size.slots_per_x_row.to(tl.uint32)).to(tl.int32)
        out_row = row
    else:
        x_row = row
        out_row = slot
    if TILE.SPLIT_K > 1:
        out_row += tl.program_id(1) * size.num_slots
    row_scales = None
    if x.scales is not None and MAINLOOP.x_group_size == 0:
        row_scales = load_vector(x.scales + x_row, row_mask, SPREAD=TILE.SWAP_AB, TILE=TILE, CAPS=CAPS)

    if TILE.N_TILES_PER_CTA == 1:
        if TILE.SWAP_AB:  # the terms then take few registers, and the mainloop hides their latency
            channel_scales, bias = load_channel_terms(w, work.expert, work.n_start, size, TILE, CAPS)
        acc = accumulate(x, x_tma, w, w_tma, x_row, row_mask, work.n_start, work, size, FORMAT, TILE, MAINLOOP, CAPS)
        if not TILE.SWAP_AB:
            channel_scales, bias = load_channel_terms(w, work.expert, work.n_start, size, TILE, CAPS)
        finish_tile(acc, w, channel_scales, row_scales, bias, out, out_row, row_mask, work.n_start, EPILOGUE, CAPS)
    else:
        n_tiles = tl.minimum(tl.cdiv(size.N - work.n_start, TILE.BLOCK_N), work.n_tiles)
        for n_tile in tl.range(0, n_tiles, flatten=True):
            n = work.n_start + n_tile * TILE.BLOCK_N
            acc = accumulate(x, x_tma, w, w_tma, x_row, row_mask, n, work, size, FORMAT, TILE, MAINLOOP, CAPS)
            channel_scales, bias = load_channel_terms(w, work.expert, n, size, TILE, CAPS)
            finish_tile(acc, w, channel_scales, row_scales, bias, out, out_row, row_mask, n, EPILOGUE, CAPS)
