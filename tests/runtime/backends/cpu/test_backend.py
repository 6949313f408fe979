"""The cpu backend against the torch one."""

import copy
import gc
from dataclasses import replace

import pytest
import torch

from moeq import FusedMoE, MoeqError
from moeq.formats.moe import Activation, Routing
from moeq.formats.schemes import SCHEMES
from moeq.runtime.backends.cpu import backend
from moeq.runtime.backends.cpu.processor import host
from moeq.runtime.router import Router
from tests.support.kernel_cases import (
    INTERPRETED,
    RAGGED,
    VARIANTS,
    Shape,
    assert_close,
    errors,
    experts_of,
    inputs_of,
    randn,
)

EVEN = Shape("even", 4, 2, 256, 128)
ALL_SCHEMES = SCHEMES | VARIANTS | {"rotated": replace(SCHEMES["w4a8"], down_rotation=8)}


def on_cpu(experts):
    return replace(experts, weights=experts.weights.map(torch.Tensor.cpu))


def assert_agree(experts, *inputs, router=None, **options):
    """Without rounded activations, float32 results differ only by the order of three sums of at most 256 terms."""
    experts, inputs = on_cpu(experts), [tensor.cpu() for tensor in inputs]
    plain = replace(experts, scheme=replace(experts.scheme, activations=None))
    found, expected, unrounded = (
        FusedMoE(stack, router, backend=name, **options).run_experts(*inputs)
        for stack, name in [(experts, "cpu"), (experts, "torch"), (plain, "torch")]
    )
    if found.dtype == torch.float32 and experts.scheme.activations is None:
        assert errors(found, expected).max() <= 3 * 256**0.5 * torch.finfo(torch.float32).eps
    else:
        assert_close(found, expected, unrounded, INTERPRETED)


@pytest.mark.parametrize("shape", [EVEN, RAGGED], ids=lambda shape: shape.name)
@pytest.mark.parametrize("scheme", ALL_SCHEMES)
def test_scheme(scheme, shape):
    experts = experts_of(shape, ALL_SCHEMES[scheme])
    for count in (1, 11):
        assert_agree(experts, *inputs_of(shape, count))
    plain = replace(experts, scheme=replace(experts.scheme, activations=None))
    assert_agree(plain, *inputs_of(shape, 11, torch.float32))


def test_fp16_weights_with_biases_and_channels_that_fill_no_tile():
    shape = Shape("odd", 3, 2, 35, 7)
    experts = experts_of(shape, None, Activation(alpha=1.702, limit=1.0), biased=True, dtype=torch.float16)
    assert_agree(experts, *inputs_of(shape, 9, torch.float32))


def test_experts_with_no_gate():
    assert_agree(experts_of(EVEN, "mxfp4", Activation("relu2"), gated=False), *inputs_of(EVEN, 5, torch.float32))


@pytest.mark.parametrize("scheme", ["mxfp4", "fp8-channel"])
def test_router_weight_on_the_input(scheme):
    router = Router(Routing(EVEN.top_k, weight_on_input=True), None)
    assert_agree(experts_of(EVEN, scheme), *inputs_of(EVEN, 5), router=router)


@pytest.mark.parametrize("scheme", ["mxfp4", "fp8-tensor"])
def test_absent_experts_and_padding_add_nothing(scheme):
    x, ids, weights = inputs_of(replace(EVEN, experts=6), 9)
    ids[0], x[0], weights[0], ids[1], ids[2, 0] = -1, torch.nan, torch.nan, 1, -1
    expert_map = torch.tensor([3, -1, 2, 1, -1, 0])
    assert_agree(experts_of(EVEN, scheme), x, ids.long(), weights.bfloat16(), expert_map=expert_map)


def test_calls_with_nothing_to_do():
    moe = FusedMoE(on_cpu(experts_of(EVEN, "fp8-tensor")), backend="cpu")
    x, ids, weights = (tensor.cpu() for tensor in inputs_of(EVEN, 3))
    assert moe.run_experts(x[:0], ids[:0], weights[:0]).shape == (0, EVEN.hidden)
    assert not moe.run_experts(x, torch.full_like(ids, -1), weights).any()


@pytest.mark.parametrize("wrong", [-2, EVEN.experts])
def test_an_id_out_of_range_is_refused(wrong):
    x, ids, weights = (tensor.cpu() for tensor in inputs_of(EVEN, 3))
    ids[1, 1] = wrong
    with pytest.raises(MoeqError, match="must be from 0 to 3"):
        FusedMoE(on_cpu(experts_of(EVEN, "mxfp4")), backend="cpu").run_experts(x, ids, weights)


def test_the_number_of_threads_changes_no_bit():
    moe, before = FusedMoE(on_cpu(experts_of(EVEN, "mxfp4")), backend="cpu"), torch.get_num_threads()
    x, ids, weights = (tensor.cpu() for tensor in inputs_of(EVEN, 11, torch.float32))
    results = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append(moe.run_experts(x.T.contiguous().T, ids, weights))
    torch.set_num_threads(before)
    assert torch.equal(*results)


def test_a_layer_that_has_run_can_be_copied_and_leaves_nothing_behind():
    gc.collect()
    before, inputs = len(backend._PROJECTIONS), [tensor.cpu() for tensor in inputs_of(EVEN, 3)]
    moe = FusedMoE(on_cpu(experts_of(EVEN, "mxfp4")), backend="cpu")
    expected = moe.run_experts(*inputs)
    assert torch.equal(copy.deepcopy(moe).run_experts(*inputs), expected)
    del moe
    gc.collect()
    assert len(backend._PROJECTIONS) == before


def test_gradients_are_the_torch_backend_s():
    x, ids, weights = (tensor.cpu() for tensor in inputs_of(EVEN, 3, torch.float32))
    layers = [FusedMoE(on_cpu(experts_of(EVEN, "w4a16")), backend=name) for name in ("cpu", "torch")]
    gradients = [torch.autograd.grad(moe.run_experts(x.requires_grad_(), ids, weights).sum(), x)[0] for moe in layers]
    assert torch.equal(*gradients) and gradients[0].any()


def test_a_compiled_caller_gets_the_same_bits():
    moe = FusedMoE(on_cpu(experts_of(EVEN, "mxfp4")), backend="cpu")
    inputs = [tensor.cpu() for tensor in inputs_of(EVEN, 3)]
    assert torch.equal(torch.compile(moe.run_experts, backend="eager")(*inputs), moe.run_experts(*inputs))


@pytest.mark.gpu
def test_a_layer_still_runs_when_it_is_moved_to_a_gpu():
    experts, inputs = experts_of(EVEN, "mxfp4"), inputs_of(EVEN, 3)
    moved = FusedMoE(on_cpu(experts), backend="cpu").cuda()
    assert torch.equal(moved.run_experts(*inputs), FusedMoE(experts, backend="torch").run_experts(*inputs))


def test_auto_picks_it_wherever_it_has_a_kernel(monkeypatch):
    experts = on_cpu(experts_of(EVEN, "mxfp4"))
    assert FusedMoE(experts).backend == "cpu"
    assert FusedMoE(on_cpu(experts_of(EVEN, SCHEMES["w4a16"].with_group(2)))).backend == "torch"
    assert FusedMoE.from_tensors(*randn(3, 2, 8, 8, dtype=torch.float32).cpu(), top_k=1).backend == "torch"
    monkeypatch.setattr(backend, "host", lambda: replace(host(), triple="x86_64", features=frozenset({"sse2"})))
    assert FusedMoE(experts).backend == "torch"
