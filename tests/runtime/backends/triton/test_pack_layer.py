"""Packing in batches gives the very bytes that packing all experts at once does."""

from dataclasses import replace
from operator import itemgetter

import pytest
import torch

from moeq.formats.moe import Activation
from moeq.formats.schemes import SCHEMES
from moeq.loading.from_floats import build_experts
from moeq.runtime.backends.triton import pack_layer
from moeq.runtime.backends.triton.backend import pack, read_packed, unpack
from moeq.runtime.lazy_stack import LazyStack
from tests.support.kernel_cases import DEVICE, RAGGED, VARIANTS, assert_same_bits, experts_of, far_from_unit_size


def lazy(experts, reads):
    def read(indexes):
        for index in indexes:
            reads.append(index)
            yield experts.weights.map(itemgetter(index)).map(torch.Tensor.cpu)

    matrices = experts.weights.projections.items()
    largest = {name: float(matrix.shared_input_scale) for name, matrix in matrices if matrix.input_scale is not None}
    return LazyStack.of(read, experts.num_experts, experts.scheme, experts.activation, largest, DEVICE)


def packed_in_batches(experts, monkeypatch, size=1):
    """Return the packed layer, after comparing it with one batch of all, and the indexes that were read."""
    whole, reads = pack(experts), []
    monkeypatch.setattr(pack_layer, "_batch_size", lambda outline: size)
    for stack in (experts, lazy(experts, reads)):
        packed = pack(stack)
        assert packed.metadata == whole.metadata
        assert_same_bits(packed.tensors, whole.tensors)
    assert_same_bits(unpack(packed).tensors, experts.tensors)
    return packed, reads


@pytest.mark.parametrize("scheme", SCHEMES | VARIANTS)
def test_every_scheme_with_a_short_last_batch(scheme, monkeypatch):
    experts = experts_of(RAGGED, (SCHEMES | VARIANTS)[scheme], biased=True)
    assert packed_in_batches(experts, monkeypatch, size=2)[1] == [0, 1, 2]


@pytest.mark.parametrize("scheme", ["mxfp4-a8", "nvfp4-a16", "w4a8"])
def test_scales_that_packing_loses(scheme, monkeypatch):
    packed_in_batches(build_experts(far_from_unit_size(), None, SCHEMES[scheme], Activation()), monkeypatch)


def test_a_later_expert_with_finer_scales_widens_the_format(monkeypatch):
    experts = experts_of(replace(RAGGED, experts=4), "mxfp4")
    experts.weights.down.scales[1] *= 1.5
    experts.weights.down.scales[2] *= 1.001
    packed, reads = packed_in_batches(experts, monkeypatch)
    info, _ = read_packed(packed)
    assert (info.w13.format.scale_type, info.w2.format.scale_type) == ("e8m0", "fp32")
    assert reads == [0, 1, 1, 2, 1, 2, 3]


def test_every_batch_takes_the_layers_largest_static_scale(monkeypatch):
    experts = experts_of(RAGGED, VARIANTS["fp8-static"])
    experts.weights.down.input_scale[1] *= 3
    packed, _ = packed_in_batches(experts, monkeypatch)
    assert read_packed(packed)[1].w2_input.input_scale == experts.weights.down.input_scale[1]


def test_a_lazy_stack_with_experts_after_it():
    experts, extra = experts_of(RAGGED, "w4a16"), experts_of(replace(RAGGED, experts=2), "w4a16")
    extra.weights.up.scales.mul_(2)
    joined, expected = lazy(experts, []).followed_by(extra), experts.followed_by(extra)
    assert_same_bits(joined.select([4, 0, 3, 2]).tensors, expected.select([4, 0, 3, 2]).tensors)
    assert_same_bits(pack(joined).tensors, pack(expected).tensors)
