"""Routers, in plain torch: tokens to logits, and logits to the ids and weights of each token's top-k experts."""

from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor, nn

from moeq.errors import MoeqError
from moeq.formats.moe import Routing

SCORING_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: nn.functional.softplus(logits).sqrt(),
}
"""The function from logits to scores for each value of `Routing.scoring`."""


def grouped_topk(logits: Tensor, routing: Routing, correction_bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return the top-k ids, int32 [T, k], and their weights, float32 [T, k], for logits [T, E].

    With one group this is plain top-k. Of equal scores the lower id wins.
    """
    scores = SCORING_FUNCTIONS[routing.scoring](logits.float())
    biased = scores if correction_bias is None else scores + correction_bias.float()
    if routing.groups > 1:
        grouped = biased.unflatten(-1, (routing.groups, -1))
        group_scores = grouped.topk(routing.group_best).values.sum(-1)
        best_groups = _stable_topk(group_scores, routing.top_groups)
        kept = torch.zeros_like(group_scores, dtype=torch.bool).scatter(-1, best_groups, True)
        biased = grouped.masked_fill(~kept[..., None], -torch.inf).flatten(-2)
    topk_ids = _stable_topk(biased, routing.top_k)
    topk_weights = scores.gather(-1, topk_ids)
    if routing.renormalize:
        topk_weights = _renormalized(topk_weights)
    return topk_ids.int(), topk_weights * routing.scale


def _stable_topk(scores: Tensor, k: int) -> Tensor:
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :k]


def _renormalized(topk_weights: Tensor) -> Tensor:
    return topk_weights / (topk_weights.sum(-1, keepdim=True) + 1e-20)


class Router(nn.Module):
    """The usual router: a linear map by `weight` [E, H], and then grouped top-k.

    `bias` [E] is added to the logits. `correction_bias` [E] sways only the choice of experts, not their weights.
    Each subclass holds the rule of a single family.
    """

    parts: ClassVar[tuple[str, ...]] = ("bias", "correction_bias")
    """The names of the tensors that the constructor takes after `weight`."""

    weight: Tensor | None
    bias: Tensor | None
    correction_bits: Tensor | None

    def __init__(
        self, routing: Routing, weight: Tensor | None, bias: Tensor | None = None, correction_bias: Tensor | None = None
    ) -> None:
        super().__init__()
        self.routing = routing
        self.register_buffer("weight", weight)
        self.register_buffer("bias", bias)
        # Held as integers: a bias near 7 is ruined if `.bfloat16()` on a parent module rounds it.
        bits = None if correction_bias is None else correction_bias.float().flatten().view(torch.int32)
        self.register_buffer("correction_bits", bits)

    @property
    def correction_bias(self) -> Tensor | None:
        return None if self.correction_bits is None else self.correction_bits.view(torch.float32)

    def logits(self, x: Tensor) -> Tensor:
        """Return the router logits, float32 [T, E], of tokens [T, H]."""
        assert self.weight is not None
        bias = None if self.bias is None else self.bias.float()
        return nn.functional.linear(x.float(), self.weight.float(), bias)

    def select_experts(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return the top-k ids and weights [T, k], for router logits [T, E]."""
        return grouped_topk(logits, self.routing, self.correction_bias)


class PNormRouter(Router):
    """DBRX's router, which divides the top-k weights by their p-norm. p is the routing's `norm_order`."""

    def select_experts(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        topk_ids, topk_weights = super().select_experts(logits)
        norm = torch.linalg.vector_norm(topk_weights, self.routing.norm_order, -1, keepdim=True)
        return topk_ids, topk_weights / norm


class SparseMixerRouter(Router):
    """Phi-MoE's SparseMixer router, which picks one expert in each of k rounds.

    A round takes the best logit left, and weights it by a softmax over the logits whose relative distance from it is
    at most twice the routing's `jitter`.
    """

    def select_experts(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        remaining = logits.float()
        topk_ids, topk_weights = [], []
        for _ in range(self.routing.top_k):
            best, index = remaining.max(-1, keepdim=True)
            far = (best - remaining) / remaining.abs().clamp(min=best) > 2 * self.routing.jitter
            topk_ids.append(index)
            topk_weights.append(remaining.masked_fill(far, -torch.inf).softmax(-1).gather(-1, index))
            remaining = remaining.scatter(-1, index, -torch.inf)
        return torch.cat(topk_ids, -1).int(), torch.cat(topk_weights, -1)


class HashRouter(Router):
    """DeepSeek-V4's hash router, where `table` [vocabulary, k] fixes each token id's experts and scores weight them."""

    parts = ("table",)
    table: Tensor

    def __init__(self, routing: Routing, weight: Tensor, table: Tensor) -> None:
        super().__init__(routing, weight)
        self.register_buffer("table", table.long())

    def select_experts(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        raise MoeqError("In this layer the token's id picks its experts. Call moe(x, token_ids=ids).")

    def look_up(self, logits: Tensor, token_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return the top-k ids and weights [T, k], for router logits [T, E] and the tokens' vocabulary ids [T]."""
        topk_ids = self.table.index_select(0, token_ids)
        scores = SCORING_FUNCTIONS[self.routing.scoring](logits.float())
        return topk_ids.int(), _renormalized(scores.gather(-1, topk_ids)) * self.routing.scale


class NormedRouter(Router):
    """Gemma-4's router, which normalises its input and has a learned scale for each expert.

    Tokens are scaled to unit length and by `input_scale` [H] first, and the top-k weights by `weight_scale` [E] last.
    """

    parts = ("input_scale", "weight_scale")
    input_scale: Tensor
    weight_scale: Tensor

    def __init__(self, routing: Routing, weight: Tensor, input_scale: Tensor, weight_scale: Tensor) -> None:
        super().__init__(routing, weight)
        self.register_buffer("input_scale", input_scale)
        self.register_buffer("weight_scale", weight_scale)

    def logits(self, x: Tensor) -> Tensor:
        normed = nn.functional.rms_norm(x.float(), x.shape[-1:], self.input_scale.float(), self.routing.rms_norm_eps)
        return super().logits(normed * x.shape[-1] ** -0.5)

    def select_experts(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        topk_ids, topk_weights = super().select_experts(logits)
        return topk_ids, topk_weights * self.weight_scale[topk_ids]


class WithSharedRouter(Router):
    """Inkling's router, whose `weight` [E + S, H] also scores the S shared experts.

    They are always chosen, as the ids from E up, and their weights are renormalised with the routed experts'.
    """

    parts = ("correction_bias", "weight_scale")
    weight_scale: Tensor

    def __init__(self, routing: Routing, weight: Tensor, correction_bias: Tensor, weight_scale: Tensor) -> None:
        super().__init__(routing, weight, None, correction_bias)
        self.num_experts = correction_bias.numel()
        self.register_buffer("weight_scale", weight_scale)

    def select_experts(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        routed_ids, _ = super().select_experts(logits[:, : self.num_experts])
        shared_ids = torch.arange(self.num_experts, logits.shape[1], device=logits.device).expand(len(logits), -1)
        topk_ids = torch.cat([routed_ids.long(), shared_ids], -1)
        topk_weights = nn.functional.logsigmoid(logits.float().gather(-1, topk_ids)).softmax(-1)
        return topk_ids.int(), topk_weights * self.routing.scale * self.weight_scale


ROUTERS: dict[str, type[Router]] = {
    "plain": Router,
    "p-norm": PNormRouter,
    "sparse-mixer": SparseMixerRouter,
    "hash": HashRouter,
    "normed": NormedRouter,
    "with-shared": WithSharedRouter,
}
"""The router class for each value of `Routing.variant`."""


def route_in_torch(router: Router, x: Tensor, logits: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the top-k ids and weights [T, k] of tokens [T, H], from their logits [T, E] if those are given."""
    return router.select_experts(router.logits(x) if logits is None else logits)
