"""An estimate of one grouped matmul's time with a given tile, from its programs, its waves and its bytes.

The rates were fitted to times on an H100, and docs/tuning.md says how well they fit. All but `BYTES_PER_US` are per SM.
"""

import math
from functools import cache
from typing import NamedTuple

from moeq.runtime.backends.triton.layer_info import MatmulInfo
from moeq.runtime.backends.triton.tiles import TileConfig, shared_bytes
from moeq.runtime.device_caps import DeviceCaps

BYTES_PER_US = 3.07e6
"""The bandwidth of the GPU's memory."""
PRODUCT_BYTES_PER_US = 7.5e6
"""The tensor cores' multiplications, times the bytes of one operand."""
INPUT_BYTES_PER_US = 5.1e5
DECODED_WEIGHTS_PER_US = 1.53e5
RESCALED_SUMS_PER_US = 1.09e5
STORED_SUMS_PER_US = 1.25e4
STEP_WAIT_US, START_WAIT_US = 0.072, 0.45
"""How long a program waits in each step along K, and as it starts. The programs on one SM wait at the same time."""
SPLIT_US = 0.26
"""The cost of adding up the parts of a split sum, apart from their bytes."""
UNEVENNESS = 0.15
"""The part of a program, and of a wave, by which the busiest SM has more than the mean."""
OVERLAP = 2.2
"""The order of the norm that joins memory's time and the SMs'. At 1 they add up, and at infinity they overlap."""

REGISTERS_PER_SM, MOST_REGISTERS, OTHER_REGISTERS = 65536, 255, 56
SCALE_BYTES = {"e8m0": 1, "e5m3": 1, "bf16": 2, "fp32": 4}
"""The bytes of a group scale, by each `WeightFormat.scale_type` that has one for every row."""


class Batch(NamedTuple):
    """The slots of one call, which go to experts at random."""

    num_slots: int
    num_experts: int
    sort: bool

    @property
    def mean_rows(self) -> float:
        return self.num_slots / self.num_experts

    @property
    def likely_rows(self) -> int:
        """Two standard deviations above the mean number of an expert's rows. Few experts get more by chance."""
        return int(self.mean_rows + 2 * math.sqrt(self.mean_rows))

    @property
    def active_experts(self) -> float:
        """The expected number of experts that get any slot."""
        return self.num_experts * -math.expm1(-self.mean_rows)


def matmul_microseconds(tile: TileConfig, matmul: MatmulInfo, batch: Batch, caps: DeviceCaps) -> float:
    """Estimate the time of a matmul. It serves to rank tiles, and leaves out what is the same for all of them."""
    m_tiles, mean_height = expected_m_tiles(batch, tile.BLOCK_M, tile.TAIL_BLOCK_M)
    n_tiles = math.ceil(matmul.N / tile.BLOCK_N)
    programs_along_n = math.ceil(n_tiles / tile.N_TILES_PER_CTA)
    n_tiles_each = n_tiles / programs_along_n
    k_steps = math.ceil(math.ceil(matmul.K / tile.BLOCK_K) / tile.SPLIT_K)

    storing = mean_height * tile.BLOCK_N / STORED_SUMS_PER_US
    working = n_tiles_each * (k_steps * _step_microseconds(tile, matmul, mean_height) + storing)
    waiting = START_WAIT_US + n_tiles_each * k_steps * STEP_WAIT_US

    programs_per_sm = m_tiles * programs_along_n * tile.SPLIT_K / caps.num_sms
    waves = max(programs_per_sm / _resident_programs(tile, matmul, caps) + UNEVENNESS, 1)
    on_the_sms = max(programs_per_sm + UNEVENNESS, 1) * working + waves * waiting
    from_memory = _weight_bytes(matmul, batch) / BYTES_PER_US

    microseconds = (on_the_sms**OVERLAP + from_memory**OVERLAP) ** (1 / OVERLAP)
    if tile.SPLIT_K > 1:  # each split's float32 sums are written, and read again
        microseconds += SPLIT_US + 2 * 4 * tile.SPLIT_K * batch.num_slots * matmul.N / BYTES_PER_US
    return microseconds


@cache
def expected_m_tiles(batch: Batch, block_m: int, tail_block_m: int) -> tuple[float, float]:
    """Return the expected number of M tiles, and their mean height. An expert's rows follow Poisson's law."""
    if not batch.sort:
        return batch.num_slots, block_m
    mean = batch.mean_rows
    reach = 4 * math.sqrt(mean) + 4
    tiles = heights = 0.0
    for rows in range(max(int(mean - reach), 1), int(mean + reach)):
        chance = math.exp(rows * math.log(mean) - mean - math.lgamma(rows + 1))
        whole_tiles = (rows - 1) // block_m
        last_height = tail_block_m if rows - whole_tiles * block_m <= tail_block_m else block_m
        tiles += chance * (whole_tiles + 1)
        heights += chance * (whole_tiles * block_m + last_height)
    return batch.num_experts * tiles, heights / tiles


def _step_microseconds(tile: TileConfig, matmul: MatmulInfo, height: float) -> float:
    """Return how long one step along K keeps an SM busy, for a tile of so many rows."""
    input_bytes = height * tile.BLOCK_K * matmul.operand_bytes
    microseconds = input_bytes / INPUT_BYTES_PER_US + input_bytes * tile.BLOCK_N / PRODUCT_BYTES_PER_US
    if matmul.format.word_layout != "plain":
        microseconds += tile.BLOCK_N * tile.BLOCK_K / DECODED_WEIGHTS_PER_US
    if matmul.max_block_k:
        microseconds += height * tile.BLOCK_N / RESCALED_SUMS_PER_US
    return microseconds


def _resident_programs(tile: TileConfig, matmul: MatmulInfo, caps: DeviceCaps) -> int:
    """Return how many programs fit on an SM at once, in its registers and its shared memory."""
    threads = caps.warp_size * tile.num_warps
    values = tile.BLOCK_M * tile.BLOCK_N
    if matmul.max_block_k and not tile.RESCALE_ACC:  # each group's product is held beside the accumulator
        values *= 2
    if matmul.format.word_layout != "plain":
        values += tile.BLOCK_N * tile.BLOCK_K * matmul.operand_bytes // 4
    registers = tile.maxnreg or min(OTHER_REGISTERS + values // threads, MOST_REGISTERS)
    return max(min(REGISTERS_PER_SM // (registers * threads), caps.shared_bytes // shared_bytes(tile, matmul)), 1)


def _weight_bytes(matmul: MatmulInfo, batch: Batch) -> float:
    """Return the expected bytes of codes and scales of the experts that get any slot."""
    scale_bytes = SCALE_BYTES.get(matmul.format.scale_type, 0) / max(matmul.format.group_size, 1)
    return batch.active_experts * matmul.N * matmul.K * (matmul.weight_bits / 8 + scale_bytes)
