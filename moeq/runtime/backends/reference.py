"""The torch backend, which is the specification: float32 arithmetic on exactly the numbers that a kernel sees."""

from itertools import pairwise
from operator import itemgetter

import torch
from torch import Tensor

from moeq.errors import MoeqError
from moeq.quantizers.hadamard import rotate
from moeq.quantizers.rtn import round_activations
from moeq.runtime.backends.base import Backend, PackedWeights
from moeq.runtime.expert_stack import ExpertStack
from moeq.runtime.mlp import ExpertMLP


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
    x: Tensor,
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
    scheme = experts.scheme
    num_global_experts = experts.num_experts if expert_map is None else len(expert_map)
    if ((topk_ids < -1) | (topk_ids >= num_global_experts)).any():
        raise MoeqError(f"Expert ids must be from 0 to {num_global_experts - 1}, or -1 for none.")
    x = x.masked_fill((topk_ids < 0).all(1, keepdim=True), 0)  # padding must not sway a per-tensor scale
    if expert_map is not None:
        topk_ids = expert_map[topk_ids].masked_fill(topk_ids < 0, -1)
    row_tokens, row_weights, expert_rows = _sort_by_expert(topk_ids, topk_weights)

    inputs, row_inputs = x, row_tokens
    if weight_on_input:
        inputs = (x[row_tokens] * row_weights).to(x.dtype)
        row_inputs = torch.arange(len(inputs), device=x.device)
    inputs = round_activations(inputs, scheme.activations, experts.weights.up.shared_input_scale)
    intermediate = inputs.new_empty(len(row_tokens), experts.intermediate_size)
    for expert, rows in expert_rows.items():
        activated = _dequantized(experts, expert, "gate", "up").intermediate(inputs.index_select(0, row_inputs[rows]))
        intermediate[rows] = rotate(activated.to(x.dtype).float(), scheme.down_rotation)
    intermediate = round_activations(intermediate, scheme.activations, experts.weights.down.shared_input_scale)

    out = intermediate.new_zeros(len(x), experts.hidden_size)
    for expert, rows in expert_rows.items():
        results = _dequantized(experts, expert, "down").project("down", intermediate[rows])
        out.index_add_(0, row_tokens[rows], results if weight_on_input else results * row_weights[rows])
    return out.to(x.dtype)


def _dequantized(experts: ExpertStack, expert: int, *projections: str) -> ExpertMLP:
    """Return one expert of a stack in float32, with only the named projections."""
    stacked = experts.weights.projections
    matrices = {name: stacked[name].map(itemgetter(expert)) for name in projections if name in stacked}
    return ExpertMLP.from_quantized(matrices, experts.activation)


def _sort_by_expert(topk_ids: Tensor, topk_weights: Tensor) -> tuple[Tensor, Tensor, dict[int, slice]]:
    """Return the tokens [R] and weights [R, 1] of all slots, sorted by expert, and each expert's rows."""
    tokens, slots = (topk_ids >= 0).nonzero(as_tuple=True)
    sorted_ids, order = topk_ids[tokens, slots].sort(stable=True)
    bounds = pairwise([0, *sorted_ids.bincount().cumsum(0).tolist()])
    expert_rows = {expert: slice(start, stop) for expert, (start, stop) in enumerate(bounds) if stop > start}
    return tokens[order], topk_weights[tokens, slots][order, None].float(), expert_rows


BACKEND = Backend(
    "torch",
    supports,
    pack,
    unpack,
    fused_experts,
    input_dtypes=(torch.bfloat16, torch.float16, torch.float32),
    differentiable=True,
    capturable=False,
)
