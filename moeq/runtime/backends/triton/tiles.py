"""The tile sizes and launch options of one call, and the limits that a layer and a GPU put on them."""

import dataclasses
from dataclasses import dataclass, replace
from typing import Any

import triton

from moeq.runtime.backends.triton.layer_info import LayerInfo, MatmulInfo
from moeq.runtime.backends.triton.weight_format import WeightFormat
from moeq.runtime.device_caps import DeviceCaps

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

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON object that `from_dict` reads, without the keys that are at their defaults."""
        return _changed_fields(self) | {"w13": _changed_fields(self.w13), "w2": _changed_fields(self.w2)}


def _changed_fields(config: TileConfig | KernelConfig) -> dict[str, Any]:
    defaults = {field.name: field.default for field in dataclasses.fields(config)}
    return {name: value for name, value in vars(config).items() if value != defaults[name]}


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
    tile = replace(
        tile,
        BLOCK_K=min(tile.BLOCK_K, matmul.max_block_k or tile.BLOCK_K, triton.next_power_of_2(matmul.K)),
        SWAP_AB=tile.SWAP_AB or matmul.format.word_layout != "plain",
        USE_TMA=tile.USE_TMA and caps.has_tma,
        RESCALE_ACC=tile.RESCALE_ACC and matmul.max_block_k > 0 and matmul.operand == "e4m3",
        maxnreg=tile.maxnreg if caps.has_ptx else None,
    )
    while shared_bytes(tile, matmul) > caps.shared_bytes:
        if tile.num_stages > 2:
            tile = replace(tile, num_stages=tile.num_stages - 1)
        elif tile.BLOCK_N > 64:
            tile = replace(tile, BLOCK_N=tile.BLOCK_N // 2)
        else:
            tile = replace(tile, BLOCK_K=tile.BLOCK_K // 2)
    k_steps = triton.cdiv(matmul.K, tile.BLOCK_K)
    steps_per_split = triton.cdiv(k_steps, tile.SPLIT_K)
    return replace(tile, SPLIT_K=triton.cdiv(k_steps, steps_per_split))  # so that no split is empty


def format_for(tile: TileConfig, matmul: MatmulInfo) -> WeightFormat:
    """Return the weights' format as a tile reads it. With few rows, scaling its sums costs less than scaling INT4."""
    format = matmul.format
    scales_sums = format.word_layout == "int4-bf16" and tile.BLOCK_M == 16 and format.group_size >= tile.BLOCK_K
    return replace(format, folded=False) if scales_sums else format


def shared_bytes(tile: TileConfig, matmul: MatmulInfo) -> int:
    """Estimate the shared memory that one program of a matmul needs."""
    stage_bytes = (tile.BLOCK_M * 8 * matmul.operand_bytes + tile.BLOCK_N * matmul.weight_bits) * tile.BLOCK_K // 8
    if matmul.format.group_size:  # each channel has a byte for every 16 columns, or one float32
        stage_bytes += tile.BLOCK_N * max(tile.BLOCK_K // 16, 4)
    if matmul.x_group_size:  # each row has one float32
        stage_bytes += tile.BLOCK_M * 4
    return tile.num_stages * stage_bytes + OTHER_SHARED_BYTES
