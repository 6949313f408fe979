"""Tiny models of every family, built and saved by transformers and not by moeq."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCABULARY = 258


def _settings(hidden, inner, experts, top_k, layers):
    """Each model type's config, for the sizes asked for."""
    base = {"vocab_size": VOCABULARY, "hidden_size": hidden, "num_hidden_layers": layers}
    base |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": top_k}
    base |= {"bos_token_id": 256, "eos_token_id": 257, "pad_token_id": None}
    mixtral = base | {"intermediate_size": inner, "num_local_experts": experts}
    qwen = base | {"intermediate_size": 2 * inner, "moe_intermediate_size": inner, "num_experts": experts}
    latent_attention = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16}
    deepseek = base | {"intermediate_size": 2 * inner, "moe_intermediate_size": inner, "n_routed_experts": experts}
    deepseek |= {"n_group": 2, "topk_group": 1, "routed_scaling_factor": 2.5, "first_k_dense_replace": 0}
    deepseek |= latent_attention | {"v_head_dim": 16, "n_shared_experts": 1}
    return {
        "granitemoe": mixtral,
        "mixtral": mixtral,
        "qwen2_moe": qwen | {"shared_expert_intermediate_size": 2 * inner},
        "qwen3_moe": qwen | {"norm_topk_prob": True},
        "olmoe": base | {"intermediate_size": inner, "num_experts": experts},
        "deepseek_v3": deepseek,
    }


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
    **overrides,
):
    """Saves the model as the Hub stores its family, and returns it. `overrides` go into the config.

    For 128-wide groups, use hidden=128 and intermediate=256, or hidden=384 and intermediate=128.
    """
    settings = _settings(hidden, intermediate, experts, top_k, layers)[model_type] | overrides
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, experts_implementation="eager").eval()
    _randomize(model, hidden, seed)
    model.save_pretrained(folder)
    if tokenizer:
        save_tokenizer(folder)
    return model


@torch.no_grad()
def _randomize(model, hidden, seed):
    """Products of unit size, and no bias or scale left at a value that would hide its being ignored."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if "correction_bias" in name or name.endswith("expert_bias"):
            tensor.copy_(0.1 * noise)
        elif name.endswith("bias"):
            tensor.copy_(0.3 * noise)
        elif tensor.dim() > 1:
            tensor.copy_(noise * hidden**-0.5)


def save_tokenizer(folder):
    """One token for each byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    bytewise = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    bytewise.pre_tokenizer, bytewise.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=bytewise, bos_token="<s>", eos_token="</s>")
    wrapped.chat_template = "{% for m in messages %}{{ m['role'] }}: {{ m['content'] }}\n{% endfor %}"
    wrapped.save_pretrained(folder)
