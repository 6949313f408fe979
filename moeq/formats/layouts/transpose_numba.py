"""Compiled kernels that move bits within and between 64-bit words. Importing this module imports numba.

A transposition permutes the bits of each item's address. Exchanging two of the six address bits inside a word, or one
of them with an address bit outside it, is one masked swap; what remains only moves whole words.
"""

import math
from collections.abc import Callable, Sequence

import numba
import numpy as np

from moeq.jit import cpu_kernel

WORD = 6
"""The number of address bits that pick a bit inside a 64-bit word."""
BATCH = 256
"""The number of words of a plane that are swapped together: enough to fill vectors, few enough to stay in L1."""

Swap = tuple[int, int, int]
"""One masked swap of bits, as (planes, shift, mask).

The bits under `mask << shift` change places with those under `mask` in the plane whose number differs by `planes`, or
in the same word if `planes` is 0.
"""
Factor = tuple[int, int, int]
"""One factor of an axis's size, as (size, axis, place in the axis). The last two only tell factors apart."""

_WORDS = numba.types.Array(numba.uint64, 1, "C", readonly=True)
_TABLE = numba.uint64[:, ::1]


@cpu_kernel(numba.void(_WORDS, numba.uint64[::1], _TABLE, _TABLE, _TABLE, _TABLE))
def _gather_swap_scatter(
    source: np.ndarray, out: np.ndarray, batches: np.ndarray, planes: np.ndarray, lanes: np.ndarray, swaps: np.ndarray
) -> None:
    """Gather each batch of words from `source`, apply the swaps, and scatter it to `out`.

    A word's offset is the sum of its batch's, plane's and lane's. Row 0 of a table is for `source`, 1 for `out`.
    """
    count = lanes.shape[1]
    held = np.empty((planes.shape[1], count), np.uint64)
    for batch in range(batches.shape[1]):
        for plane in range(len(held)):
            start = batches[0, batch] + planes[0, plane]
            for lane in range(count):
                held[plane, lane] = source[start + lanes[0, lane]]
        for swap in range(len(swaps)):
            apart, shift, mask = np.int64(swaps[swap, 0]), swaps[swap, 1], swaps[swap, 2]
            for plane in range(len(held)):
                if not apart:
                    for lane in range(count):
                        word = held[plane, lane]
                        differ = (word >> shift ^ word) & mask
                        held[plane, lane] = word ^ differ ^ differ << shift
                elif not plane & apart:
                    for lane in range(count):
                        first, second = held[plane, lane], held[plane + apart, lane]
                        differ = (first >> shift ^ second) & mask
                        held[plane, lane], held[plane + apart, lane] = first ^ differ << shift, second ^ differ
        for plane in range(len(held)):
            start = batches[1, batch] + planes[1, plane]
            for lane in range(count):
                out[start + lanes[1, lane]] = held[plane, lane]


def plan_transpose(bits: int, sizes: Sequence[int], order: Sequence[int]) -> Callable[[np.ndarray], np.ndarray] | None:
    """Return a function that transposes flat uint8 data, or None if the axes do not divide into whole words."""
    factors = [_factors(axis, size) for axis, size in enumerate([*sizes, bits])]
    source = [factor for axis in factors for factor in axis][::-1]  # fastest first, so that a place is an address bit
    result = [factor for axis in [*order, len(sizes)] for factor in factors[axis]][::-1]
    word, wanted = source[:WORD], result[:WORD]
    if len(word) < WORD or any(size != 2 for size, *_ in word + wanted):
        return None

    swaps, entering, leaving = _swaps(word, wanted)
    rest = [factor for factor in result[WORD:] if factor not in leaving]
    rest.sort(key=lambda factor: min(_stride(factor, source), _stride(factor, result)))  # whole cache lines both ways
    split = next((n for n in range(len(rest)) if math.prod(size for size, *_ in rest[:n]) >= BATCH), len(rest))
    lanes, batches = (sorted(some, key=result.index) for some in (rest[:split], rest[split:]))
    tables = [
        np.stack([_offsets(read, source[WORD:]), _offsets(written, result[WORD:])])
        for read, written in ((batches, batches), (entering, leaving), (lanes, lanes))
    ]
    tables.append(np.array(swaps, np.uint64).reshape(-1, 3))

    def move(data: np.ndarray) -> np.ndarray:
        words = np.require(data.view(np.uint64), requirements="A")
        out = np.empty_like(words)
        _gather_swap_scatter(words, out, *tables)
        return out.view(np.uint8)

    return move


def _swaps(word: list[Factor], wanted: list[Factor]) -> tuple[list[Swap], list[Factor], list[Factor]]:
    """Return the swaps that put the factors `wanted` inside a word, with the factors that enter and that leave it."""
    word = list(word)
    swaps: list[Swap] = []
    entering = [factor for factor in wanted if factor not in word]
    leaving = []
    for number, factor in enumerate(entering):
        place = wanted.index(factor)
        while word[place] in wanted:  # following the chain leaves the fewest swaps inside the word
            place = wanted.index(word[place])
        swaps.append((1 << number, 1 << place, _mask(clear=place)))
        leaving.append(word[place])
        word[place] = factor
    for low, factor in enumerate(wanted):
        high = word.index(factor)
        if high != low:
            swaps.append((0, (1 << high) - (1 << low), _mask(clear=high) & ~_mask(clear=low)))
            word[low], word[high] = word[high], word[low]
    return swaps, entering, leaving


def _factors(axis: int, size: int) -> list[Factor]:
    """Return the factors of an axis's size, slowest first: the odd part, then every 2."""
    twos = (size & -size).bit_length() - 1
    return [(factor, axis, place) for place, factor in enumerate([size >> twos] + [2] * twos) if factor > 1]


def _mask(clear: int) -> int:
    """Return the mask of the bits of a word whose address has bit `clear` unset."""
    return sum(1 << bit for bit in range(64) if not bit >> clear & 1)


def _stride(factor: Factor, memory: Sequence[Factor]) -> int:
    return math.prod(size for size, *_ in memory[: memory.index(factor)])


def _offsets(factors: Sequence[Factor], memory: Sequence[Factor]) -> np.ndarray:
    """Return the word offset of each combination of `factors`. Both lists have the fastest first."""
    offsets = np.zeros(1, np.uint64)
    for factor in factors:
        offsets = np.add.outer(np.arange(factor[0], dtype=np.uint64) * _stride(factor, memory), offsets).ravel()
    return offsets
