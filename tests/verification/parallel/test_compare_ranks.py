"""`verify --tp N --ep N`. Each start of the ranks imports torch anew, so there are few."""

import shutil
from dataclasses import replace

import pytest
import torch

import moeq
from moeq.checkpoint.reader import Checkpoint
from moeq.errors import MoeqError, RunError
from moeq.verification.parallel import compare_ranks
from tests.support.models import tiny_model
from tests.support.tiny import tiny_checkpoint


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parallel")
    source = tiny_checkpoint(folder / "source", experts=5, hidden=128, intermediate=256)
    moeq.quantize(source, folder / "cut", scheme="fp8-channel", target="rocm", tp=2, device="cpu")
    return Checkpoint.open(folder / "cut")


def test_a_sound_layer_passes_and_one_wrong_expert_is_named(checkpoint, monkeypatch):
    def with_a_fault(checkpoint, layer, device, real=compare_ranks.load_routed):
        experts = real(checkpoint, layer, device)
        if layer == 1:
            scales = experts.weights.down.scales * torch.tensor([1, 1, 1, 1.1, 1])[:, None, None]
            return replace(experts, weights=replace(experts.weights, down=replace(experts.weights.down, scales=scales)))
        return experts

    monkeypatch.setattr(compare_ranks, "load_routed", with_a_fault)
    (problem,) = compare_ranks.parallel_problems(checkpoint, 2, 2, "cpu")
    assert problem.startswith("model.layers.1.mlp at --tp 2 --ep 2")
    assert "experts 3 and" in problem or "and 3 " in problem


def test_experts_with_their_own_static_scales_pass_on_the_ranks_that_hold_them(tmp_path):
    tiny_model("qwen3_moe", source := tmp_path / "source", 256, 256, experts=4, layers=1, tokenizer=True)
    flags = {"scheme": "w4a8", "target": "paddle", "static_activations": True, "calibration_tokens": 256}
    moeq.quantize(source, tmp_path / "out", **flags)
    checkpoint = Checkpoint.open(tmp_path / "out")
    assert checkpoint.layers[0].scheme.expert_input_scales
    assert compare_ranks.parallel_problems(checkpoint, 1, 2, "cpu") == []


def test_a_rank_that_dies_ends_the_check_with_its_reason(checkpoint, tmp_path):
    copy = Checkpoint.open(shutil.copytree(checkpoint.folder, tmp_path / "copy"))
    (copy.folder / "config.json").write_text("[]")
    with pytest.raises(RunError, match=r"Rank \d died: .*config.json must hold a JSON object"):
        compare_ranks.parallel_problems(copy, 2, 1, "cpu")


@pytest.mark.parametrize(("tp", "ep", "message"), [(1, 6, "rank empty"), (0, 1, "1 or more"), (32, 4, "128 processes")])
def test_sizes_that_cannot_work_are_refused(checkpoint, tp, ep, message):
    with pytest.raises(MoeqError, match=message):
        compare_ranks.parallel_problems(checkpoint, tp, ep, "cpu")
