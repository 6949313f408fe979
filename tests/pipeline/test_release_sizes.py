"""At the real models' shapes, block FP8 with `--dense` is as small as a checkpoint with all its linears in FP8."""

import json
import math
import os

import pytest

from moeq.checkpoint.reader import Checkpoint
from moeq.pipeline.job import make_job
from moeq.pipeline.plan import make_plan
from moeq.pipeline.recipe import load_recipe


def mlp(name, hidden, width):
    return {
        f"{name}.gate_proj": (width, hidden),
        f"{name}.up_proj": (width, hidden),
        f"{name}.down_proj": (hidden, width),
    }


def qwen3_30b_a3b():
    """Its config, the shapes of its linears, and those of the embedding, head, routers and norms."""
    config = {"model_type": "qwen3_moe", "num_hidden_layers": 48, "num_experts": 128, "num_experts_per_tok": 8}
    linears, rest = {}, {"model.embed_tokens": (151936, 2048), "lm_head": (151936, 2048), "model.norm": (2048,)}
    attention = {"q_proj": (4096, 2048), "k_proj": (512, 2048), "v_proj": (512, 2048), "o_proj": (2048, 4096)}
    for layer in (f"model.layers.{index}" for index in range(48)):
        linears |= {f"{layer}.self_attn.{name}": shape for name, shape in attention.items()}
        for expert in range(128):
            linears |= mlp(f"{layer}.mlp.experts.{expert}", 2048, 768)
        rest |= {f"{layer}.mlp.gate": (128, 2048), f"{layer}.input_layernorm": (2048,)}
    return config, linears, rest


def deepseek_v3():
    """The same, with the layer for multi-token prediction that follows its 61."""
    config = {"model_type": "deepseek_v3", "num_hidden_layers": 61, "n_routed_experts": 256, "num_experts_per_tok": 8}
    linears, rest = {}, {"model.embed_tokens": (129280, 7168), "lm_head": (129280, 7168), "model.norm": (7168,)}
    attention = {"q_a_proj": (1536, 7168), "q_b_proj": (24576, 1536), "kv_a_proj_with_mqa": (576, 7168)}
    attention |= {"kv_b_proj": (32768, 512), "o_proj": (7168, 16384)}
    for index in range(62):
        layer = f"model.layers.{index}"
        linears |= {f"{layer}.self_attn.{name}": shape for name, shape in attention.items()}
        rest[f"{layer}.input_layernorm"] = (7168,)
        if index < 3:
            linears |= mlp(f"{layer}.mlp", 7168, 18432)
            continue
        for expert in (*(f"experts.{number}" for number in range(256)), "shared_experts"):
            linears |= mlp(f"{layer}.mlp.{expert}", 7168, 2048)
        rest[f"{layer}.mlp.gate"] = (256, 7168)
    rest |= {f"model.layers.61.{name}": (129280, 7168) for name in ("embed_tokens", "shared_head.head")}
    return config, linears, rest | {"model.layers.61.eh_proj": (7168, 14336)}


def headers_only(folder, config, shapes):
    """A bf16 checkpoint whose one file is all a hole after its header."""
    header, end = {}, 0
    for module, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[f"{module}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(folder / "model.safetensors", 8 + len(text) + end)
    return Checkpoint.open(folder, weights=False)


def planned_bytes(source, **flags):
    return sum(shard.size for shard in make_plan(make_job(source, load_recipe(**flags))).shards)


@pytest.mark.parametrize(("model", "billions"), [(qwen3_30b_a3b, 30.5), (deepseek_v3, 684.5)])
def test_block_fp8_is_within_two_percent_of_all_linears_in_fp8(tmp_path, model, billions):
    config, linears, rest = model()
    assert round(sum(map(math.prod, (linears | rest).values())) / 1e9, 1) == billions
    codes = sum(map(math.prod, linears.values()))
    scales = sum(4 * math.ceil(rows / 128) * math.ceil(columns / 128) for rows, columns in linears.values())
    expected = codes + scales + 2 * sum(map(math.prod, rest.values()))

    source = headers_only(tmp_path, config, linears | rest)
    assert 1 <= planned_bytes(source, name="block-fp8") / expected < 1.02
    assert planned_bytes(source, scheme="fp8-block") / expected > 1.02
