"""A sample of one layer's real tokens, on which the error of the layer and of each expert is measured."""

import torch
from torch import Tensor

from moeq.modeling.layerwise import LayerActivations
from moeq.verification.bounds import relative_error

TOKENS_PER_LAYER = 128
"""The number of tokens on which a layer's error is measured."""
LEAST_TOKENS_PER_EXPERT = 32
"""The fewest tokens on which an expert's error is measured, if that many came to it."""


class TokenSample:
    """A sample of P slots, each a token and one of its top-k experts, run apart so that each expert has its error.

    The tokens are shuffled. The first `TOKENS_PER_LAYER` keep all their slots, and later ones only those of experts
    that are still short of `LEAST_TOKENS_PER_EXPERT`.
    """

    def __init__(self, activations: LayerActivations) -> None:
        self.activations = activations
        device = activations.topk_ids.device
        shuffled = torch.randperm(len(activations.topk_ids), generator=torch.Generator().manual_seed(0)).to(device)
        topk_ids = activations.topk_ids[shuffled].long()
        position, slot = (topk_ids >= 0).nonzero(as_tuple=True)

        sorted_experts, by_expert = topk_ids[position, slot].sort(stable=True)
        first_of_expert = torch.searchsorted(sorted_experts, sorted_experts)
        earlier_slots = torch.arange(len(sorted_experts), device=device) - first_of_expert
        kept = by_expert[(earlier_slots < LEAST_TOKENS_PER_EXPERT) | (position[by_expert] < TOKENS_PER_LAYER)]

        self.position = position[kept]  # of each slot's token, after shuffling
        self.token = shuffled[self.position]
        self.slot = slot[kept]

    def inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the slots as tokens of one expert each: x [P, H], top-k ids [P, 1] and top-k weights [P, 1]."""
        return (
            self.activations.x[self.token],
            self.activations.topk_ids[self.token, self.slot, None],
            self.activations.topk_weights[self.token, self.slot, None],
        )

    def layer_error(self, found: Tensor, expected: Tensor) -> float:
        """Return the relative error of the tokens' summed outputs, given each slot's output [P, H] in both models."""
        error_and_signal = torch.stack([found - expected, expected], 1).double()
        has_all_slots = self.position < TOKENS_PER_LAYER
        by_token = error_and_signal.new_zeros(TOKENS_PER_LAYER, *error_and_signal.shape[1:])
        by_token.index_add_(0, self.position[has_all_slots], error_and_signal[has_all_slots])
        error_energy, signal_energy = by_token.square().sum((0, 2)).tolist()
        return relative_error(error_energy, signal_energy)

    def expert_errors(self, found: Tensor, expected: Tensor) -> list[float | None]:
        """Return each expert's relative error, or None if no token came to it, given each slot's output [P, H]."""
        slot_energies = torch.stack([found - expected, expected], 1).double().square().sum(2)
        experts = self.activations.topk_ids[self.token, self.slot].long()
        energies = slot_energies.new_zeros(self.activations.layer.shape.count, 2).index_add(0, experts, slot_energies)
        visited = set(experts.tolist())
        return [
            relative_error(error_energy, signal_energy) if expert in visited else None
            for expert, (error_energy, signal_energy) in enumerate(energies.tolist())
        ]
