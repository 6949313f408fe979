"""The torch backend, which is the specification: float32 arithmetic on exactly the numbers that a kernel sees."""

from itertools import pairwise
from operator import itemgetter

import torch
from torch import Tensor

from moeq.errors import MoeqError
from moeq.runtime.backends.base import Backend, PackedWeights
from moeq.runtime.backends.matmul_inputs import Slots, w2_input, w13_input
from moeq.runtime.expert_stack import ExpertStack
from moeq.runtime.mlp import ExpertMLP
from moeq.runtime.tokens import Tokens


def supports(experts: ExpertStack) -> tuple[bool, str]:
    """Return true, since the torch backend runs every scheme on every device."""
    return True, ""


def pack(experts: ExpertStack) -> PackedWeights:
    """Return the experts' own tensors, viewed as bytes."""
    tensors = {name: part.contiguous().view(torch.uint8) for name, part in experts.tensors.items()}
    return PackedWeights(experts.on_meta(), tensors)


def unpack(packed: PackedWeights) -> ExpertStack:
    """Return the experts, as views of the packed bytes."""
    types = {name: like.dtype for name, like in packed.template.tensors.items()}
    return packed.template.with_tensors({name: packed.tensors[name].view(dtype) for name, dtype in types.items()})


def fused_experts(
    x: Tokens,
    packed: PackedWeights,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    expert_map: Tensor | None = None,
    weight_on_input: bool = False,
) -> Tensor:
    """Return the weighted sum [T, H] of the chosen experts' outputs. An id out of range is refused.

    All experts finish their first matmul before any starts its second, since one scale may cover all of down's inputs.
    """
    experts = unpack(packed)
    num_global_experts = experts.num_experts if expert_map is None else len(expert_map)
    if ((topk_ids < -1) | (topk_ids >= num_global_experts)).any():
        raise MoeqError(f"Expert ids must be from 0 to {num_global_experts - 1}, or -1 for none.")
    local_ids = topk_ids if expert_map is None else expert_map[topk_ids].masked_fill(topk_ids < 0, -1)
    slots, expert_rows = _sort_by_expert(local_ids, topk_weights)

    inputs, input_rows = w13_input(x, packed, topk_ids, slots, weight_on_input)
    activated = inputs.new_empty(len(input_rows), experts.intermediate_size)
    for expert, rows in expert_rows.items():
        gate_and_up = _dequantized(experts, expert, "gate", "up")
        activated[rows] = gate_and_up.intermediate(inputs.index_select(0, input_rows[rows]))
    intermediate = w2_input(activated, packed, slots, x.dtype)

    out = intermediate.new_zeros(x.shape)
    for expert, rows in expert_rows.items():
        results = _dequantized(experts, expert, "down").project("down", intermediate[rows])
        out.index_add_(0, slots.tokens[rows], results if weight_on_input else results * slots.weights[rows])
    return out.to(x.dtype)


def _dequantized(experts: ExpertStack, expert: int, *projections: str) -> ExpertMLP:
    """Return one expert of a stack in float32, with only the named projections."""
    stacked = experts.weights.projections
    matrices = {name: stacked[name].map(itemgetter(expert)) for name in projections if name in stacked}
    return ExpertMLP.from_quantized(matrices, experts.activation)


def _sort_by_expert(topk_ids: Tensor, topk_weights: Tensor) -> tuple[Slots, dict[int, slice]]:
    """Return the slots that have an expert, and each expert's rows among them."""
    tokens, slots = (topk_ids >= 0).nonzero(as_tuple=True)
    sorted_ids, order = topk_ids[tokens, slots].sort(stable=True)
    bounds = pairwise([0, *sorted_ids.bincount().cumsum(0).tolist()])
    expert_rows = {expert: slice(start, stop) for expert, (start, stop) in enumerate(bounds) if stop > start}
    return Slots(tokens[order], sorted_ids, topk_weights[tokens, slots][order, None].float()), expert_rows


BACKEND = Backend(
    "torch",
    supports,
    pack,
    unpack,
    fused_experts,
    input_dtypes=(torch.bfloat16, torch.float16, torch.float32),
    differentiable=True,
    takes_codes=lambda packed: True,
    capturable=False,
)
