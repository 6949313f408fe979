"""From router logits to chosen experts and their weights, in plain torch."""

from collections.abc import Callable

import torch
from torch import Tensor

from moeq.formats.moe import Routing

SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: torch.nn.functional.softplus(logits).sqrt(),
}


def route(logits: Tensor, rule: Routing, correction_bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """logits [T, E] to ids, int32 [T, k], and weights, float32 [T, k]. Of equal scores the lower id wins."""
    scores = SCORES[rule.scoring](logits.float())
    merit = scores if correction_bias is None else scores + correction_bias.float()
    if rule.groups > 1:
        grouped = merit.unflatten(-1, (rule.groups, -1))
        best = _top(grouped.topk(rule.group_best).values.sum(-1), rule.top_groups)
        kept = torch.zeros_like(grouped[..., 0], dtype=torch.bool).scatter(-1, best, True)
        merit = grouped.masked_fill(~kept[..., None], -torch.inf).flatten(-2)
    ids = _top(merit, rule.top_k)
    weights = scores.gather(-1, ids)
    if rule.renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return ids.int(), weights * rule.scale


def _top(merit: Tensor, count: int) -> Tensor:
    return merit.argsort(dim=-1, descending=True, stable=True)[..., :count]
