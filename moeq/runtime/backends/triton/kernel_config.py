"""The choice of a call's config: one that `moeq tune` stored, else one of the package's, and else a rule's.

Nothing is tuned at run time.
"""

from dataclasses import replace
from functools import cache

import triton

from moeq.runtime.backends.triton.cautious_tiles import cautious_config
from moeq.runtime.backends.triton.layer_info import LayerInfo, MatmulInfo
from moeq.runtime.backends.triton.measured_configs import nearest_config, shipped_configs, tuned_configs
from moeq.runtime.backends.triton.tiles import KernelConfig, TileConfig, fit_config
from moeq.runtime.device_caps import DeviceCaps


@cache
def choose_config(info: LayerInfo, num_slots: int, caps: DeviceCaps) -> KernelConfig:
    """Return the config for a call with so many slots."""
    tuned = nearest_config(tuned_configs(info, caps), num_slots)
    return default_config(info, num_slots, caps) if tuned is None else fit_config(tuned, info, caps)


def default_config(info: LayerInfo, num_slots: int, caps: DeviceCaps) -> KernelConfig:
    """Return the config that a call has where the user has tuned nothing."""
    config = nearest_config(shipped_configs(info, caps), num_slots) or _heuristic_config(info, num_slots, caps)
    return fit_config(config, info, caps)


def _heuristic_config(info: LayerInfo, num_slots: int, caps: DeviceCaps) -> KernelConfig:
    """Return a config by rules that follow what the tuner finds for most shapes."""
    if not caps.has_ptx:  # the rules were fitted to the other path
        return KernelConfig.from_dict(cautious_config(info, num_slots))
    mean_rows = num_slots / info.num_experts
    likely_rows = int(mean_rows + 2 * mean_rows**0.5)  # two standard deviations up: few experts get more by chance
    block_m = min(max(triton.next_power_of_2(likely_rows), 16), 128)
    if block_m > 32:
        return KernelConfig(
            w13=_compute_bound_tile(info.w13, block_m, mean_rows), w2=_compute_bound_tile(info.w2, block_m, mean_rows)
        )
    active_experts = min(num_slots, info.num_experts)
    return KernelConfig(
        w13=_memory_bound_tile(info.w13, block_m, active_experts, caps),
        w2=_memory_bound_tile(info.w2, block_m, active_experts, caps),
        sort=num_slots > max(info.num_experts // 4, 2),
        w2_prefetch_mib=4,
    )


def _memory_bound_tile(matmul: MatmulInfo, block_m: int, active_experts: int, caps: DeviceCaps) -> TileConfig:
    """Return a tile for few rows, with split-K where that is needed to give each SM two programs."""
    block_n = 64
    programs = active_experts * matmul.N // block_n
    splits_to_fill_gpu = triton.next_power_of_2(max(2 * caps.num_sms // programs, 1))
    many_short_programs = matmul.K <= 512 and programs > 32 * caps.num_sms
    return TileConfig(
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        BLOCK_K=128 if matmul.weight_bits == 16 else 256,
        num_stages=4,
        SPLIT_K=min(splits_to_fill_gpu, max(matmul.K // 1024, 1)),
        N_TILES_PER_CTA=4 if many_short_programs else 1,
    )


def _compute_bound_tile(matmul: MatmulInfo, block_m: int, mean_rows: float) -> TileConfig:
    """Return a tile for many rows, which keeps the tensor cores busy."""
    is_plain = matmul.format.word_layout == "plain"
    tile = TileConfig(
        BLOCK_M=block_m,
        BLOCK_N=128,
        BLOCK_K=64 if matmul.operand == "bf16" else 128,
        N_TILES_PER_CTA=4 if matmul.K <= 1024 and mean_rows >= 128 else 1,
        USE_TMA=True,
        RESCALE_ACC=True,
    )
    if block_m == 64:
        return replace(tile, num_stages=4)
    if matmul.max_block_k and matmul.operand != "e4m3":  # each group's product takes registers beside the accumulator
        return replace(tile, num_warps=8, num_stages=4, TAIL_BLOCK_M=32)
    if is_plain and mean_rows >= 128 and matmul.K > 1024 and matmul.format.scale_type in ("none", "block"):
        tile = replace(tile, BLOCK_N=256, num_warps=8, num_stages=4)
    if is_plain and matmul.x_group_size:
        return replace(tile, SWAP_AB=False)
    return replace(tile, TAIL_BLOCK_M=32)
