"""What configs say of the modules that stay unquantized, judged by each engine's rule for matching names."""

import json
import re
from fnmatch import fnmatchcase

import pytest
import torch

import moeq
from tests.support.interop import quantization_config, write
from tests.support.models import tiny_model
from tests.support.tiny import save_checkpoint, tiny_tensors

LINEARS = ["lm_head", "model.layers.1.self_attn.q_proj", "model.layers.1.mlp.gate", "visual.blocks.0.attn.qkv"]
BF16_EXPERTS = ["model.layers.1.mlp.experts", "model.layers.11.mlp.experts", "mtp.layers.0.mlp.experts"]
QUANTIZED = ["model.layers.0.mlp.experts", "model.layers.10.mlp.experts"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Eleven layers, a twelfth and another for prediction, a tower, and a tied head."""
    tensors, config = tiny_tensors(layers=12, experts=2, hidden=128)
    last = "model.layers.11."
    tensors |= {name.replace(last, "mtp.layers.0."): one.clone() for name, one in tensors.items() if last in name}
    tensors["visual.blocks.0.attn.qkv.weight"] = torch.ones(8, 8)
    tensors["model.layers.0.mlp.weight"] = torch.ones(8, 8)
    return save_checkpoint(tmp_path_factory.mktemp("source") / "model", tensors, config | {"num_hidden_layers": 11})


def config_of(source, tmp_path, scheme, **flags):
    (tmp_path / "recipe.yaml").write_text(f"scheme: {scheme}\nlayers: {{1: bf16}}")
    moeq.quantize(source, recipe=tmp_path / "recipe.yaml", output=tmp_path / "out", **flags)
    return quantization_config(tmp_path / "out")


def ancestors(module):
    return [module.rsplit(".", cuts)[0] for cuts in range(module.count(".") + 1)]


def matches(patterns, name):
    return any(re.match(one[3:], name) if one.startswith("re:") else fnmatchcase(name, one) for one in patterns)


@pytest.mark.parametrize(
    ("scheme", "format", "key"),
    [
        ("fp8-block", "fp8", "modules_to_not_convert"),
        ("w4a8-fp8", "w4afp8", "modules_to_not_convert"),
        ("nvfp4-a16", "modelopt", "ignore"),
        ("mxfp4", "quark", "exclude"),
    ],
)
def test_lists_hold_exact_names_and_nothing_that_covers_quantized_experts(source, tmp_path, scheme, format, key):
    names = config_of(source, tmp_path, scheme, format=format)[key]
    assert {*LINEARS, *BF16_EXPERTS, "model.layers.1.self_attn.qkv_proj"} <= set(names)
    for experts in QUANTIZED:
        assert not any(matches(names, one) for one in ancestors(f"{experts}.0.up_proj"))
        assert not any(name in experts or experts in name for name in names)


@pytest.mark.parametrize("engine", ["vllm", "trtllm"])
def test_compressed_tensors_ignores_all_else(source, tmp_path, engine):
    config = config_of(source, tmp_path, "fp8-channel", format="compressed-tensors", engine=engine)
    targets, ignore = config["config_groups"]["group_0"]["targets"], config["ignore"]
    assert all(matches(ignore, name) for name in [*LINEARS, *(f"{experts}.0.w1" for experts in BF16_EXPERTS)])
    assert matches(ignore, "language_model.model.layers.1.mlp.experts.0.up_proj")
    for module in (f"{experts}.0.up_proj" for experts in QUANTIZED):
        assert matches(targets, module) and not matches(ignore, module)
        assert any(matches(ignore, one) for one in ancestors(module)) == (engine == "vllm")


def test_names_that_engines_look_up_and_no_tensor_has(tmp_path):
    for model_type in ("granitemoehybrid", "nemotron_h"):
        tiny_model(model_type, tmp_path / model_type)
    mamba = quantization_config(write(tmp_path / "granitemoehybrid", tmp_path / "mamba", "fp8-block", format="fp8"))
    assert {f"model.layers.0.{name}.in_proj" for name in ("mamba", "mixer")} <= set(mamba["modules_to_not_convert"])
    gateless = quantization_config(write(tmp_path / "nemotron_h", tmp_path / "gateless", "fp8-channel"))
    assert matches(gateless["config_groups"]["group_0"]["targets"], "model.layers.0.mixer.experts.0.None")


def test_modelopt_says_the_same_in_both_files(source, tmp_path):
    inline = config_of(source, tmp_path, "nvfp4-a16", engine="trtllm")
    side = json.loads((tmp_path / "out" / "hf_quant_config.json").read_text())["quantization"]
    wanted = {"quant_algo": "W4A16_NVFP4", "group_size": 16}
    assert side == wanted | {"kv_cache_quant_algo": None, "exclude_modules": inline["ignore"]}
    assert inline.items() >= wanted.items()


def test_fastdeploy_gets_the_rotary_settings_under_its_own_keys_and_reading_takes_them_back(tmp_path):
    tensors, config = tiny_tensors(layers=1, experts=2)
    config |= {"dtype": "bfloat16", "rope_parameters": {"rope_type": "yarn", "rope_theta": 5e5, "factor": 4.0}}
    folder = write(save_checkpoint(tmp_path / "in", tensors, config), tmp_path / "out", "bf16", engine="fastdeploy")
    written = json.loads((folder / "config.json").read_text())
    assert (written["rope_theta"], written["rope_scaling"]["factor"]) == (5e5, 4.0)
    assert moeq.verify(folder, quick=True)["problems"] == []
    assert json.loads((write(folder, tmp_path / "back", "bf16") / "config.json").read_text()) == config
    (folder / "config.json").write_text(json.dumps(written | {"rope_theta": 1e4}))
    assert any("rope_theta" in problem for problem in moeq.verify(folder, quick=True)["problems"])


def test_fastdeploy_gets_torch_dtype_and_its_own_module_names(tmp_path):
    tensors, config = tiny_tensors(layers=1, experts=2)
    tensors["model.layers.0.mlp.shared_experts.gate_proj.weight"] = torch.ones(8, 8)
    source = save_checkpoint(tmp_path / "in", tensors, config | {"dtype": "float16"})
    written = json.loads(
        (write(source, tmp_path / "out", "fp8-block", engine="fastdeploy") / "config.json").read_text()
    )
    assert written["torch_dtype"] == "float16" and "dtype" not in written
    assert "model.layers.0.mlp.shared_experts.up_gate_proj" in written["quantization_config"]["modules_to_not_convert"]
