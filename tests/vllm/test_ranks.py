"""The plug-in on two ranks of vLLM, whose runner sums them, against transformers in one process."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest
import torch

import moeq
from tests.support.exact_models import block_output, exact_model, tokens, worst_error
from tests.support.interop import relative_error

FLOAT32 = 1e-5
X = tokens()
EP = {"enable_expert_parallel": True}


def run_rank(folder, rank, store, arguments):
    """The first block's output, and which channels of which experts this rank holds."""
    from tests.support.vllm_cpu import loaded, moe_blocks

    with loaded(folder, rank, store, dtype="float32", tensor_parallel_size=2, **arguments) as model:
        block = moe_blocks(model)[0]
        routed = block.experts.routed_experts.fused_moe.routed
        held = (routed.replicas.logical_expert_map >= 0).nonzero()[:, 0].tolist()
        return block(X.clone()).tolist(), (held, routed.experts.template.intermediate_size)


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory):
    store, context = tmp_path_factory.mktemp("ranks") / "store", get_context("spawn")
    with ProcessPoolExecutor(1, context) as first, ProcessPoolExecutor(1, context) as second:

        def run(folder, **arguments):
            jobs = [pool.submit(run_rank, folder, rank, store, arguments) for rank, pool in enumerate((first, second))]
            outputs, shares = zip(*(job.result(timeout=300) for job in jobs), strict=True)
            assert outputs[0] == outputs[1]
            return torch.tensor(outputs[0]), list(shares)

        yield run


ALL = list(range(8))


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss", "deepseek_v3", "llama4_text"])
def test_tensor_and_expert_parallelism(tmp_path, on_two_ranks, model_type):
    wanted = block_output(exact_model(model_type, tmp_path / "source", intermediate=160, layers=1), X)
    moeq.quantize(tmp_path / "source", tmp_path / "out", scheme="mxfp4", target="rocm")
    for arguments, shares in (({}, [(ALL, 96), (ALL, 64)]), (EP, [(ALL[:4], 160), (ALL[4:], 160)])):
        found, held = on_two_ranks(tmp_path / "out", **arguments)
        assert held == shares
        assert worst_error(found, wanted) < FLOAT32


def test_a_standard_checkpoint_and_one_cut_for_two_ranks(tmp_path, on_two_ranks):
    wanted = block_output(exact_model("mixtral", tmp_path / "source", layers=1), X)
    moeq.quantize(tmp_path / "source", tmp_path / "standard", scheme="mxfp4", format="compressed-tensors")
    moeq.convert(tmp_path / "standard", output=tmp_path / "cut", target="rocm", tp=2)
    for name in ("standard", "cut"):
        for arguments in ({}, EP):
            assert worst_error(on_two_ranks(tmp_path / name, quantization="moeq", **arguments)[0], wanted) < FLOAT32


def test_round_robin_placement(tmp_path, on_two_ranks):
    wanted = block_output(exact_model("deepseek_v3", tmp_path / "source", layers=1), X)
    moeq.quantize(tmp_path / "source", tmp_path / "out", scheme="mxfp4", target="rocm")
    found, held = on_two_ranks(tmp_path / "out", expert_placement_strategy="round_robin", **EP)
    assert held == [(ALL[0::2], 256), (ALL[1::2], 256)]
    assert worst_error(found, wanted) < FLOAT32


def test_experts_of_one_block_are_shared_out_whole(tmp_path, on_two_ranks):
    exact_model("qwen3_moe", tmp_path / "source", intermediate=128, layers=1)
    moeq.quantize(tmp_path / "source", tmp_path / "out", scheme="fp8-block", target="hopper")
    found, held = on_two_ranks(tmp_path / "out")
    assert held == [(ALL[:4], 128), (ALL[4:], 128)]
    assert relative_error(found, moeq.FusedMoE.from_checkpoint(tmp_path / "out", 0, "cpu")(X)) < FLOAT32
