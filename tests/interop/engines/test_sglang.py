"""SGLang's own registry, argument parser, config parsers and weight loaders judge its rows, on the CPU."""

# ruff: noqa: E402 (the stand-ins must come before the engine)

import os
import tempfile
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import torch

import moeq
from moeq.engines import ENGINES
from tests.support.engine_cases import (
    Sources,
    edited,
    flags_of,
    row_cases,
    serving_command,
    starting_from_zeros,
    types_among,
    unloaded_tensors,
)
from tests.support.stand_ins import stand_in_for
from tests.support.tiny import load_all

os.environ.update(GLOO_SOCKET_IFNAME="lo", SGLANG_HOST_IP="127.0.0.1", HF_HUB_OFFLINE="1")
stand_in_for("meteorjson", "torchvision", "gguf")

from sglang.srt.configs.deepseek_v41 import normalize_deepseek_v41_config
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.configs.qwen4_exp import normalize_qwen4_config_dict
from sglang.srt.distributed import parallel_state
from sglang.srt.environ import envs
from sglang.srt.layers.dp_attention import initialize_dp_attention
from sglang.srt.layers.moe import initialize_moe_config
from sglang.srt.layers.quantization import QUANTIZATION_METHODS
from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config
from sglang.srt.model_loader import get_model
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.models.glm4_moe import Glm4MoeForCausalLM
from sglang.srt.models.registry import ModelRegistry
from sglang.srt.runtime_context import SpawnRanks, publish
from sglang.srt.server_args import prepare_server_args

pytestmark = pytest.mark.interop

QUANTIZATION = "sglang.srt.layers.quantization"
CT_NVFP4 = f"{QUANTIZATION}.compressed_tensors.schemes.compressed_tensors_w4a4_nvfp4_moe"


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return Sources(tmp_path_factory.mktemp("sources"))


@pytest.fixture(scope="module", autouse=True)
def other_chips():
    """SGLang asks for the chip as it builds some layers."""
    blackwell = mock.Mock(is_blackwell=True)
    with (
        mock.patch.dict(QUANTIZATION_METHODS, mxfp4=Mxfp4Config),
        mock.patch("torch.cuda.get_device_capability", return_value=(10, 0)),
        mock.patch(f"{QUANTIZATION}.modelopt_quant.get_platform", return_value=blackwell),
        mock.patch(f"{CT_NVFP4}.get_platform", return_value=blackwell),
        mock.patch(f"{QUANTIZATION}.quark.quark.QuarkW4A8MXFp4MoE.create_moe_runner"),
        mock.patch("sglang.srt.models.deepseek_v2.get_rope_wrapper"),
        mock.patch.object(Glm4MoeForCausalLM, "shared_experts_fusion_disable_reason", return_value=None),  # as on a GPU
    ):
        yield


def load_unprocessed(folder, *options):
    """The model as its weight loader leaves it."""
    arguments = prepare_server_args(["--model-path", str(folder), "--device", "cpu", *options])
    publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=0, gpu_id=0))
    initialize_moe_config()
    if not parallel_state.model_parallel_is_initialized():
        store = Path(tempfile.mkdtemp()) / "store"
        parallel_state.init_distributed_environment(1, 0, store.as_uri(), 0, backend="gloo")
        parallel_state.initialize_model_parallel()
    initialize_dp_attention(arguments)
    with starting_from_zeros(), mock.patch.object(DefaultModelLoader, "postprocess_weights"):
        return get_model(
            model_config=ModelConfig.from_server_args(arguments),
            load_config=LoadConfig(),
            device_config=DeviceConfig("cpu"),
        )


def test_the_model_types_are_those_of_its_registry():
    """Its config classes rename two architectures to ones that it has."""
    architectures = set(ModelRegistry.get_supported_archs())
    for rename, model_type, released_as in (
        (normalize_deepseek_v41_config, "deepseek_v41", "DeepseekV41ForCausalLM"),
        (normalize_qwen4_config_dict, "qwen4_moe", "Qwen4MoeForConditionalGeneration"),
    ):
        assert rename({"model_type": model_type, "architectures": [released_as]})["architectures"][0] in architectures
        architectures.add(released_as)
    assert set(ENGINES["sglang"].model_types) == types_among(architectures)


def test_it_knows_every_flag_of_its_commands(sources):
    variables, options = flags_of("sglang")
    assert variables and all(hasattr(envs, name) for name in variables)
    _, (_, _, module, *arguments) = serving_command(sources.written("qwen3_moe", "w4a16", tp=2), "sglang")
    assert find_spec(module)
    for option in options:
        assert prepare_server_args([*arguments, *option]).tp_size == 2


@pytest.mark.parametrize(("row", "static", "group"), row_cases("sglang"))
def test_it_loads_every_tensor_of_a_row(sources, row, static, group):
    folder = sources.of_row(row, static, group)
    assert unloaded_tensors(load_unprocessed(folder, *row.flags.split()), folder) == []


@pytest.mark.parametrize("model_type", ["mixtral", "granitemoe", "deepseek_v3", "glm4_moe", "minimax_m2"])
@pytest.mark.parametrize("scheme", ["fp8-block", "w8a8", "w4a16", "mxfp4-a4"])
def test_it_loads_every_tensor_of_other_families_by_the_printed_command(sources, model_type, scheme):
    folder = sources.written(model_type, scheme, engine="sglang")
    _, (_, _, _, *arguments) = serving_command(folder, "sglang")
    assert unloaded_tensors(load_unprocessed(folder, *arguments), folder) == []


@pytest.mark.parametrize(
    ("scheme", "format", "guard", "error", "skipped"),
    [
        ("mxfp4", "compressed-tensors", "linear_fp8_config", "SGLang would skip", "weight_packed"),
        ("fp8-block", "quark", "requantization_method", "Requantization into", "weight_scale"),
    ],
)
def test_a_guard_stops_it_where_it_would_skip_tensors(sources, tmp_path, scheme, format, guard, error, skipped):
    folder = sources.written("qwen3_moe", scheme, format=format)
    with pytest.raises((ValueError, NotImplementedError), match=error):
        load_unprocessed(folder)
    unguarded = edited(folder, tmp_path / "unguarded", lambda config: config.pop(guard))
    assert f"model.layers.0.mlp.experts.0.up_proj.{skipped}" in unloaded_tensors(load_unprocessed(unguarded), folder)


def test_a_guard_stops_it_from_computing_gpt_oss_s_activation_for_another_family(sources):
    with pytest.raises(NotImplementedError, match="Requantization into"):
        load_unprocessed(sources.written("qwen3_moe", "mxfp4-a8", static=True, format="quark"))


def test_it_fuses_an_unquantized_shared_expert_unless_given_the_printed_flag(sources):
    folder = sources.written("glm4_moe", "fp8-block")
    _, (_, _, _, *arguments) = serving_command(folder, "sglang")
    assert unloaded_tensors(load_unprocessed(folder, *arguments), folder) == []
    assert any("shared_experts" in name for name in unloaded_tensors(load_unprocessed(folder), folder))


def from_fp8_release(sources, folder, model_type, **flags):
    """The checkpoint made from one that has all its linears in FP8 blocks, and its FP8 modules outside the experts."""
    moeq.quantize(sources.written(model_type, "fp8-block", dense="fp8-block"), folder, **flags)
    weights = [name for name, tensor in load_all(folder).items() if tensor.dtype == torch.float8_e4m3fn]
    return [name for name in weights if name.endswith(".weight") and ".experts." not in name]


@pytest.mark.parametrize(
    ("model_type", "scheme", "target"),
    [
        ("deepseek_v3", "mxfp4-a4", "rocm"),
        ("deepseek_v3", "fp8-tensor", "rocm"),
        ("deepseek_v3", "fp8-tensor", "hopper"),
        ("deepseek_v3", "w4a16", "hopper"),
        ("qwen3_moe", "fp8-tensor", "hopper"),
        ("qwen3_moe", "w4a16", "hopper"),
        ("qwen3_moe", "w4a8-fp8", "hopper"),
        ("qwen3_moe", "nvfp4-a16", "hopper"),
    ],
)
def test_it_loads_an_fp8_source_s_attention_as_it_is(sources, tmp_path, model_type, scheme, target):
    kept = from_fp8_release(
        sources, folder := tmp_path / "out", model_type, scheme=scheme, engine="sglang", target=target
    )
    attention = [name for name in load_all(folder) if "self_attn" in name and "norm" not in name]
    assert {name for name in attention if name.endswith(".weight")} <= set(kept)
    _, (_, _, _, *arguments) = serving_command(folder, "sglang")
    assert unloaded_tensors(load_unprocessed(folder, *arguments), folder) == []


def test_it_raises_on_deepseek_s_mlps_in_quark_s_fp8_blocks(sources, tmp_path):
    kept = from_fp8_release(sources, folder := tmp_path / "out", "deepseek_v3", scheme="mxfp4-a4", format="quark")
    assert any("shared_experts" in name for name in kept)
    assert "sglang" not in {loader["engine"] for loader in moeq.inspect(folder)["loads_in"]}
    with pytest.raises(KeyError, match=r"gate_up_proj\.weight_scale"):
        load_unprocessed(folder, "--disable-shared-experts-fusion")


def test_it_has_no_way_to_load_fp8_attention_beside_int8_experts(sources, tmp_path):
    kept = from_fp8_release(
        sources, folder := tmp_path / "out", "qwen3_moe", scheme="w8a8", format="compressed-tensors"
    )
    with pytest.raises(NotImplementedError, match="only for NPU"):
        load_unprocessed(folder)
    with pytest.raises((AssertionError, RuntimeError), match=r"shape|size"):
        load_unprocessed(folder, "--quantization", "w8a8_int8")
    assert kept and not from_fp8_release(sources, tmp_path / "for it", "qwen3_moe", scheme="w8a8", engine="sglang")


def test_it_refuses_a_kernel_ready_checkpoint(sources):
    with pytest.raises(ValueError, match="Unknown quantization method: moeq"):
        load_unprocessed(sources.written("qwen3_moe", "mxfp4", target="rocm"))
