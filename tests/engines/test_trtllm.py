"""TensorRT-LLM's W4A8 and static MXFP4 rows: the names and shapes that its loaders look up, as read in its source."""

import json

import pytest
import torch

import moeq
from tests.support.engine_cases import Sources
from tests.support.interop import our_weights, spread, write
from tests.support.tiny import load_all

EXPERTS = "model.layers.0.mlp.experts"


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return Sources(tmp_path_factory.mktemp("sources"))


def declared(folder):
    return json.loads((folder / "hf_quant_config.json").read_text())["quantization"]


def is_listed(folder):
    return "trtllm" in [loader["engine"] for loader in moeq.inspect(folder)["loads_in"]]


def test_w4a8_has_the_tensors_and_the_declaration_of_its_own_script(sources, tmp_path):
    fp8 = sources.written("deepseek_v3", "fp8-block", dense="fp8-block")
    flags = {"scheme": "w4a8-fp8", "static_activations": True, "calibration_tokens": 256, "method": "nearest"}
    moeq.quantize(fp8, folder := tmp_path / "out", engine="trtllm", **flags)
    tensors, layers = load_all(folder), declared(folder)["quantized_layers"]
    assert declared(folder)["quant_algo"] == "MIXED_PRECISION" and layers.pop(EXPERTS) == {"quant_algo": "W4A8_AWQ"}
    fp8_modules = {name.removesuffix(".weight") for name, one in tensors.items() if one.dtype == torch.float8_e4m3fn}
    assert fp8_modules and layers == {module: {"quant_algo": "FP8_BLOCK_SCALES"} for module in fp8_modules}

    module = f"{EXPERTS}.1.down_proj"
    packed, scales = tensors[f"{module}.weight"], tensors[f"{module}.weight_scale_inv"]
    codes = torch.stack([packed << 4 >> 4, packed >> 4], dim=2).flatten(1)
    assert torch.equal(codes * spread(scales, codes.shape, (1, 128)), our_weights(folder)[module])
    assert tensors[f"{module}.input_scale"].shape == (1,)
    assert is_listed(folder) and moeq.verify(folder, quick=True)["problems"] == []

    moeq.convert(folder, tmp_path / "without", format="w4afp8")
    assert not (tmp_path / "without" / "hf_quant_config.json").exists() and not is_listed(tmp_path / "without")


@pytest.mark.parametrize(
    ("model_type", "way_out"), [("deepseek_v3", "--static-activations"), ("qwen3_moe", "--engine")]
)
def test_w4a8_is_refused_where_its_loader_would_want_other_tensors(sources, tmp_path, model_type, way_out):
    with pytest.raises(moeq.MoeqError, match=f"only for deepseek_v3.* static activations. What works: .*{way_out}"):
        moeq.quantize(sources(model_type), tmp_path / "out", scheme="w4a8-fp8", engine="trtllm")


def test_mxfp4_with_static_fp8_has_one_input_scale_for_gate_and_up(sources, tmp_path):
    folder = write(sources(), tmp_path / "out", "mxfp4-a8", static=True, engine="trtllm")
    tensors = load_all(folder)
    assert declared(folder)["quant_algo"] == "W4A8_MXFP4_FP8" and is_listed(folder)
    assert tensors[f"{EXPERTS}.1.gate_proj.input_scale"] == tensors[f"{EXPERTS}.1.up_proj.input_scale"]
    assert tensors[f"{EXPERTS}.1.down_proj.weight_scale"].dtype == torch.uint8
