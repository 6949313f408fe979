"""Checkpoints as their publishers store them, built here from the formats' definitions and not by moeq's codecs."""

import torch

from tests.support.interop import block_fp8, spread
from tests.support.tiny import save_checkpoint, tiny_tensors

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def publish(folder, expert, other, quantization, shards=3, rename=lambda name: name, keys=(), **sizes):
    """`expert` and `other` take a weight, and give its tensors by suffix and their value. Returns all the values."""
    torch.manual_seed(0)
    tensors, config = tiny_tensors(**{"layers": 1, "experts": 2} | sizes)
    values = {}
    for module in [name.removesuffix(".weight") for name in tensors if name.endswith("_proj.weight")]:
        if store := expert if ".experts." in module else other:
            stored, values[rename(module)] = store(tensors.pop(f"{module}.weight"))
            tensors |= {f"{module}.{suffix}": tensor.contiguous() for suffix, tensor in stored.items()}
    config |= dict(keys) | ({"quantization_config": quantization} if quantization else {})
    save_checkpoint(folder, {rename(name): tensor for name, tensor in tensors.items()}, config, shards)
    return values


def blocks(suffix="weight_scale_inv", dtype=torch.float32, powers_of_two=False):
    def store(weight):
        codes, scales = block_fp8(weight, powers_of_two)
        return {"weight": codes, suffix: scales.to(dtype)}, codes.float() * spread(scales.to(dtype), weight.shape)

    return store


def int4(weight, group):
    """Random codes and their scales, and the value of both."""
    codes, scales = torch.randint(-8, 8, weight.shape), torch.rand(len(weight), weight.shape[1] // group).bfloat16()
    return codes, scales, codes * spread(scales, weight.shape, (1, group))


def nibbles(low, high):
    return (low & 15 | (high & 15) << 4).to(torch.uint8).view(torch.int8)


def kimi_config(**changes):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "symmetric": True} | changes
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": None}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}


def kimi(weight):
    codes, scales, value = int4(weight, 32)
    words = ((codes + 8).reshape(len(codes), -1, 8) << 4 * torch.arange(8)).sum(-1).to(torch.int32)
    shape = torch.tensor(weight.shape, dtype=torch.int32)
    return {"weight_packed": words, "weight_scale": scales, "weight_shape": shape}, value


def fp4(weight):
    """Random codes in pairs, their power-of-two scales, and the value of both."""
    codes = torch.randint(0, 16, weight.shape)
    scales = 2.0 ** torch.randint(-9, -4, (len(weight), weight.shape[1] // 32))
    value = FP4[codes] * spread(scales, weight.shape, (1, 32))
    return nibbles(codes[:, ::2], codes[:, 1::2]), scales.to(torch.float8_e8m0fnu), value


def deepseek_v4(folder):
    def store(weight):
        codes, scales, value = fp4(weight)
        return {"weight": codes, "scale": scales}, value

    def rename(name):
        short = name.replace("gate_proj", "w1").replace("up_proj", "w3").replace("down_proj", "w2")
        return short.removeprefix("model.").replace(".mlp.", ".ffn.")

    attention, config = blocks("scale", torch.float8_e8m0fnu, True), BLOCK_FP8 | {"scale_fmt": "ue8m0"}
    return publish(folder, store, attention, config, rename=rename, keys={"model_type": "deepseek_v4"})


def fp8(shape, block, dtype=torch.float8_e4m3fn):
    """Random codes, with the type's largest among them, their scales for blocks of this size, and the value of both."""
    largest = torch.finfo(dtype).max
    codes = (torch.randn(shape) * largest / 2).clamp(-largest, largest).to(dtype)
    scales = 2.0 ** torch.randint(-14, -9, (-(-shape[0] // block[0]), -(-shape[1] // block[1])))
    return codes, scales, codes.float() * spread(scales, shape, block)


def nvfp4(weight):
    codes, scales = torch.randint(0, 16, weight.shape), torch.randint(1, 9, (len(weight), weight.shape[1] // 16))
    stored = {"weight": nibbles(codes[:, ::2], codes[:, 1::2]).view(torch.uint8)}
    stored |= {"weight_scale": scales.to(torch.float8_e4m3fn), "weight_scale_2": torch.tensor(1 / 512)}
    return stored, FP4[codes] * spread(scales, weight.shape, (1, 16)) / 512


def fp8_in(block, suffix="weight_scale", dtype=torch.float8_e4m3fn, scale_dtype=torch.float32):
    """A `store` for `publish`. A size of None in `block` is the whole axis."""

    def store(weight):
        sizes = [size or whole for size, whole in zip(block, weight.shape, strict=True)]
        codes, scales, value = fp8(weight.shape, sizes, dtype)
        return {"weight": codes, suffix: scales.to(scale_dtype)}, value

    return store


def mxfp4(weight):
    codes, scales, value = fp4(weight)
    return {"weight": codes.view(torch.uint8), "weight_scale": scales.view(torch.uint8)}, value


def plain(dtype):
    return lambda weight: ({"weight": weight.to(dtype)}, weight.to(dtype).float())
