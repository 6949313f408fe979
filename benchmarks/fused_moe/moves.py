"""The ways in which the tuner changes a kernel config. Each move yields the configs to try next."""

from dataclasses import replace

from moeq.runtime.backends.triton.kernel_config import TileConfig, fit_tile
from moeq.runtime.device_caps import H100

COMPUTE_BOUND_ROWS = 32
"""The mean number of an expert's rows from which its tiles are searched for arithmetic, not for bandwidth."""
FEW_ROWS = [  # BLOCK_N, BLOCK_K, num_warps, num_stages
    (64, 128, 4, 4),
    (64, 128, 4, 7),
    (64, 256, 4, 3),
    (64, 256, 4, 5),
    (64, 512, 4, 3),
    (128, 128, 4, 4),
    (128, 128, 8, 5),
    (128, 256, 4, 3),
    (128, 256, 8, 4),
]
MANY_ROWS = [  # BLOCK_M, BLOCK_N, num_warps, num_stages, SWAP_AB, maxnreg
    (64, 128, 4, 4, True, None),
    (64, 256, 4, 3, True, None),
    (128, 64, 4, 3, True, None),
    (128, 128, 4, 3, True, None),
    (128, 128, 8, 3, True, 128),
    (128, 256, 8, 4, True, None),
    (256, 64, 4, 3, True, None),
    (256, 128, 8, 4, True, None),
    (64, 128, 4, 3, False, None),
    (128, 128, 4, 3, False, None),
    (128, 256, 8, 4, False, None),
]


def sizes(tile, matmul, rows):
    """Yield other tile sizes: the same few for all shapes, so that they share what is compiled."""
    if rows < COMPUTE_BOUND_ROWS:
        for block_n, block_k, num_warps, num_stages in FEW_ROWS:
            yield replace(tile, BLOCK_N=block_n, BLOCK_K=block_k, num_warps=num_warps, num_stages=num_stages)
        yield replace(tile, USE_TMA=not tile.USE_TMA)
        return
    for block_m, block_n, num_warps, num_stages, swap_ab, maxnreg in MANY_ROWS:
        if block_m <= 2 * rows and (swap_ab or matmul.format.word_layout == "plain"):
            yield TileConfig(
                BLOCK_M=block_m,
                BLOCK_N=block_n,
                BLOCK_K=64 if matmul.operand == "bf16" else 128,
                num_warps=num_warps,
                num_stages=num_stages,
                N_TILES_PER_CTA=tile.N_TILES_PER_CTA,
                TAIL_BLOCK_M=max(block_m // 4, 32) if swap_ab else 0,
                SWAP_AB=swap_ab,
                USE_TMA=True,
                RESCALE_ACC=True,
                maxnreg=maxnreg,
            )


def shares(tile, matmul, rows):
    """Yield other ways to share the work among programs: split-K, or several N tiles for each."""
    if rows <= 4:
        for split_k in (1, 2, 3, 4, 7):
            yield replace(tile, SPLIT_K=split_k, N_TILES_PER_CTA=1)
    if matmul.K <= 4096:
        for n_tiles in (1, 2, 4, 7, 14):
            yield replace(tile, SPLIT_K=1, N_TILES_PER_CTA=n_tiles)


def details(tile, matmul, rows):
    """Yield the tile's near neighbours."""
    yield replace(tile, num_stages=tile.num_stages - 1)
    yield replace(tile, num_stages=tile.num_stages + 1)
    if rows < COMPUTE_BOUND_ROWS:
        yield replace(tile, BLOCK_M=32 if tile.BLOCK_M == 16 else 16, TAIL_BLOCK_M=0)
        yield replace(tile, USE_TMA=not tile.USE_TMA)
        return
    yield replace(tile, BLOCK_K=tile.BLOCK_K * 2, num_stages=max(tile.num_stages - 1, 3))
    yield replace(tile, BLOCK_K=tile.BLOCK_K // 2, num_stages=tile.num_stages + 2)
    for tail_block_m in (0, tile.BLOCK_M // 4, tile.BLOCK_M // 2):
        yield replace(tile, TAIL_BLOCK_M=tail_block_m)


def on_each_matmul(change):
    """Return the move that applies a change of tiles to w13 and to w2 in turn."""

    def move(config, info, rows):
        for name in ("w13", "w2"):
            matmul = getattr(info, name)
            for changed in change(getattr(config, name), matmul, rows):
                tile = fit_tile(changed, matmul, H100)
                if is_sensible(tile, matmul):
                    yield replace(config, **{name: tile})

    return move


def prefetches(config, info, rows):
    """Yield other amounts to prefetch, which only a call that does not sort can do."""
    if config.sort:
        return
    for mib in (0, 2, 4, 8, 16, 32):
        yield replace(config, w13_prefetch_mib=mib)
        yield replace(config, w2_prefetch_mib=mib)


def is_sensible(tile, matmul):
    """Return whether the sums and the decoded weights fit in registers, and each warp has rows of its own."""
    threads = 32 * tile.num_warps
    sums = tile.BLOCK_M * tile.BLOCK_N // threads
    if matmul.max_block_k and not tile.RESCALE_ACC:  # each group's product is held beside the accumulator
        sums *= 2
    decoded = 0 if matmul.format.word_layout == "plain" else tile.BLOCK_N * tile.BLOCK_K // threads
    left_operand_rows = tile.BLOCK_N if tile.SWAP_AB else tile.BLOCK_M
    smallest_tail = 16 if tile.SWAP_AB else 64
    return (
        sums <= (64 if tile.maxnreg else 128)
        and decoded <= (256 if sums <= 32 else 128)
        and left_operand_rows >= 16 * tile.num_warps
        and (tile.TAIL_BLOCK_M == 0 or smallest_tail <= tile.TAIL_BLOCK_M < tile.BLOCK_M)
        and tile.num_stages >= 2
        and tile.BLOCK_K >= 64
    )


MOVES = {
    "sizes": on_each_matmul(sizes),
    "shares": on_each_matmul(shares),
    "prefetches": prefetches,
    "details": on_each_matmul(details),
}
