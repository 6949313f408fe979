"""The torch backend. It is the specification: float32 arithmetic on exactly the numbers that a kernel sees."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from moeq.checkpoint.rules import Activation
from moeq.errors import MoeqError
from moeq.formats.codecs import dequantize
from moeq.formats.schemes import Scheme
from moeq.formats.tensor import Expert, QuantizedTensor
from moeq.quantizers.hadamard import rotate
from moeq.quantizers.nearest import round_activations
from moeq.runtime.activations import activate
from moeq.runtime.router import Router


class GroupedLinear(nn.Module):
    """One projection of E experts, kept packed."""

    def __init__(self, stacked: QuantizedTensor[Tensor]) -> None:
        super().__init__()
        self.grid, self.outputs, self.part_names = stacked.grid, stacked.shape[0], list(stacked.parts)
        for name, part in stacked.parts.items():  # held as bytes, which `.half()` on a parent module cannot round
            self.register_buffer(name, part.contiguous().view(torch.uint8))

    @property
    def stacked(self) -> QuantizedTensor[Tensor]:
        parts = {name: self.get_buffer(name) for name in self.part_names}
        floats = {name: part.view(torch.float32) for name, part in parts.items() if name != "codes"}
        return QuantizedTensor(self.grid, parts["codes"], **floats)

    @property
    def static_scale(self) -> Tensor | None:
        """Engines keep only the largest of the experts' input scales."""
        scales = self.stacked.input_scale
        return None if scales is None else scales.max()

    def forward(self, x: Tensor, expert: int) -> Tensor:
        """float32 [R, K] to float32 [R, N]."""
        matrix = self.stacked.map(lambda part: part[expert])
        return linear(x, dequantize(matrix), None if matrix.bias is None else matrix.bias[:, 0])


class TorchExperts(nn.Module):
    """The routed experts of one layer."""

    def __init__(self, experts: Expert[Tensor], scheme: Scheme, activation: Activation, weight_on_input: bool) -> None:
        super().__init__()
        self.scheme, self.activation, self.weight_on_input = scheme, activation, weight_on_input
        self.gate = None if experts.gate is None else GroupedLinear(experts.gate)
        self.up, self.down = GroupedLinear(experts.up), GroupedLinear(experts.down)

    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, expert_map: Tensor | None = None) -> Tensor:
        """x [T, H], ids and weights [T, k], to [T, H] in x's type. An id of -1, given or mapped to, adds nothing."""
        known = len(self.up.stacked.codes if expert_map is None else expert_map)
        if ((topk_ids < -1) | (topk_ids >= known)).any():
            raise MoeqError(f"Expert ids must be from 0 to {known - 1}, or -1 for none.")
        x = x.masked_fill((topk_ids < 0).all(1, keepdim=True), 0)  # padding must not sway a per-tensor scale
        if expert_map is not None:
            topk_ids = expert_map[topk_ids].masked_fill(topk_ids < 0, -1)
        token, weight, rows_of = _by_expert(topk_ids, topk_weights)
        grid, source = self.scheme.activations, token

        inputs = x
        if self.weight_on_input:
            inputs, source = (x[token] * weight).to(x.dtype), torch.arange(len(token), device=x.device)
        inputs = round_activations(inputs, grid, self.up.static_scale)
        hidden = inputs.new_empty(len(token), self.up.outputs)
        for expert, rows in rows_of.items():
            mine = inputs.index_select(0, source[rows])
            gate = None if self.gate is None else self.gate(mine, expert)
            activated = activate(gate, self.up(mine, expert), self.activation)
            hidden[rows] = rotate(activated.to(x.dtype).float(), self.scheme.down_rotation)
        hidden = round_activations(hidden, grid, self.down.static_scale)

        out = hidden.new_zeros(len(x), self.down.outputs)
        for expert, rows in rows_of.items():
            results = self.down(hidden[rows], expert)
            out.index_add_(0, token[rows], results if self.weight_on_input else results * weight[rows])
        return out.to(x.dtype)


def _by_expert(ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, dict[int, slice]]:
    """One row for each choice, sorted by expert: the rows' tokens [R] and weights [R, 1], and each expert's rows."""
    token, place = (ids >= 0).nonzero(as_tuple=True)
    expert, order = ids[token, place].sort(stable=True)
    bounds = pairwise([0, *expert.bincount().cumsum(0).tolist()])
    rows_of = {index: slice(start, stop) for index, (start, stop) in enumerate(bounds) if stop > start}
    return token[order], weights[token, place][order, None].float(), rows_of


def route_in_torch(router: Router, x: Tensor, logits: Tensor | None) -> tuple[Tensor, Tensor]:
    """Tokens [T, H], or their logits [T, E] if given, to ids and weights [T, k]."""
    return router.choose(router.logits(x) if logits is None else logits)
