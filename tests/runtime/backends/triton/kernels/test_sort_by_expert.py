"""The sorting kernels against torch's stable sort."""

import pytest
import torch

from moeq.runtime.backends.triton.kernels.sort_by_expert import sort_by_expert
from moeq.runtime.backends.triton.replay import Queue
from tests.support.kernel_cases import DEVICE


@pytest.mark.parametrize(
    ("slots", "experts"), [(1, 3), (300, 40), (5000, 5), pytest.param(70000, 512, marks=pytest.mark.gpu)]
)
def test_sort(slots, experts):
    ids = torch.randint(-1, experts, (slots,), generator=torch.Generator().manual_seed(1)).to(DEVICE)
    sizes = {"num_experts": experts, "num_global_experts": experts, "w13_block_m": 16, "w2_block_m": 64}
    sorted_token_ids, tables = sort_by_expert(ids, None, **sizes, use_pdl=False, queue=Queue())
    assert torch.equal(sorted_token_ids[: (ids >= 0).sum()].long(), ids.argsort(stable=True)[(ids < 0).sum() :])
    counts = ids[ids >= 0].bincount(minlength=experts)
    for table, block_m in zip(tables, (16, 64), strict=True):
        owners = torch.arange(experts, device=DEVICE).repeat_interleave(-(-counts // block_m))
        assert table[:, 0].tolist() == owners.tolist() + [-1] * (len(table) - len(owners))
