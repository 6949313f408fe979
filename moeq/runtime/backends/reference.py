"""The torch backend. It is the specification: float32 arithmetic on exactly the numbers that a kernel sees."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import linear

from moeq.errors import MoeqError
from moeq.formats.casts import dequantize
from moeq.formats.tensor import QuantizedTensor
from moeq.quantizers.hadamard import rotate
from moeq.quantizers.rtn import round_activations
from moeq.runtime.activations import activate
from moeq.runtime.backends.base import Backend, PackedWeights
from moeq.runtime.expert_stack import ExpertStack


def supports(experts: ExpertStack) -> tuple[bool, str]:
    """Always true: it runs every scheme on every device."""
    return True, ""


def pack(experts: ExpertStack) -> PackedWeights:
    """The experts' own tensors, viewed as bytes."""
    tensors = {name: part.contiguous().view(torch.uint8) for name, part in experts.tensors.items()}
    return PackedWeights(experts.on_meta(), tensors)


def unpack(packed: PackedWeights) -> ExpertStack:
    """The experts, as views of the packed bytes."""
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
    """The weighted sum [T, H] of the chosen experts' outputs. An id out of range is refused."""
    experts = unpack(packed)
    gate, up, down, scheme = experts.weights.gate, experts.weights.up, experts.weights.down, experts.scheme
    known = experts.num_experts if expert_map is None else len(expert_map)
    if ((topk_ids < -1) | (topk_ids >= known)).any():
        raise MoeqError(f"Expert ids must be from 0 to {known - 1}, or -1 for none.")
    x = x.masked_fill((topk_ids < 0).all(1, keepdim=True), 0)  # padding must not sway a per-tensor scale
    if expert_map is not None:
        topk_ids = expert_map[topk_ids].masked_fill(topk_ids < 0, -1)
    token, weight, rows_of = _by_expert(topk_ids, topk_weights)

    inputs, source = x, token
    if weight_on_input:
        inputs, source = (x[token] * weight).to(x.dtype), torch.arange(len(token), device=x.device)
    inputs = round_activations(inputs, scheme.activations, up.shared_input_scale)
    hidden = inputs.new_empty(len(token), experts.intermediate_size)
    for expert, rows in rows_of.items():
        mine = inputs.index_select(0, source[rows])
        gates = None if gate is None else _project(mine, gate, expert)
        activated = activate(gates, _project(mine, up, expert), experts.activation)
        hidden[rows] = rotate(activated.to(x.dtype).float(), scheme.down_rotation)
    hidden = round_activations(hidden, scheme.activations, down.shared_input_scale)

    out = hidden.new_zeros(len(x), down.shape[0])
    for expert, rows in rows_of.items():
        results = _project(hidden[rows], down, expert)
        out.index_add_(0, token[rows], results if weight_on_input else results * weight[rows])
    return out.to(x.dtype)


def _project(x: Tensor, stacked: QuantizedTensor[Tensor], expert: int) -> Tensor:
    """float32 [R, K] through one expert's matrix, to float32 [R, N]."""
    matrix = stacked.map(lambda part: part[expert])
    return linear(x, dequantize(matrix), None if matrix.bias is None else matrix.bias[:, 0])


def _by_expert(ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, dict[int, slice]]:
    """One row for each choice, sorted by expert: the rows' tokens [R] and weights [R, 1], and each expert's rows."""
    token, place = (ids >= 0).nonzero(as_tuple=True)
    expert, order = ids[token, place].sort(stable=True)
    bounds = pairwise([0, *expert.bincount().cumsum(0).tolist()])
    rows_of = {index: slice(start, stop) for index, (start, stop) in enumerate(bounds) if stop > start}
    return token[order], weights[token, place][order, None].float(), rows_of


BACKEND = Backend(
    "torch",
    supports,
    pack,
    unpack,
    fused_experts,
    input_dtypes=(torch.bfloat16, torch.float16, torch.float32),
    differentiable=True,
)
