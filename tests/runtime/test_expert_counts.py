"""The tokens that a layer counts for each expert, and those that a checkpoint records."""

import json

import pytest
import torch

import moeq
from moeq import FusedMoE, MoeqError
from tests.support.kernel_cases import DEVICE, RAGGED, inputs_of, randn, weights_of
from tests.support.models import tiny_model
from tests.support.waits import Waits

X = torch.randn(40, 64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("model_type", ["mixtral", "qwen2_moe", "longcat_flash"])
def test_counts_are_the_routers_choices_of_routed_experts(tmp_path, model_type):
    tiny_model(model_type, tmp_path / "model", layers=1)
    with torch.inference_mode():
        moe = FusedMoE.from_checkpoint(tmp_path / "model", 0, "cpu", count_tokens=True)
    logits = moe.router.logits(X)
    moe(X[:15]), moe.half()(X[15:], logits[15:]), moe.warm_up(8, 2)
    chosen = moe.router.select_experts(logits)[0].flatten().tolist()
    assert moe.expert_counts.dtype == torch.int64 and "expert_counts" not in moe.state_dict()
    assert moe.expert_counts.tolist() == [chosen.count(expert) for expert in range(moe.num_experts)]
    assert FusedMoE.from_checkpoint(tmp_path / "model", 0, "cpu").expert_counts is None


def test_counting_skips_empty_slots_covers_absent_experts_and_never_waits():
    moe = FusedMoE.from_tensors(*weights_of(RAGGED), expert_map=torch.tensor([0, -1, 1, 2]), count_tokens=True)
    moe.routed.forward = lambda x, *_: x
    x, _, topk_weights = inputs_of(RAGGED, 3)
    topk_ids = torch.tensor([[1, -1], [3, 1], [-1, 4]], dtype=torch.int32, device=DEVICE)
    with Waits() as waits:
        moe.run_experts(x, topk_ids, topk_weights)
    assert moe.expert_counts.tolist() == [0, 2, 0, 1] and not waits.found


@pytest.mark.gpu
def test_each_replay_of_a_cuda_graph_counts():
    moe = FusedMoE.from_tensors(*weights_of(RAGGED), top_k=2, router_weight=randn(3, RAGGED.hidden), count_tokens=True)
    x, graph = inputs_of(RAGGED, 21)[0], torch.cuda.CUDAGraph()
    moe(x)
    once = moe.expert_counts.clone()
    with torch.cuda.graph(graph):
        moe(x)
    graph.replay(), graph.replay()
    assert once.sum() == 42 and torch.equal(moe.expert_counts, 3 * once)


def test_a_calibrated_checkpoint_gives_a_first_placement(tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    tiny_model("mixtral", source, tokenizer=True)
    moeq.quantize(source, out, scheme="w8a16", method="gptq", calibration_tokens=512, device="cpu")
    counts, moe = FusedMoE.calibration_counts(out, 1), FusedMoE.from_checkpoint(out, 1, "cpu")
    assert counts.tolist() == list(json.loads((out / "moeq.json").read_text())["expert_counts"].values())[1]
    assert counts.sum() == 512 * moe.router.routing.top_k

    options = {"ep": 2, "placement": moeq.balance(counts, ranks=2, redundant=2), "reduce_results": False}
    parts = [FusedMoE.from_checkpoint(out, 1, "cpu", rank=rank, **options)(X) for rank in range(2)]
    torch.testing.assert_close(sum(parts), moe(X))


def test_a_checkpoint_without_counts_says_how_to_get_them(tiny, tmp_path):
    moeq.quantize(tiny, tmp_path / "out", scheme="fp8-block", device="cpu")
    for folder in (tiny, tmp_path / "out"):
        with pytest.raises(MoeqError, match=r"records no counts for the 4 experts of model\.layers\.1\.mlp"):
            FusedMoE.calibration_counts(folder, 1)
