"""The torch backend. It is the specification: float32 arithmetic on exactly the numbers that a kernel sees."""

import torch
from torch import Tensor, nn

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

    def forward(self, x: Tensor, expert_of_row: Tensor) -> Tensor:
        """float32 [R, K] and expert ids [R] to float32 [R, N]."""
        stacked, out = self.stacked, x.new_empty(len(x), self.outputs)
        for expert in expert_of_row.unique().tolist():
            rows, matrix = expert_of_row == expert, stacked.map(lambda part, at=expert: part[at])  # type: ignore[misc]
            out[rows] = x[rows] @ dequantize(matrix).T + (0 if matrix.bias is None else matrix.bias.T)
        return out


class TorchExperts(nn.Module):
    """The routed experts of one layer."""

    def __init__(self, experts: Expert[Tensor], scheme: Scheme, activation: Activation, weight_on_input: bool) -> None:
        super().__init__()
        self.scheme, self.activation, self.weight_on_input = scheme, activation, weight_on_input
        self.gate = experts.gate and GroupedLinear(experts.gate)
        self.up, self.down = GroupedLinear(experts.up), GroupedLinear(experts.down)

    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, expert_map: Tensor | None = None) -> Tensor:
        """x [T, H], ids and weights [T, k], to [T, H] in x's type. An id of -1, given or mapped to, adds nothing."""
        known = len(self.up.stacked.codes if expert_map is None else expert_map)
        if ((topk_ids < -1) | (topk_ids >= known)).any():
            raise MoeqError(f"Expert ids must be from 0 to {known - 1}, or -1 for none.")
        if expert_map is not None:
            topk_ids = expert_map[topk_ids].masked_fill(topk_ids < 0, -1)
        token, slot = (topk_ids >= 0).nonzero(as_tuple=True)
        expert, weight = topk_ids[token, slot], topk_weights[token, slot, None].float()
        grid = self.scheme.activations

        if self.weight_on_input:
            rows = round_activations((x[token] * weight).to(x.dtype), grid, self.up.static_scale)
        else:
            rows = round_activations(x, grid, self.up.static_scale)[token]
        hidden = activate(self.gate and self.gate(rows, expert), self.up(rows, expert), self.activation)
        hidden = rotate(hidden.to(x.dtype).float(), self.scheme.down_rotation)
        rows = self.down(round_activations(hidden, grid, self.down.static_scale), expert)

        slots = rows.new_zeros(*topk_ids.shape, self.down.outputs)
        slots[token, slot] = rows if self.weight_on_input else rows * weight
        return slots.sum(1).to(x.dtype)


def route_in_torch(router: Router, x: Tensor, logits: Tensor | None) -> tuple[Tensor, Tensor]:
    """Tokens [T, H], or their logits [T, E] if given, to ids and weights [T, k]."""
    return router.choose(router.logits(x) if logits is None else logits)
