"""Tiny models whose experts are stored without loss, so that the source in transformers is an independent decode."""

import re

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.models import tiny_model

HIDDEN = 128
ROUTED = re.compile(r"(\.experts\.|moe\.(input|output)_linear).*(?<!bias)$")
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
NEEDS = {
    "deepseek_v2": LATENT,
    "deepseek_v3": LATENT | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "glm4_moe_lite": LATENT | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "glm4_moe": {"head_dim": 128},
    "gpt_oss": {"swiglu_limit": 7.0},
    "llama4_text": {"top_k": 1},
    "minimax_m2": {"rotary_dim": 16, "scoring_func": "sigmoid", "use_routing_bias": True, "attn_type_list": [1]},
}
"""What vLLM asks of a model beyond what transformers does."""


def exact_model(model_type, folder, exponents=2, intermediate=256, also=None, **options):
    """Saves a model whose experts are -1, 0 or 1 times a power of two for each 32 x 32 tile, and returns it in float32.

    Integer schemes need `exponents=1`. `also` is a pattern of other tensors to make so.
    """
    tiny_model(model_type, folder, HIDDEN, intermediate, **NEEDS.get(model_type, {}) | options)
    tensors, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    for name, tensor in tensors.items():
        if ROUTED.search(name) or (also and re.search(also, name)):
            tiles = (*tensor.shape[:-2], tensor.shape[-2] // 32, tensor.shape[-1] // 32)
            steps = 2.0 ** -(3 + torch.randint(exponents, tiles, generator=generator))
            signs = torch.randint(-1, 2, tensor.shape, generator=generator)
            tensor.copy_(signs * steps.repeat_interleave(32, -2).repeat_interleave(32, -1))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    in_float32 = {"dtype": torch.float32, "experts_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **in_float32).requires_grad_(False)


def tokens(count=24):
    return torch.randn(count, HIDDEN, generator=torch.Generator().manual_seed(1))


def block_output(model, x, layer=0):
    """The output of transformers' MoE block."""
    decoder = model.model.layers[layer]
    name = next(name for name in ("mlp", "block_sparse_moe", "feed_forward") if hasattr(decoder, name))
    out = getattr(decoder, name)(x[None])
    return (out[0] if isinstance(out, tuple) else out).reshape(x.shape)


def worst_error(found, wanted):
    """The largest relative error of a token."""
    return float(((found.double() - wanted).norm(dim=-1) / wanted.double().norm(dim=-1)).max())
