"""Activations, routers, shared experts and awkward inputs, in the Triton backend against the torch one."""

from dataclasses import replace

import pytest
import torch

from moeq import FusedMoE
from moeq.formats.moe import Activation, Routing
from moeq.formats.schemes import SCHEMES
from moeq.runtime.activations import ACTIVATION_FUNCTIONS
from moeq.runtime.router import Router
from tests.support.kernel_cases import (
    GPU,
    RAGGED,
    Shape,
    Twins,
    assert_close,
    every_shape,
    experts_of,
    inputs_of,
    on_a_gpu_but,
    randn,
    tokens_of,
)

ACTIVATIONS = {name: Activation(name) for name in ACTIVATION_FUNCTIONS} | {
    "clamped": Activation(alpha=1.702, limit=1.0, up_offset=1.0),
    "clamped-after": Activation(limit=0.5, limit_after=True),
    "situ": Activation("situ", alpha=4.0, up_softcap=25.0),
}


def router_of(shape, **rule):
    return Router(
        Routing(shape.top_k, **rule), randn(shape.experts, shape.hidden, seed=40, deviation=shape.hidden**-0.5)
    )


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation(name):
    Twins(experts_of(RAGGED, "bf16", ACTIVATIONS[name])).check(*inputs_of(RAGGED, 9))


@every_shape
def test_clamped_swiglu_with_biases(shape):
    twins = Twins(experts_of(shape, "mxfp4", ACTIVATIONS["clamped"], biased=True))
    for count in shape.tokens[:2]:
        twins.check(*inputs_of(shape, count))


@every_shape
def test_relu_squared_with_no_gate(shape):
    twins = Twins(experts_of(shape, "fp8-block", Activation("relu2"), gated=False))
    twins.check(*inputs_of(shape, shape.tokens[1]))


@every_shape
def test_router_weight_on_the_input(shape):
    router = router_of(shape, scoring="sigmoid", renormalize=False, weight_on_input=True)
    for scheme in ("bf16", "fp8-channel"):
        Twins(experts_of(shape, scheme), router).check(tokens_of(shape, shape.tokens[1]), method="forward")


@every_shape
@pytest.mark.parametrize(("scheme", "fused"), [("fp8-channel", 1), ("bf16", 0)])
def test_shared_expert(scheme, fused, shape):
    shared = experts_of(replace(shape, experts=1), scheme)
    gate = None if fused else randn(1, shape.hidden, seed=41, deviation=shape.hidden**-0.5)
    twins = Twins(experts_of(shape, "fp8-channel"), router_of(shape, scale=2.5), shared, gate)
    assert twins.triton.num_fused_shared == fused
    twins.check(tokens_of(shape, 6).view(2, 3, -1), method="forward")


@every_shape
@pytest.mark.parametrize("scheme", ["bf16", "fp8-tensor"])
def test_expert_map_with_absent_experts(scheme, shape):
    local = replace(shape, experts=(shape.experts + 1) // 2)
    expert_map = torch.full((shape.experts,), -1)
    expert_map[::2] = torch.arange(local.experts).flip(0)
    twins = Twins(experts_of(local, scheme), expert_map=expert_map)
    for count in shape.tokens[:2]:
        x, ids, weights = inputs_of(shape, count)
        ids[1:3] = 1  # these tokens have no expert here
        ids[3:5, 0] = -1
        twins.check(x, ids.long(), weights.bfloat16())


@every_shape
def test_all_tokens_on_one_expert(shape):
    x, ids, weights = inputs_of(replace(shape, top_k=1), 2500 if GPU else 300)
    Twins(experts_of(shape)).check(x, torch.full_like(ids, shape.experts - 1), weights)


def test_no_tokens():
    moe = FusedMoE(experts_of(RAGGED, "fp8-block"), router_of(RAGGED), backend="triton")
    assert moe(tokens_of(RAGGED, 0).view(2, 0, RAGGED.hidden)).shape == (2, 0, RAGGED.hidden)


def test_ids_out_of_range_add_nothing():
    moe, (x, ids, weights) = FusedMoE(experts_of(RAGGED), backend="triton"), inputs_of(RAGGED, 3)
    ids[:, 0] = -1
    expected = moe.run_experts(x, ids, weights)
    ids[:, 0] = torch.tensor([3, -7, 2**30])
    assert torch.equal(moe.run_experts(x, ids, weights), expected)


@pytest.mark.parametrize("weight_on_input", [False, True])
@pytest.mark.parametrize("scheme", on_a_gpu_but("fp8-tensor", among=SCHEMES))
def test_padding_changes_no_other_token(scheme, weight_on_input):
    router = Router(Routing(2, weight_on_input=weight_on_input), None)
    moe = FusedMoE(experts_of(RAGGED, scheme), router, backend="triton")
    for count in (3, 40, 1500) if GPU else (3,):
        x, ids, weights = inputs_of(RAGGED, count)
        ids[1], ids[2, 0], x[1] = -1, -1, 0
        expected = moe.run_experts(x, ids, weights)
        for value in (1e6, torch.nan):
            x[1], weights[1] = value, value
            assert torch.equal(moe.run_experts(x, ids, weights), expected)


def test_a_token_whose_experts_are_elsewhere_counts_towards_a_per_tensor_scale():
    """Ranks that share tokens out by `expert_map` must round them alike."""
    twins = Twins(experts_of(replace(RAGGED, experts=2), "fp8-tensor"), expert_map=torch.tensor([0, 1, -1]))
    x, ids, weights = inputs_of(RAGGED, 2)
    ids[0], ids[1], x[1, 0] = 0, 2, 1000
    twins.check(x, ids, weights)


def test_inputs_that_are_views():
    x, ids, weights = inputs_of(RAGGED, 6)
    shifted = torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)
    twins = Twins(experts_of(RAGGED))
    twins.check(shifted[1:2], ids[1:2], weights[1:2])
    twins.check(x.T.contiguous().T[::2], ids[::2], weights[::2])


def test_512_experts():
    shape = Shape("many", 512, 10, 64, 64)
    Twins(experts_of(shape), router_of(shape)).check(tokens_of(shape, 300 if GPU else 1), method="forward")


@pytest.mark.parametrize("scheme", ["fp8-block", "w4a16"])
def test_sizes_that_no_tile_divides(scheme):
    shape = Shape("ragged", 3, 2, 2880, 704) if GPU else Shape("ragged", 3, 1, 320, 704)
    twins = Twins(experts_of(shape, scheme))
    for count in (1, 40, 500) if GPU else (1,):
        twins.check(*inputs_of(shape, count))


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["bf16", "mxfp4"])
def test_weights_past_2_to_the_31(scheme):
    """The last experts lie past 2^31 weights, and for the 4-bit ones past 2^31 bytes."""
    few = Shape("few", 2, 2, 4096, 2048)
    experts, count = experts_of(few, scheme), 132 if scheme == "bf16" else 260
    many = replace(experts, weights=experts.weights.map(lambda part: part.repeat(count // 2, 1, 1)))
    moe, twin = FusedMoE(many, backend="triton"), FusedMoE(experts, backend="torch")
    for tokens in (1, 64, 8192):
        x, ids, weights = inputs_of(few, tokens)
        assert_close(moe.run_experts(x, ids + count - 2, weights), twin.run_experts(x, ids, weights))


@pytest.mark.gpu
def test_activations_past_2_to_the_31():
    shape = Shape("wide", 4, 2, 8192, 64)
    twins, inputs = Twins(experts_of(shape)), inputs_of(shape, 256)
    results = twins.triton.run_experts(*(part.repeat(2**31 // (256 * 2 * 8192) + 1, 1) for part in inputs))
    assert_close(results[-256:], twins.torch.run_experts(*inputs))
