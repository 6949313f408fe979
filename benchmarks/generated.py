"""Checkpoints with the shapes of real models, and random weights."""

import json
from pathlib import Path

import numpy as np

from moeq.checkpoint.header import build_header
from moeq.formats.dtypes import TensorType

Tensors = dict[str, TensorType]

POOL_VALUES = 1 << 22
QWEN3 = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts_per_tok": 8,
    "dtype": "bfloat16",
}
DEEPSEEK_V3 = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "vocab_size": 129280,
    "hidden_size": 7168,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "dtype": "bfloat16",
}


def _bf16(*shape: int) -> TensorType:
    return TensorType("BF16", shape)


def _write(folder: Path, config: dict, shards: list[Tensors], sparse: bool = False) -> Path:
    folder.mkdir(parents=True)
    generator, weight_map = np.random.default_rng(0), {}
    pool = ((0.02 * generator.standard_normal(POOL_VALUES, np.float32)).view(np.uint32) >> 16).astype(np.uint16)
    for number, tensors in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        weight_map |= dict.fromkeys(tensors, name)
        with (folder / name).open("wb") as file:
            size = file.write(build_header(tensors)[0]) + sum(tensor.nbytes for tensor in tensors.values())
            while not sparse and file.tell() < size:
                file.write(pool[generator.integers(POOL_VALUES // 2) :].data)
            file.truncate(size)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return folder


def qwen3(folder: Path, layers: int, experts: int = 128, vocabulary: int = 151936, fused: bool = False) -> Path:
    """Qwen3-30B-A3B with fewer layers: 1.24 GB, and 1.25 GB for each layer. `fused` stacks a layer's experts."""
    hidden, intermediate = QWEN3["hidden_size"], QWEN3["moe_intermediate_size"]
    shards = [{f"{name}.weight": _bf16(vocabulary, hidden) for name in ("model.embed_tokens", "lm_head")}]
    for layer in range(layers):
        tensors = {f"self_attn.{name}_proj.weight": _bf16(512, hidden) for name in "kv"}
        tensors |= {"self_attn.q_proj.weight": _bf16(4096, hidden), "self_attn.o_proj.weight": _bf16(hidden, 4096)}
        tensors["mlp.gate.weight"] = _bf16(experts, hidden)
        if fused:
            tensors["mlp.experts.gate_up_proj"] = _bf16(experts, 2 * intermediate, hidden)
            tensors["mlp.experts.down_proj"] = _bf16(experts, hidden, intermediate)
        for expert in range(0 if fused else experts):
            for name, shape in _projections(hidden, intermediate).items():
                tensors[f"mlp.experts.{expert}.{name}.weight"] = _bf16(*shape)
        shards.append({f"model.layers.{layer}.{name}": tensor for name, tensor in tensors.items()})
    return _write(folder, QWEN3 | {"num_hidden_layers": layers, "num_experts": experts}, shards)


def _projections(hidden: int, intermediate: int) -> dict[str, tuple[int, int]]:
    return {"gate_proj": (intermediate, hidden), "up_proj": (intermediate, hidden), "down_proj": (hidden, intermediate)}


def sparse_deepseek_v3(folder: Path) -> Path:
    """The 58 MoE layers of DeepSeek-V3's FP8 release, in files that hold only their headers."""
    shards = [{f"model.layers.{layer}.input_layernorm.weight": _bf16(7168) for layer in range(3)}]
    for layer in range(3, 61):
        prefix = f"model.layers.{layer}.mlp"
        tensors = {f"{prefix}.gate.weight": _bf16(256, 7168)}
        for module in ("shared_experts", *(f"experts.{expert}" for expert in range(256))):
            for name, (rows, columns) in _projections(7168, 2048).items():
                tensors[f"{prefix}.{module}.{name}.weight"] = TensorType("F8_E4M3", (rows, columns))
                tensors[f"{prefix}.{module}.{name}.weight_scale_inv"] = TensorType("F32", (rows // 128, columns // 128))
        shards.append(tensors)
    quantization = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    config = {"model_type": "deepseek_v3", "num_hidden_layers": 61, "n_routed_experts": 256}
    return _write(folder, config | {"quantization_config": quantization}, shards, sparse=True)


def sparse_deepseek_v3_layer(folder: Path, config: dict = DEEPSEEK_V3) -> Path:
    """A whole DeepSeek-V3 in bf16 with one layer, which has experts, in a file that holds only its header."""
    hidden, experts, heads = config["hidden_size"], config["n_routed_experts"], config["num_attention_heads"]
    q_rank, kv_rank = config["q_lora_rank"], config["kv_lora_rank"]
    nope, rope, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    shapes = {
        "input_layernorm": (hidden,),
        "self_attn.q_a_proj": (q_rank, hidden),
        "self_attn.q_a_layernorm": (q_rank,),
        "self_attn.q_b_proj": (heads * (nope + rope), q_rank),
        "self_attn.kv_a_proj_with_mqa": (kv_rank + rope, hidden),
        "self_attn.kv_a_layernorm": (kv_rank,),
        "self_attn.kv_b_proj": (heads * (nope + value), kv_rank),
        "self_attn.o_proj": (hidden, heads * value),
        "post_attention_layernorm": (hidden,),
        "mlp.gate": (experts, hidden),
    }
    for module in ("shared_experts", *(f"experts.{expert}" for expert in range(experts))):
        for name, shape in _projections(hidden, config["moe_intermediate_size"]).items():
            shapes[f"mlp.{module}.{name}"] = shape
    tensors = {f"model.layers.0.{name}.weight": _bf16(*shape) for name, shape in shapes.items()}
    tensors["model.layers.0.mlp.gate.e_score_correction_bias"] = TensorType("F32", (experts,))
    tensors |= {f"{name}.weight": _bf16(config["vocab_size"], hidden) for name in ("model.embed_tokens", "lm_head")}
    tensors["model.norm.weight"] = _bf16(hidden)
    return _write(folder, config | {"num_hidden_layers": 1, "first_k_dense_replace": 0}, [tensors], sparse=True)
