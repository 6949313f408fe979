"""Checkpoints with a quantized KV cache, declared and named by hand as each vendor's exporter does it."""

import json

import torch
from safetensors.torch import save_file

from tests.support.interop import write
from tests.support.tiny import load_all

FP8_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True, "dynamic": False}
QUARK_OUTPUTS = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False}
SIDE_FILE = "hf_quant_config.json"
SUFFIXES = {
    "compressed-tensors": {"k": "k_scale", "v": "v_scale", "q": "q_scale"},
    "fp8": {"k": "k_scale", "v": "v_scale", "q": "q_scale", "prob": "prob_output_scale"},
    "modelopt": {"k": "k_proj.k_scale", "v": "v_proj.v_scale"},
    "quark": {name: f"{name}_proj.output_scale" for name in "kvq"} | {"prob": "prob_output_scale"},
    "moeq": {name: f"{name}_scale" for name in ("k", "v", "q", "prob")},
}


def flags_for(format):
    return {"target": "hopper"} if format == "moeq" else {"format": format}


def scale_of(layer, operand):
    """Each scale differs from every other, and is exact in bf16."""
    return (1 + ["k", "v", "q", "prob"].index(operand) + 4 * layer) / 64


def scales_in(format, operands="kv", layers=2):
    """The tensors that a format should hold, in its shape."""
    shape = (1,) if format == "compressed-tensors" else ()
    return {
        f"model.layers.{layer}.self_attn.{SUFFIXES[format][operand]}": torch.full(shape, scale_of(layer, operand))
        for layer in range(layers)
        for operand in operands
    }


def update(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def declare(folder, **keys):
    update(folder / "config.json", lambda config: config["quantization_config"].update(keys))


def add_tensors(folder, tensors):
    save_file(load_all(folder) | tensors, folder / "model.safetensors")


def published(source, folder, format="compressed-tensors", scheme="fp8-block", tensors=None, static=False, **keys):
    """`keys` go into the config in place of the format's usual declaration, and `tensors` in place of its scales."""
    write(source, folder, scheme, static, format=format)
    (folder / "moeq.json").unlink()
    add_tensors(folder, scales_in(format) if tensors is None else tensors)
    if keys:
        declare(folder, **keys)
    elif format == "compressed-tensors":
        declare(folder, kv_cache_scheme=FP8_CACHE)
    elif format == "modelopt":
        declare_modelopt(folder, "FP8", {"dynamic": False, "num_bits": 8, "type": "float"})
    elif format == "quark":
        declare_quark(folder, ["*k_proj", "*v_proj"])
    return folder


def declare_modelopt(folder, algorithm, scheme):
    declare(folder, kv_cache_scheme=scheme)
    update(folder / SIDE_FILE, lambda side: side["quantization"].update(kv_cache_quant_algo=algorithm))


def declare_quark(folder, group):
    def change(document):
        config = document["quantization_config"]
        entry = config["global_quant_config"] | {"output_tensors": QUARK_OUTPUTS}
        config["layer_quant_config"] |= dict.fromkeys(group, entry)
        config["export"]["kv_cache_group"] = group

    update(folder / "config.json", change)
