"""Scores, groups, top-k and weights in one launch. `routing.route` is the twin."""

from dataclasses import fields

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeq.formats.moe import Routing
from moeq.runtime.backends.triton.primitives import widen
from moeq.runtime.gradients import refuse_backward
from moeq.runtime.router import Router, route_in_torch

SCORINGS = ("softmax", "sigmoid", "sqrtsoftplus")
KNOWN = ("top_k", "scoring", "renormalize", "scale", "groups", "top_groups", "group_best", "weight_on_input")
OTHERS = [(field.name, field.default) for field in fields(Routing) if field.name not in KNOWN]


@triton.jit
def _reduce(x, OPERATION: tl.constexpr, WHOLE: tl.constexpr = True):
    """[groups, members] to [groups, 1], or to [1, 1]. Triton 3.6 can reduce a reshaped tile over the wrong lanes."""
    x = OPERATION(x, 1, keep_dims=True)
    return OPERATION(x, 0, keep_dims=True) if WHOLE else x


@triton.jit
def _best(merit, free, index, WHOLE: tl.constexpr = True):
    """The highest merit among the `free` places, and the lowest index that has it."""
    top = _reduce(tl.where(free, merit, -float("inf")), tl.max, WHOLE)
    return top, _reduce(tl.where(free & ~(merit < top), index, 2**30), tl.min, WHOLE)


@triton.jit
def _route(logits, bias, correction, ids, weights, EXPERTS: tl.constexpr, RULE: tl.constexpr):
    """One program for each token."""
    size: tl.constexpr = EXPERTS // RULE.groups
    token = tl.program_id(0).to(tl.int64)
    group = tl.arange(0, triton.next_power_of_2(RULE.groups))[:, None]
    member = tl.arange(0, triton.next_power_of_2(size))[None, :]
    expert, free = group * size + member, (group < RULE.groups) & (member < size)
    x = widen(tl.load(logits + token * EXPERTS + expert, free, 0.0))
    if bias is not None:
        x += widen(tl.load(bias + expert, free, 0.0))
    if RULE.scoring == "softmax":
        x = tl.where(free, x, -float("inf"))
        x = tl.exp(x - _reduce(x, tl.max))
        scores = x / _reduce(x, tl.sum)
    elif RULE.scoring == "sigmoid":
        scores = tl.sigmoid(x)
    else:  # log(1 + u) loses a small u, so there its series stands in
        u = tl.exp(-tl.abs(x))
        series = u * (1 - u * (1 / 2 - u * (1 / 3 - u * (1 / 4 - u / 5))))
        scores = tl.sqrt(tl.maximum(x, 0.0) + tl.where(u < 0.06, series, tl.log(1 + u)))
    merit = scores if correction is None else scores + tl.load(correction + expert, free, 0.0)

    if RULE.groups > 1:
        worth, left = tl.zeros(group.shape, tl.float32), free
        for _ in range(RULE.group_best):
            top, at = _best(merit, left, member, False)
            worth, left = worth + top, left & (member != at)
        dropped = group < RULE.groups
        for _ in range(RULE.top_groups):
            dropped &= group != _best(worth, dropped, group)[1]
        free &= ~dropped

    rank = tl.arange(0, triton.next_power_of_2(RULE.top_k))[None, :]
    chosen, weight = tl.zeros(rank.shape, tl.int32), tl.zeros(rank.shape, tl.float32)
    for place in range(RULE.top_k):
        winner = _best(merit, free, expert)[1]
        won = free & (expert == winner)
        chosen = tl.where(rank == place, winner, chosen)
        weight = tl.where(rank == place, _reduce(tl.where(won, scores, 0.0), tl.sum), weight)
        free &= ~won
    if RULE.renormalize:
        weight /= tl.sum(weight, 1, keep_dims=True) + 1e-20
    tl.store(ids + token * RULE.top_k + rank, chosen, rank < RULE.top_k)
    tl.store(weights + token * RULE.top_k + rank, weight * RULE.scale, rank < RULE.top_k)


def choose(
    logits: Tensor,
    bias: Tensor | None,
    correction: Tensor | None,
    top_k: int,
    scoring: str,
    renormalize: bool,
    scale: float,
    groups: int,
    top_groups: int,
    group_best: int,
) -> tuple[Tensor, Tensor]:
    rule, (tokens, experts) = Routing(top_k, scoring, renormalize, scale, groups, top_groups, group_best), logits.shape
    ids, weights = _outputs(logits, bias, correction, top_k)
    if tokens:
        with torch.cuda.device_of(logits):
            _route[(tokens,)](logits.contiguous(), bias, correction, ids, weights, experts, rule, num_warps=1)
    return ids, weights


def _outputs(logits: Tensor, _bias: object, _correction: object, top_k: int, *_: object) -> tuple[Tensor, Tensor]:
    shape = logits.shape[0], top_k
    return logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape, dtype=torch.float32)


_choose_as_op = torch.library.custom_op("moeq::choose_experts", choose, mutates_args=())
_choose_as_op.register_fake(_outputs)


def route_in_triton(router: Router, x: Tensor, logits: Tensor | None) -> tuple[Tensor, Tensor]:
    """As `route_in_torch`, which is left the rare rules."""
    rule, weight, bias = router.routing, router.weight, None
    plain = type(router) is Router and all(getattr(rule, name) == default for name, default in OTHERS)
    if not plain or rule.scoring not in SCORINGS:
        return route_in_torch(router, x, logits)
    if logits is None and x.is_cuda and weight is not None and weight.dtype == x.dtype:
        logits, bias = torch.mm(x.detach(), weight.T, out_dtype=torch.float32), router.bias  # the same products, faster
    elif logits is None:
        logits = router.logits(x)
    settings = rule.top_k, rule.scoring, rule.renormalize, rule.scale, rule.groups, rule.top_groups, rule.group_best
    run = _choose_as_op if torch.compiler.is_compiling() else choose
    ids, weights = run(logits.detach(), bias, router.correction_bias, *settings)
    return ids, refuse_backward(weights, x, logits)
