"""Checkpoints with the configs and shapes of large releases, whose weights are a hole in a file."""

import json
import math
import os


def mlp(name, hidden, width, leaves=("gate_proj", "up_proj", "down_proj")):
    shapes = (width, hidden), (width, hidden), (hidden, width)
    return {f"{name}.{leaf}.weight": shape for leaf, shape in zip(leaves, shapes, strict=True)}


def grouped_attention(name, hidden, heads, kv_heads, head_dim):
    rows = {"q_proj": heads * head_dim, "k_proj": kv_heads * head_dim, "v_proj": kv_heads * head_dim}
    shapes = {f"{name}.{leaf}.weight": (size, hidden) for leaf, size in rows.items()}
    return shapes | {f"{name}.o_proj.weight": (hidden, heads * head_dim)}


def _start(model_type, layers, hidden, heads, kv_heads, vocabulary, positions, top_k):
    config = {"model_type": model_type, "num_hidden_layers": layers, "hidden_size": hidden, "vocab_size": vocabulary}
    config |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "max_position_embeddings": positions}
    shapes = {"model.embed_tokens.weight": (vocabulary, hidden), "lm_head.weight": (vocabulary, hidden)}
    shapes |= {f"model.layers.{index}.input_layernorm.weight": (hidden,) for index in range(layers)}
    return config | {"num_experts_per_tok": top_k}, shapes


def qwen3(layers=48, hidden=2048, heads=32, width=768, experts=128, vocabulary=151936):
    """Qwen3-30B-A3B, unless other sizes are given."""
    config, shapes = _start("qwen3_moe", layers, hidden, heads, 4, vocabulary, 40960, 8)
    for layer in (f"model.layers.{index}" for index in range(layers)):
        shapes |= grouped_attention(f"{layer}.self_attn", hidden, heads, 4, 128)
        shapes[f"{layer}.mlp.gate.weight"] = (experts, hidden)
        for expert in range(experts):
            shapes |= mlp(f"{layer}.mlp.experts.{expert}", hidden, width)
    return config | {"num_experts": experts}, shapes


def mixtral(layers=32):
    """Mixtral 8x7B."""
    config, shapes = _start("mixtral", layers, 4096, 32, 8, 32000, 32768, 2)
    for layer in (f"model.layers.{index}" for index in range(layers)):
        shapes |= grouped_attention(f"{layer}.self_attn", 4096, 32, 8, 128)
        shapes[f"{layer}.block_sparse_moe.gate.weight"] = (8, 4096)
        for expert in range(8):
            shapes |= mlp(f"{layer}.block_sparse_moe.experts.{expert}", 4096, 14336, ("w1", "w3", "w2"))
    return config | {"num_local_experts": 8}, shapes


def deepseek_v3(layers=61, experts=256):
    """DeepSeek-V3, with the layer for multi-token prediction that follows its others."""
    config, shapes = _start("deepseek_v3", layers, 7168, 128, 128, 129280, 163840, 8)
    attention = {"q_a_proj": (1536, 7168), "q_b_proj": (24576, 1536), "kv_a_proj_with_mqa": (576, 7168)}
    attention |= {"kv_b_proj": (32768, 512), "o_proj": (7168, 16384)}
    for index in range(layers + 1):
        layer = f"model.layers.{index}"
        shapes |= {f"{layer}.self_attn.{leaf}.weight": shape for leaf, shape in attention.items()}
        if index < 3:
            shapes |= mlp(f"{layer}.mlp", 7168, 18432)
            continue
        for expert in (*(f"experts.{number}" for number in range(experts)), "shared_experts"):
            shapes |= mlp(f"{layer}.mlp.{expert}", 7168, 2048)
        shapes[f"{layer}.mlp.gate.weight"] = (experts, 7168)
    shapes |= {f"{layer}.{name}.weight": (129280, 7168) for name in ("embed_tokens", "shared_head.head")}
    return config | {"n_routed_experts": experts}, shapes | {f"{layer}.eh_proj.weight": (7168, 14336)}


def gpt_oss(layers=36, experts=128):
    """gpt-oss-120b, in bf16."""
    config, shapes = _start("gpt_oss", layers, 2880, 64, 8, 201088, 131072, 4)
    stacked = {"gate_up_proj": (2880, 5760), "gate_up_proj_bias": (5760,)}
    stacked |= {"down_proj": (2880, 2880), "down_proj_bias": (2880,)}
    for layer in (f"model.layers.{index}" for index in range(layers)):
        shapes |= grouped_attention(f"{layer}.self_attn", 2880, 64, 8, 64)
        shapes |= {f"{layer}.mlp.router.weight": (experts, 2880), f"{layer}.mlp.router.bias": (experts,)}
        shapes |= {f"{layer}.mlp.experts.{leaf}": (experts, *shape) for leaf, shape in stacked.items()}
    windows = {"sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"] * (layers // 2)}
    return config | {"num_local_experts": experts} | windows, shapes


def write_headers(folder, config, shapes):
    """Writes a bf16 checkpoint whose one file is all a hole after its header, and returns its folder."""
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(folder / "model.safetensors", 8 + len(text) + end)
    return folder


def write_planned_headers(folder, plan):
    """Writes a plan's documents and headers, with holes for the weights, and returns the folder."""
    folder.mkdir()
    for name, data in plan.documents.items():
        (folder / name).write_bytes(data)
    for shard in plan.shards:
        (folder / shard.name).write_bytes(shard.header)
        os.truncate(folder / shard.name, shard.size)
    return folder
