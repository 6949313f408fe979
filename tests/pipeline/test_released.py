"""Checkpoints and recipes of each released format version. The files under tests/data/v1 never change."""

from pathlib import Path

import pytest
import torch

import moeq
from moeq.pipeline.recipe import Recipe, load_recipe
from tests.support.tiny import load_all

V1 = Path(__file__).parents[1] / "data" / "v1"


@pytest.mark.parametrize("name", ["kernel-ready", "standard"])
def test_a_checkpoint_opens_whole_and_its_recipe_makes_it_again(name, tmp_path):
    assert moeq.verify(V1 / name, against=V1 / "source", quick=True)["problems"] == []
    assert moeq.inspect(V1 / name)["record"]["moeq_version"] == "0.1.0"
    moeq.quantize(V1 / "source", tmp_path / "again", recipe=V1 / name / "moeq-recipe.yaml")
    old, new = load_all(V1 / name), load_all(tmp_path / "again")
    assert old.keys() == new.keys() and all(torch.equal(old[key], new[key]) for key in old)


def test_the_kernel_ready_checkpoint_converts_to_the_standard_one(tmp_path):
    moeq.convert(V1 / "kernel-ready", tmp_path / "out")
    old, new = load_all(V1 / "standard"), load_all(tmp_path / "out")
    assert old.keys() == new.keys() and all(torch.equal(old[key], new[key]) for key in old)


def test_every_key_of_a_recipe_keeps_its_meaning():
    layers = {0: {"scheme": "bf16"}, 1: {"scheme": "bf16"}, 3: {"scheme": "w4a8", "group_size": 0}}
    rounding = "w4a8", 64, True, True, "search", ("default",), 1024, None, 5.5
    placement = "hopper", "vllm", "compressed-tensors", 2, 4 * 2**30
    assert load_recipe(V1 / "every-key.yaml") == Recipe(*rounding, *placement, layers)
