"""A layer's state is the same in the Triton backend as in the torch one, and loads into either."""

from dataclasses import replace

import pytest
import torch

from moeq import FusedMoE
from tests.support.kernel_cases import (
    RAGGED,
    assert_same_bits,
    far_from_unit_size,
    inputs_of,
    randn,
    tokens_of,
    weights_of,
)

BACKENDS = ("triton", "torch")


def layer(scheme, backend, weights):
    shared = [weight[0].clone() for weight in weights_of(replace(RAGGED, inner=64), seed=7)]
    router = randn(RAGGED.experts, RAGGED.hidden, seed=40, deviation=RAGGED.hidden**-0.5)
    return FusedMoE.from_tensors(*weights, scheme=scheme, backend=backend, top_k=2, router_weight=router, shared=shared)


@pytest.mark.parametrize("scheme", ["bf16", "fp8-block", "mxfp4-a8", "nvfp4-a16", "w4a8"])
def test_a_state_is_the_same_in_both_backends_and_loads_into_each(scheme):
    states = [layer(scheme, backend, far_from_unit_size()).state_dict() for backend in BACKENDS]
    for backend in BACKENDS:
        for state in states:
            assert_same_bits(state, states[0])
            other = layer(scheme, backend, weights_of(RAGGED, seed=50))
            other.load_state_dict(state)
            built = layer(scheme, backend, far_from_unit_size())
            assert other.routed.metadata == built.routed.metadata
            assert_same_bits(dict(other.named_buffers()), dict(built.named_buffers()))


def test_the_kernels_run_a_state_of_the_torch_backend():
    moe, x = layer("mxfp4", "triton", weights_of(RAGGED, seed=50)), tokens_of(RAGGED, 1)
    moe.load_state_dict(layer("mxfp4", "torch", weights_of(RAGGED)).state_dict())
    assert torch.equal(moe(x), layer("mxfp4", "triton", weights_of(RAGGED))(x))


@pytest.mark.gpu
def test_a_cuda_graph_sees_a_state_from_the_cpu():
    moe, inputs = layer("fp8-block", "triton", weights_of(RAGGED, seed=50)), inputs_of(RAGGED, 4)
    wanted = layer("fp8-block", "triton", weights_of(RAGGED))
    expected = wanted.run_experts(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = moe.run_experts(*inputs)
    moe.load_state_dict({key: tensor.cpu() for key, tensor in wanted.state_dict().items()})
    graph.replay()
    assert torch.equal(result, expected)
