"""The kernel launches that make up one call of the routed experts. None makes the host wait for the device.

1. `count_slots` (for many slots) and `sort_slots` sort the slots by expert, unless they are very few.
2. `prepare_input` quantizes, weights or smooths the tokens, if the layer does and they do not come quantized.
3. `grouped_matmul` multiplies by w13, and its epilogue activates and quantizes as far as one tile allows.
4. `prepare_input` does what that epilogue could not: split-K's sum, smoothing, a rotation, or some scales.
5. `grouped_matmul` multiplies by w2.
6. `combine` adds up each token's weighted outputs.
"""

from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from moeq.runtime.backends.triton.kernels.combine import combine
from moeq.runtime.backends.triton.kernels.epilogue import Epilogue
from moeq.runtime.backends.triton.kernels.grouped_matmul import grouped_matmul
from moeq.runtime.backends.triton.kernels.launching import as_constexpr, nvidia_options
from moeq.runtime.backends.triton.kernels.mainloop import Mainloop
from moeq.runtime.backends.triton.kernels.prepare_input import prepare_input
from moeq.runtime.backends.triton.kernels.quantize import ActivationBuffer
from moeq.runtime.backends.triton.kernels.sort_by_expert import count_slots, max_m_tiles, sort_by_expert, sort_slots
from moeq.runtime.backends.triton.layer_info import LayerInfo, MatmulInfo, operand_dtype
from moeq.runtime.backends.triton.replay import Queue
from moeq.runtime.backends.triton.tiles import KernelConfig, TileConfig, format_for
from moeq.runtime.backends.triton.weight_format import PAD_MULTIPLE, MatmulWeights
from moeq.runtime.device_caps import DeviceCaps

MODEL_DTYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
"""The dtypes of x that the kernels take, each with Triton's name for it."""

# Triton's key for a kernel depends on which it has hashed before. In one order, every process finds them on the disk.
for kernel in (count_slots, sort_slots, grouped_matmul, prepare_input, combine):
    getattr(kernel, "cache_key", None)


class InputScales(NamedTuple):
    """The stored scales of one matmul's input."""

    input_scale: Tensor | None
    """The static scale, if the scheme has one: [1], or [E] if each expert has its own."""
    smooth_scale: Tensor | None
    """The factors [E, K] on each expert's channels, if the layer has any."""

    @property
    def is_static_by_expert(self) -> bool:
        return self.input_scale is not None and len(self.input_scale) > 1

    @property
    def depend_on_expert(self) -> bool:
        return self.is_static_by_expert or self.smooth_scale is not None


class LayerTensors(NamedTuple):
    """The tensors of a packed layer that the kernels read."""

    w13: MatmulWeights
    w2: MatmulWeights
    w13_input: InputScales
    w2_input: InputScales


@dataclass
class FusedExpertsCall:
    """One call of a layer's routed experts, on contiguous x [T, H], `topk_ids` [T, k] and `topk_weights` [T, k]."""

    info: LayerInfo
    config: KernelConfig
    caps: DeviceCaps
    tensors: LayerTensors
    x: Tensor
    topk_ids: Tensor
    topk_weights: Tensor
    expert_map: Tensor | None = None
    weight_on_input: bool = False
    queue: Queue = field(default_factory=Queue)
    x_scale: Tensor | None = None
    out_dtype: torch.dtype | None = None
    """The model's type, if x and `x_scale` are tokens that came quantized, as `as_operand` gives them."""

    def __post_init__(self) -> None:
        self.dtype = self.out_dtype or self.x.dtype
        self.num_slots = self.topk_weights.numel()
        self.top_k = self.topk_weights.shape[1]
        self.num_global_experts = self.info.num_experts if self.expert_map is None else len(self.expert_map)
        self.sorted_token_ids: Tensor | None = None
        self.w13_tile_table: Tensor | None = None
        self.w2_tile_table: Tensor | None = None

    def run(self) -> Tensor:
        """Launch every kernel, and return the weighted sum [T, H] of the chosen experts' outputs."""
        if self.config.sort:
            self._sort()
        tokens = self._prepare_tokens()
        intermediate = self._run_w13(tokens)
        expert_out = self._run_w2(intermediate)
        return self._combine(expert_out)

    def _sort(self) -> None:
        """Sort the slots by expert, and keep their order and both tile tables."""
        self.sorted_token_ids, (self.w13_tile_table, self.w2_tile_table) = sort_by_expert(
            self.topk_ids,
            self.expert_map,
            num_experts=self.info.num_experts,
            num_global_experts=self.num_global_experts,
            w13_block_m=self.config.w13.BLOCK_M,
            w2_block_m=self.config.w2.BLOCK_M,
            use_pdl=self.config.use_pdl,
            queue=self.queue,
        )

    def _prepare_tokens(self) -> ActivationBuffer:
        """Return w13's input: x itself, or a quantized, weighted or smoothed copy."""
        if self.out_dtype is not None or (self.info.quant is None and not self._has_row_per_slot):
            return ActivationBuffer(self.x, self.x_scale, scale_or_absmax=None, width=self.x.shape[1])
        num_rows = self.num_slots if self._has_row_per_slot else len(self.x)
        tokens = self._new_input(num_rows, self.info.w13.K, self.tensors.w13_input.input_scale)
        self._prepare_input(self.x, tokens, for_w2=False)
        return tokens

    @property
    def _has_row_per_slot(self) -> bool:
        """Whether w13's input differs among a token's slots."""
        return self.weight_on_input or self.tensors.w13_input.depend_on_expert

    def _run_w13(self, tokens: ActivationBuffer) -> ActivationBuffer:
        """Multiply by w13 and return w2's input: activated, rotated and quantized, in sorted rows."""
        info, split_k = self.info, self.config.w13.SPLIT_K
        intermediate = self._new_input(self.num_slots, info.w2.K, self.tensors.w2_input.input_scale)
        if self._epilogue_can_finish():
            epilogue = Epilogue(info.activation, info.gated, info.quant, MODEL_DTYPES[self.dtype])
            self._matmul(tokens, intermediate, epilogue, is_w13=True)
            return intermediate

        if split_k > 1:
            unfinished = self.x.new_empty(split_k * self.num_slots, info.w13.N, dtype=torch.float32)
            epilogue = Epilogue()
        else:
            unfinished = self.x.new_empty(self.num_slots, info.w2.K, dtype=self.dtype)
            epilogue = Epilogue(info.activation, info.gated)
        if self._needs_tensor_absmax:  # the rows of absent slots are never written, and must not count towards it
            self.queue.zero(unfinished)
        self._matmul(tokens, ActivationBuffer.unquantized(unfinished), epilogue, is_w13=True)
        self._prepare_input(unfinished, intermediate, for_w2=True)
        return intermediate

    def _epilogue_can_finish(self) -> bool:
        """Return whether one tile of w13 holds all that is needed to make its part of w2's input."""
        info, tile = self.info, self.config.w13
        if tile.SPLIT_K > 1 or info.hadamard_size or self.tensors.w2_input.depend_on_expert:
            return False
        if info.quant is None or info.quant.scaling == "static":
            return True
        activated_columns = tile.BLOCK_N // 2 if info.gated else tile.BLOCK_N
        return 0 < info.quant.group_size <= activated_columns

    def _run_w2(self, intermediate: ActivationBuffer) -> Tensor:
        """Multiply by w2 and return each slot's output, [SPLIT_K * slots, padded H]."""
        split_k = self.config.w2.SPLIT_K
        dtype = torch.float32 if split_k > 1 else self.dtype
        expert_out = self.x.new_empty(split_k * self.num_slots, self.info.w2.N, dtype=dtype)
        self._matmul(intermediate, ActivationBuffer.unquantized(expert_out), Epilogue(), is_w13=False)
        return expert_out

    @property
    def _needs_tensor_absmax(self) -> bool:
        """Whether the activations have one dynamic scale, whose absmax takes a launch of its own."""
        return self.info.quant is not None and self.info.quant.scaling == "tensor"

    def _new_input(self, num_rows: int, width: int, static_scale: Tensor | None) -> ActivationBuffer:
        """Allocate a matmul's input, with room for whatever scales the layer's activations have."""
        quant, x = self.info.quant, self.x
        if quant is None:
            return ActivationBuffer.unquantized(x.new_empty(num_rows, width))
        scales = None
        if not quant.emulated_fp4 and quant.scaling != "static":
            scales = x.new_empty(num_rows, triton.cdiv(width, quant.group_size or width), dtype=torch.float32)
        absmax = self.queue.zero(x.new_empty(1, dtype=torch.float32)) if self._needs_tensor_absmax else None
        return ActivationBuffer(
            data=x.new_empty(num_rows, width, dtype=operand_dtype(self.info.w13.operand, self.caps)),
            scales=scales,
            scale_or_absmax=static_scale if absmax is None else absmax,
            width=width,
        )

    def _prepare_input(self, source: Tensor, out: ActivationBuffer, *, for_w2: bool) -> None:
        """Launch `prepare_input` to fill `out`, after a pass for the absmax if one dynamic scale covers all of it."""
        info, num_rows = self.info, len(out.data)
        hadamard_size = info.hadamard_size if for_w2 else 0
        split_k = self.config.w13.SPLIT_K if for_w2 else 1
        scales = self.tensors.w2_input if for_w2 else self.tensors.w13_input
        gathers = self._has_row_per_slot and not for_w2
        finds_experts = gathers or scales.depend_on_expert
        block_m, block_n, num_warps = self._prepare_input_tile(num_rows, out.width, hadamard_size)
        passes = (True, False) if self._needs_tensor_absmax else (False,)
        for absmax_only in passes:
            skips_padding = absmax_only and not for_w2
            self.queue.launch(
                prepare_input,
                (triton.cdiv(num_rows, block_m), triton.cdiv(out.width, block_n)),
                source=source,
                out=out,
                topk_ids=self.topk_ids if finds_experts or skips_padding else None,
                expert_map=self.expert_map if finds_experts else None,
                topk_weights=self.topk_weights if gathers and self.weight_on_input else None,
                sorted_token_ids=self.sorted_token_ids if finds_experts and for_w2 else None,
                smooth_scales=scales.smooth_scale,
                num_rows=num_rows,
                source_width=source.shape[1],
                top_k=self.top_k,
                num_global_experts=self.num_global_experts,
                DTYPE=MODEL_DTYPES[self.dtype],
                GATHER=gathers,
                EXPERT_INPUT_SCALES=scales.is_static_by_expert,
                SPLIT_K=split_k,
                ACTIVATION=as_constexpr(info.activation) if split_k > 1 else None,
                GATED=info.gated and split_k > 1,
                HADAMARD_SIZE=hadamard_size,
                QUANT=as_constexpr(info.quant),
                ABSMAX_ONLY=absmax_only,
                BLOCK_M=block_m,
                BLOCK_N=block_n,
                LAUNCH_NEXT_EARLY=for_w2,
                USE_PDL=self.config.use_pdl,
                CAPS=as_constexpr(self.caps),
                num_warps=num_warps,
                **nvidia_options(self.config.use_pdl),
            )

    def _prepare_input_tile(self, num_rows: int, width: int, hadamard_size: int) -> tuple[int, int, int]:
        """Return BLOCK_M, BLOCK_N and the number of warps for `prepare_input`."""
        quant = self.info.quant
        group_size = quant.group_size if quant else 0
        block_n = triton.next_power_of_2(max(width, group_size))
        scale_per_row = quant is not None and not quant.group_size and quant.scaling not in ("tensor", "static")
        if not scale_per_row:  # a program then needs only whole groups and rotations, not a whole row
            block_n = min(block_n, max(1024, hadamard_size, group_size))
        if num_rows > 1024:
            block_m, values_per_warp = max(4096 // block_n, 1), 2048
        else:  # too few rows to fill the GPU, so spread them thinly
            block_m, values_per_warp = 1, 256
        return block_m, block_n, min(max(block_m * block_n // values_per_warp, 1), 16)

    def _matmul(self, x: ActivationBuffer, out: ActivationBuffer, epilogue: Epilogue, *, is_w13: bool) -> None:
        """Launch `grouped_matmul` on w13 or on w2."""
        config = self.config
        if is_w13:
            matmul, weights, tile = self.info.w13, self.tensors.w13, config.w13
            tile_table, prefetch_mib = self.w13_tile_table, config.w13_prefetch_mib
        else:
            matmul, weights, tile = self.info.w2, self.tensors.w2, config.w2
            tile_table, prefetch_mib = self.w2_tile_table, config.w2_prefetch_mib
        # Unless it reads the caller's x, it follows a kernel that itself waited for the routing and the sort.
        routing_is_ready = x.data is not self.x
        prefetches = routing_is_ready and config.use_pdl and not config.sort
        ragged_k = x.width != matmul.K or matmul.K % tile.BLOCK_K != 0
        m_tiles = max_m_tiles(self.num_slots, self.info.num_experts, tile.BLOCK_M) if config.sort else self.num_slots
        programs_along_n = triton.cdiv(matmul.N, tile.BLOCK_N * tile.N_TILES_PER_CTA)
        self.queue.launch(
            grouped_matmul,
            (m_tiles * programs_along_n, tile.SPLIT_K),
            x=x,
            x_tma=None if is_w13 else _tma_descriptor(x.data, tile.BLOCK_M, tile),
            w=weights,
            w_tma=_tma_descriptor(weights.codes, tile.BLOCK_N, tile) if matmul.format.word_layout == "plain" else None,
            out=out,
            topk_ids=None if config.sort else self.topk_ids,
            expert_map=None if config.sort else self.expert_map,
            sorted_token_ids=self.sorted_token_ids,
            tile_table=tile_table,
            prefetch_k=self._columns_within(prefetch_mib, matmul, tile) if prefetches else None,
            num_slots=self.num_slots,
            slots_per_x_row=self.num_slots // len(x.data),
            num_global_experts=self.num_global_experts,
            n_tiles_per_cta=tile.N_TILES_PER_CTA,
            N=matmul.N,
            K=matmul.K,
            num_channel_scales=0 if weights.channel_scales is None else weights.channel_scales.shape[1],
            FORMAT=as_constexpr(format_for(tile, matmul)),
            TILE=as_constexpr(_specialised(tile)),
            MAINLOOP=as_constexpr(Mainloop(gather_tokens=is_w13, x_group_size=matmul.x_group_size, ragged_k=ragged_k)),
            EPILOGUE=as_constexpr(epilogue),
            ROUTING_IS_READY=routing_is_ready,
            USE_PDL=config.use_pdl,
            CAPS=as_constexpr(self.caps),
            num_warps=tile.num_warps,
            num_stages=tile.num_stages,
            **nvidia_options(config.use_pdl, tile.maxnreg),
        )

    def _columns_within(self, mib: int, matmul: MatmulInfo, tile: TileConfig) -> int:
        """Return how many columns of its weights each program can prefetch, if all together may fetch `mib` MiB."""
        bytes_per_column = self.num_slots * tile.SPLIT_K * matmul.N * matmul.weight_bits // 8
        return (mib << 20) // bytes_per_column // PAD_MULTIPLE * PAD_MULTIPLE

    def _combine(self, expert_out: Tensor) -> Tensor:
        """Launch `combine`, and return the layer's output [T, H]."""
        out = self.x.new_empty(len(self.topk_ids), self.x.shape[1], dtype=self.dtype)
        num_tokens, hidden_size = out.shape
        block_n, num_warps = (256, 2) if num_tokens <= 64 else (1024, 4)
        self.queue.launch(
            combine,
            (num_tokens * triton.cdiv(hidden_size, block_n),),
            expert_out=expert_out,
            out=out,
            topk_ids=self.topk_ids,
            expert_map=self.expert_map,
            topk_weights=None if self.weight_on_input else self.topk_weights,
            num_global_experts=self.num_global_experts,
            padded_hidden_size=expert_out.shape[1],
            hidden_size=hidden_size,
            TOP_K=self.top_k,
            SPLIT_K=self.config.w2.SPLIT_K,
            BLOCK_N=block_n,
            USE_PDL=self.config.use_pdl,
            num_warps=num_warps,
            **nvidia_options(self.config.use_pdl),
        )
        return out


@cache
def _specialised(tile: TileConfig) -> TileConfig:
    """Return the tile with SPLIT_K and N_TILES_PER_CTA capped at 2, so that fewer kernels are compiled.

    At compile time the kernel needs only whether each exceeds 1. The grid and `n_tiles_per_cta` give the numbers.
    """
    return replace(tile, SPLIT_K=min(tile.SPLIT_K, 2), N_TILES_PER_CTA=min(tile.N_TILES_PER_CTA, 2))


def _tma_descriptor(matrix: Tensor, block_rows: int, tile: TileConfig) -> TensorDescriptor | None:
    """Return a descriptor for loading [block_rows, BLOCK_K] of `matrix`, or None if the tile does not use TMA."""
    return TensorDescriptor.from_tensor(matrix, [block_rows, tile.BLOCK_K]) if tile.USE_TMA else None
