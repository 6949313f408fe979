"""Tiny checkpoints, written by the safetensors library and not by moeq."""

import json

import torch
from safetensors.torch import load_file, save_file


def tiny_tensors(layers=2, experts=4, hidden=256, intermediate=128, dtype=torch.bfloat16, seed=0):
    """Enough of a Qwen3-MoE for everything but a whole-model pass."""
    generator = torch.Generator().manual_seed(seed)

    def random(*shape):
        return (torch.randn(shape, generator=generator) * shape[-1] ** -0.5).to(dtype)

    tensors = {"model.embed_tokens.weight": random(50, hidden), "model.norm.weight": random(hidden)}
    for layer in range(layers):
        prefix = f"model.layers.{layer}"
        tensors |= {f"{prefix}.self_attn.{name}_proj.weight": random(128, hidden) for name in "qkv"}
        tensors[f"{prefix}.self_attn.o_proj.weight"] = random(hidden, 128)
        tensors[f"{prefix}.mlp.gate.weight"] = random(experts, hidden)
        for expert in range(experts):
            tensors[f"{prefix}.mlp.experts.{expert}.gate_proj.weight"] = random(intermediate, hidden)
            tensors[f"{prefix}.mlp.experts.{expert}.up_proj.weight"] = random(intermediate, hidden)
            tensors[f"{prefix}.mlp.experts.{expert}.down_proj.weight"] = random(hidden, intermediate)
    config = {
        "model_type": "qwen3_moe",
        "num_hidden_layers": layers,
        "num_experts": experts,
        "num_experts_per_tok": min(2, experts),
        "norm_topk_prob": True,
        "hidden_size": hidden,
        "moe_intermediate_size": intermediate,
        "hidden_act": "silu",
    }
    return tensors, config


def save_checkpoint(folder, tensors, config, shards=1):
    """With several shards, tensors are dealt out in turn, so that a weight and its scale part company."""
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    if shards == 1:
        save_file(tensors, folder / "model.safetensors")
        return folder
    weight_map = {name: f"model-{i % shards + 1:05}-of-{shards:05}.safetensors" for i, name in enumerate(tensors)}
    for file in set(weight_map.values()):
        save_file({name: tensors[name] for name in tensors if weight_map[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return folder


def tiny_checkpoint(folder, shards=1, **sizes):
    return save_checkpoint(folder, *tiny_tensors(**sizes), shards)


def load_all(folder):
    return {name: tensor for file in sorted(folder.glob("*.safetensors")) for name, tensor in load_file(file).items()}


def file_bytes(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
