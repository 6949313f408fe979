"""A layer's router: the projection to logits, then the routing rule. Subclasses hold the rules of single families."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from moeq.errors import MoeqError
from moeq.formats.moe import Routing
from moeq.runtime.routing import SCORES, route


class Router(nn.Module):
    """weight [E, H]; `bias` [E] is added to the logits, and `correction_bias` [E] only sways the choice."""

    parts: ClassVar[tuple[str, ...]] = ("bias", "correction_bias")
    """The tensors that the constructor takes after `weight`."""

    weight: Tensor | None
    bias: Tensor | None
    correction_bits: Tensor | None

    def __init__(
        self, rule: Routing, weight: Tensor | None, bias: Tensor | None = None, correction_bias: Tensor | None = None
    ) -> None:
        super().__init__()
        self.rule = rule
        self.register_buffer("weight", weight)
        self.register_buffer("bias", bias)
        # Held as integers: a bias near 7 is ruined if `.bfloat16()` on a parent module rounds it.
        bits = None if correction_bias is None else correction_bias.float().flatten().view(torch.int32)
        self.register_buffer("correction_bits", bits)

    @property
    def correction_bias(self) -> Tensor | None:
        return None if self.correction_bits is None else self.correction_bits.view(torch.float32)

    def logits(self, x: Tensor) -> Tensor:
        """[T, H] to float32 [T, E]."""
        assert self.weight is not None
        return nn.functional.linear(x.float(), self.weight.float(), None if self.bias is None else self.bias.float())

    def choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """[T, E] to ids and weights [T, k]."""
        return route(logits, self.rule, self.correction_bias)


class PNormRouter(Router):
    """The weights are divided by their p-norm, with p the rule's `norm_order`."""

    def choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        ids, weights = super().choose(logits)
        return ids, weights / torch.linalg.vector_norm(weights, self.rule.norm_order, -1, keepdim=True)


class SparseMixerRouter(Router):
    """Each round takes the best logit left, and weights it by a softmax over those within twice the jitter of it."""

    def choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        left, ids, weights = logits.float(), [], []
        for _ in range(self.rule.top_k):
            best, index = left.max(-1, keepdim=True)
            far = (best - left) / left.abs().clamp(min=best) > 2 * self.rule.jitter
            ids.append(index)
            weights.append(left.masked_fill(far, -torch.inf).softmax(-1).gather(-1, index))
            left = left.scatter(-1, index, -torch.inf)
        return torch.cat(ids, -1).int(), torch.cat(weights, -1)


class HashRouter(Router):
    """`table` [vocabulary, k] gives each token id's experts, and the scores only weight them."""

    parts = ("table",)
    table: Tensor

    def __init__(self, rule: Routing, weight: Tensor, table: Tensor) -> None:
        super().__init__(rule, weight)
        self.register_buffer("table", table.long())

    def choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        raise MoeqError("In this layer the token's id picks its experts. Call moe(x, token_ids=ids).")

    def look_up(self, logits: Tensor, token_ids: Tensor) -> tuple[Tensor, Tensor]:
        """[T, E] and [T] to ids and weights [T, k]."""
        ids = self.table.index_select(0, token_ids)
        weights = SCORES[self.rule.scoring](logits.float()).gather(-1, ids)
        return ids.int(), weights / (weights.sum(-1, keepdim=True) + 1e-20) * self.rule.scale


class NormedRouter(Router):
    """Tokens are scaled to unit length and by `input_scale` [H] first, and each weight by `weight_scale` [E] last."""

    parts = ("input_scale", "weight_scale")
    input_scale: Tensor
    weight_scale: Tensor

    def __init__(self, rule: Routing, weight: Tensor, input_scale: Tensor, weight_scale: Tensor) -> None:
        super().__init__(rule, weight)
        self.register_buffer("input_scale", input_scale)
        self.register_buffer("weight_scale", weight_scale)

    def logits(self, x: Tensor) -> Tensor:
        normed = nn.functional.rms_norm(x.float(), x.shape[-1:], self.input_scale.float(), self.rule.rms_norm_eps)
        return super().logits(normed * x.shape[-1] ** -0.5)

    def choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        ids, weights = super().choose(logits)
        return ids, weights * self.weight_scale[ids]


class WithSharedRouter(Router):
    """weight [E + S, H]. The S shared experts are always chosen, as ids from E up, and renormalised with the rest."""

    parts = ("correction_bias", "weight_scale")
    weight_scale: Tensor

    def __init__(self, rule: Routing, weight: Tensor, correction_bias: Tensor, weight_scale: Tensor) -> None:
        super().__init__(rule, weight, None, correction_bias)
        self.count = correction_bias.numel()
        self.register_buffer("weight_scale", weight_scale)

    def choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        ids, _ = super().choose(logits[:, : self.count])
        shared = torch.arange(self.count, logits.shape[1], device=ids.device).expand(len(ids), -1)
        ids = torch.cat([ids.long(), shared], -1)
        weights = nn.functional.logsigmoid(logits.float().gather(-1, ids)).softmax(-1)
        return ids.int(), weights * self.rule.scale * self.weight_scale


ROUTERS: dict[str, type[Router]] = {
    "plain": Router,
    "p-norm": PNormRouter,
    "sparse-mixer": SparseMixerRouter,
    "hash": HashRouter,
    "normed": NormedRouter,
    "with-shared": WithSharedRouter,
}


def route_in_torch(router: Router, x: Tensor, logits: Tensor | None) -> tuple[Tensor, Tensor]:
    """The ids and weights [T, k] for tokens [T, H], or for their logits [T, E] if those are given."""
    return router.choose(router.logits(x) if logits is None else logits)
