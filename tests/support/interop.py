"""Checkpoints for other readers to read, and what moeq itself reads from them."""

import json
import re

import pytest
import torch
from safetensors.torch import save_file

import moeq
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.to_torch import load_experts, load_tensor
from moeq.engines import ENGINES
from moeq.formats.casts import dequantize
from moeq.formats.schemes import SCHEMES
from tests.support.tiny import load_all

INPUT_RANGE = {"gate": 7.0, "up": 7.0, "down": 14.0}
"""Above what tiny models reach on inputs of unit variance."""
COMPARED_ON = {"vllm": "hopper", "transformers": "cpu"}


def write(source, output, scheme, static=False, group_size=None, **flags):
    """Static scales are set here and not calibrated, as llm-compressor would store them, which is much quicker."""
    if not (static or SCHEMES[scheme].static):
        moeq.quantize(source, scheme=scheme, output=output, group_size=group_size, **flags)
        return output
    dynamic = output.with_name(f"{output.name}-dynamic")
    twin = "nvfp4-a16" if scheme == "nvfp4" else scheme
    moeq.quantize(source, scheme=twin, output=dynamic, group_size=group_size, format="compressed-tensors")
    _make_static(dynamic, SCHEMES[scheme].activations)
    moeq.convert(dynamic, output=output, **flags)
    return output


def _make_static(folder, spec):
    tensors = load_all(folder)
    for name, projection in _expert_modules(Checkpoint.open(folder)):
        scale = 2.0 ** torch.tensor([INPUT_RANGE[projection] / spec.element.max]).log2().ceil()
        tensors |= (
            {f"{name}.input_global_scale": 256 / scale} if spec.has_global_scale else {f"{name}.input_scale": scale}
        )
    save_file(tensors, folder / "model.safetensors")
    (folder / "moeq.json").unlink()
    config = json.loads((folder / "config.json").read_text())
    for group in config["quantization_config"]["config_groups"].values():
        per_tensor = {"num_bits": 8, "type": "int" if spec.element.is_integer else "float", "strategy": "tensor"}
        group["input_activations"] = group["weights"] | {"dynamic": "local"} if spec.has_global_scale else per_tensor
    (folder / "config.json").write_text(json.dumps(config))


def _expert_modules(checkpoint):
    for layer in checkpoint.layers:
        for weight_name in layer.codec.naming.per_expert.weight_names:
            for index in range(layer.shape.count):
                yield weight_name.module(layer.name, index), weight_name.projections[0]


def our_weights(folder):
    """Every expert's matrix and every other quantized module, as float32, by the name that it has on its own."""
    checkpoint = Checkpoint.open(folder)
    weights = {module: load_tensor(checkpoint, f"{module}.weight") for module in checkpoint.linears}
    for layer in checkpoint.layers:
        experts = load_experts(checkpoint, layer).projections
        for weight_name in layer.codec.naming.per_expert.weight_names:
            stack = dequantize(experts[weight_name.projections[0]])
            weights |= {weight_name.module(layer.name, index): matrix for index, matrix in enumerate(stack)}
    return weights


def tensors_of(tensors, module):
    return {name.removeprefix(f"{module}."): one for name, one in tensors.items() if name.startswith(f"{module}.")}


def quantization_config(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def relative_error(found, wanted):
    return float((found.double().cpu() - wanted.double().cpu()).norm() / wanted.double().norm())


def assert_same_weights(theirs, folder, source, steps=0):
    """Their values are ours, but for `steps` roundings to bf16, and are those of the matrix of that name."""
    ours, original = our_weights(folder), our_weights(source)
    assert theirs.keys() == ours.keys()
    for module, weight in theirs.items():
        torch.testing.assert_close(weight.float(), ours[module], rtol=steps * 2.0**-8, atol=0)
        assert relative_error(weight, original[module]) < 0.2  # int4 per row, the coarsest, loses 0.14


def compared_rows(engine):
    """The rows in standard formats that the engine's test in tests/interop/ loads, each in all its variants."""
    return [
        pytest.param(
            row, static, group, id=f"{row.scheme}-{row.format}-{static}-{group}" + "".join(row.model_types[:1])
        )
        for row in ENGINES[engine].rows
        if COMPARED_ON[engine] in row.chips and not row.only_read and row.format != "moeq"
        for static in row.static
        for group in row.group_sizes or [None]
    ]


def with_fp8_attention(folder):
    """Turns our block FP8 checkpoint into one as DeepSeek and Qwen publish them."""
    tensors = load_all(folder)
    for module in [name.removesuffix(".weight") for name in tensors if re.search(r"attn\.\w_proj\.weight$", name)]:
        tensors[f"{module}.weight"], tensors[f"{module}.weight_scale_inv"] = block_fp8(tensors[f"{module}.weight"])
    save_file(tensors, folder / "model.safetensors")
    (folder / "moeq.json").unlink()
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]["modules_to_not_convert"]
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def block_fp8(weight, powers_of_two=False):
    """Codes and scales, with partial blocks at the edges."""
    peaks = torch.nn.functional.max_pool2d(weight.float().abs()[None], 128, ceil_mode=True)[0]
    scales = 2 ** (peaks / 448).log2().ceil() if powers_of_two else peaks / 448
    return (weight / spread(scales, weight.shape)).clamp(-448, 448).to(torch.float8_e4m3fn), scales


def spread(scales, shape, block=(128, 128)):
    return scales.float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: shape[0], : shape[1]]
