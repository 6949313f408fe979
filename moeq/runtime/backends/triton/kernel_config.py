"""Tile sizes and launch options: measured ones from `configs/` for known shapes, and a heuristic for the rest.

Nothing is tuned at run time.
"""

import json
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import triton

from moeq.runtime.backends.triton.cautious_tiles import cautious_config
from moeq.runtime.backends.triton.layer_info import LayerInfo, MatmulInfo
from moeq.runtime.device_caps import DeviceCaps

TUNED_FILES = {"sm_90": Path(__file__).parent / "configs" / "h100.json"}
"""The file of measured configs for each architecture, which benchmarks/fused_moe/tune.py writes."""
TUNED_FROM, TUNED_UP_TO = 0.7, 1.2
"""The range in which a measured config is used, in multiples of the number of slots that it was measured at."""
OTHER_SHARED_BYTES = 1024
"""The shared memory that a matmul is assumed to need beside its pipeline stages."""


@dataclass(frozen=True)
class TileConfig:
    """The tile sizes and compiler options of one grouped matmul. M is rows, N output channels and K input columns."""

    BLOCK_M: int
    BLOCK_N: int
    BLOCK_K: int
    num_warps: int = 4
    num_stages: int = 3
    SPLIT_K: int = 1
    """The number of programs that share the columns of each sum (split-K)."""
    N_TILES_PER_CTA: int = 1
    """The number of N tiles that a program computes in one pipeline."""
    TAIL_BLOCK_M: int = 0
    """A smaller BLOCK_M that an expert's last tile takes if its rows fit, or 0 for none."""
    SWAP_AB: bool = True
    """Whether the weights are the tensor cores' left operand, and the activations the right.

    Hopper takes the left operand from registers, so codes are decoded where they are used. And a few tokens then cost
    a tile of 16 columns rather than one of 64 rows.
    """
    USE_TMA: bool = False
    """Whether plain weights, and w2's input, are loaded by the tensor memory accelerator."""
    RESCALE_ACC: bool = False
    """Whether group scales rescale the accumulator, which takes half the registers of scaling each group's product."""
    maxnreg: int | None = None
    """A cap on each thread's registers, which lets two programs share an SM."""


@dataclass(frozen=True)
class KernelConfig:
    """The tiles of both matmuls of one call, and the options that its launches share."""

    w13: TileConfig
    w2: TileConfig
    sort: bool = True
    """Whether slots are sorted by expert. If not, each slot is an M tile of its own, which suits decode."""
    use_pdl: bool = True
    """Whether each kernel starts while the one before it still runs, by programmatic dependent launch (PDL)."""
    w13_prefetch_mib: int = 0
    """The MiB of w13 that an unsorted call fetches into L2 while the previous kernel still runs."""
    w2_prefetch_mib: int = 0
    """The MiB of w2 that an unsorted call fetches into L2 while the previous kernel still runs."""

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "KernelConfig":
        """Return the config that a JSON object in `configs/` describes. A missing key takes its default."""
        options = {name: value for name, value in fields.items() if name not in ("w13", "w2")}
        return cls(TileConfig(**fields["w13"]), TileConfig(**fields["w2"]), **options)


@cache
def choose_config(info: LayerInfo, num_slots: int, caps: DeviceCaps) -> KernelConfig:
    """Return the config for a call with so many slots: a measured one if any is near, and else the heuristic's."""
    config = _tuned_config(info, num_slots, caps) or _heuristic_config(info, num_slots, caps)
    return fit_config(config, info, caps)


def fit_config(config: KernelConfig, info: LayerInfo, caps: DeviceCaps) -> KernelConfig:
    """Return `config`, changed as little as this layer and this GPU demand."""
    return replace(
        config,
        w13=fit_tile(config.w13, info.w13, caps),
        w2=fit_tile(config.w2, info.w2, caps),
        use_pdl=config.use_pdl and caps.has_pdl,
    )


def fit_tile(tile: TileConfig, matmul: MatmulInfo, caps: DeviceCaps) -> TileConfig:
    """Return `tile`, changed as little as this matmul and this GPU demand."""
    block_k = min(tile.BLOCK_K, matmul.max_block_k or tile.BLOCK_K, triton.next_power_of_2(matmul.K))
    k_steps = triton.cdiv(matmul.K, block_k)
    steps_per_split = triton.cdiv(k_steps, tile.SPLIT_K)
    tile = replace(
        tile,
        BLOCK_K=block_k,
        SPLIT_K=triton.cdiv(k_steps, steps_per_split),  # so that no split is empty
        SWAP_AB=tile.SWAP_AB or matmul.format.word_layout != "plain",
        USE_TMA=tile.USE_TMA and caps.has_tma,
        RESCALE_ACC=tile.RESCALE_ACC and matmul.max_block_k > 0 and matmul.operand == "e4m3",
        maxnreg=tile.maxnreg if caps.has_ptx else None,
    )
    while _shared_bytes(tile, matmul) > caps.shared_bytes:
        if tile.num_stages > 2:
            tile = replace(tile, num_stages=tile.num_stages - 1)
        else:
            tile = replace(tile, BLOCK_N=tile.BLOCK_N // 2)
    return tile


def _shared_bytes(tile: TileConfig, matmul: MatmulInfo) -> int:
    """Estimate the shared memory that one program of a matmul needs."""
    x_bits = 16 if matmul.operand == "bf16" else 8
    stage_bytes = (tile.BLOCK_M * x_bits + tile.BLOCK_N * matmul.weight_bits) * tile.BLOCK_K // 8
    if matmul.format.group_size:  # each channel has a byte for every 16 columns, or one float32
        stage_bytes += tile.BLOCK_N * max(tile.BLOCK_K // 16, 4)
    if matmul.x_group_size:  # each row has one float32
        stage_bytes += tile.BLOCK_M * 4
    return tile.num_stages * stage_bytes + OTHER_SHARED_BYTES


def layer_key(info: LayerInfo) -> dict[str, Any]:
    """Return the `layer` object under which `configs/` holds this layer's measured configs."""
    return {
        "word_layout": info.w13.format.word_layout,
        "weight_bits": info.w13.weight_bits,
        "scale_type": info.w13.format.scale_type,
        "operand": info.w13.operand,
        "num_experts": info.num_experts,
        "w13_n": info.w13.N,
        "w2_n": info.w2.N,
    }


@cache
def tuned_entries(arch: str) -> list[dict[str, Any]]:
    """Return the measured entries for an architecture, each with a `layer`, its `num_slots` and a `config`."""
    return json.loads(TUNED_FILES[arch].read_text()) if arch in TUNED_FILES else []


def _tuned_config(info: LayerInfo, num_slots: int, caps: DeviceCaps) -> KernelConfig | None:
    """Return the config that was measured for this layer at about this number of slots, if there is one."""
    key = layer_key(info)
    for entry in tuned_entries(caps.arch):
        if entry["layer"] == key and TUNED_FROM * entry["num_slots"] < num_slots <= TUNED_UP_TO * entry["num_slots"]:
            return KernelConfig.from_dict(entry["config"])
    return None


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
