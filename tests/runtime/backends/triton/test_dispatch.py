"""The Triton backend inside each dispatch, in a group of one rank: NCCL's on a GPU, and gloo's without."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

import moeq
from moeq import FusedMoE
from moeq.runtime.parallel.dispatch import DISPATCHES
from tests.support.kernel_cases import DEVICE, GPU, RAGGED, assert_checkpoint_runs, tokens_of

SHAPE, TOKENS = replace(RAGGED, hidden=256), 20 if GPU else 2


@pytest.fixture(scope="module")
def checkpoint(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dispatch")
    moeq.quantize(tiny, folder / "out", scheme="fp8-block", device="cpu")
    backend = "nccl" if GPU else "gloo"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(f"{backend.upper()}_SOCKET_IFNAME", "lo")
        dist.init_process_group(backend, f"file://{folder}/store", world_size=1, rank=0)
        yield folder / "out"
        dist.destroy_process_group()


def dispatched(checkpoint, dispatch):
    capacity = TOKENS if dispatch == "masked" else None
    return FusedMoE.from_checkpoint(checkpoint, 0, DEVICE, "triton", dispatch=dispatch, capacity=capacity)


@pytest.mark.parametrize("dispatch", DISPATCHES)
def test_equals_the_torch_backend_alone(checkpoint, dispatch):
    assert_checkpoint_runs(dispatched(checkpoint, dispatch), checkpoint, TOKENS)


@pytest.mark.parametrize("dispatch", DISPATCHES)
def test_backward_raises_even_around_the_torch_backend(checkpoint, tiny, dispatch):
    capacity = TOKENS if dispatch == "masked" else None
    moe = FusedMoE.from_checkpoint(tiny, 0, DEVICE, "torch", dispatch=dispatch, capacity=capacity)
    x = tokens_of(SHAPE, TOKENS).requires_grad_()
    with pytest.raises(moeq.MoeqError, match="no gradient"):
        (moe(x) + x).sum().backward()


@pytest.mark.gpu
@pytest.mark.parametrize("dispatch", ["all-reduce", "masked"])
def test_cuda_graph(checkpoint, dispatch):
    moe, x = dispatched(checkpoint, dispatch), tokens_of(SHAPE, TOKENS)
    expected = moe(-x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = moe(x)
    x.neg_()  # other experts than at capture
    graph.replay()
    assert torch.equal(result, expected)
