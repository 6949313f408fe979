"""Sorting slots by expert. A slot is one of a token's k choices; a row is its place in the sorted order."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeq.runtime.backends.triton.primitives import start_next, wait_for_previous

BAND = tl.constexpr(16)
"""So many tiles of an expert's rows pass over its weights together, and share them in L2."""


class Choice(NamedTuple):
    """ids [slots], and the expert map or None."""

    ids: Tensor
    expert_map: Tensor | None


@triton.jit
def expert_of(choice, slot, present, known):
    """The local expert of each slot; -1 where it has none, or its id is not among the `known`."""
    expert = tl.load(choice.ids + slot, present, -1)
    present = (expert >= 0) & (expert < known)
    if choice.expert_map is not None:
        expert = tl.load(choice.expert_map + expert, present, -1)
    return tl.where(present, expert, -1).to(tl.int32)


@triton.jit
def is_routed(ids, token, present, top_k, known):
    """Whether each token chose any expert, local or not. One that chose none is padding."""
    chosen = tl.zeros(token.shape, tl.int32)
    for rank in range(top_k):
        expert = tl.load(ids + token * top_k + rank, present, -1)
        chosen += ((expert >= 0) & (expert < known)).to(tl.int32)
    return chosen > 0


@triton.jit
def _count(choice, start, stop, known, BINS: tl.constexpr, BLOCK: tl.constexpr):
    counts = tl.zeros([BINS], tl.int32)
    for first in range(start, stop, BLOCK):
        slot = first + tl.arange(0, BLOCK)
        expert = expert_of(choice, slot, slot < stop, known)
        counts += tl.histogram(tl.maximum(expert, 0), BINS, mask=expert >= 0)
    return counts


@triton.jit(do_not_specialize=["slots", "known"])
def count_slots(choice, counts, slots, known, BINS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    """counts [programs, BINS]: each program's share of the slots, by expert."""
    wait_for_previous(OVERLAP)
    start_next(OVERLAP)
    share = tl.cdiv(slots, tl.num_programs(0))
    start = tl.program_id(0) * share
    found = _count(choice, start, tl.minimum(start + share, slots), known, BINS, BLOCK)
    tl.store(counts + tl.program_id(0) * BINS + tl.arange(0, BINS), found)


@triton.jit(do_not_specialize=["slots", "known", "height", "other_height", "limit"])
def sort_slots(
    choice,
    partial_counts,
    order,
    tiles,
    slots,
    known,
    height,
    other_height,
    limit,
    COUNTERS: tl.constexpr,
    BINS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """Program p puts share p of COUNTERS of the slots in `order`, and expert p's tiles in `tiles` [2, limit, 4].

    There is a table for either height. A tile's entry is its expert (-1 past the last tile), then its band's first
    row, rows and first tile.
    """
    wait_for_previous(OVERLAP)
    start_next(OVERLAP)
    me, bins = tl.program_id(0), tl.arange(0, BINS)
    if partial_counts is None:
        counts, earlier = _count(choice, 0, slots, known, BINS, BLOCK), 0
    else:
        counter = tl.arange(0, COUNTERS)[:, None]
        partial = tl.load(partial_counts + counter * BINS + bins)
        counts, earlier = tl.sum(partial, 0), tl.sum(tl.where(counter < me, partial, 0), 0)
    heights = tl.where(tl.arange(0, 2) == 0, height, other_height)
    each = (counts[:, None] + heights - 1) // heights
    start, rows = tl.sum(tl.where(bins < me, counts, 0)), tl.sum(tl.where(bins == me, counts, 0))
    first_tile, used = tl.sum(tl.where(bins[:, None] < me, each, 0), 0), tl.sum(each, 0)

    table = tiles + tl.arange(0, 2) * limit * 4
    for first in range(0, tl.cdiv(rows, tl.minimum(height, other_height)), 64):
        tile = first + tl.arange(0, 64)[:, None]
        entry, mine, band = table + (first_tile + tile) * 4, tile * heights < rows, tile // BAND * BAND
        tl.store(entry, me, mine)
        tl.store(entry + 1, start + band * heights, mine)
        tl.store(entry + 2, tl.minimum(rows - band * heights, BAND * heights), mine)
        tl.store(entry + 3, first_tile + band, mine)
    for first in range(me * 64, limit, tl.num_programs(0) * 64):
        tile = first + tl.arange(0, 64)[:, None]
        tl.store(table + tile * 4, -1, (tile >= used) & (tile < limit))

    share, lane = tl.cdiv(slots, COUNTERS), tl.arange(0, BLOCK)
    stop, free_rows = tl.minimum(me * share + share, slots), tl.cumsum(counts) - counts + earlier
    for first in range(me * share, stop, BLOCK):
        expert = expert_of(choice, first + lane, first + lane < stop, known)
        rank = tl.sum(((expert[:, None] == expert) & (lane[:, None] < lane)).to(tl.int32), 0)
        tl.store(order + tl.gather(free_rows, tl.maximum(expert, 0), 0) + rank, first + lane, expert >= 0)
        free_rows += tl.histogram(tl.maximum(expert, 0), BINS, mask=expert >= 0)


def most_tiles(slots: int, experts: int, height: int) -> int:
    busy = min(slots, experts)
    return busy + (slots - busy) // height


def sort(choice: Choice, known: int, experts: int, heights: tuple[int, int], overlap: bool) -> tuple[Tensor, Tensor]:
    """The slot of each row, and the tables of tiles of each of two heights."""
    slots, device = choice.ids.numel(), choice.ids.device
    bins, limit = max(triton.next_power_of_2(experts), 32), most_tiles(slots, experts, min(heights))
    order = torch.empty(slots, dtype=torch.int32, device=device)
    tiles = torch.empty(2, limit, 4, dtype=torch.int32, device=device)
    counters, counts = 1 if slots <= 256 else 16 if slots <= 4096 else 64, None
    if counters > 1:  # every program needs all the counts, and counting them all in each would take too long
        counts = torch.empty(counters, bins, dtype=torch.int32, device=device)
        count_slots[(counters,)](choice, counts, slots, known, bins, 256, overlap, num_warps=8, launch_pdl=overlap)
    sort_slots[(max(experts, counters),)](
        *(choice, counts, order, tiles, slots, known, *heights, limit, counters, bins, 128, overlap),
        num_warps=8 if counters > 16 else 4,
        launch_pdl=overlap,
    )
    return order, tiles
