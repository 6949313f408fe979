"""A checkpoint is refused from its headers where transformers cannot load it, and only there."""

import json
import re
from pathlib import Path

import pytest
import torch
import transformers

from moeq.checkpoint.reader import Checkpoint
from moeq.errors import MoeqError
from tests.support.models import MODEL_TYPES, WITHOUT_FORWARD, tiny_model
from tests.support.tiny import load_all, save_checkpoint, tiny_tensors


def without(pattern):
    return lambda tensors: {name: one for name, one in tensors.items() if not re.search(pattern, name)}


def changed(pattern, change):
    return lambda tensors: {name: change(one) if re.search(pattern, name) else one for name, one in tensors.items()}


FAULTS = {
    "2 layers of 48": (dict, {"num_hidden_layers": 48}, "says 48 layers, but the files hold 2"),
    "first layer lost": (without(r"layers\.0\."), {}, "nothing of layer 0"),
    "router not pruned": (without(r"experts\.[67]\."), {"n_routed_experts": 6}, r"\[8, 64\], but the layer's 6"),
    "bias too short": (changed("correction_bias", lambda one: one[:4]), {}, r"correction_bias is \[4\]"),
    "ungathered": (changed(r"\.[qkvo]_proj", lambda one: one.new_empty(0)), {}, r"_proj.weight has shape \[0\]"),
    "ungathered norm": (changed(r"model\.norm", lambda one: one.new_empty(0)), {}, r"norm.weight has shape \[0\]"),
    "flat": (changed("shared_experts", torch.flatten), {}, "without gathering"),
    "resized vocabulary": (dict, {"vocab_size": 300}, "vocab_size is 300"),
    "narrowed experts": (dict, {"moe_intermediate_size": 128}, "96 wide, but moe_intermediate_size is 128"),
    "one rank's attention": (changed("o_proj", lambda one: one[:32]), {}, r"o_proj.weight is \[32, 64\]"),
    "attention lost": (without(r"1\.self_attn\.v_proj"), {}, r"layers\.1\.self_attn\.v_proj\.weight is missing"),
    "router lost": (without(r"1\.mlp\.gate\.weight"), {}, r"layers\.1\.mlp\.gate\.weight is missing"),
    "shared expert lost": (without(r"0\.mlp\.shared"), {}, r"layers\.0\.mlp\.shared_experts.* is missing"),
    "head lost": (without("lm_head"), {}, "only one of the embedding and the head"),
    "embedding lost": (without("embed_tokens"), {}, "only one of the embedding and the head"),
    "tied embedding lost": (without("embed_tokens|lm_head"), {"tie_word_embeddings": True}, "embedding of 258"),
    "block lost": (without(r"layers\.1\.mlp\."), {}, r"layers\.1\.mlp\..* is missing"),
}


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    tiny_model("glm4_moe", folder := tmp_path_factory.mktemp("glm"))
    return load_all(folder), json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize(("damage", "keys", "message"), FAULTS.values(), ids=FAULTS)
def test_what_transformers_cannot_load_is_refused(damage, keys, message, glm, tmp_path):
    tensors, config = glm
    folder = save_checkpoint(tmp_path / "model", damage(tensors), config | keys)
    options = {"output_loading_info": True, "ignore_mismatched_sizes": True}
    _, loading = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    assert loading["missing_keys"] or loading["mismatched_keys"]
    checkpoint = Checkpoint.open(folder)
    with pytest.raises(MoeqError, match=message):
        checkpoint.check_loadable()


def test_a_model_pruned_to_fewer_experts_than_it_chooses_is_refused(glm, tmp_path):
    tensors, config = glm
    with pytest.raises(MoeqError, match=r"num_experts_per_tok is 9, but .* only 8 experts"):
        Checkpoint.open(
            save_checkpoint(tmp_path / "model", tensors, config | {"num_experts_per_tok": 9})
        ).check_loadable()


@pytest.mark.parametrize("keys", [{"tie_word_embeddings": True}, {"architectures": ["Glm4MoeModel"]}])
def test_a_model_that_needs_no_head_is_accepted_without_one(keys, glm, tmp_path):
    tensors, config = glm
    Checkpoint.open(save_checkpoint(tmp_path / "model", without("lm_head")(tensors), config | keys)).check_loadable()


UNEVEN = [
    ("deepseek_v3", {"first_k_dense_replace": 1}),
    ("deepseek_v3", {"n_shared_experts": 0}),
    ("qwen3_moe", {"mlp_only_layers": [1]}),
    ("llama4_text", {"interleave_moe_layer_step": 2}),
    ("jamba", {"expert_layer_period": 2}),
    ("gemma4", {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
    ("nemotron_h", {"moe_latent_size": 32}),
]


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize(("model_type", "keys"), [*((name, {}) for name in MODEL_TYPES + WITHOUT_FORWARD), *UNEVEN])
def test_what_transformers_saves_is_accepted(model_type, keys, tmp_path):
    tiny_model(model_type, tmp_path, **keys)
    Checkpoint.open(tmp_path).check_loadable()


def test_prediction_layers_and_towers_may_be_of_any_shape(tmp_path):
    tensors, config = tiny_tensors()
    extras = ["model.layers.2", "mtp.layers.0", "vision_tower.layers.7"]
    tensors |= {f"{layer}.self_attn.q_proj.weight": torch.ones(8, 512) for layer in extras}
    Checkpoint.open(save_checkpoint(tmp_path / "model", tensors, config)).check_loadable()


@pytest.mark.parametrize("name", ["source", "standard", "kernel-ready"])
def test_released_checkpoints_are_accepted(name):
    Checkpoint.open(Path(__file__).parents[1] / "data" / "v1" / name).check_loadable()
