"""The launches of one call of the routed experts. None of them makes the host wait for the device."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from moeq.formats.moe import Activation
from moeq.runtime.backends.triton.matmul import Job, Rows, grouped_matmul
from moeq.runtime.backends.triton.packing import Packed
from moeq.runtime.backends.triton.rows import Rounding, combine, prepare_rows
from moeq.runtime.backends.triton.slots import Choice, count_slots, most_tiles, sort, sort_slots
from moeq.runtime.backends.triton.tiles import Matmul, Plan, Tile

OPERANDS = {"bf16": torch.bfloat16, "e4m3": torch.float8_e4m3fn, "int8": torch.int8}
MODEL_TYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}

# Triton's key for a kernel depends on which it has hashed before. In one order, every process finds them on the disk.
for kernel in (count_slots, sort_slots, grouped_matmul, prepare_rows, combine):
    getattr(kernel, "cache_key", None)


@dataclass(frozen=True)
class LayerInfo:
    """All that the kernels know of a layer, but for its tensors."""

    first: Matmul
    second: Matmul
    experts: int
    activation: Activation
    gated: bool
    rounding: Rounding | None
    rotation: int


@dataclass
class Call:
    """x [T, H] through the experts that `choice` names, with weights [T, k]."""

    info: LayerInfo
    plan: Plan
    x: Tensor
    choice: Choice
    weights: Tensor
    weight_on_input: bool = False

    def __post_init__(self) -> None:
        self.slots, self.top_k = self.weights.numel(), self.weights.shape[1]
        self.known = self.info.experts if self.choice.expert_map is None else len(self.choice.expert_map)
        self.order: Tensor | None = None
        self.tiles: Any = (None, None)

    def run(self, first: Packed, second: Packed, static_scales: tuple[Tensor | None, Tensor | None]) -> Tensor:
        info, plan, x = self.info, self.plan, self.x
        if plan.sort:
            heights = plan.first.tokens, plan.second.tokens
            self.order, self.tiles = sort(self.choice, self.known, info.experts, heights, plan.overlap)
        tokens = Rows(x, None, None, x.shape[1])
        if info.rounding is not None or self.weight_on_input:
            tokens = self._rows(self.slots if self.weight_on_input else len(x), info.first.columns, static_scales[0])
            self._prepare(x, tokens, hidden=False)
        hidden = self._hidden(tokens, first, static_scales[1])

        split, width = plan.second.split, info.second.channels
        results = x.new_empty(split * self.slots, width, dtype=torch.float32 if split > 1 else x.dtype)
        self._matmul(hidden, second, Rows(results, None, None, width), first=False, early=True)
        return self._combine(results)

    def _hidden(self, tokens: Rows, weights: Packed, static_scale: Tensor | None) -> Rows:
        """The input of down. The matmul's own epilogue makes it whenever a tile holds all that this needs."""
        info, tile, rounding = self.info, self.plan.first, self.info.rounding
        hidden = self._rows(self.slots, info.second.columns, static_scale)
        early = tokens.data is not self.x
        activating = {"activation": info.activation, "gated": info.gated}
        local = rounding is None or rounding.scale == "static" or 0 < rounding.group <= tile.channels >> info.gated
        if tile.split == 1 and local and not info.rotation:
            self._matmul(tokens, weights, hidden, True, early, **activating, rounding=rounding)
            return hidden
        # The rows of absent slots are never written, and must not count towards a scale for the whole tensor.
        new = self.x.new_zeros if rounding is not None and rounding.scale == "tensor" else self.x.new_empty
        if tile.split > 1:
            sums, activating = new(tile.split * self.slots, info.first.channels, dtype=torch.float32), {}
        else:
            sums = new(self.slots, hidden.width)
        self._matmul(tokens, weights, Rows(sums, None, None, sums.shape[1]), True, early, **activating)
        self._prepare(sums, hidden, hidden=True)
        return hidden

    def _rows(self, count: int, width: int, static_scale: Tensor | None) -> Rows:
        rounding, x = self.info.rounding, self.x
        if rounding is None:
            return Rows(x.new_empty(count, width), None, None, width)
        scales = None
        if not rounding.emulated and rounding.scale != "static":
            scales = x.new_empty(count, triton.cdiv(width, rounding.group or width), dtype=torch.float32)
        whole = x.new_zeros(1, dtype=torch.float32) if rounding.scale == "tensor" else static_scale
        return Rows(x.new_empty(count, width, dtype=OPERANDS[self.info.first.operand]), scales, whole, width)

    def _prepare(self, source: Tensor, out: Rows, hidden: bool) -> None:
        info, rounding, count, overlap = self.info, self.info.rounding, len(out.data), self.plan.overlap
        rotation, width = info.rotation * hidden, triton.next_power_of_2(out.width)
        per_tensor = rounding is not None and rounding.scale == "tensor"
        if rounding is None or rounding.group or per_tensor or rounding.scale == "static":
            width = min(width, max(1024, rotation, rounding.group if rounding else 0))
        height = max(4096 // width, 1) if count > 1024 else 1
        split = self.plan.first.split if hidden else 1
        warps = min(max(height * width // (2048 if count > 1024 else 256), 1), 16)
        weighted = self.weight_on_input and not hidden
        for peak_only in (True, False) if per_tensor else (False,):
            topk_ids = self.choice.ids if peak_only and not hidden and not weighted else None
            prepare_rows[triton.cdiv(count, height), triton.cdiv(out.width, width)](
                *(source, out, self.choice if weighted else None, self.weights if weighted else None, topk_ids),
                *(count, source.shape[1], self.top_k, self.known, MODEL_TYPES[self.x.dtype]),
                *((split, info.activation, info.gated) if split > 1 else (1, None, False)),
                *(rotation, rounding, peak_only, height, width, hidden, overlap),
                num_warps=warps,
                launch_pdl=overlap,
            )

    def _matmul(self, x: Rows, weights: Packed, out: Rows, first: bool, early: bool, **epilogue: Any) -> None:
        info, overlap = self.info, self.plan.overlap
        matmul, tile = (info.first, self.plan.first) if first else (info.second, self.plan.second)
        ragged = x.width != matmul.columns or matmul.columns % tile.depth != 0
        slots_per_row = self.top_k if first and not self.weight_on_input else 1
        job = Job(first, matmul.x_group, ragged, early, overlap, dtype=MODEL_TYPES[self.x.dtype], **epilogue)
        x_tma = _descriptor(x.data, tile.tokens, tile) if not first else None
        w_tma = _descriptor(weights.codes, tile.channels, tile) if matmul.form.codec == "plain" else None
        tiles = most_tiles(self.slots, info.experts, tile.tokens) if self.plan.sort else self.slots
        specialised = replace(tile, split=min(tile.split, 2), span=min(tile.span, 2))  # only whether, not how many
        grouped_matmul[tiles * triton.cdiv(matmul.channels, tile.channels * tile.span), tile.split](
            *(x, x_tma, weights, w_tma, out, None if self.plan.sort else self.choice),
            *(self.order, self.tiles[int(not first)], self._columns_to_prefetch(first) if early else None),
            *(self.slots, slots_per_row, self.known, tile.span, matmul.channels, matmul.columns),
            *(0 if weights.factors is None else weights.factors.shape[1], matmul.form, specialised, job),
            num_warps=tile.warps,
            num_stages=tile.stages,
            maxnreg=tile.registers,
            launch_pdl=overlap,
        )

    def _columns_to_prefetch(self, first: bool) -> int | None:
        plan, matmul = self.plan, self.info.first if first else self.info.second
        tile, mebibytes = (plan.first, plan.prefetch_first) if first else (plan.second, plan.prefetch_second)
        if plan.sort or not plan.overlap:
            return None
        column_bytes = self.slots * tile.split * matmul.channels * matmul.weight_bits // 8
        return (mebibytes << 20) // column_bytes // 64 * 64

    def _combine(self, results: Tensor) -> Tensor:
        out, (tokens, width) = torch.empty_like(self.x), self.x.shape
        chunk, warps = (256, 2) if tokens <= 64 else (1024, 4)
        combine[(tokens * triton.cdiv(width, chunk),)](
            *(results, out, self.choice, None if self.weight_on_input else self.weights),
            *(self.known, results.shape[1], width, self.top_k, self.plan.second.split, chunk, self.plan.overlap),
            num_warps=warps,
            launch_pdl=self.plan.overlap,
        )
        return out


def _descriptor(matrix: Tensor, rows: int, tile: Tile) -> TensorDescriptor | None:
    return TensorDescriptor.from_tensor(matrix, [rows, tile.depth]) if tile.tma else None
