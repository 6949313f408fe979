"""The check of a backend's own `route` against `route_in_torch`, on a layer's own router, where it is untried."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from moeq.errors import is_out_of_memory
from moeq.runtime.backends.base import Backend
from moeq.runtime.backends.choice import say_once
from moeq.runtime.router import Router, route_in_torch

Route = Callable[[Router, Tensor, Tensor | None], tuple[Tensor, Tensor]]
NUM_TOKENS = 32
NEAR_TIES = 1
"""The number of tokens that may be routed otherwise, since the last bits of two scores can decide between them."""


def checked_route(backend: Backend, router: Router | None, num_logits: int, device: torch.device) -> Route:
    """Return the backend's `route`, or `route_in_torch` if it is untried on this device and does not pass."""
    if backend.route is route_in_torch or not backend.self_check_tokens(device):
        return backend.route
    if router is None or type(router) is not Router:  # the check has no inputs for one family's own rule
        return route_in_torch
    if failure := _failure(backend, router, num_logits, device):
        message = f"The {backend.name} backend's router failed its self-check, so torch routes instead: {failure}."
        say_once(logging.WARNING, message)
        return route_in_torch
    return backend.route


def _failure(backend: Backend, router: Router, num_logits: int, device: torch.device) -> str | None:
    """Return how the backend routes seeded tokens wrongly, or None if its weights are within a step of bf16."""
    weight = router.weight
    dtype = weight.dtype if weight is not None and weight.dtype in backend.input_dtypes else backend.input_dtypes[0]
    width = num_logits if weight is None else weight.shape[1]
    x = torch.randn(NUM_TOKENS, width, generator=torch.Generator().manual_seed(0), device="cpu").to(device, dtype)
    logits = x if weight is None else None
    expected_ids, expected_weights = _by_id(*route_in_torch(router, x, logits))
    try:
        ids, weights = _by_id(*backend.route(router, x, logits))
    except Exception as raised:
        if is_out_of_memory(raised):
            raise
        return f"it raised {type(raised).__name__}: {raised}"
    agrees = (ids == expected_ids) & weights.isclose(expected_weights, rtol=torch.finfo(torch.bfloat16).eps)
    return "it chose other experts or weights" if (~agrees.all(1)).sum() > NEAR_TIES else None


def _by_id(topk_ids: Tensor, topk_weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return each token's choices in the order of their ids."""
    ids, order = topk_ids.sort(1)
    return ids, topk_weights.gather(1, order)
