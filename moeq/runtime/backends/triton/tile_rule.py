"""The config for a layer that nobody tuned: of a few tiles that have won searches, the one estimated to be fastest."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from moeq.runtime.backends.triton.layer_info import LayerInfo, MatmulInfo
from moeq.runtime.backends.triton.tile_cost import Batch, matmul_microseconds
from moeq.runtime.backends.triton.tiles import KernelConfig, TileConfig, fit_tile, format_for
from moeq.runtime.device_caps import DeviceCaps

STEPS_PER_DOUBLING = 4
"""The number of batch sizes, from one power of two of slots to the next, for which tiles are chosen."""
MARGIN = 1.02
"""The factor by which a tile must win if it needs a kernel that no smaller batch has compiled, or splits its sums."""
SPLITS, FEWEST_SPLIT_COLUMNS = (2, 4), 1024
"""The numbers of programs that may share a sum, and the fewest columns that each must have."""
N_TILES, SHORT_SUM = 4, 1024
"""The N tiles that a program may take in turn, and the most columns of a sum for which that can pay."""
TALL_ROWS_BY_COLUMNS = 2**20
"""The product of an expert's rows and a sum's columns from which a 4-bit tile of 256 rows pays."""


def rule_config(info: LayerInfo, num_slots: int, caps: DeviceCaps) -> KernelConfig:
    """Return the config for a call with so many slots."""
    step = round(STEPS_PER_DOUBLING * math.log2(num_slots))
    w13, w2 = (_tiles_up_to(step, matmul, info.num_experts, caps)[-1] for matmul in (info.w13, info.w2))
    return KernelConfig(w13, w2, sort=_batch(step, info.num_experts).sort, w2_prefetch_mib=4)


def _batch(step: int, num_experts: int) -> Batch:
    """Return the batch of a step. It is not sorted while few of its slots share an expert."""
    num_slots = round(2 ** (step / STEPS_PER_DOUBLING))
    return Batch(num_slots, num_experts, sort=num_slots > max(num_experts // 4, 2))


@cache
def _tiles_up_to(step: int, matmul: MatmulInfo, num_experts: int, caps: DeviceCaps) -> tuple[TileConfig, ...]:
    """Return the tile for each step up to this one."""
    earlier = _tiles_up_to(step - 1, matmul, num_experts, caps) if step else ()
    batch = _batch(step, num_experts)
    compiled = {_kernel(tile) for at, tile in enumerate(earlier) if _batch(at, num_experts).sort == batch.sort}

    def cost(tile: TileConfig) -> float:
        doubts = (_kernel(tile) not in compiled) + (tile.SPLIT_K > 1)
        return MARGIN**doubts * matmul_microseconds(tile, matmul, batch, caps)

    return *earlier, min(candidates(matmul, batch, caps), key=cost)


def _kernel(tile: TileConfig) -> TileConfig:
    """Return what a tile's kernel is specialised on, which is whether it splits K and not in how many parts."""
    return replace(tile, SPLIT_K=min(tile.SPLIT_K, 2))


def candidates(matmul: MatmulInfo, batch: Batch, caps: DeviceCaps) -> list[TileConfig]:
    """Return the tiles to choose among, in each way of sharing out their work. Of equals, the first is chosen."""
    if _decodes_to_16_bits(matmul):
        tiles_for = _short_w4a16_tiles if batch.likely_rows <= 32 else _tall_w4a16_tiles
    else:
        tiles_for = _short_tiles if batch.likely_rows <= 32 else _tall_tiles
    tiles = list(tiles_for(matmul, batch, caps))
    tiles += [shared for tile in tiles for shared in _other_shares(tile, matmul)]
    return [fit_tile(tile, matmul, caps) for tile in tiles]


def _decodes_to_16_bits(matmul: MatmulInfo) -> bool:
    """Return whether 4-bit weights, with any scales of groups folded in, are multiplied as 16-bit floats."""
    return matmul.weight_bits == 4 and matmul.operand == "bf16" and not matmul.max_block_k


def _short_tiles(matmul: MatmulInfo, batch: Batch, caps: DeviceCaps) -> Iterator[TileConfig]:
    """Yield the tiles for few rows, with which the time goes into reading weights."""
    block_m = 16 if batch.likely_rows <= 16 else 32
    yield TileConfig(block_m, 64, 128 if matmul.weight_bits == 16 else 256, num_stages=4)
    if block_m == 32 and (matmul.weight_bits == 4 or matmul.x_group_size):
        yield TileConfig(block_m, 128, 128, num_stages=4 if matmul.weight_bits == 4 else 3)


def _short_w4a16_tiles(matmul: MatmulInfo, batch: Batch, caps: DeviceCaps) -> Iterator[TileConfig]:
    """Yield the tiles for few rows and 4-bit weights, with which decoding takes about as long as reading."""
    is_int4, is_short = matmul.format.word_layout == "int4-bf16", matmul.K <= SHORT_SUM // 2
    channels_per_sm = batch.active_experts * matmul.N / caps.num_sms
    if batch.likely_rows > 19:  # up to here, the few experts that need a second tile cost less than taller tiles
        wide_pays = (is_int4 or is_short) and channels_per_sm >= 512
        yield TileConfig(32, 256, 64, num_stages=4) if wide_pays else TileConfig(32, 128, 128, num_stages=4)
        return
    if is_int4 and matmul.format.group_size >= 128:  # a step within one group scales its sums, as `format_for` says
        narrow, wide = TileConfig(16, 64, 128, num_stages=5), TileConfig(16, 128, 128, num_stages=4)
    else:
        narrow = TileConfig(16, 64, 256, num_stages=4)
        wide = TileConfig(16, 256, 64, num_stages=4) if is_short else TileConfig(16, 128, 256, num_stages=3)
    if channels_per_sm < 192:
        yield narrow
    yield wide


def _tall_tiles(matmul: MatmulInfo, batch: Batch, caps: DeviceCaps) -> Iterator[TileConfig]:
    """Yield the tiles for many rows, with which the time goes into arithmetic."""
    is_crowded = batch.likely_rows > 72
    low = TileConfig(64, 128, 64 if matmul.operand == "bf16" else 128, num_stages=4, USE_TMA=True, RESCALE_ACC=True)
    square = replace(low, BLOCK_M=128, num_stages=3, TAIL_BLOCK_M=32)
    wide = replace(square, BLOCK_N=256, num_warps=8, num_stages=4, TAIL_BLOCK_M=64)
    if matmul.max_block_k and matmul.operand != "e4m3":  # each group's product takes registers beside the accumulator
        yield replace(square, num_warps=8, num_stages=4) if is_crowded else low
        return
    if matmul.weight_bits == 4:
        yield replace(low, TAIL_BLOCK_M=32)
        if is_crowded:
            yield square
        return
    if matmul.x_group_size:
        low = replace(low, num_stages=3, SWAP_AB=False)
        square, wide = replace(square, TAIL_BLOCK_M=0, SWAP_AB=False), replace(wide, SWAP_AB=False)
    if not is_crowded or (matmul.x_group_size and matmul.K < SHORT_SUM):
        yield low
    wide_may_pay = batch.mean_rows >= 128 and matmul.K > SHORT_SUM and matmul.format.scale_type in ("none", "block")
    # The estimate finds these two about equal, but searches found the wide one faster wherever it has this much work.
    wide_wins = wide_may_pay and batch.mean_rows >= 256 and _fills_the_gpu(wide, matmul, batch, caps)
    if is_crowded and not wide_wins:
        yield square
    if wide_may_pay:
        yield wide


def _tall_w4a16_tiles(matmul: MatmulInfo, batch: Batch, caps: DeviceCaps) -> Iterator[TileConfig]:
    """Yield the tiles for many rows and 4-bit weights. The taller a tile, the more rows share each decoded weight."""
    low = TileConfig(64, 128, 64, num_stages=4, TAIL_BLOCK_M=32, USE_TMA=True)
    square = replace(low, BLOCK_M=128, TAIL_BLOCK_M=64)
    tall = replace(square, BLOCK_M=256, num_warps=8, num_stages=5, TAIL_BLOCK_M=128)
    tall_may_pay = batch.mean_rows >= max(tall.BLOCK_M, TALL_ROWS_BY_COLUMNS / matmul.K)
    if tall_may_pay and _fills_the_gpu(tall, matmul, batch, caps):
        yield tall
    elif batch.mean_rows > 64:
        yield square
    else:
        yield from (replace(low, BLOCK_N=256), low)


def _fills_the_gpu(tile: TileConfig, matmul: MatmulInfo, batch: Batch, caps: DeviceCaps) -> bool:
    """Return whether a tile that takes a whole SM has four waves of programs, so that the last matters little."""
    return batch.num_slots * matmul.N / (tile.BLOCK_M * tile.BLOCK_N) >= 4 * caps.num_sms


def _other_shares(tile: TileConfig, matmul: MatmulInfo) -> Iterator[TileConfig]:
    """Yield a tile with its sums split among programs, or with several N tiles for each program."""
    if tile.BLOCK_M == 16:
        yield from (replace(tile, SPLIT_K=parts) for parts in SPLITS if parts * FEWEST_SPLIT_COLUMNS <= matmul.K)
    if tile.RESCALE_ACC and matmul.max_block_k:  # with several N tiles, that loop waits for the tensor cores
        return
    if _decodes_to_16_bits(matmul) and format_for(tile, matmul) == matmul.format:  # and so does this one
        if matmul.K <= SHORT_SUM // 4:
            yield replace(tile, N_TILES_PER_CTA=N_TILES)
    elif tile.BLOCK_M == 128 and matmul.K <= SHORT_SUM:
        decodes = matmul.weight_bits < 8 * matmul.operand_bytes  # which takes more registers than eight warps have
        yield replace(tile if decodes else replace(tile, num_warps=8, maxnreg=128), N_TILES_PER_CTA=N_TILES)
    elif matmul.K <= SHORT_SUM // 2:
        yield replace(tile, N_TILES_PER_CTA=N_TILES)
