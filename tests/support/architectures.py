"""The mixtures of experts that the installed transformers has, and a tiny config for any of them."""

import transformers
from transformers.models.auto import modeling_auto

LANGUAGE_MODELS = (
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    | modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
    | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
)
"""The name of the class that generates text, for each model type that has one."""


def default_config(model_type):
    try:
        return transformers.CONFIG_MAPPING[model_type]().to_dict()
    except Exception:  # a few classes, such as those of draft models, cannot stand alone
        return {}


def counts_experts(config):
    return any(
        "experts" in str(key) or (type(value) is dict and counts_experts(value)) for key, value in config.items()
    )


def moe_model_types():
    """Every type of language model whose default config, or one inside it, has a key about experts."""
    return [model_type for model_type in sorted(LANGUAGE_MODELS) if counts_experts(default_config(model_type))]


def tiny_sizes(hidden, inner, experts, top_k, layers):
    """What each key is set to, in any config that has it."""
    keys_by_value = [
        ([32, 32], "downsample_channels"),
        (hidden, "hidden_size out_hidden_size text_hidden_size audio_hidden_size"),
        (hidden, "adapter_input_size adapter_in_dim adapter_out_dim"),
        (inner, "moe_intermediate_size shared_experts_intermediate_size"),
        (2 * inner, "intermediate_size shared_expert_intermediate_size shared_intermediate_size"),
        (2 * inner, "moe_shared_expert_intermediate_size first_dense_intermediate_size mlp_only_intermediate_size"),
        (experts, "num_experts num_local_experts n_routed_experts moe_num_experts"),
        (top_k, "num_experts_per_tok moe_topk moe_k top_k_experts"),
        (layers, "num_hidden_layers depth"),
        (0, "first_k_dense_replace num_dense_blocks"),
        ([], "mlp_only_layers"),
        (1, "topk_group index_num_heads n_layers_per_attn_res_block"),
        (2, "n_group num_attention_heads num_key_value_heads num_heads index_n_heads"),
        (2, "swa_num_attention_heads swa_num_key_value_heads linear_num_key_heads linear_num_value_heads"),
        (16, "qk_rope_head_dim qk_nope_head_dim v_head_dim linear_key_head_dim linear_value_head_dim index_topk"),
        (32, "head_dim swa_head_dim index_head_dim q_lora_rank kv_lora_rank kv_channels router_hidden_size"),
        (32, "moe_hidden_size projector_hidden_size projection_hidden_dim mlp_dim output_channels"),
        (32, "vision_hidden_size downsample_hidden_size position_embedding_size"),
    ]
    return {key: value for value, keys in keys_by_value for key in keys.split()}


def shrunk(config, sizes):
    """The settings that give `config`, and the configs inside it, these sizes. The class works out the other keys."""
    settings = {key: sizes[key] for key in config if key in sizes}
    if config.get("per_layer_config"):
        settings["per_layer_config"] = {}
    if "qk_rope_head_dim" in config:
        settings.pop("head_dim", None)
    if "mlp_layer_types" in config:
        settings["mlp_layer_types"] = ["sparse"] * sizes["num_hidden_layers"]
    if config.get("layer_types"):
        kinds = list(dict.fromkeys(config["layer_types"]))
        settings["layer_types"] = [kinds[layer % len(kinds)] for layer in range(sizes["num_hidden_layers"])]
    for key, inner in config.items():
        if key.endswith("_config") and type(inner) is dict and "model_type" in inner:
            settings[key] = shrunk(inner, sizes) | {"model_type": inner["model_type"]}
    return settings
