"""The formats' own libraries read the KV cache that we carry, and we read the one that they write."""

import json

import pytest
import torch
import transformers

import moeq
import moeq.hf
from tests.support.interop import quantization_config
from tests.support.kv_caches import SIDE_FILE, declare, published, scale_of, scales_in
from tests.support.models import tiny_model
from tests.support.tiny import load_all

pytest.importorskip("compressed_tensors")
pytest.importorskip("modelopt.torch")
pytest.importorskip("quark.torch")

from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
from quark.torch import LLMTemplate, ModelQuantizer, export_safetensors, import_model_from_safetensors

pytestmark = [pytest.mark.interop, pytest.mark.usefixtures("without_moeq_hf")]

CT = "compressed-tensors"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source") / "model"
    tiny_model("qwen3_moe", folder, hidden=128, intermediate=128, experts=4)
    return folder


def stock(folder):
    options = {"dtype": torch.bfloat16, "experts_implementation": "eager", "attn_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def expected(operands):
    return [[scale_of(layer, operand) for operand in operands] for layer in range(2)]


def test_compressed_tensors_gives_its_attention_our_scales(source, tmp_path):
    moeq.convert(published(source, tmp_path / "in", "quark", "fp8-channel"), tmp_path / "out", format=CT)
    attentions = [layer.self_attn for layer in stock(tmp_path / "out").model.layers]
    assert [[one.k_scale.item(), one.v_scale.item()] for one in attentions] == expected("kv")


def test_transformers_is_stopped_where_it_would_leave_the_scales_uninitialized(source, tmp_path):
    start = published(source, tmp_path / "in", "modelopt", "fp8-channel", tensors={})
    moeq.convert(start, tmp_path / "out", format=CT)
    with pytest.raises(ValueError, match=r"import moeq\.hf"):
        stock(tmp_path / "out")
    with pytest.raises(moeq.MoeqError, match=r"random if none are stored.*--kv-cache none"):
        moeq.convert(start, tmp_path / "refused", engine="transformers")


def test_modelopt_derives_our_inline_key_from_our_side_file(source, tmp_path):
    moeq.convert(published(source, tmp_path / "in", scheme="nvfp4-a16"), tmp_path / "out", format="modelopt")
    theirs = convert_hf_quant_config_format(json.loads((tmp_path / "out" / SIDE_FILE).read_text()))
    assert theirs["kv_cache_scheme"].items() <= quantization_config(tmp_path / "out")["kv_cache_scheme"].items()


@pytest.mark.parametrize("algorithm", ["FP8", "NVFP4", "FP8_K_NVFP4_V"])
def test_we_read_each_cache_as_modelopt_declares_it_inline(source, tmp_path, algorithm):
    folder = published(source, tmp_path / "in", "modelopt", "nvfp4-a16", kv_cache_scheme=None)
    side = json.loads((folder / SIDE_FILE).read_text())
    side["quantization"]["kv_cache_quant_algo"] = algorithm
    declare(folder, **{key: value for key, value in convert_hf_quant_config_format(side).items() if "kv_cache" in key})
    assert moeq.inspect(folder)["kv_cache"]["element"] == algorithm.lower()


@pytest.mark.parametrize("operands", ["kv", "kvq"])
def test_quarks_importer_gives_its_quantizers_our_scales(source, tmp_path, operands):
    """It takes a scale of the softmax only on a GPU."""
    start = published(source, tmp_path / "in", "fp8", tensors=scales_in("fp8", operands))
    moeq.quantize(start, tmp_path / "out", scheme="fp8-channel", format="quark")
    model = import_model_from_safetensors(stock(source), str(tmp_path / "out"))
    projections = [[getattr(layer.self_attn, f"{name}_proj") for name in operands] for layer in model.model.layers]
    assert [[one.output_quantizer.scale.item() for one in layer] for layer in projections] == expected(operands)


@pytest.mark.parametrize("exclude", [[], ["*self_attn*"]])
def test_we_carry_what_quark_calibrates_and_exports(source, tmp_path, exclude):
    template = LLMTemplate.get("qwen3_moe")
    config = template.get_config("ptpc_fp8", kv_cache_scheme="fp8", exclude_layers=["*.gate", "lm_head", *exclude])
    quantizer = ModelQuantizer(config)
    model = quantizer.quantize_model(stock(source), torch.utils.data.DataLoader(torch.arange(32).view(2, 16)))
    export_safetensors(quantizer.freeze(model), str(tmp_path / "in"))
    moeq.quantize(tmp_path / "in", tmp_path / "out", scheme="fp8-channel", format=CT)
    theirs, ours = load_all(tmp_path / "in"), load_all(tmp_path / "out")
    for attention in ("model.layers.0.self_attn", "model.layers.1.self_attn"):
        for name in "kv":
            assert ours[f"{attention}.{name}_scale"].item() == theirs[f"{attention}.{name}_proj.output_scale"].item()
    assert moeq.verify(tmp_path / "out", quick=True)["passed"]
