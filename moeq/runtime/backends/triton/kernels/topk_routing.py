"""The routing kernel: scores, expert groups, top-k and weights in one launch. `route_in_torch` is its twin."""

from dataclasses import fields

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeq.formats.moe import Routing
from moeq.runtime.backends.triton.arch.numerics import to_float32
from moeq.runtime.backends.triton.kernels.launching import as_constexpr
from moeq.runtime.gradients import refuse_backward
from moeq.runtime.router import Router, route_in_torch

SCORINGS = ("softmax", "sigmoid", "sqrtsoftplus")
"""The scoring functions that the kernel has."""
SETTINGS = ("top_k", "scoring", "renormalize", "scale", "groups", "top_groups", "group_best", "weight_on_input")
"""The fields of `Routing` that may have any value. The kernel needs the others at their defaults."""
REQUIRED_DEFAULTS = {field.name: field.default for field in fields(Routing) if field.name not in SETTINGS}

NO_INDEX = tl.constexpr(2**30)
"""A number above every index, which a minimum therefore ignores."""
SERIES_BELOW = tl.constexpr(0.06)
"""The u under which log(1 + u) is computed by its series, because the sum would lose u's digits."""
RENORMALIZE_EPSILON = tl.constexpr(1e-20)


@triton.jit
def _reduce(x, OPERATION: tl.constexpr, ACROSS_GROUPS: tl.constexpr = True):
    """Reduce [groups, members] to [1, 1], or within each group to [groups, 1].

    It goes axis by axis because Triton 3.6 can reduce a reshaped tile over the wrong lanes.
    """
    x = OPERATION(x, 1, keep_dims=True)
    return OPERATION(x, 0, keep_dims=True) if ACROSS_GROUPS else x


@triton.jit
def _max_and_argmax(values, eligible, index, ACROSS_GROUPS: tl.constexpr = True):
    """Return the highest of the eligible values, and the lowest index that has it."""
    top = _reduce(tl.where(eligible, values, -float("inf")), tl.max, ACROSS_GROUPS)
    return top, _reduce(tl.where(eligible & ~(values < top), index, NO_INDEX), tl.min, ACROSS_GROUPS)


@triton.jit
def _scores(logits, is_expert, ROUTING: tl.constexpr):
    """Apply the scoring function to one token's float32 logits."""
    if ROUTING.scoring == "softmax":
        logits = tl.where(is_expert, logits, -float("inf"))
        powers = tl.exp(logits - _reduce(logits, tl.max))
        scores = powers / _reduce(powers, tl.sum)
    elif ROUTING.scoring == "sigmoid":
        scores = tl.sigmoid(logits)
    else:
        u = tl.exp(-tl.abs(logits))
        series = u * (1 - u * (1 / 2 - u * (1 / 3 - u * (1 / 4 - u / 5))))
        scores = tl.sqrt(tl.maximum(logits, 0.0) + tl.where(u < SERIES_BELOW, series, tl.log(1 + u)))
    return scores


@triton.jit
def topk_routing(
    logits, bias, correction_bias, topk_ids, topk_weights, NUM_EXPERTS: tl.constexpr, ROUTING: tl.constexpr
):
    """Choose the top-k experts of one token in each program, and write their ids and weights."""
    GROUP_SIZE: tl.constexpr = NUM_EXPERTS // ROUTING.groups
    token = tl.program_id(0).to(tl.int64)
    group = tl.arange(0, triton.next_power_of_2(ROUTING.groups))[:, None]
    member = tl.arange(0, triton.next_power_of_2(GROUP_SIZE))[None, :]
    expert = group * GROUP_SIZE + member
    eligible = (group < ROUTING.groups) & (member < GROUP_SIZE)
    token_logits = to_float32(tl.load(logits + token * NUM_EXPERTS + expert, eligible, 0.0))
    if bias is not None:
        token_logits += to_float32(tl.load(bias + expert, eligible, 0.0))
    scores = _scores(token_logits, eligible, ROUTING)
    choice_scores = scores
    if correction_bias is not None:
        choice_scores += tl.load(correction_bias + expert, eligible, 0.0)

    if ROUTING.groups > 1:
        group_scores = tl.zeros(group.shape, tl.float32)
        uncounted = eligible
        for _ in range(ROUTING.group_best):
            top, top_member = _max_and_argmax(choice_scores, uncounted, member, ACROSS_GROUPS=False)
            group_scores += top
            uncounted &= member != top_member
        dropped = group < ROUTING.groups
        for _ in range(ROUTING.top_groups):
            dropped &= group != _max_and_argmax(group_scores, dropped, group)[1]
        eligible &= ~dropped

    ranks = tl.arange(0, triton.next_power_of_2(ROUTING.top_k))[None, :]
    ids = tl.zeros(ranks.shape, tl.int32)
    weights = tl.zeros(ranks.shape, tl.float32)
    for rank in range(ROUTING.top_k):
        winner = _max_and_argmax(choice_scores, eligible, expert)[1]
        is_winner = eligible & (expert == winner)
        ids = tl.where(ranks == rank, winner, ids)
        weights = tl.where(ranks == rank, _reduce(tl.where(is_winner, scores, 0.0), tl.sum), weights)
        eligible &= ~is_winner
    if ROUTING.renormalize:
        weights /= tl.sum(weights, 1, keep_dims=True) + RENORMALIZE_EPSILON
    tl.store(topk_ids + token * ROUTING.top_k + ranks, ids, ranks < ROUTING.top_k)
    tl.store(topk_weights + token * ROUTING.top_k + ranks, weights * ROUTING.scale, ranks < ROUTING.top_k)


def select_experts(
    logits: Tensor,
    bias: Tensor | None,
    correction_bias: Tensor | None,
    top_k: int,
    scoring: str,
    renormalize: bool,
    scale: float,
    groups: int,
    top_groups: int,
    group_best: int,
) -> tuple[Tensor, Tensor]:
    """Launch the routing kernel on logits [T, E], and return `topk_ids` and `topk_weights` [T, k].

    The fields of `Routing` come one by one, because a custom op takes only tensors and plain values.
    """
    num_tokens, num_experts = logits.shape
    topk_ids, topk_weights = _empty_outputs(logits, bias, correction_bias, top_k)
    if num_tokens:
        with torch.cuda.device_of(logits):
            topk_routing[(num_tokens,)](
                logits=logits.contiguous(),
                bias=bias,
                correction_bias=correction_bias,
                topk_ids=topk_ids,
                topk_weights=topk_weights,
                NUM_EXPERTS=num_experts,
                ROUTING=as_constexpr(Routing(top_k, scoring, renormalize, scale, groups, top_groups, group_best)),
                num_warps=1,
            )
    return topk_ids, topk_weights


def _empty_outputs(logits: Tensor, _bias: object, _correction: object, top_k: int, *_: object) -> tuple[Tensor, Tensor]:
    """Allocate the outputs of `select_experts`, given its arguments."""
    shape = logits.shape[0], top_k
    return logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape, dtype=torch.float32)


_select_experts_op = torch.library.custom_op("moeq::choose_experts", select_experts, mutates_args=())
_select_experts_op.register_fake(_empty_outputs)


def route_in_triton(router: Router, x: Tensor, logits: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return `topk_ids` and `topk_weights` from the routing kernel, or from torch for a rule that it lacks."""
    if not _has_kernel(router):
        return route_in_torch(router, x, logits)
    routing, weight, bias = router.routing, router.weight, None
    if logits is None and x.is_cuda and weight is not None and weight.dtype == x.dtype:
        logits = torch.mm(x.detach(), weight.T, out_dtype=torch.float32)  # the products of `router.logits`, faster
        bias = router.bias
    elif logits is None:
        logits = router.logits(x)
    select = _select_experts_op if torch.compiler.is_compiling() else select_experts
    topk_ids, topk_weights = select(
        logits.detach(),
        bias,
        router.correction_bias,
        top_k=routing.top_k,
        scoring=routing.scoring,
        renormalize=routing.renormalize,
        scale=routing.scale,
        groups=routing.groups,
        top_groups=routing.top_groups,
        group_best=routing.group_best,
    )
    return topk_ids, refuse_backward(topk_weights, x, logits)


def _has_kernel(router: Router) -> bool:
    """Return whether the routing kernel can follow this router's rule."""
    at_defaults = all(getattr(router.routing, name) == default for name, default in REQUIRED_DEFAULTS.items())
    return type(router) is Router and at_defaults and router.routing.scoring in SCORINGS
