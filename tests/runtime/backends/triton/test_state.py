"""Packing has an exact inverse, so a layer's state is the same in every backend."""

from dataclasses import replace

import pytest
import torch

from moeq import FusedMoE
from moeq.formats.moe import Activation
from moeq.formats.schemes import SCHEMES
from moeq.loading.from_floats import build_experts
from moeq.runtime.backends.registry import BACKENDS, get_backend
from tests.support.kernel_cases import RAGGED, VARIANTS, experts_of, inputs_of, randn, tokens_of, weights_of

EVERY_SCHEME = SCHEMES | VARIANTS
DYNAMIC = [name for name, scheme in EVERY_SCHEME.items() if not scheme.static]


def assert_same_bits(found, expected):
    assert list(found) == list(expected)
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(found[name].flatten().view(torch.uint8), tensor.flatten().view(torch.uint8)), name


def far_from_unit_size():
    """Weights whose smallest scales the Triton backend raises, or packs in another form."""
    gate, up, down = weights_of(RAGGED)
    up[:, :8, :128], up[:, 8:16, :128], down[:, :, 32:64] = 0, up[:, 8:16, :128] * 2.0**-40, 0
    return gate, up * 2.0**-30, down * 2.0**40


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("scheme", EVERY_SCHEME)
def test_unpack_undoes_pack(scheme, gated, name):
    backend, experts = get_backend(name), experts_of(RAGGED, EVERY_SCHEME[scheme], biased=gated, gated=gated)
    packed = backend.pack(experts)
    assert_same_bits(backend.unpack(packed).tensors, experts.tensors)
    assert not any(tensor.is_floating_point() for tensor in packed.tensors.values())
    assert not any(len(tensor) for key, tensor in packed.tensors.items() if key.endswith(".lost"))


@pytest.mark.parametrize("scheme", DYNAMIC)
def test_scales_that_packing_changes_come_back(scheme):
    backend, experts = (
        get_backend("triton"),
        build_experts(far_from_unit_size(), None, EVERY_SCHEME[scheme], Activation()),
    )
    assert_same_bits(backend.unpack(backend.pack(experts)).tensors, experts.tensors)


@pytest.mark.parametrize("scheme", ["mxfp4", "mxfp4-a8", "w4a16", "w4a8", "w4a8-fp8"])
def test_every_code_comes_back_from_every_place(scheme):
    backend, experts = get_backend("triton"), experts_of(RAGGED, scheme)
    for tensor in (matrix.codes for matrix in experts.weights.projections.values()):
        tensor.copy_(torch.randint(256, tensor.shape, generator=torch.Generator().manual_seed(0)))
    assert_same_bits(backend.unpack(backend.pack(experts)).tensors, experts.tensors)


def layer(scheme, backend, weights):
    shared = [weight[0].clone() for weight in weights_of(replace(RAGGED, inner=64), seed=7)]
    router = randn(RAGGED.experts, RAGGED.hidden, seed=40, deviation=RAGGED.hidden**-0.5)
    return FusedMoE.from_tensors(*weights, scheme=scheme, backend=backend, top_k=2, router_weight=router, shared=shared)


@pytest.mark.parametrize("scheme", ["bf16", "fp8-block", "mxfp4-a8", "nvfp4-a16", "w4a8"])
def test_a_state_is_the_same_in_every_backend_and_loads_into_each(scheme):
    states = [layer(scheme, backend, far_from_unit_size()).state_dict() for backend in BACKENDS]
    for backend in BACKENDS:
        for state in states:
            assert_same_bits(state, states[0])
            other = layer(scheme, backend, weights_of(RAGGED, seed=50))
            other.load_state_dict(state)
            built = layer(scheme, backend, far_from_unit_size())
            assert other.routed.layout == built.routed.layout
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
