"""The routing kernel against its twin in torch."""

import pytest
import torch

from moeq.formats.moe import Routing
from moeq.runtime.backends.triton.kernels.topk_routing import route_in_triton
from moeq.runtime.router import Router, route_in_torch
from tests.support.kernel_cases import DEVICE, GPU, randn

RULES = {
    "softmax": (128, Routing(8)),
    "not-renormalised": (60, Routing(4, renormalize=False)),
    "three-experts": (3, Routing(3)),
    "sigmoid": (512, Routing(10, "sigmoid", scale=2.5)),
    "sqrtsoftplus": (48, Routing(6, "sqrtsoftplus")),
    "grouped": (256, Routing(8, "sigmoid", scale=2.5, groups=8, top_groups=4)),
    "uneven-groups": (60, Routing(6, groups=6, top_groups=3, group_best=1, renormalize=False)),
}


def assert_same_choice(router, x, logits):
    (ids, weights), (expected_ids, expected) = (route(router, x, logits) for route in (route_in_triton, route_in_torch))
    assert torch.equal(ids, expected_ids)
    torch.testing.assert_close(weights, expected, rtol=2**-16, atol=0)  # float32, with approximate exp and log


@pytest.mark.parametrize("corrected", [False, True])
@pytest.mark.parametrize("name", RULES)
def test_rule(name, corrected):
    experts, rule = RULES[name]
    # Near 7, as in GLM: in bf16 these biases would all but coincide.
    correction = 7 + randn(experts, seed=1, deviation=0.01, dtype=torch.float32) if corrected else None
    logits = randn(600 if GPU and not corrected else 3, experts)  # bf16, so that there are ties
    assert_same_choice(Router(rule, None, None, correction), logits, logits)


def test_the_routers_own_projection_and_bias():
    router = Router(Routing(2), randn(6, 40, seed=2, deviation=0.2), randn(6, seed=3))
    assert_same_choice(router, randn(3, 40), None)


def test_equal_and_masked_logits():
    logits = torch.zeros(2, 8, device=DEVICE)
    logits[1, :6] = -torch.inf
    assert_same_choice(Router(Routing(3), None), logits, logits)


def test_nan_logits_give_ids_in_range():
    logits = torch.full((1, 12), torch.nan, device=DEVICE)
    ids, weights = route_in_triton(Router(Routing(2, groups=3, top_groups=2), None), logits, logits)
    assert ((ids >= 0) & (ids < 12)).all()
    assert weights.isnan().all()
