"""Device functions that load a tile of packed weights or scales, in the order of `weight_format.py`."""

import triton
import triton.language as tl

from moeq.runtime.backends.triton.arch.hopper import prefetch_to_l2
from moeq.runtime.backends.triton.kernels.decode_weights import SLAB_ROWS, WORDS_PER_COLUMN, decode_words


@triton.jit
def load_weight_tile(
    w,
    w_tma,
    expert,
    n,
    k,
    size,
    DTYPE: tl.constexpr,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
    RAGGED_K: tl.constexpr,
    CAPS: tl.constexpr,
):
    """Return an expert's weights [BLOCK_N, BLOCK_K] at (n, k), with 4-bit codes decoded for inputs of DTYPE."""
    first_row = expert.to(tl.int64) * size.N + n
    if FORMAT.word_layout != "plain":
        words = _load_tile(
            w.codes,
            first_row=first_row // SLAB_ROWS,
            num_rows=(size.N - n) // SLAB_ROWS,
            stride=size.K * WORDS_PER_COLUMN,
            first_column=k * WORDS_PER_COLUMN,
            ROWS=TILE.BLOCK_N // SLAB_ROWS,
            COLUMNS=TILE.BLOCK_K * WORDS_PER_COLUMN,
            RAGGED=RAGGED_K,
        )
        scale_words = load_scale_words(w, expert, n, k, size, FORMAT, TILE, RAGGED_K) if FORMAT.folded else None
        tile = decode_words(words, scale_words, DTYPE, FORMAT, CAPS)
    elif w_tma is None:
        tile = _load_tile(w.codes, first_row, size.N - n, size.K, k, TILE.BLOCK_N, TILE.BLOCK_K, RAGGED_K)
    else:
        tile = w_tma.load([expert * size.N + n, k])
    return tile


@triton.constexpr_function
def _groups_per_cell(scale_type):
    """Return how many groups along K share their words of scales: two if a scale is one byte, and otherwise one."""
    return 2 if scale_type in ("e8m0", "e5m3") else 1


@triton.constexpr_function
def _words_per_cell(scale_type):
    """Return the int32 words that hold a cell's scales: one for each half of a block, or as many as a slab's fill."""
    return {"block": 2, "fp32": 16, "bf16": 8, "e8m0": 8, "e5m3": 8}[scale_type]


@triton.jit
def load_scale_words(w, expert, n, k, size, FORMAT: tl.constexpr, TILE: tl.constexpr, RAGGED_K: tl.constexpr):
    """Return the int32 words [slabs or blocks, words] that hold the group scales of the tile at (n, k)."""
    # A cell is the fewest rows and columns of weights whose scales fill whole words.
    CELL_ROWS: tl.constexpr = FORMAT.block_rows or SLAB_ROWS
    CELL_COLUMNS: tl.constexpr = FORMAT.group_size * _groups_per_cell(FORMAT.scale_type)
    CELL_WORDS: tl.constexpr = _words_per_cell(FORMAT.scale_type)
    rows_per_expert = tl.cdiv(size.N, CELL_ROWS)
    return _load_tile(
        w.scales,
        first_row=expert.to(tl.int64) * rows_per_expert + n // CELL_ROWS,
        num_rows=rows_per_expert - n // CELL_ROWS,
        stride=tl.cdiv(size.K, CELL_COLUMNS) * CELL_WORDS,
        first_column=k // CELL_COLUMNS * CELL_WORDS,
        ROWS=max(TILE.BLOCK_N // CELL_ROWS, 1),
        COLUMNS=max(TILE.BLOCK_K // CELL_COLUMNS, 1) * CELL_WORDS,
        RAGGED=RAGGED_K,
    )


@triton.jit
def prefetch_weights(w, expert, n, k_start, k_stop, N, K, FORMAT: tl.constexpr, TILE: tl.constexpr, CAPS: tl.constexpr):
    """Ask the L2 cache for the codes of BLOCK_N channels from n on, between columns `k_start` and `k_stop`."""
    NUM_THREADS: tl.constexpr = CAPS.warp_size * TILE.num_warps
    first_row = expert.to(tl.int64) * N + n
    if FORMAT.word_layout == "plain":
        prefetch_to_l2(w.codes + first_row * K + k_start, K, k_stop - k_start, N - n, TILE.BLOCK_N, NUM_THREADS)
    else:
        prefetch_to_l2(
            first=w.codes + (first_row // SLAB_ROWS * K + k_start) * WORDS_PER_COLUMN,
            stride=K * WORDS_PER_COLUMN,
            length=(k_stop - k_start) * WORDS_PER_COLUMN,
            num_rows=(N - n) // SLAB_ROWS,
            MAX_ROWS=TILE.BLOCK_N // SLAB_ROWS,
            NUM_THREADS=NUM_THREADS,
        )


@triton.jit
def _load_tile(
    matrix, first_row, num_rows, stride, first_column, ROWS: tl.constexpr, COLUMNS: tl.constexpr, RAGGED: tl.constexpr
):
    """Load [ROWS, COLUMNS] of a matrix. Rows past `num_rows` repeat the last, and RAGGED columns past the end are 0."""
    column = first_column + tl.arange(0, COLUMNS)
    pointers = matrix + first_row * stride + (tl.minimum(tl.arange(0, ROWS), num_rows - 1)[:, None] * stride + column)
    return tl.load(pointers, (column < stride)[None, :], 0.0) if RAGGED else tl.load(pointers)
