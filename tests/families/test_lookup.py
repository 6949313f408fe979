"""Looking a config up in the family table. tests/loading/ compares each family's arithmetic with transformers'."""

import transformers

from moeq.families import FAMILIES, activation_of, family_of, routing_of, transformers_type
from moeq.formats.moe import Activation

MODEL_TYPES = [name for family in FAMILIES for name in family.model_types]


def test_no_model_type_is_in_two_families():
    assert len(MODEL_TYPES) == len(set(MODEL_TYPES))


def test_a_family_is_found_inside_a_wrapper():
    assert family_of({"model_type": "wrapper", "llm_config": {"model_type": "qwen3_moe"}}).name == "Qwen3-MoE"
    assert family_of({"model_type": "llama4_text"}).name == "Llama-4"
    assert family_of({"model_type": ["mixtral"]}) is None


def test_an_unlisted_model_has_an_activation_and_no_routing():
    config = {"model_type": "newcomer", "hidden_act": "gelu", "swiglu_limit": 7, "num_experts_per_tok": 2}
    assert activation_of(config, 0) == Activation("gelu", limit=7.0)
    assert routing_of(config, 0) is None


def test_only_a_type_that_transformers_lacks_goes_by_another_name():
    renamed = {name: transformers_type(name) for name in [*MODEL_TYPES, "newcomer"] if transformers_type(name) != name}
    assert renamed == {"kimi_k2": "deepseek_v3"}
    assert all(name in transformers.CONFIG_MAPPING for name in renamed.values())
