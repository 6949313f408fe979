"""Tiny models of every family, built and saved by transformers and not by moeq."""

import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.architectures import LANGUAGE_MODELS, default_config, shrunk, tiny_sizes

VOCABULARY = 258
TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 256, "eos_token_id": 257, "pad_token_id": 257}
SAVED_AS_IN_MEMORY = ("qwen3_5_moe", "qwen4_exp", "qwen4_moe")
"""The releases are fused, and transformers would write them one expert at a time."""
SAVED_TRANSPOSED = ("qwen3_vl_moe",)
HUB_NAMES = {
    "deepseek_v4": {r"^model\.": "", "^embed_tokens": "embed", r"^hc_head\.hc_": "hc_head_"},
    "kimi_k25": {r"model\.blocks": "model.layers", r"^model\.mm_": "mm_"},
    "hy_v4_vl": {r"shared_experts\.linear_gate": "shared_experts.gate_proj"},
    "hy_v4": {r"shared_experts\.linear_gate": "shared_experts.gate_proj"},
}
"""Where transformers' renaming, run backwards, does not arrive at the release's names."""


def _sections(*pairs):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(pairs)}}


def _settings(hidden, inner, experts, top_k, layers):
    """Each model type's config, for the sizes asked for."""
    sizes = TOKENS | {"hidden_size": hidden, "num_attention_heads": 2, "num_key_value_heads": 2}
    keyless = sizes | {"num_hidden_layers": layers}
    base = keyless | {"num_experts_per_tok": top_k}
    heads = {"head_dim": 32}
    widths = {"intermediate_size": 2 * inner, "moe_intermediate_size": inner}
    sparse = {"mlp_layer_types": ["sparse"] * layers}
    limit = {"swiglu_limit": 1.5}

    def alternating(*kinds):
        return [kinds[layer % len(kinds)] for layer in range(layers)]

    mixtral = base | {"intermediate_size": inner, "num_local_experts": experts}
    olmoe = base | {"intermediate_size": inner, "num_experts": experts}
    qwen = base | widths | {"num_experts": experts}
    qwen_shared = qwen | {"shared_expert_intermediate_size": 2 * inner}
    hybrid = {"layer_types": alternating("linear_attention", "full_attention")}
    qwen_next = qwen_shared | heads | hybrid | {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
    qwen_next |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    indexer = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 32, "indexer_budget": 16}
    qwen4 = qwen_next | indexer | {"indexer_compress_ratio": 4, "hc_lowrank": 16}

    groups = {"n_group": 2, "topk_group": 1, "routed_scaling_factor": 2.5}
    glm = base | widths | groups | {"n_routed_experts": experts, "n_shared_experts": 1, "first_k_dense_replace": 0}
    latent = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
    deepseek = glm | latent
    index = {"index_n_heads": 2, "index_head_dim": 32, "index_topk": 16}
    indexed = deepseek | index | sparse
    kimi = keyless | widths | latent | sparse | hybrid | {"num_experts": experts, "num_experts_per_token": top_k}
    kimi |= {"num_expert_group": 2, "topk_group": 1}
    linear = {"linear_head_dim": 16, "linear_num_heads": 2}
    granite = mixtral | {"shared_intermediate_size": 2 * inner}
    step_limits = alternating(0, 1.5), alternating(1.0, 0)
    step = keyless | widths | heads | sparse | {"moe_num_experts": experts, "moe_top_k": top_k}
    step |= {"share_expert_dim": 2 * inner, "moe_router_scaling_factor": 3.0, "num_sliding_attention_heads": 2}
    step |= {"sliding_window": 8}
    step |= dict(zip(("swiglu_limits", "swiglu_limits_shared"), step_limits, strict=True))

    tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    qwen_tower = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 2, "out_hidden_size": hidden}
    audio = dict.fromkeys(("d_model", "encoder_ffn_dim", "output_dim", "downsample_hidden_size", "num_mel_bins"), 16)
    audio |= {"encoder_layers": 1, "encoder_attention_heads": 2}

    def multimodal(text, vision, **outer):
        return {"text_config": text, "vision_config": vision, **outer}

    return {
        "mixtral": mixtral,
        "qwen2_moe": qwen_shared,
        "qwen3_moe": qwen | {"norm_topk_prob": True},
        "qwen3_next": qwen_next,
        "qwen3_5_moe": multimodal(qwen_next | _sections(2, 1, 1), qwen_tower),
        "qwen3_5_moe_text": qwen_next | _sections(2, 1, 1),
        "qwen4_exp": multimodal(qwen4 | _sections(8, 4, 4), qwen_tower),
        "qwen4_moe": multimodal(qwen4 | _sections(8, 4, 4), qwen_tower),
        "qwen3_vl_moe": multimodal(qwen | heads | _sections(8, 4, 4), qwen_tower | {"deepstack_visual_indexes": [0]}),
        "qwen3_omni_moe": {
            "enable_audio_output": False,
            "thinker_config": multimodal(
                qwen | heads | _sections(8, 4, 4), qwen_tower | {"deepstack_visual_indexes": [0]}, audio_config=audio
            ),
        },
        "deepseek_v2": deepseek | {"topk_method": "group_limited_greedy", "n_shared_experts": 2},
        "deepseek_v3": deepseek,
        "deepseek_v32": indexed,
        "deepseek_v4": base
        | heads
        | index
        | limit
        | {"moe_intermediate_size": inner, "n_routed_experts": experts, "num_key_value_heads": 1, "q_lora_rank": 32}
        | {"o_groups": 2, "o_lora_rank": 16, "num_hash_layers": 1},
        "kimi_k25": multimodal(deepseek, tower, projection_hidden_size=32),
        "kimi_linear": kimi | linear | {"q_lora_rank": None},
        "glm4_moe": glm,
        "glm4_moe_lite": deepseek | sparse,
        "glm4v_moe": multimodal(glm | heads | _sections(4, 2, 2), qwen_tower),
        "glm_moe_dsa": indexed,
        "glm5_next": multimodal(
            indexed | linear | limit | {"qk_rope_head_dim": 0}, qwen_tower | {"projection_intermediate_size": 32}
        ),
        "minimax_m2": mixtral | heads,
        "minimax_m3_vl": multimodal(
            granite | heads | limit | {"rotary_dim": 16}, tower | {"hidden_size": 48}, projector_hidden_size=32
        ),
        "gpt_oss": mixtral | heads | limit,
        "llama4": multimodal(
            mixtral | heads | {"intermediate_size_mlp": 2 * inner},
            tower | dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 32),
        ),
        "llama4_text": mixtral | heads | {"intermediate_size_mlp": 2 * inner},
        "granitemoe": mixtral,
        "granitemoeshared": granite,
        "granitemoehybrid": granite | hybrid | {"mamba_n_heads": 4, "mamba_d_head": hidden // 2, "mamba_d_state": 8},
        "olmoe": olmoe,
        "flex_olmo": olmoe,
        "phimoe": mixtral | {"router_jitter_noise": 0.2},
        "ernie4_5_moe": base | widths | {"moe_num_experts": experts, "moe_layer_start_index": 0},
        "hunyuan_v1_moe": keyless
        | heads
        | {"intermediate_size": inner, "num_experts": experts, "moe_topk": alternating(top_k, top_k + 1)},
        "hy_v3": qwen | heads | sparse,
        "hy_v4": indexed | limit,
        "jamba": olmoe
        | {"expert_layer_period": 1, "expert_layer_offset": 0, "attn_layer_period": 2, "attn_layer_offset": 1}
        | {"use_mamba_kernels": False, "mamba_dt_rank": 8},
        "dbrx": TOKENS
        | {
            "d_model": hidden,
            "n_heads": 2,
            "n_layers": layers,
            "attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 1e4},
        }
        | {"ffn_config": {"ffn_hidden_size": inner, "moe_num_experts": experts, "moe_top_k": top_k}},
        "nemotron_h": sizes
        | widths
        | heads
        | groups
        | {"layers_block_type": ["moe"] * layers + ["full_attention"], "num_experts_per_tok": top_k}
        | {"n_routed_experts": experts, "moe_shared_expert_intermediate_size": 2 * inner},
        "gemma4": {
            "text_config": keyless
            | widths
            | heads
            | {"enable_moe_block": True, "num_experts": experts, "top_k_experts": top_k, "global_head_dim": 32}
            | {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 0}
        },
        "step3p7": multimodal(step, tower | {"image_size": 56, "mlp_ratio": 1.0}),
        "mistral_large4": multimodal(indexed, tower | {"head_dim": 16}),
        "longcat_flash": sizes
        | latent
        | {"num_layers": layers, "head_dim": 16, "ffn_hidden_size": 2 * inner, "expert_ffn_hidden_size": inner}
        | {"n_routed_experts": experts, "zero_expert_num": experts // 2, "moe_topk": top_k},
        "lfm2_moe": qwen | {"num_dense_layers": 0, "layer_types": alternating("conv", "full_attention")},
        "inkling_mm_model": multimodal(
            base
            | widths
            | heads
            | {"n_routed_experts": experts, "swa_num_attention_heads": 2, "swa_num_key_value_heads": 2}
            | {"swa_head_dim": 32},
            {"text_hidden_size": hidden, "hidden_size": 32, "n_layers": 3, "patch_size": 2},
            audio_config={"text_hidden_size": hidden, "n_mel_bins": 4, "mel_vocab_size": 4},
        ),
        "afmoe": qwen | heads | {"num_dense_layers": 0, "route_scale": 2.0},
        "bailing_hybrid": kimi
        | heads
        | dict(zip(("expert_swiglu_limit_list", "share_expert_swiglu_limit_list"), step_limits, strict=True)),
        "cohere2_moe": olmoe | heads | {"num_shared_experts": 1, "expert_selection_fn": "sigmoid"},
        "dots1": glm,
        "exaone_moe": qwen | groups | sparse,
        "mimo_v2_flash": glm | sparse | {"head_dim": 48, "v_head_dim": 32, "num_key_value_heads": 1},
        "solar_open": glm | heads,
    }


def _tiny_settings(model_type, *sizes):
    """A type's settings from the table above, where it may be a part of another, or else its default config, shrunk."""
    written = _settings(*sizes)
    whole, _, part = model_type.rpartition("_")
    if model_type in written:
        return written[model_type]
    if f"{part}_config" in written.get(whole, {}):
        return written[whole][f"{part}_config"]
    settings = shrunk(default_config(model_type), tiny_sizes(*sizes) | TOKENS | {"unpadded_vocab_size": VOCABULARY})
    for path, value in _exceptions(*sizes).get(model_type.removesuffix("_text"), {}).items():
        inner, _, key = path.rpartition(".")
        settings.get(inner or "text_config", settings)[key] = value
    return settings


def _exceptions(hidden, inner, experts, top_k, layers):
    """What shrinking cannot guess. A key with no dot is the language model's."""

    nemotron = {"layers_block_type": ["moe"] * layers + ["full_attention"]}
    return {
        "axk2": {"n_group": None, "topk_group": None},
        "dots3_note": {"layer_types": ["indexed_attention"] * layers},
        "doge": {"is_moe": True, "num_experts": 16},
        "ernie4_5_vl_moe": {"moe_intermediate_size": [inner, 32], **_sections(6, 6, 4)},
        "hy_v4_vl": _sections(4, 2, 2),
        "inkling2_loop": {"loop_layer_index_start": 1, "loop_layer_index_end": 2},
        "kolibri1_1": {"index_layers": [1], "kv_source_layers": list(range(layers))},
        "muse_spark": {"audio_config.hidden_sizes": [8] * 4, "audio_config.num_hidden_layers": 4},
        "nemo_speechlm": nemotron | {"word_timestamp_config.blank_token_id": 257},
        "nemotron_h_omni": nemotron | {"vision_config.video_temporal_patch_size": 2},
        "zaya": {"num_experts_per_tok": 1},
    }


WITHOUT_FORWARD = ["qwen3_omni_moe"]
MODEL_TYPES = [name for name in _settings(64, 96, 8, 2, 2) if name not in WITHOUT_FORWARD]


def tiny_model(
    model_type,
    folder,
    hidden=64,
    intermediate=96,
    experts=8,
    top_k=2,
    layers=2,
    dtype=torch.bfloat16,
    tokenizer=False,
    seed=0,
    uneven_norms=False,
    **overrides,
):
    """Saves the model as the Hub stores its family, and returns it. `overrides` go into its text config.

    For 128-wide groups, use hidden=128 and intermediate=256, or hidden=384 and intermediate=128.
    """
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    settings = _tiny_settings(model_type, hidden, intermediate, experts, top_k, layers)
    settings.get("text_config", settings).update(overrides)
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model_class = getattr(transformers, LANGUAGE_MODELS[model_type])
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = model_class._from_config(config, dtype=dtype, experts_implementation="eager").eval()
        _randomize(model, hidden, experts, uneven_norms)
    _allow_for_old_transformers(model)
    model.save_pretrained(folder, save_original_format=model_type not in SAVED_AS_IN_MEMORY)
    if model_type in (*HUB_NAMES, *SAVED_TRANSPOSED):
        _as_released(f"{folder}/model.safetensors", model_type)
    if tokenizer:
        save_tokenizer(folder)
    return model


def _allow_for_old_transformers(model):
    """5.17 fixes gpt-oss's limit at 7, and gives LongCat's identity experts weights that no release has."""
    for experts in (module for name, module in model.named_modules() if name.endswith(".experts")):
        if type(experts).__name__ == "GptOssExperts":
            experts.limit = model.config.swiglu_limit
        if getattr(experts, "zero_expert_num", 0) and len(experts.gate_up_proj) != len(experts.down_proj):
            pytest.skip("this transformers saves weights for identity experts")


def _as_released(file, model_type):
    tensors = {}
    for name, tensor in load_file(file).items():
        for pattern, replacement in HUB_NAMES.get(model_type, {}).items():
            name = re.sub(pattern, replacement, name)
        transposed = model_type in SAVED_TRANSPOSED and ".experts." in name
        tensors[name] = (tensor.mT if transposed else tensor).clone(memory_format=torch.contiguous_format)
    save_file(tensors, file, {"format": "pt"})


@torch.no_grad()
def _randomize(model, hidden, experts, uneven_norms):
    """Products of unit size, and no bias or scale left at a value that would hide its being ignored."""
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape)
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), experts).argsort()[:, : tensor.shape[1]])
        elif not tensor.is_floating_point():
            continue
        elif "correction_bias" in name or name.endswith("expert_bias"):
            tensor.copy_(0.1 * noise)
        elif name.endswith("bias"):
            tensor.copy_(0.3 * noise)
        elif tensor.dim() > 1:
            tensor.copy_(noise * hidden**-0.5)
        elif name.endswith(("scale", "layernorm_2.weight")):
            tensor.copy_(1 + 0.2 * noise)
        elif uneven_norms and name.endswith(".weight"):
            tensor.add_(0.2 * noise)


def save_tokenizer(folder):
    """One token for each byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    bytewise = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    bytewise.pre_tokenizer, bytewise.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=bytewise, bos_token="<s>", eos_token="</s>")
    wrapped.chat_template = "{% for m in messages %}{{ m['role'] }}: {{ m['content'] }}\n{% endfor %}"
    wrapped.save_pretrained(folder)
