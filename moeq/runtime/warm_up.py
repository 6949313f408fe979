"""Compiling a layer's kernels before it serves, by calls in which every token is padding."""

from collections.abc import Callable

import torch
from torch import Tensor

from moeq.runtime.fused_experts import FusedExperts

WARMED_UP: set[tuple] = set()
"""The warm-ups of this process. Kernels are chosen by shapes and types, so one layer's stands for its like."""


def warm_up(
    run_experts: Callable[[Tensor, Tensor, Tensor], Tensor],
    experts: FusedExperts,
    has_expert_map: bool,
    max_tokens: int,
    top_k: int,
    dtype: torch.dtype,
) -> None:
    """Call `run_experts`, which runs `experts`, with each number of tokens that their backend asks for."""
    packed, device = experts.packed, next(experts.buffers()).device
    shapes = tuple((name, tensor.shape) for name, tensor in packed.tensors.items())
    layer = experts.backend.name, packed.template.scheme, packed.template.activation, packed.metadata, shapes
    key = device, layer, experts.weight_on_input, has_expert_map, max_tokens, top_k, dtype
    if key in WARMED_UP:
        return
    x = torch.zeros(max_tokens, packed.template.hidden_size, dtype=dtype, device=device)
    topk_ids = torch.full((max_tokens, top_k), -1, dtype=torch.int32, device=device)
    topk_weights = torch.zeros(max_tokens, top_k, dtype=torch.float32, device=device)
    for tokens in experts.backend.warm_up_tokens(max_tokens):
        run_experts(x[:tokens], topk_ids[:tokens], topk_weights[:tokens])
    WARMED_UP.add(key)
