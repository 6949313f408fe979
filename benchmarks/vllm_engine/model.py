"""A random model with Qwen3-30B-A3B's layers, its quantized checkpoints, and their float32 decode."""

import shutil

import torch
import transformers

import moeq
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.to_torch import load_experts
from moeq.formats.casts import dequantize

SIZES = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
HEADS = {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
TARGETS = {"mxfp4": "rocm", "fp8-block": "hopper"}
DOWN_GAIN = 4
"""With it the experts add about half as much to a token as its embedding holds, so that their errors show."""


@torch.no_grad()
def random_model(folder, layers, vocabulary=32000):
    """Save a bf16 model whose matmuls keep unit variance."""
    config = transformers.Qwen3MoeConfig(
        **SIZES, **HEADS, vocab_size=vocabulary, num_hidden_layers=layers, norm_topk_prob=True
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, weight in model.named_parameters():
        if "embed_tokens" in name:
            weight.normal_()
        elif weight.dim() > 1:
            weight.normal_(std=weight.shape[-1] ** -0.5 * (DOWN_GAIN if "down_proj" in name else 1))
    model.save_pretrained(folder, save_original_format=False)


def write_checkpoints(work, scheme):
    """Quantize `work`/source for the plug-in, convert that for vLLM, and return both, by what runs their experts."""
    folders = {"vllm": work / f"{scheme}-standard", "moeq": work / scheme}
    moeq.quantize(work / "source", folders["moeq"], scheme=scheme, target=TARGETS[scheme])
    moeq.convert(folders["moeq"], output=folders["vllm"], engine="vllm", target="hopper")
    return folders


@torch.no_grad()
def float32_decode(source, quantized):
    """Return transformers' float32 model of `source`, with the values that `quantized` gives its experts."""
    model = transformers.AutoModelForCausalLM.from_pretrained(source, experts_implementation="eager").cuda().float()
    checkpoint = Checkpoint.open(quantized)
    for layer in checkpoint.layers:
        stored, experts = load_experts(checkpoint, layer, device="cuda"), model.get_submodule(layer.name).experts
        experts.gate_up_proj.copy_(torch.cat([dequantize(stored.gate), dequantize(stored.up)], 1))
        experts.down_proj.copy_(dequantize(stored.down))
    return model.requires_grad_(False)


def with_wrong_scale(quantized, folder):
    """Copy a kernel-ready checkpoint, with the scales of one expert's down in the first layer 4 times too large."""
    checkpoint = Checkpoint.open(shutil.copytree(quantized, folder))
    layer = checkpoint.layers[0]
    name = f"{layer.name}.experts.w2_weight_scale"
    tensor = checkpoint.tensors[name]
    scales = checkpoint.read(name, 0, tensor.nbytes // layer.shape.count)
    wrong = 4 * scales.view("f4") if tensor.dtype == "F32" else scales + 2
    with (folder / tensor.file).open("r+b") as file:
        file.seek(tensor.start)
        file.write(wrong.tobytes())
    return folder
