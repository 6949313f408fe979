"""Checkpoints and recipes of each released format version. The files under tests/data/v1 never change."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import moeq
from moeq.checkpoint.reader import Checkpoint
from moeq.pipeline.recipe import Recipe, load_recipe
from tests.support.random_experts import manifest
from tests.support.tiny import load_all

V1 = Path(__file__).parents[1] / "data" / "v1"


@pytest.mark.parametrize("name", ["kernel-ready", "standard"])
def test_a_checkpoint_opens_whole_and_its_recipe_makes_it_again(name, tmp_path):
    assert moeq.verify(V1 / name, against=V1 / "source", quick=True)["problems"] == []
    assert moeq.inspect(V1 / name)["record"]["moeq_version"] == "0.1.0"
    moeq.quantize(V1 / "source", tmp_path / "again", recipe=V1 / name / "moeq-recipe.yaml")
    old, new = load_all(V1 / name), load_all(tmp_path / "again")
    assert old.keys() == new.keys() and all(torch.equal(old[key], new[key]) for key in old)


def expert_parts(folder):
    checkpoint = Checkpoint.open(folder)
    return [
        manifest(checkpoint.read_expert(one, index)) for one in checkpoint.layers for index in range(one.shape.count)
    ]


def format_versions(folder):
    config, record = (json.loads((folder / name).read_text()) for name in ("config.json", "moeq.json"))
    return config["quantization_config"]["format_version"], record["format_version"]


@pytest.mark.parametrize("target", ["rocm-mi300", "hopper", "blackwell", "blackwell-trtllm", "ascend"])
def test_a_target_that_did_not_change_opens_and_is_written_as_before(target, tmp_path, caplog):
    old = shutil.copytree(V1 / "targets" / target, tmp_path / "old")
    assert moeq.verify(old, against=V1 / "source", quick=True)["problems"] == []
    moeq.convert(old, new := tmp_path / "new", target=target)
    assert (format_versions(old), format_versions(new)) == ((1, 1), (2, 2))
    assert (new / "model.safetensors").read_bytes() == (old / "model.safetensors").read_bytes()
    assert moeq.quantize(V1 / "source", tmp_path / "again", recipe=old / "moeq-recipe.yaml")["target"] == target
    assert not [record for record in caplog.records if record.levelname == "WARNING" and "moeq's own" in record.message]


def test_version_1_s_folded_scales_pass_as_they_are_and_convert_mends_them(tmp_path, caplog):
    old = shutil.copytree(V1 / "targets" / "paddle-w4afp8", tmp_path / "old")
    assert moeq.verify(old, quick=True)["problems"] == []
    assert "1.8% too small" in caplog.text
    moeq.convert(old, new := tmp_path / "new", target="paddle")
    caplog.clear()
    assert moeq.verify(new, quick=True)["problems"] == [] and "1.8%" not in caplog.text
    assert expert_parts(new) == expert_parts(old)
    before, after = load_all(old), load_all(new)
    for name, tensor in before.items():
        wanted = tensor * (448 / 440) if name.endswith("_folded_scale") else tensor
        torch.testing.assert_close(after[name], wanted, rtol=2**-22, atol=0)


def test_version_1_s_folded_scales_fail_under_version_2(tmp_path):
    config = shutil.copytree(V1 / "targets" / "paddle-w4afp8", tmp_path / "old") / "config.json"
    config.write_text(config.read_text().replace('"format_version": 1', '"format_version": 2'))
    assert any("_folded_scale" in problem for problem in moeq.verify(config.parent, quick=True)["problems"])


def test_a_rotation_under_128_still_opens_but_is_never_written_again(tmp_path, caplog):
    old = shutil.copytree(V1 / "targets" / "paddle", tmp_path / "old")
    assert moeq.verify(old, against=V1 / "source", quick=True)["problems"] == []
    assert "Only moeq's own kernels compute" in caplog.text
    with pytest.raises(moeq.MoeqError, match="no Hadamard size under 128"):
        moeq.convert(old, tmp_path / "new", target="paddle")
    moeq.quantize(old, tmp_path / "bf16", scheme="bf16")
    assert moeq.verify(tmp_path / "bf16", quick=True)["problems"] == []


def test_the_kernel_ready_checkpoint_converts_to_the_standard_one(tmp_path):
    moeq.convert(V1 / "kernel-ready", tmp_path / "out")
    old, new = load_all(V1 / "standard"), load_all(tmp_path / "out")
    assert old.keys() == new.keys() and all(torch.equal(old[key], new[key]) for key in old)


def test_every_key_of_a_recipe_keeps_its_meaning():
    layers = {0: {"scheme": "bf16"}, 1: {"scheme": "bf16"}, 3: {"scheme": "w4a8", "group_size": 0}}
    rounding = "w4a8", 64, True, True, "search", ("default",), 1024, None, 5.5
    placement = "hopper", "vllm", "compressed-tensors", 2, 4 * 2**30
    assert load_recipe(V1 / "every-key.yaml") == Recipe(*rounding, *placement, layers)
