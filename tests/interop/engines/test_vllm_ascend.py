"""vllm-ascend's own config parsers and parameters judge its rows, under vLLM's models and loader, on the CPU."""

# ruff: noqa: E402 (the stand-ins must come before the engine)

import json
import os
from itertools import pairwise
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

import moeq
from moeq.engines import ENGINES
from tests.support.engine_cases import Sources, edited, row_cases, serving_command, types_among, unloaded_tensors
from tests.support.models import tiny_model
from tests.support.stand_ins import stand_in_for
from tests.support.tiny import load_all

os.environ["VLLM_PLUGINS"] = ""  # or it would make Ascend vLLM's platform

from tests.support.vllm_unprocessed import load_unprocessed

stand_in_for("torch_npu")
torch.npu = mock.MagicMock()

import vllm_ascend.quantization.configs  # noqa: F401 (it registers its parsers in place of vLLM's)
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.models import ModelRegistry
from vllm_ascend import models
from vllm_ascend.device import hardware_profile
from vllm_ascend.distributed import parallel_state
from vllm_ascend.quantization.method_adapters import AscendFusedMoEMethod
from vllm_ascend.quantization.methods import AscendW8A8LinearMethod

pytestmark = pytest.mark.interop

DEVICE_TYPES = {"ascend": hardware_profile.AscendDeviceType.A3, "ascend950": hardware_profile.AscendDeviceType.A5}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return Sources(tmp_path_factory.mktemp("sources"))


def load_on(chip, folder, quantization=None, **arguments):
    profile = hardware_profile.get_hardware_profile(DEVICE_TYPES[chip])
    with (
        mock.patch.object(hardware_profile, "_CURRENT_HARDWARE_PROFILE", profile),
        mock.patch.object(parallel_state, "_MC2", object()),  # the group of a fused all-to-all, which it does without
    ):
        return load_unprocessed(folder, quantization=quantization, **arguments)


def test_its_model_types_are_in_its_registry_or_in_vllm_s():
    """The table has only those that its documentation names too."""
    with mock.patch.object(models, "ModelRegistry") as own:
        models.register_model()
    architectures = {call.args[0] for call in own.register_model.call_args_list}
    assert set(ENGINES["vllm-ascend"].model_types) <= types_among(
        {*architectures, *ModelRegistry.get_supported_archs()}
    )


@pytest.mark.parametrize(("row", "static", "group"), row_cases("vllm-ascend"))
def test_it_loads_every_tensor_of_a_row(sources, row, static, group):
    folder = sources.of_row(row, static, group, engine="vllm-ascend")
    _, arguments = serving_command(folder, "vllm-ascend")
    model = load_on(row.chips[0], folder, dict(pairwise(arguments)).get("--quantization"))
    experts = next(module for module in model.modules() if isinstance(module, RoutedExperts))
    assert isinstance(experts.quant_method, AscendFusedMoEMethod) == (row.format != "plain")
    assert unloaded_tensors(model, folder) == []


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_its_static_attention_computes_the_source_s_outputs(tmp_path, dtype):
    """The kernel is on the chip alone, so its formula stands in for it, on the parameters that the loader filled."""
    tiny_model("qwen3_moe", source := tmp_path / "in", hidden=128, layers=1, attention_bias=True, tokenizer=True)
    original, attention = load_all(source), "model.layers.0.self_attn"
    for name in "qkvo":
        original[f"{attention}.{name}_proj.bias"].normal_(generator=torch.Generator().manual_seed(ord(name)))
    save_file(original, source / "model.safetensors")
    (source / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | {"dtype": dtype}))
    moeq.quantize(source, folder := tmp_path / "out", recipe="huawei-w8a8", calibration_tokens=128)
    model, stored = load_on("ascend", folder, "ascend", dtype=dtype), load_all(folder)

    for joined, parts in (("qkv", "qkv"), ("o", "o")):
        layer = model.get_submodule(f"{attention}.{joined}_proj")
        assert type(layer.quant_method.quant_method) is AscendW8A8LinearMethod
        weight, bias, scales = (
            torch.cat([tensors[f"{attention}.{part}_proj.{suffix}"] for part in parts]).double()
            for tensors, suffix in ((original, "weight"), (original, "bias"), (stored, "weight_scale"))
        )
        deq_scale = layer.deq_scale.int().view(torch.float32) if dtype == "float16" else layer.deq_scale
        x = torch.cat([torch.zeros(1, weight.shape[1]), 100 * torch.eye(weight.shape[1])]).double() * layer.input_scale
        codes = (x / layer.input_scale + layer.input_offset).round()
        outputs = (codes @ layer.weight.double().T + layer.quant_bias) * deq_scale
        assert ((outputs[0] - bias).abs() <= 0.51 * deq_scale).all()
        found = (outputs[1:] - outputs[0]).T / x.max()
        torch.testing.assert_close(found, layer.weight * scales, rtol=2**-22, atol=0)
        assert ((found - weight).abs() <= scales).all()


def test_it_loads_every_tensor_of_the_recipe_s_mla(sources, tmp_path):
    moeq.quantize(sources("deepseek_v3"), folder := tmp_path / "out", recipe="huawei-w8a8", calibration_tokens=128)
    unloaded = unloaded_tensors(load_on("ascend", folder, "ascend"), folder)
    assert [name for name in unloaded if not name.endswith(".input_scale")] == []  # which it holds in bf16


def test_fp8_blocks_need_ascend_950(sources):
    with pytest.raises(NotImplementedError, match="950 only"):
        load_on("ascend", sources.written("qwen3_moe", "fp8-block"))


def test_it_passes_over_mx_activations_without_the_edit_to_the_config(sources, tmp_path):
    made_for_it = sources.written("qwen3_moe", "mxfp8", engine="vllm-ascend")
    unedited = edited(made_for_it, tmp_path / "out", lambda config: config.update(format="mxfp8-quantized"))
    with pytest.raises(NotImplementedError, match="No compressed-tensors compatible"):
        load_on("ascend950", unedited)
    assert "vllm-ascend" not in {loader["engine"] for loader in moeq.inspect(unedited)["loads_in"]}
