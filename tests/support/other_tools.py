"""Checkpoints as other tools make them: transformed here by hand, and packed by compressed-tensors' own code."""

import json
import shutil

import torch
from safetensors.torch import save_file

from tests.support.models import tiny_model
from tests.support.tiny import load_all

LAYERS, EXPERTS, HIDDEN = 2, 4, 128
EXPERT = "model.layers.1.mlp.experts.2"


def save_source(folder):
    """A Qwen2-MoE, which has biases and a shared expert. Its norms have gains, as a trained model's do."""
    tiny_model("qwen2_moe", folder, hidden=HIDDEN, intermediate=128, experts=EXPERTS, layers=LAYERS, tokenizer=True)
    tensors, generator = load_all(folder), torch.Generator().manual_seed(0)
    for name in tensors:
        if name.endswith("norm.weight"):
            tensors[name] = (0.5 + torch.rand(HIDDEN, generator=generator)).bfloat16()
    save_file(tensors, folder / "model.safetensors")
    return folder


def _named(tensors, prefix, *endings):
    return [name for name in tensors if name.startswith(prefix) and name.endswith(endings)]


def _readers(tensors):
    """Each norm, with the matrices that read it."""
    for layer in (f"model.layers.{index}." for index in range(LAYERS)):
        yield (
            f"{layer}input_layernorm.weight",
            _named(tensors, layer, "q_proj.weight", "k_proj.weight", "v_proj.weight"),
        )
        mlp = _named(tensors, layer, "gate.weight", "gate_proj.weight", "up_proj.weight")
        yield f"{layer}post_attention_layernorm.weight", mlp


def _scales(count):
    return 2 ** (2 * torch.rand(count) - 1)


def unchanged(tensors):
    pass


def move_scales(tensors):
    """From up to down, as AWQ does, and sort the channels too."""
    for up in _named(tensors, "", "up_proj.weight"):
        if ".experts." in up:
            gate, down = up.replace("up_proj", "gate_proj"), up.replace("up_proj", "down_proj")
            scales = _scales(len(tensors[up]))
            order = scales.argsort() if ".experts.0." in up else slice(None)
            tensors[gate] = tensors[gate][order]
            tensors[up] = (tensors[up] / scales[:, None])[order]
            tensors[down] = (tensors[down] * scales)[:, order]


def smooth(tensors):
    """From each norm into what reads it, as SmoothQuant does, and from up to down."""
    move_scales(tensors)
    for norm, readers in _readers(tensors):
        scales = _scales(HIDDEN)
        tensors[norm] /= scales
        for name in readers:
            tensors[name] *= scales


def rotate(tensors):
    """Fold the norms away, and rotate the residual stream and each head's values, as QuaRot does."""
    rotation = torch.linalg.qr(torch.randn(HIDDEN, HIDDEN)).Q
    of_heads = torch.block_diag(*[torch.linalg.qr(torch.randn(HIDDEN // 2, HIDDEN // 2)).Q] * 2)
    for norm, readers in [*_readers(tensors), ("model.norm.weight", ["lm_head.weight"])]:
        for name in readers:
            tensors[name] = (tensors[name] * tensors[norm]) @ rotation
        tensors[norm] = torch.ones(HIDDEN)
    tensors["model.embed_tokens.weight"] @= rotation
    for name in _named(tensors, "", "o_proj.weight", "down_proj.weight"):
        tensors[name] = rotation.T @ tensors[name]
    for name in _named(tensors, "", "v_proj.weight", "v_proj.bias"):
        tensors[name] = of_heads.T @ tensors[name]
    for name in _named(tensors, "", "o_proj.weight"):
        tensors[name] = tensors[name] @ of_heads


def transformed(source, transform):
    """The source's tensors in float32, after a transform."""
    tensors = {name: tensor.float() for name, tensor in load_all(source).items()}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        transform(tensors)
    return tensors


def save_beside(source, folder, tensors, **config):
    """A checkpoint with the source's side files."""
    shutil.copytree(source, folder)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | config))
    return folder


def pack(source, folder, transform=unchanged, symmetric=True, attention=False, dtype=torch.bfloat16):
    """Int4 in groups of 32, for the experts or for every projection."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig
    from compressed_tensors.quantization.utils import calculate_qparams

    weights = {"num_bits": 4, "type": "int", "symmetric": symmetric, "strategy": "group", "group_size": 32}
    group = {"targets": ["Linear"], "weights": weights, "format": "pack-quantized"}
    ignore = [
        "lm_head",
        "model.embed_tokens",
        "re:.*gate$",
        *([] if attention else ["re:.*self_attn.*", "re:.*shared_expert.*"]),
    ]
    declared = {"config_groups": {"group_0": group}, "format": "pack-quantized", "ignore": ignore}
    config = QuantizationConfig.model_validate(declared | {"quantization_status": "compressed"})
    scheme = config.config_groups["group_0"]
    tensors = {name: tensor.to(dtype) for name, tensor in transformed(source, transform).items()}
    for name in _named(tensors, "", "_proj.weight"):
        if attention or ".experts." in name:
            weight = tensors.pop(name)
            blocks = weight.unflatten(1, (-1, 32))
            scale, zero = calculate_qparams(blocks.amin(2), blocks.amax(2), scheme.weights)
            state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
            packed = BaseCompressor.get_value_from_registry("pack-quantized").compress(state, scheme)
            tensors |= {f"{name.removesuffix('weight')}{key}": tensor for key, tensor in packed.items()}
    return save_beside(source, folder, tensors, quantization_config=config.model_dump(mode="json"))


def damaged(folder, copy, fault):
    """A copy of a checkpoint, after `fault` has changed its tensors."""
    tensors = {name: tensor.clone() for name, tensor in load_all(folder).items()}
    fault(tensors)
    return save_beside(folder, copy, tensors)
