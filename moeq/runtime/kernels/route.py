"""Scores, groups, top-k and weights in one launch. `routing.route` is the twin."""

from contextlib import nullcontext
from dataclasses import fields

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeq.checkpoint.rules import Routing
from moeq.runtime.kernels.primitives import widen
from moeq.runtime.reference import route_in_torch
from moeq.runtime.router import Router

SCORINGS = ("softmax", "sigmoid", "sqrtsoftplus")
KNOWN = ("top_k", "scoring", "renormalize", "scale", "groups", "top_groups", "group_best", "weight_on_input")
OTHERS = [(field.name, field.default) for field in fields(Routing) if field.name not in KNOWN]


@triton.jit
def _best(merit, free, index, AXIS: tl.constexpr):
    """The highest merit along AXIS among the `free` places, and the lowest index that has it; the axis is kept."""
    top = tl.max(tl.where(free, merit, -float("inf")), AXIS, keep_dims=True)
    return top, tl.min(tl.where(free & ~(merit < top), index, 2**30), AXIS, keep_dims=True)


@triton.jit(do_not_specialize=["tokens"])
def _route(
    logits, bias, correction, ids, weights, tokens, EXPERTS: tl.constexpr, RULE: tl.constexpr, ROWS: tl.constexpr
):
    size: tl.constexpr = EXPERTS // RULE.groups
    token = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    group = tl.arange(0, triton.next_power_of_2(RULE.groups))[None, :, None]
    member = tl.arange(0, triton.next_power_of_2(size))[None, None, :]
    expert, real = group * size + member, (group < RULE.groups) & (member < size)
    x = widen(tl.load(logits + token[:, :, None] * EXPERTS + expert, real & (token < tokens)[:, :, None], 0.0))
    if bias is not None:
        x += widen(tl.load(bias + expert, real, 0.0))
    free = real.broadcast_to(x.shape)
    if RULE.scoring == "softmax":
        x = tl.where(real, x, -float("inf"))
        x = tl.exp(x - tl.max(tl.max(x, 2, keep_dims=True), 1, keep_dims=True))
        scores = x / tl.sum(tl.sum(x, 2, keep_dims=True), 1, keep_dims=True)
    elif RULE.scoring == "sigmoid":
        scores = tl.sigmoid(x)
    else:  # log(1 + u) loses a small u, so there its series stands in
        u = tl.exp(-tl.abs(x))
        series = u * (1 - u * (1 / 2 - u * (1 / 3 - u * (1 / 4 - u / 5))))
        scores = tl.sqrt(tl.maximum(x, 0.0) + tl.where(u < 0.06, series, tl.log(1 + u)))
    merit = scores if correction is None else scores + tl.load(correction + expert, real, 0.0)

    if RULE.groups > 1:
        worth, left = tl.zeros([ROWS, group.shape[1], 1], tl.float32), free
        for _ in range(RULE.group_best):
            top, at = _best(merit, left, member, 2)
            worth, left = worth + top, left & (member != at)
        dropped = (group < RULE.groups).broadcast_to(worth.shape)
        for _ in range(RULE.top_groups):
            dropped &= group != _best(worth, dropped, group, 1)[1]
        free &= ~dropped

    width: tl.constexpr = group.shape[1] * member.shape[2]
    merit, scores, free = merit.reshape(ROWS, width), scores.reshape(ROWS, width), free.reshape(ROWS, width)
    flat, rank = expert.reshape(1, width), tl.arange(0, triton.next_power_of_2(RULE.top_k))[None, :]
    chosen, weight = tl.zeros([ROWS, rank.shape[1]], tl.int32), tl.zeros([ROWS, rank.shape[1]], tl.float32)
    for place in range(RULE.top_k):
        winner = _best(merit, free, flat, 1)[1]
        won = free & (flat == winner)
        chosen = tl.where(rank == place, winner, chosen)
        weight = tl.where(rank == place, tl.sum(tl.where(won, scores, 0.0), 1, keep_dims=True), weight)
        free &= ~won
    if RULE.renormalize:
        weight /= tl.sum(weight, 1, keep_dims=True) + 1e-20
    mask = (token < tokens) & (rank < RULE.top_k)
    tl.store(ids + token * RULE.top_k + rank, chosen, mask)
    tl.store(weights + token * RULE.top_k + rank, weight * RULE.scale, mask)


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
    rows = 1 if tokens <= 512 else 4
    if tokens:
        with torch.cuda.device(logits.device) if logits.is_cuda else nullcontext():
            _route[(triton.cdiv(tokens, rows),)](
                logits.contiguous(), bias, correction, ids, weights, tokens, experts, rule, rows, num_warps=1
            )
    return ids, weights


def _outputs(logits: Tensor, _bias: object, _correction: object, top_k: int, *_: object) -> tuple[Tensor, Tensor]:
    shape = logits.shape[0], top_k
    return logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape, dtype=torch.float32)


_choose_as_op = torch.library.custom_op("moeq::choose_experts", choose, mutates_args=())
_choose_as_op.register_fake(_outputs)


def route_in_triton(router: Router, x: Tensor, logits: Tensor | None) -> tuple[Tensor, Tensor]:
    """As `route_in_torch`, which is left the rare rules."""
    rule, weight, bias = router.rule, router.weight, None
    plain = type(router) is Router and all(getattr(rule, name) == default for name, default in OTHERS)
    if not plain or rule.scoring not in SCORINGS:
        return route_in_torch(router, x, logits)
    if logits is None and x.is_cuda and weight is not None and weight.dtype == x.dtype:
        logits, bias = torch.mm(x.detach(), weight.T, out_dtype=torch.float32), router.bias  # the same products, faster
    elif logits is None:
        logits = router.logits(x)
    settings = rule.top_k, rule.scoring, rule.renormalize, rule.scale, rule.groups, rule.top_groups, rule.group_best
    run = _choose_as_op if torch.compiler.is_compiling() else choose
    return run(logits.detach(), bias, router.correction_bias, *settings)
