"""What a server needs of the Triton backend: the same bits, CUDA graphs, torch.compile, and no waiting."""

from dataclasses import replace

import pytest
import torch

from moeq import FusedMoE
from moeq.errors import MoeqError
from moeq.formats.moe import Routing
from moeq.runtime.router import Router
from tests.support.kernel_cases import (
    GPU,
    RAGGED,
    every_shape,
    experts_of,
    inputs_of,
    poison_free_memory,
    randn,
    tokens_of,
)


def whole_layer(shape, scheme):
    router = Router(Routing(shape.top_k), randn(shape.experts, shape.hidden, seed=40, deviation=shape.hidden**-0.5))
    return FusedMoE(experts_of(shape, scheme), router, experts_of(replace(shape, experts=1)), backend="triton")


@every_shape
@pytest.mark.parametrize("scheme", ["fp8-tensor", pytest.param("mxfp4", marks=pytest.mark.gpu)])
def test_the_same_bits_on_each_run(scheme, shape):
    moe = whole_layer(shape, scheme)
    for count in shape.tokens if GPU else (3,):
        x = tokens_of(shape, count)
        first = moe(x)
        poison_free_memory()
        assert all(torch.equal(result, first) for result in [moe(x) for _ in range(10 if GPU else 1)])


@pytest.mark.gpu
@every_shape
@pytest.mark.parametrize("scheme", ["fp8-block", "w4a8-fp8"])
def test_cuda_graph_with_no_host_synchronisation(scheme, shape):
    moe = whole_layer(shape, scheme)
    for count in shape.tokens:
        x = tokens_of(shape, count)
        moe(x)
        torch.cuda.set_sync_debug_mode("error")
        try:
            expected = moe(moe(-x))
        finally:
            torch.cuda.set_sync_debug_mode("default")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = moe(moe(x))  # the second layer's launches overlap the first's
        graph.replay()
        x.neg_()  # other experts than at capture
        graph.replay()
        assert torch.equal(result, expected)


def test_torch_compile_in_one_graph_for_any_number_of_tokens():
    moe, graphs = whole_layer(RAGGED, "fp8-channel"), []

    def backend(graph, inputs):
        graphs.append(str(graph.graph))
        return torch._dynamo.lookup_backend("inductor" if GPU else "aot_eager")(graph, inputs)

    compiled = torch.compile(moe, fullgraph=True, dynamic=True, backend=backend)
    for count, stance in ((5, "default"), (7, "fail_on_recompile")):
        x = tokens_of(RAGGED, count)
        with torch.compiler.set_stance(stance):
            assert torch.equal(compiled(x), moe(x))
    assert "moeq.run_experts" in graphs[0]


@pytest.mark.parametrize("scheme", ["fp8-block", "nvfp4"])
def test_torch_compile_makes_and_takes_codes_and_counts_tokens(scheme):
    moe, (x, *topk) = FusedMoE(experts_of(RAGGED, scheme), backend="triton", count_tokens=True), inputs_of(RAGGED, 2)

    def run(x):
        codes, x_scale = moe.quantize_input(x)
        return moe.run_experts(codes, *topk, x_scale=x_scale)

    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")  # inductor would fuse, and round otherwise
    assert torch.equal(compiled(x), moe.run_experts(x, *topk))
    assert moe.expert_counts.sum() == 2 * topk[0].numel()


@pytest.mark.parametrize("compiled", [False, True])
def test_backward_raises_and_forward_works_with_autograd_on(compiled):
    moe, x = whole_layer(RAGGED, "w4a16"), tokens_of(RAGGED, 2).requires_grad_()
    run = torch.compile(moe, fullgraph=True, backend="inductor" if GPU else "aot_eager") if compiled else moe
    out = run(x)
    with pytest.raises(MoeqError, match="no gradient"):
        (out + x).sum().backward()


def test_backward_to_the_logits_alone_raises():
    logits = randn(1, RAGGED.experts).requires_grad_()
    out = whole_layer(RAGGED, "bf16")(tokens_of(RAGGED, 1), logits)
    with pytest.raises(MoeqError, match="no gradient"):
        (out.sum() + logits.sum()).backward()


def test_casting_the_module_changes_nothing():
    moe, x = FusedMoE(experts_of(RAGGED, "fp8-block", biased=True), backend="triton"), tokens_of(RAGGED, 1)
    choice = torch.ones(1, 1, dtype=torch.int32, device=x.device), torch.ones(1, 1, device=x.device)
    before = moe.run_experts(x, *choice)
    assert torch.equal(moe.half().run_experts(x, *choice), before)
