"""What every backend must do. The cases come from the table of backends, so a new row is tested with no edit here."""

from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import pytest
import torch

from moeq.formats.schemes import SCHEMES
from moeq.runtime.backends.registry import BACKENDS, REFERENCE_BACKEND, get_backend
from moeq.runtime.layer import MoELayer
from tests.support.kernel_cases import DEVICE, RAGGED, VARIANTS, assert_agree, assert_same_bits, experts_of, inputs_of
from tests.support.skips import UNSUPPORTED

EVERY_SCHEME = SCHEMES | VARIANTS
every_backend = pytest.mark.parametrize("name", BACKENDS)
every_other_backend = pytest.mark.parametrize("name", [name for name in BACKENDS if name != REFERENCE_BACKEND])


def backend_for(name, experts):
    """Return the named backend, or skip the test if it cannot run these experts here."""
    if not find_spec(BACKENDS[name].requires):
        pytest.skip(f"{UNSUPPORTED}: {BACKENDS[name].requires} is not installed")
    supported, reason = get_backend(name).supports(experts)
    if not supported:
        pytest.skip(f"{UNSUPPORTED}: {reason}")
    return get_backend(name)


def assert_follows_the_reference(name, experts, x, topk_ids, topk_weights, **options):
    def bound_to(backend, stack):
        packed, run = backend.pack(stack), partial(backend.fused_experts, **options)
        return lambda x, topk_ids, topk_weights: run(x, packed, topk_ids, topk_weights)

    ours, reference = backend_for(name, experts), get_backend(REFERENCE_BACKEND)
    unrounded = None
    if experts.scheme.activations is not None:
        unrounded = bound_to(reference, replace(experts, scheme=replace(experts.scheme, activations=None)))
    assert_agree(bound_to(ours, experts), bound_to(reference, experts), unrounded, x, topk_ids, topk_weights)


@every_backend
@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("scheme", EVERY_SCHEME)
def test_unpack_undoes_pack(scheme, gated, name):
    experts = experts_of(RAGGED, EVERY_SCHEME[scheme], biased=gated, gated=gated)
    backend = backend_for(name, experts)
    packed = backend.pack(experts)
    assert backend.name == name
    assert_same_bits(backend.unpack(packed).tensors, experts.tensors)
    assert not any(tensor.is_floating_point() for tensor in packed.tensors.values())


@every_other_backend
@pytest.mark.parametrize("scheme", SCHEMES)
def test_fused_experts_follows_the_reference(scheme, name):
    assert_follows_the_reference(name, experts_of(RAGGED, scheme, biased=True), *inputs_of(RAGGED, 2))


@every_other_backend
@pytest.mark.parametrize("weight_on_input", [False, True])
def test_padding_and_absent_experts_add_nothing(weight_on_input, name):
    x, topk_ids, topk_weights = inputs_of(RAGGED, 4)
    x[1], topk_ids[1], topk_ids[2, 0] = torch.nan, -1, -1
    expert_map = torch.tensor([1, -1, 0], dtype=torch.int32, device=DEVICE)
    experts = experts_of(replace(RAGGED, experts=2), gated=not weight_on_input)
    options = {"expert_map": expert_map, "weight_on_input": weight_on_input}
    assert_follows_the_reference(name, experts, x, topk_ids, topk_weights, **options)


@every_backend
def test_no_tokens(name):
    experts = experts_of(RAGGED)
    x, topk_ids, topk_weights = inputs_of(RAGGED, 0)
    backend = backend_for(name, experts)
    assert backend.fused_experts(x, backend.pack(experts), topk_ids, topk_weights).shape == x.shape


@every_backend
@pytest.mark.parametrize("scheme", ["bf16", "w4a16", "fp8-block", "nvfp4-a16"])
def test_a_layers_state_is_the_references_and_survives_to(scheme, name):
    experts = experts_of(RAGGED, scheme, biased=True)
    backend_for(name, experts)
    built, state = MoELayer(experts, backend=name), MoELayer(experts, backend=REFERENCE_BACKEND).state_dict()
    assert_same_bits(built.state_dict(), state)

    reversed_experts = replace(experts, weights=experts.weights.map(lambda part: part.flip(0)))
    loaded = MoELayer(reversed_experts, backend=name)
    loaded.load_state_dict(state)
    loaded.to(torch.float16).to("cpu").to(DEVICE)
    assert_same_bits(dict(loaded.named_buffers()), dict(built.named_buffers()))
