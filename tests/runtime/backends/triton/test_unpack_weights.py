"""Packing has an exact inverse, even where it changes scales. `test_base.py` has the round trip of every scheme."""

import pytest
import torch

from moeq.formats.moe import Activation
from moeq.formats.schemes import SCHEMES
from moeq.loading.from_floats import build_experts
from moeq.runtime.backends.triton.backend import pack, unpack
from tests.support.kernel_cases import RAGGED, VARIANTS, assert_same_bits, experts_of, far_from_unit_size

EVERY_SCHEME = SCHEMES | VARIANTS
DYNAMIC = [name for name, scheme in EVERY_SCHEME.items() if not scheme.static]


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("scheme", EVERY_SCHEME)
def test_ordinary_scales_are_not_kept_twice(scheme, gated):
    packed = pack(experts_of(RAGGED, EVERY_SCHEME[scheme], biased=gated, gated=gated))
    assert not any(len(tensor) for key, tensor in packed.tensors.items() if key.endswith(".lost"))


@pytest.mark.parametrize("scheme", DYNAMIC)
def test_scales_that_packing_changes_come_back(scheme):
    experts = build_experts(far_from_unit_size(), None, EVERY_SCHEME[scheme], Activation())
    assert_same_bits(unpack(pack(experts)).tensors, experts.tensors)


@pytest.mark.parametrize("scheme", ["mxfp4", "mxfp4-a8", "w4a16", "w4a8", "w4a8-fp8"])
def test_every_code_comes_back_from_every_place(scheme):
    experts = experts_of(RAGGED, scheme)
    for tensor in (matrix.codes for matrix in experts.weights.projections.values()):
        tensor.copy_(torch.randint(256, tensor.shape, generator=torch.Generator().manual_seed(0)))
    assert_same_bits(unpack(pack(experts)).tensors, experts.tensors)
