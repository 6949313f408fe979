"""FusedMoE: a router, routed experts and shared experts as one module."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from moeq.checkpoint.rules import Activation
from moeq.errors import MoeqError, look_up
from moeq.formats.schemes import Scheme
from moeq.formats.tensor import Expert
from moeq.runtime.reference import TorchExperts
from moeq.runtime.router import Router

BACKENDS = {"auto": TorchExperts, "torch": TorchExperts}


@dataclass(frozen=True)
class Experts:
    """A stack of experts [E, ...] and how to run them."""

    weights: Expert[Tensor]
    scheme: Scheme
    activation: Activation


class FusedMoE(nn.Module):
    """One MoE layer. Build it with `from_checkpoint` or `from_tensors`; the constructor is internal."""

    shared_gate: Tensor | None

    def __init__(
        self,
        routed: Experts,
        router: Router | None = None,
        shared: Experts | None = None,
        shared_gate: Tensor | None = None,
        backend: str = "auto",
    ) -> None:
        """`shared` is a stack of one expert; `shared_gate` [1, H] weights it by a sigmoid of the token."""
        super().__init__()
        build = look_up("backend", backend, BACKENDS)
        self.backend = "torch"
        self.router = router
        on_input = router is not None and router.rule.weight_on_input
        self.routed = build(routed.weights, routed.scheme, routed.activation, on_input)
        self.shared = shared and build(shared.weights, shared.scheme, shared.activation, False)
        self.register_buffer("shared_gate", shared_gate)

    def forward(self, x: Tensor, router_logits: Tensor | None = None) -> Tensor:
        """x [..., H], and optionally logits [..., E], to [..., H]."""
        if self.router is None:
            raise MoeqError("This layer has no known router. Call run_experts with your own ids and weights.")
        tokens = x.flatten(0, -2)
        logits = self.router.logits(tokens) if router_logits is None else router_logits.flatten(0, -2)
        out = self.routed(tokens, *self.router.choose(logits))
        if self.shared is not None:
            ids = tokens.new_zeros(len(tokens), 1, dtype=torch.int32)
            gate = torch.ones_like(ids) if self.shared_gate is None else (tokens @ self.shared_gate.T).sigmoid()
            out = out + self.shared(tokens, ids, gate.float())
        return out.view(x.shape)

    def run_experts(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        """The routed experts alone: x [..., H], ids and weights [..., k], to [..., H]."""
        return self.routed(x.flatten(0, -2), topk_ids.flatten(0, -2), topk_weights.flatten(0, -2)).view(x.shape)
