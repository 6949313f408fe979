"""Shared experts are recognized by name, in listed and unlisted models alike."""

import pytest

from moeq.families import FAMILIES, shared_expert_module
from moeq.families.family import tensor_name
from moeq.families.shared_experts import SharedExpertModule

BLOCK = "model.layers.3.mlp"


@pytest.mark.parametrize("family", [family for family in FAMILIES if family.shared], ids=lambda family: family.name)
def test_each_family_s_shared_modules_are_recognized(family):
    for weight_name in family.shared.weight_names:
        module = tensor_name(BLOCK, weight_name.stem)
        expected = SharedExpertModule(module, module.rpartition(".")[0], "down" in weight_name.projections)
        assert shared_expert_module(module) == shared_expert_module(module + weight_name.weight) == expected


def test_an_unlisted_model_may_mix_the_families_names():
    found = shared_expert_module("decoder.7.moe.shared_mlp.w2.weight_scale")
    assert found == SharedExpertModule("decoder.7.moe.shared_mlp.w2", "decoder.7.moe.shared_mlp", is_down=True)


@pytest.mark.parametrize("name", ["shared_expert_gate.weight", "experts.0.down_proj.weight", "gate.weight"])
def test_the_other_tensors_of_a_block_are_not_taken_for_shared_experts(name):
    assert shared_expert_module(f"{BLOCK}.{name}") is None
