"""The kernels that sort slots by expert and list each expert's tiles of rows, as vLLM's moe_align_block_size does.

No expert's rows are padded to a whole tile. A tile table tells each program of a matmul which rows are its own.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeq.runtime.backends.triton.arch.hopper import gdc_launch_dependents, gdc_wait
from moeq.runtime.backends.triton.kernels.launching import nvidia_options
from moeq.runtime.backends.triton.kernels.topk_ids import load_local_expert
from moeq.runtime.backends.triton.replay import Queue

GROUP_M = tl.constexpr(16)
"""The number of an expert's M tiles that pass over its weights together, and so share them in L2."""
ENTRY_SIZE = tl.constexpr(4)
"""The int32 fields of a tile table's entry: the tile's expert, and its group's first row, rows and first tile."""
BLOCK_TILES = tl.constexpr(64)
"""The entries of a tile table that a program writes at once."""


@triton.jit
def _histogram(topk_ids, expert_map, start, stop, num_global_experts, NUM_BINS: tl.constexpr, BLOCK: tl.constexpr):
    """Count the slots from `start` to `stop` that go to each local expert."""
    counts = tl.zeros([NUM_BINS], tl.int32)
    for first in range(start, stop, BLOCK):
        slot = first + tl.arange(0, BLOCK)
        expert = load_local_expert(topk_ids, expert_map, slot, slot < stop, num_global_experts)
        counts += tl.histogram(tl.maximum(expert, 0), NUM_BINS, mask=expert >= 0)
    return counts


@triton.jit(do_not_specialize=["num_slots", "num_global_experts"])
def count_slots(
    topk_ids,
    expert_map,
    partial_counts,
    num_slots,
    num_global_experts,
    NUM_BINS: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Count each program's share of the slots by expert, into `partial_counts` [programs, NUM_BINS]."""
    gdc_wait(USE_PDL)
    gdc_launch_dependents(USE_PDL)
    share = tl.cdiv(num_slots, tl.num_programs(0))
    start = tl.program_id(0) * share
    stop = tl.minimum(start + share, num_slots)
    counts = _histogram(topk_ids, expert_map, start, stop, num_global_experts, NUM_BINS, BLOCK)
    tl.store(partial_counts + tl.program_id(0) * NUM_BINS + tl.arange(0, NUM_BINS), counts)


@triton.jit(do_not_specialize=["num_slots", "num_global_experts", "w13_block_m", "w2_block_m", "max_tiles"])
def sort_slots(
    topk_ids,
    expert_map,
    partial_counts,
    sorted_token_ids,
    tile_tables,
    num_slots,
    num_global_experts,
    w13_block_m,
    w2_block_m,
    max_tiles,
    NUM_SHARES: tl.constexpr,
    NUM_BINS: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Write the slots to `sorted_token_ids` in a stable order by expert, and fill the tile table of each matmul.

    Program p places share p of the slots, and lists the tiles of expert p. Without `partial_counts` it counts all the
    slots itself. Past a table's last tile, the expert is -1.
    """
    gdc_wait(USE_PDL)
    gdc_launch_dependents(USE_PDL)
    pid = tl.program_id(0)
    bins = tl.arange(0, NUM_BINS)
    if partial_counts is None:
        counts = _histogram(topk_ids, expert_map, 0, num_slots, num_global_experts, NUM_BINS, BLOCK)
        in_earlier_shares = 0
    else:
        shares = tl.arange(0, NUM_SHARES)[:, None]
        partial = tl.load(partial_counts + shares * NUM_BINS + bins)
        counts = tl.sum(partial, 0)
        in_earlier_shares = tl.sum(tl.where(shares < pid, partial, 0), 0)

    # List this expert's tiles. The last axis, of two, is the matmul.
    block_m = tl.where(tl.arange(0, 2) == 0, w13_block_m, w2_block_m)
    tiles_per_expert = (counts[:, None] + block_m - 1) // block_m
    first_row = tl.sum(tl.where(bins < pid, counts, 0))
    num_rows = tl.sum(tl.where(bins == pid, counts, 0))
    first_tile = tl.sum(tl.where(bins[:, None] < pid, tiles_per_expert, 0), 0)
    num_tiles = tl.sum(tiles_per_expert, 0)
    table = tile_tables + tl.arange(0, 2) * max_tiles * ENTRY_SIZE
    for first in range(0, tl.cdiv(num_rows, tl.minimum(w13_block_m, w2_block_m)), BLOCK_TILES):
        tile = first + tl.arange(0, BLOCK_TILES)[:, None]
        entry = table + (first_tile + tile) * ENTRY_SIZE
        has_rows = tile * block_m < num_rows
        group_start = tile // GROUP_M * GROUP_M
        tl.store(entry, pid, has_rows)
        tl.store(entry + 1, first_row + group_start * block_m, has_rows)
        tl.store(entry + 2, tl.minimum(num_rows - group_start * block_m, block_m * GROUP_M), has_rows)
        tl.store(entry + 3, first_tile + group_start, has_rows)

    # Mark the entries that no expert uses.
    for first in range(pid * BLOCK_TILES, max_tiles, tl.num_programs(0) * BLOCK_TILES):
        tile = first + tl.arange(0, BLOCK_TILES)[:, None]
        tl.store(table + tile * ENTRY_SIZE, -1, (tile >= num_tiles) & (tile < max_tiles))

    # Give each slot of this share the next free row of its expert.
    share = tl.cdiv(num_slots, NUM_SHARES)
    lane = tl.arange(0, BLOCK)
    stop = tl.minimum(pid * share + share, num_slots)
    next_row = tl.cumsum(counts) - counts + in_earlier_shares
    for first in range(pid * share, stop, BLOCK):
        slot = first + lane
        expert = load_local_expert(topk_ids, expert_map, slot, slot < stop, num_global_experts)
        in_earlier_lanes = tl.sum(((expert[:, None] == expert) & (lane[:, None] < lane)).to(tl.int32), 0)
        tl.store(sorted_token_ids + tl.gather(next_row, tl.maximum(expert, 0), 0) + in_earlier_lanes, slot, expert >= 0)
        next_row += tl.histogram(tl.maximum(expert, 0), NUM_BINS, mask=expert >= 0)


def max_m_tiles(num_slots: int, num_experts: int, block_m: int) -> int:
    """Return the most tiles of `block_m` rows that any routing of the slots can need."""
    active_experts = min(num_slots, num_experts)
    return active_experts + (num_slots - active_experts) // block_m


def sort_by_expert(
    topk_ids: Tensor,
    expert_map: Tensor | None,
    *,
    num_experts: int,
    num_global_experts: int,
    w13_block_m: int,
    w2_block_m: int,
    use_pdl: bool,
    queue: Queue,
) -> tuple[Tensor, Tensor]:
    """Return `sorted_token_ids`, the slot of each row, and the tile tables [2, tiles, ENTRY_SIZE] of w13 and w2."""
    num_slots = topk_ids.numel()
    num_bins = max(triton.next_power_of_2(num_experts), 32)
    num_shares = _num_shares(num_slots)
    max_tiles = max_m_tiles(num_slots, num_experts, min(w13_block_m, w2_block_m))
    sorted_token_ids = topk_ids.new_empty(num_slots, dtype=torch.int32)
    tile_tables = topk_ids.new_empty(2, max_tiles, ENTRY_SIZE.value, dtype=torch.int32)
    partial_counts = None
    if num_shares > 1:  # every program needs all the counts, and counting them all in each would take too long
        partial_counts = topk_ids.new_empty(num_shares, num_bins, dtype=torch.int32)
        queue.launch(
            count_slots,
            (num_shares,),
            topk_ids=topk_ids,
            expert_map=expert_map,
            partial_counts=partial_counts,
            num_slots=num_slots,
            num_global_experts=num_global_experts,
            NUM_BINS=num_bins,
            BLOCK=256,
            USE_PDL=use_pdl,
            num_warps=8,
            **nvidia_options(use_pdl),
        )
    queue.launch(
        sort_slots,
        (max(num_experts, num_shares),),
        topk_ids=topk_ids,
        expert_map=expert_map,
        partial_counts=partial_counts,
        sorted_token_ids=sorted_token_ids,
        tile_tables=tile_tables,
        num_slots=num_slots,
        num_global_experts=num_global_experts,
        w13_block_m=w13_block_m,
        w2_block_m=w2_block_m,
        max_tiles=max_tiles,
        NUM_SHARES=num_shares,
        NUM_BINS=num_bins,
        BLOCK=128,
        USE_PDL=use_pdl,
        num_warps=8 if num_shares > 16 else 4,
        **nvidia_options(use_pdl),
    )
    return sorted_token_ids, tile_tables


def _num_shares(num_slots: int) -> int:
    """Return how many programs share the counting and placing of the slots."""
    if num_slots <= 256:
        return 1
    return 16 if num_slots <= 4096 else 64
