"""NVIDIA ModelOpt's own unpacking gives our values. It has no importer, so each tensor is handed to its classes."""

import json

import pytest
import torch
from safetensors.torch import save_file

from moeq.checkpoint.reader import Checkpoint
from moeq.formats.checkpoints.modelopt import ALGORITHMS
from moeq.verification.declaration.check import declaration_problems
from tests.support.declarations import is_faulted
from tests.support.interop import assert_same_weights, our_weights, quantization_config, tensors_of, write
from tests.support.tiny import load_all, save_checkpoint, tiny_checkpoint, tiny_tensors

pytest.importorskip("modelopt.torch")

from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
from modelopt.torch.export.quant_utils import _prefix_wildcard_summarize_exclude_modules
from modelopt.torch.quantization.qtensor import FP8QTensor, INT8QTensor, MXFP4QTensor, MXFP8QTensor, NVFP4QTensor

pytestmark = pytest.mark.interop

CLASSES = {"NVFP4": NVFP4QTensor, "MXFP4": MXFP4QTensor, "MXFP8": MXFP8QTensor, "FP8": FP8QTensor}
"""The first that an algorithm's name holds; otherwise it is int8."""
WRITTEN = [name for name in ALGORITHMS if name != "FP8_PB_WO"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("source") / "model", experts=2)


def unpack(tensors, algorithm, group):
    kind = next((kind for name, kind in CLASSES.items() if name in algorithm), INT8QTensor)
    codes, scales = tensors["weight"], tensors.get("weight_scale", tensors.get("weight_scale_inv"))
    shape = len(codes), codes.shape[1] * (2 if "FP4" in algorithm else 1)
    blocks = {-1: group, -2: group} if "BLOCK" in algorithm else group and {-1: group}
    return kind(shape, torch.float32, codes).dequantize(
        scale=scales[:, None] if scales.dim() == 1 else scales,
        double_scale=tensors.get("weight_scale_2"),
        block_sizes=blocks,
    )


def their_weights(folder):
    """Of every matrix that hf_quant_config.json does not exclude."""
    config, tensors = json.loads((folder / "hf_quant_config.json").read_text())["quantization"], load_all(folder)
    modules = {name.removesuffix(".weight") for name in tensors if name.endswith(".weight") and tensors[name].dim() > 1}
    return {
        module: unpack(tensors_of(tensors, module), config["quant_algo"], config["group_size"])
        for module in modules - set(config["exclude_modules"])
    }


@pytest.mark.parametrize("algorithm", WRITTEN)
def test_its_unpacking_gives_our_values(source, tmp_path, algorithm):
    scheme = ALGORITHMS[algorithm]
    group = 128 if algorithm == "INT8_PB_WO" else None
    folder = write(source, tmp_path / "out", scheme.name, scheme.static, group, format="modelopt")
    assert json.loads((folder / "hf_quant_config.json").read_text())["quantization"]["quant_algo"] == algorithm
    assert_same_weights(their_weights(folder), folder, source)


def test_the_comparison_sees_an_global_scale_that_divides(source, tmp_path):
    good, bad = (write(source, tmp_path / name, "nvfp4-a16", format="modelopt") for name in ("good", "bad"))
    tensors, name = load_all(bad), "model.layers.1.mlp.experts.1.down_proj.weight_scale_2"
    save_file(tensors | {name: 1 / tensors[name]}, bad / "model.safetensors")
    theirs = their_weights(bad)
    with pytest.raises(AssertionError):
        assert_same_weights(theirs, good, source)


@pytest.mark.parametrize(
    ("algorithm", "group", "ours"),
    [("NVFP4", 16, "nvfp4"), ("W4A16_MXFP4", 32, "mxfp4"), ("FP8_PB_WO", 128, "fp8-block")],
)
def test_we_read_what_it_packs_attention_included(tmp_path, algorithm, group, ours):
    (tensors, config), values = tiny_tensors(layers=1, experts=2), {}
    for module in [name.removesuffix(".weight") for name in tensors if name.endswith("_proj.weight")]:
        weight, blocks, more = tensors[f"{module}.weight"].float(), {-1: group}, {}
        if algorithm == "NVFP4":
            packed, scales, global_scale = NVFP4QTensor.quantize(weight, group)
            more = {"weight_scale_2": global_scale, "input_scale": torch.tensor(0.01)}
        elif algorithm == "W4A16_MXFP4":
            packed, scales = MXFP4QTensor.quantize(weight, group)
            scales = scales.reshape(len(weight), -1)
        else:
            packed, scales = FP8QTensor.quantize(weight, block_sizes=(blocks := {-1: group, -2: group}))
        values[module] = packed.dequantize(scale=scales, double_scale=more.get("weight_scale_2"), block_sizes=blocks)
        exported = scales[:, None, :, None] if algorithm == "FP8_PB_WO" else scales
        stored = {"weight": packed._quantized_data, "weight_scale": exported, **more}
        tensors |= {f"{module}.{name}": tensor.contiguous() for name, tensor in stored.items()}
    declared = {"quant_algo": algorithm, "group_size": group, "kv_cache_quant_algo": None, "exclude_modules": ["*gate"]}
    side = {"producer": {"name": "modelopt", "version": "0.49.0"}, "quantization": declared}
    config["quantization_config"] = convert_hf_quant_config_format(side)
    folder = save_checkpoint(tmp_path / "in", tensors, config)
    (folder / "hf_quant_config.json").write_text(json.dumps(side))

    assert Checkpoint.open(folder).layers[0].scheme.name == ours
    torch.testing.assert_close(our_weights(folder), values, rtol=0, atol=0)
    assert declaration_problems(Checkpoint.open(folder)) == []


@pytest.mark.parametrize("wrong_layer", [None, 1, 10])
def test_verify_takes_its_wildcards_as_they_were_meant(tmp_path, wrong_layer):
    """Its exporter shortens the list of unquantized modules to wildcards. Here it may be told of one layer too many."""
    source = tiny_checkpoint(tmp_path / "model", layers=11, experts=2, hidden=128)
    folder = write(source, tmp_path / "out", "nvfp4-a16", format="modelopt")
    quantized = {module for module in our_weights(folder) if f".layers.{wrong_layer}." not in module}
    others = {name.removesuffix(".weight") for name in load_all(source)} - quantized
    config = quantization_config(folder) | {
        "ignore": list(_prefix_wildcard_summarize_exclude_modules(others, quantized))
    }
    for engine in ("vLLM", "SGLang", "TensorRT-LLM"):
        assert is_faulted(folder, config, engine) == (wrong_layer is not None)
