"""Compiling a layer's kernels before it serves. Any call that this takes has only padding for tokens."""

import torch
from torch import Tensor

from moeq.runtime.fused_experts import FusedExperts

WARMED_UP: set[tuple] = set()
"""The warm-ups of this process. Kernels are chosen by shapes and types, so one layer's stands for its like."""


def warm_up(experts: FusedExperts, topk_ids: Tensor, expert_map: Tensor | None, dtype: torch.dtype) -> None:
    """Make `experts` ready for calls with up to as many rows as `topk_ids`, which are all -1, and x of `dtype`."""
    backend, packed, device = experts.backend, experts.packed, experts.device
    shapes = tuple((name, tensor.shape) for name, tensor in packed.tensors.items())
    layer = backend.name, packed.template.scheme, packed.template.activation, packed.metadata, shapes
    key = device, layer, experts.weight_on_input, expert_map is None, topk_ids.shape, topk_ids.dtype, dtype
    if key in WARMED_UP:
        return
    x = torch.zeros(len(topk_ids), packed.template.hidden_size, dtype=dtype, device=device)
    topk_weights = torch.zeros_like(topk_ids, dtype=torch.float32)
    backend.precompile(x, packed, topk_ids, topk_weights, expert_map, experts.weight_on_input)
    for tokens in backend.warm_up_tokens(len(x)):
        experts(x[:tokens], topk_ids[:tokens], topk_weights[:tokens], expert_map)
    WARMED_UP.add(key)
