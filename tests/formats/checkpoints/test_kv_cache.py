"""A source's KV-cache declaration is carried into its own format, and no other format drops it in silence."""

import json

import pytest
import torch
from safetensors.torch import save_file

import moeq
from tests.support.interop import quantization_config, with_fp8_attention, write
from tests.support.models import tiny_model
from tests.support.tiny import load_all, tiny_checkpoint

ATTENTION = "model.layers.0.self_attn"
FP8_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True, "dynamic": False}
SLIM = "quant_model_description.json"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("source") / "model", layers=1, experts=2, hidden=128)


def update(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def add_scales(folder, *names):
    scales = {f"{ATTENTION}.{name}": torch.tensor([0.5]) for name in names}
    save_file(load_all(folder) | scales, folder / "model.safetensors")
    (folder / "moeq.json").unlink(missing_ok=True)


def with_cache(source, folder, scheme="fp8-channel", format="compressed-tensors", **declaration):
    write(source, folder, scheme, format=format)
    add_scales(folder, "k_scale", "v_scale")
    declaration = declaration or {"kv_cache_scheme": FP8_CACHE}
    update(folder / "config.json", lambda config: config["quantization_config"].update(declaration))
    return folder


def test_compressed_tensors_keeps_it_through_convert_and_quantize(source, tmp_path):
    start = with_cache(source, tmp_path / "in")
    moeq.convert(start, tmp_path / "converted")
    moeq.quantize(start, tmp_path / "quantized", scheme="fp8-block")  # whose usual format is fp8
    for name in ("converted", "quantized"):
        assert quantization_config(tmp_path / name)["kv_cache_scheme"] == FP8_CACHE
        assert load_all(tmp_path / name)[f"{ATTENTION}.k_scale"] == 0.5
        assert moeq.verify(tmp_path / name, against=start, quick=True)["passed"]


@pytest.mark.parametrize(("scheme", "format"), [("fp8-block", "fp8"), ("w4a8-fp8", "w4afp8"), ("mxfp4", "mxfp4")])
def test_the_publishers_own_formats_keep_it(source, tmp_path, scheme, format):
    if format == "mxfp4":
        tiny_model("gpt_oss", source := tmp_path / "gpt-oss", hidden=128, intermediate=128, experts=4, layers=1)
    moeq.convert(with_cache(source, tmp_path / "in", scheme, format, kv_cache_quant_algo="FP8"), tmp_path / "out")
    assert quantization_config(tmp_path / "out")["kv_cache_quant_algo"] == "FP8"


def test_modelopt_keeps_it_in_both_files(source, tmp_path):
    start = with_cache(source, tmp_path / "in", "nvfp4-a16", "modelopt")
    update(start / "hf_quant_config.json", lambda side: side["quantization"].update(kv_cache_quant_algo="FP8"))
    moeq.convert(start, tmp_path / "out", engine="vllm")
    assert quantization_config(tmp_path / "out")["kv_cache_scheme"] == FP8_CACHE
    side = json.loads((tmp_path / "out" / "hf_quant_config.json").read_text())
    assert side["quantization"]["kv_cache_quant_algo"] == "FP8"


def test_quark_keeps_its_group_and_the_entries_that_go_with_it(source, tmp_path):
    published = with_fp8_attention(write(source, tmp_path / "fp8", "fp8-block"))
    start = write(published, tmp_path / "in", "fp8-block", format="quark")
    add_scales(start, "k_proj.output_scale", "v_proj.output_scale")
    outputs = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False}
    entries = dict.fromkeys(("*k_proj", "*v_proj"), quantization_config(start)["global_quant_config"])
    entries = {glob: entry | {"output_tensors": outputs} for glob, entry in entries.items()}
    update(start / "config.json", lambda config: config["quantization_config"].update(layer_quant_config=entries))
    update(
        start / "config.json", lambda config: config["quantization_config"]["export"].update(kv_cache_group=[*entries])
    )
    moeq.quantize(start, tmp_path / "out", scheme="mxfp4")
    config = quantization_config(tmp_path / "out")
    assert config["export"]["kv_cache_group"] == ["*k_proj", "*v_proj"]
    assert {glob: entry for glob, entry in config["layer_quant_config"].items() if "k_proj" in glob} == {
        "*k_proj": entries["*k_proj"]
    }
    assert moeq.verify(tmp_path / "out", quick=True)["passed"]


def test_modelslim_keeps_it_and_the_types_of_its_scales(source, tmp_path):
    start = write(source, tmp_path / "in", "w8a8", format="modelslim")
    add_scales(start, "k_proj.kv_cache_scale")
    declaration = {"kv_cache_type": "C8", f"{ATTENTION}.k_proj.kv_cache_scale": "C8"}
    update(start / SLIM, lambda description: description.update(declaration))
    moeq.convert(start, tmp_path / "out")
    assert json.loads((tmp_path / "out" / SLIM).read_text()).items() >= declaration.items()


@pytest.mark.parametrize("flags", [{"format": "quark"}, {"target": "hopper"}, {"engine": "atom"}])
def test_another_format_is_refused_with_a_way_out_that_works(source, tmp_path, flags):
    start = with_cache(source, tmp_path / "in")
    for run in (moeq.convert, lambda *paths, **options: moeq.quantize(*paths, scheme="fp8-tensor", **options)):
        with pytest.raises(moeq.MoeqError, match=r"Write format compressed-tensors; .* kv_cache_scheme in"):
            run(start, tmp_path / "out", **flags)
    assert not (tmp_path / "out").exists()
    update(start / "config.json", lambda config: config["quantization_config"].update(kv_cache_scheme=None))
    assert moeq.convert(start, tmp_path / "out", **flags)["moe_layers"] == 1
