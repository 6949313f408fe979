"""The ways in which the search changes a kernel config. Each move yields the configs to try next."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from moeq.runtime.backends.triton.layer_info import LayerInfo, MatmulInfo
from moeq.runtime.backends.triton.tiles import KernelConfig, TileConfig, fit_tile
from moeq.runtime.device_caps import DeviceCaps


class Load(NamedTuple):
    """What a config is searched for."""

    info: LayerInfo
    caps: DeviceCaps
    rows: float
    """The mean number of tokens that an expert gets."""


Move = Callable[[KernelConfig, Load], Iterator[KernelConfig]]
TileChange = Callable[[TileConfig, MatmulInfo, Load], Iterator[TileConfig]]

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
    (256, 64, 4, 4),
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


def sizes(tile: TileConfig, matmul: MatmulInfo, load: Load) -> Iterator[TileConfig]:
    """Yield other tile sizes: the same few for all shapes, so that they share what is compiled."""
    for sized in _few_rows(tile, load.rows) if load.rows < COMPUTE_BOUND_ROWS else _many_rows(tile, matmul, load.rows):
        yield sized
        if not load.caps.has_ptx:  # the tables' long pipelines are those that suit NVIDIA's chips up to Hopper
            yield replace(sized, num_stages=tile.num_stages)


def _few_rows(tile: TileConfig, rows: float) -> Iterator[TileConfig]:
    """Yield tiles for reading weights quickly, just high enough for nearly every expert's rows."""
    block_m = 16 if rows + 2 * rows**0.5 <= 16 else 32
    for block_n, block_k, num_warps, num_stages in FEW_ROWS:
        yield TileConfig(block_m, block_n, block_k, num_warps, num_stages, tile.SPLIT_K, tile.N_TILES_PER_CTA)


def _many_rows(tile: TileConfig, matmul: MatmulInfo, rows: float) -> Iterator[TileConfig]:
    """Yield tiles for keeping the tensor cores busy."""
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


def shares(tile: TileConfig, matmul: MatmulInfo, load: Load) -> Iterator[TileConfig]:
    """Yield other ways to share the work among programs: split-K, or several N tiles for each."""
    if load.rows <= 4:
        for split_k in (1, 2, 3, 4, 7):
            yield replace(tile, SPLIT_K=split_k, N_TILES_PER_CTA=1)
    if matmul.K <= 4096:
        for n_tiles in (1, 2, 4, 7, 14):
            yield replace(tile, SPLIT_K=1, N_TILES_PER_CTA=n_tiles)


def details(tile: TileConfig, matmul: MatmulInfo, load: Load) -> Iterator[TileConfig]:
    """Yield the tile's near neighbours."""
    yield replace(tile, num_stages=tile.num_stages - 1)
    yield replace(tile, num_stages=tile.num_stages + 1)
    if load.rows < COMPUTE_BOUND_ROWS:
        yield replace(tile, BLOCK_M=32 if tile.BLOCK_M == 16 else 16, TAIL_BLOCK_M=0)
        yield replace(tile, USE_TMA=not tile.USE_TMA)
        return
    yield replace(tile, BLOCK_K=tile.BLOCK_K * 2, num_stages=max(tile.num_stages - 1, 3))
    yield replace(tile, BLOCK_K=tile.BLOCK_K // 2, num_stages=tile.num_stages + 2)
    for tail_block_m in (0, tile.BLOCK_M // 4, tile.BLOCK_M // 2):
        yield replace(tile, TAIL_BLOCK_M=tail_block_m)


def on_each_matmul(change: TileChange) -> Move:
    """Return the move that applies a change of tiles to w13 and to w2 in turn."""

    def tiles(tile: TileConfig, matmul: MatmulInfo, load: Load) -> list[TileConfig]:
        fitted = (fit_tile(changed, matmul, load.caps) for changed in change(tile, matmul, load))
        return [changed for changed in fitted if is_sensible(changed, matmul, load.caps)]

    def move(config: KernelConfig, load: Load) -> Iterator[KernelConfig]:
        for tile in tiles(config.w13, load.info.w13, load):
            yield replace(config, w13=tile)
        for tile in tiles(config.w2, load.info.w2, load):
            yield replace(config, w2=tile)

    return move


def sorting(config: KernelConfig, load: Load) -> Iterator[KernelConfig]:
    """Yield the config with sorting turned on or off, where so few slots share an expert that either may win."""
    if load.rows <= 1:
        yield replace(config, sort=not config.sort)


def prefetches(config: KernelConfig, load: Load) -> Iterator[KernelConfig]:
    """Yield other amounts to prefetch, which only a call that does not sort can do, and only with PDL."""
    if config.use_pdl and not config.sort:
        for mib in (0, 2, 4, 8, 16, 32):
            yield replace(config, w13_prefetch_mib=mib)
            yield replace(config, w2_prefetch_mib=mib)


def is_sensible(tile: TileConfig, matmul: MatmulInfo, caps: DeviceCaps) -> bool:
    """Return whether the sums and the decoded weights fit in registers, and each warp has rows of its own."""
    threads = caps.warp_size * tile.num_warps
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


MOVES: tuple[Move, ...] = (sorting, on_each_matmul(sizes), on_each_matmul(shares), prefetches, on_each_matmul(details))
"""The moves in the order in which a search makes them."""
