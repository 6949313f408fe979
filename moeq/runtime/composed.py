"""MoE blocks with more to them than a router, its experts and one shared expert."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from moeq.errors import MoeqError
from moeq.runtime.experts import Experts
from moeq.runtime.layer import FusedMoE, RoutingFunction
from moeq.runtime.router import HashRouter, Router
from moeq.runtime.tensors import FLOATS, check_shape


class Stage(nn.Module):
    """A linear map if `weight` is a matrix, and an RMS norm if it is a vector."""

    weight: Tensor
    bias: Tensor | None

    def __init__(self, weight: Tensor, bias: Tensor | None, epsilon: float) -> None:
        super().__init__()
        self.epsilon = epsilon
        self.register_buffer("weight", weight)
        self.register_buffer("bias", bias)

    def forward(self, x: Tensor) -> Tensor:
        if self.weight.dim() == 1:
            return nn.functional.rms_norm(x.float(), x.shape[-1:], self.weight.float(), self.epsilon).to(x.dtype)
        return nn.functional.linear(x, self.weight.to(x.dtype), None if self.bias is None else self.bias.to(x.dtype))


@dataclass(frozen=True)
class MoEBlockParts:
    """All of a block but its routed experts."""

    router: Router | None = None
    shared: Experts | None = None
    shared_gate: Tensor | None = None
    shared_weight: float = 1.0
    before: Sequence[Stage] = ()
    after: Sequence[Stage] = ()


class ComposedMoE(FusedMoE):
    """after(routed experts(before(x))) + the others.

    The router may choose ids past the routed experts. They stand for the shared experts where there are any, and
    otherwise for experts that return their input. `hidden_size` and `run_experts` are of the bare routed experts.
    """

    def __init__(
        self, routed: Experts, parts: MoEBlockParts, backend: str, routing_function: RoutingFunction | None = None
    ) -> None:
        super().__init__(routed, parts.router, None, parts.shared_gate, backend, routing_function=routing_function)
        self.always = None if parts.shared is None else FusedMoE(parts.shared, backend=backend)
        self.shared_weight = parts.shared_weight
        self.before, self.after = nn.Sequential(*parts.before), nn.Sequential(*parts.after)

    def forward(self, x: Tensor, router_logits: Tensor | None = None, *, token_ids: Tensor | None = None) -> Tensor:
        """x [..., H], and optionally logits [..., E], to [..., H]. Only hashing routers read token_ids [...]."""
        weight = None if self.router is None else self.router.weight
        choices, width = (self.num_experts, self.hidden_size) if weight is None else weight.shape
        if x.dim() == 0 or x.shape[-1] != width or x.dtype not in FLOATS:
            raise MoeqError(f"x is {x.dtype} {list(x.shape)}, but must be floats of shape [..., {width}].")
        if x.device != (device := next(self.routed.buffers()).device):
            raise MoeqError(f"x is on {x.device}, but the layer is on {device}. Move one of them with .to().")
        tokens = x.reshape(-1, width)
        logits = None if router_logits is None else router_logits.reshape(-1, router_logits.shape[-1])
        check_shape("router_logits", logits, len(tokens), choices)
        if token_ids is not None and isinstance(self.router, HashRouter) and self.routing_function is None:
            check_shape("token_ids", token_ids.flatten(), len(tokens))
            logits = self.router.logits(tokens) if logits is None else logits
            ids, weights = self.router.look_up(logits, token_ids.flatten())
        else:
            ids, weights = self._choose(tokens, logits)

        others = None
        if choices > self.num_experts:
            others = (ids - self.num_experts).clamp(min=-1)
            ids = ids.masked_fill(others >= 0, -1)
        out = self.after(self.run_experts(self.before(tokens), ids, weights))
        return self._with_others(out, tokens, others, weights).view(x.shape)

    def _with_others(self, out: Tensor, tokens: Tensor, ids: Tensor | None, weights: Tensor) -> Tensor:
        if self.always is None:
            return out if ids is None else out + tokens * (weights * (ids >= 0)).sum(-1, keepdim=True).to(out.dtype)
        if ids is None:
            weights = tokens.new_full((len(tokens), 1), self.shared_weight, dtype=torch.float32)
            ids = torch.zeros_like(weights, dtype=torch.int32)
            if self.shared_gate is not None:
                weights = weights * (tokens @ self.shared_gate.T.to(tokens.dtype)).sigmoid()
        return out + self.always.run_experts(tokens, ids, weights)
