"""The kernels on experts with their own static scales, or with smoothing scales."""

from dataclasses import replace

import pytest
import torch

from moeq import FusedMoE, MoeqError
from moeq.formats.moe import Activation
from moeq.formats.schemes import SCHEMES
from moeq.loading.from_floats import build_experts
from moeq.runtime.backends.triton import backend as triton_backend
from moeq.runtime.backends.triton.tiles import KernelConfig, TileConfig, fit_config
from moeq.runtime.router import Router, Routing
from tests.support.kernel_cases import (
    RAGGED,
    Twins,
    assert_same_bits,
    every_backend_here,
    every_shape,
    inputs_of,
    own_input_scales_of,
    smooth_scales_of,
    weights_of,
)


def stack_of(shape, name, own_scales=False, smoothed=(), rotation=0):
    scheme, input_scales = replace(SCHEMES[name], down_rotation=rotation), None
    if own_scales:
        scheme = replace(scheme.with_static_activations(), expert_input_scales=True)
        input_scales = own_input_scales_of(shape, name)
    smooth_scales = [scales if at in smoothed else None for at, scales in enumerate(smooth_scales_of(shape))]
    return build_experts(weights_of(shape), None, scheme, Activation(), input_scales, smooth_scales)


CASES = {
    "own scales": {"name": "w4a8", "own_scales": True},
    "own global scales": {"name": "nvfp4", "own_scales": True},
    "smoothed": {"name": "w8a8", "smoothed": (0, 1)},
    "smoothed groups": {"name": "fp8-block", "smoothed": (0, 1)},
    "smoothed per tensor": {"name": "fp8-tensor", "smoothed": (0, 1)},
    "smoothed weights only": {"name": "w4a16", "smoothed": (0, 1)},
    "down smoothed": {"name": "fp8-channel", "smoothed": (1,)},
    "all at once": {"name": "w4a8-fp8", "own_scales": True, "smoothed": (0, 1), "rotation": 8},
}


@pytest.mark.parametrize(("sort", "split_k"), [(True, 1), (False, 2)])
@pytest.mark.parametrize("case", CASES)
def test_triton_follows_torch_with_absent_experts_and_padding(case, sort, split_k, monkeypatch):
    config = KernelConfig(TileConfig(16, 64, 128, SPLIT_K=split_k), TileConfig(16, 64, 128), sort=sort)
    monkeypatch.setattr(
        triton_backend, "choose_config", lambda info, num_slots, caps, _: fit_config(config, info, caps)
    )
    x, topk_ids, topk_weights = inputs_of(replace(RAGGED, experts=4), 9 if sort else 3)
    x[1], topk_ids[1], topk_ids[2, 0] = torch.nan, -1, -1
    router = Router(Routing(2, weight_on_input=case == "all at once"), None)
    twins = Twins(stack_of(RAGGED, **CASES[case]), router, expert_map=torch.tensor([2, -1, 0, 1]))
    twins.check(x, topk_ids, topk_weights)


@pytest.mark.gpu
@every_shape
@pytest.mark.parametrize("case", CASES)
def test_triton_follows_torch_at_every_size(case, shape):
    twins = Twins(stack_of(shape, **CASES[case]))
    for count in shape.tokens:
        twins.check(*inputs_of(shape, count))


@every_backend_here
def test_a_state_holds_these_scales(backend):
    experts = stack_of(RAGGED, **CASES["all at once"])
    state = FusedMoE(experts, backend="torch").state_dict()
    loaded = FusedMoE(experts.select([2, 1, 0]), backend=backend)
    loaded.load_state_dict(state)
    assert_same_bits(loaded.half().state_dict(), state)
    assert_same_bits(dict(loaded.named_buffers()), dict(FusedMoE(experts, backend=backend).named_buffers()))
    with pytest.raises(MoeqError, match="another variant"):
        FusedMoE(replace(experts, smooth_scales={}), backend=backend).load_state_dict(state, strict=False)
