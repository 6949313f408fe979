"""A sample's bound lets the kernels through, and stops a fault in any one token."""

import pytest
import torch

from moeq.runtime.backends import reference
from moeq.runtime.backends.triton.kernel_config import default_config
from moeq.tuning.sample import Sample, Traffic
from moeq.tuning.trial import Trial
from tests.support.kernel_cases import VARIANTS, Shape, experts_of

SHAPE = Shape("small", experts=3, top_k=2, hidden=128, inner=128)


@pytest.mark.parametrize(
    ("scheme", "traffic", "loosest"),
    [
        ("bf16", Traffic(2, 3, weight_on_input=True), 0.012),
        ("w4a16", Traffic(2, 12), 0.012),
        ("fp8-tensor", Traffic(2, 3, skewed=True), 0.12),
        (VARIANTS["w8a8-static"], Traffic(2, 3, num_shared=1), 0.12),
    ],
    ids=["bf16", "expert-parallel", "one-dynamic-scale", "static"],
)
def test_the_kernels_pass_and_a_wrong_expert_does_not(scheme, traffic, loosest):
    experts = experts_of(SHAPE, scheme)
    trial = Trial(experts, traffic, 40, lambda call, operations: (1.0, call()))
    sample = trial.sample
    assert trial.measure(default_config(trial.info, 6, trial.caps), 3).failure is None
    assert sample.bound < loosest

    x, topk_ids, topk_weights = sample.inputs(40)
    options = {"expert_map": sample.expert_map, "weight_on_input": traffic.weight_on_input}
    right, wrong = (
        reference.fused_experts(x, reference.pack(stack), topk_ids, topk_weights, **options)
        for stack in (experts, experts.select([1, 2, 0]))
    )
    assert sample.error_of(right) <= sample.bound
    last_with_work = right.abs().sum(1).nonzero()[-1]
    for fault in (wrong[last_with_work], torch.nan):
        result = right.clone()
        result[last_with_work] = fault
        assert sample.error_of(result) > sample.bound


def test_traffic_has_the_shape_that_it_says():
    experts = experts_of(SHAPE)
    assert (Sample(experts, Traffic(2, 3, num_shared=1), 64).topk_ids == 2).any(1).all()
    parallel = Sample(experts, Traffic(1, 300), 1)
    assert parallel.expert_map[parallel.topk_ids[0]] >= 0 and (parallel.expert_map >= 0).sum() == 3
    counts = Sample(experts, Traffic(1, 3, skewed=True), 512).topk_ids.flatten().bincount()
    assert counts[0] > 2 * counts[2]
