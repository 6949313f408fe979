"""The very codes and scales that FusedMoE gets, in the plain tensors that its peers take."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
import torch.nn.functional as F

from benchmarks.fused_moe.weights import STATIC_SCALE
from moeq.formats.casts import TORCH_DTYPES
from moeq.formats.elements import BF16, E4M3, E8M0, INT4


@dataclass(frozen=True)
class Stack:
    """One matmul's codes [E, N, K or K / 2], their scales, and each expert's global scale."""

    q: torch.Tensor
    scale: torch.Tensor | None
    scale2: torch.Tensor | None


class Problem:
    """One layer's weights under vLLM's names, from which each peer is built.

    w1 is gate's rows and then up's, or with gpt-oss's activation a row of each in turn. w2 is down.
    """

    static_scale = STATIC_SCALE

    def __init__(self, layer, experts):
        shape = layer.shape
        self.layer, self.experts, self.scheme, self.interleaved = layer, experts, layer.scheme, shape.clamped
        self.E, self.topk, self.H, self.I = shape.num_experts, shape.top_k, shape.hidden_size, shape.intermediate_size
        self.act = "swigluoai" if shape.clamped else "silu"

    @cached_property
    def w1(self):
        return self._stack(self.experts.weights.gate, self.experts.weights.up)

    @cached_property
    def w2(self):
        return self._stack(self.experts.weights.down)

    def clamped(self):
        """Return the problem with gpt-oss's activation."""
        layer = replace(self.layer, shape=replace(self.layer.shape, clamped=True))
        return self if self.interleaved else Problem(layer, self.experts)

    def padded_w1(self, part, channels, columns, value=0):
        """Return w1's codes or scales with more columns, and more channels at the end of gate and of up alike."""
        if self.interleaved:
            return F.pad(part, (0, columns, 0, 2 * channels), value=value)
        return F.pad(part.unflatten(1, (2, -1)), (0, columns, 0, channels), value=value).flatten(1, 2)

    def _stack(self, *matrices):
        def joined(parts):
            return torch.stack(parts, 2 if self.interleaved else 1).flatten(1, 2)

        first, spec = matrices[0], matrices[0].spec
        codes, scales = joined([matrix.codes for matrix in matrices]), None
        if spec.element == INT4:
            codes = codes ^ 0x88
        elif spec.element.bits > 4:
            codes = codes.view(TORCH_DTYPES[spec.element])
        if spec.scale is not None:
            scales = first.scales.flatten() if spec.per_tensor else joined([matrix.scales for matrix in matrices])
        if spec.scale == E8M0:
            scales = (scales.view(torch.int32) >> 23).to(torch.uint8)
        elif spec.scale == E4M3 or (spec.scale, spec.element) == (BF16, INT4):
            scales = scales.to(TORCH_DTYPES[spec.scale])
        return Stack(codes, scales, None if first.global_scale is None else first.global_scale.flatten().clone())
