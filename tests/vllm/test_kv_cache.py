"""vLLM's own loader puts a carried KV cache's scales into its attention layers, under the options that moeq prints."""

import shlex

import pytest
import torch

import moeq
from tests.support import vllm_cpu
from tests.support.interop import with_fp8_attention, write
from tests.support.kv_caches import FP8_CACHE, add_tensors, declare, published, scale_of, scales_in
from tests.support.models import tiny_model

pytestmark = pytest.mark.interop

CT = "compressed-tensors"
STANDARD = (CT, "fp8", "modelopt", "quark")
EXPERTS = {"scheme": "fp8-tensor", "static": True}
"""The one scheme that vLLM builds on a CPU in all four formats."""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    tiny_model("qwen3_moe", folder := tmp_path_factory.mktemp("source") / "model", hidden=128, intermediate=128)
    return folder


@pytest.fixture(autouse=True)
def without_kernels(monkeypatch):
    """This CPU has no kernels for an FP8 cache or FP8 experts. So only attention's weights are made ready to run."""
    choose = vllm_cpu.CpuPlatform.get_attn_backend_cls

    def choose_as_for_16_bits(selected, attn_selector_config, **options):
        return choose(selected, attn_selector_config._replace(kv_cache_dtype="auto"), **options)

    def process_attention(model, *_, **__):
        for layer in attention_layers(model):
            layer.quant_method.process_weights_after_loading(layer)

    monkeypatch.setattr(vllm_cpu.CpuPlatform, "get_attn_backend_cls", staticmethod(choose_as_for_16_bits))
    monkeypatch.setattr("vllm.model_executor.model_loader.base_loader.process_weights_after_loading", process_attention)


def attention_layers(model):
    return [module for module in model.modules() if hasattr(module, "_k_scale")]


def vllm_entry(folder):
    return next(loader for loader in moeq.inspect(folder)["loads_in"] if loader["engine"] == "vllm")


def as_served(folder, operands="kv", **options):
    """Whether each layer has an FP8 cache, and its scales, under the printed command's --kv-cache-dtype."""
    words = shlex.split(vllm_entry(folder)["command"])
    dtype = words[words.index("--kv-cache-dtype") + 1] if "--kv-cache-dtype" in words else "auto"
    with vllm_cpu.loaded(folder, kv_cache_dtype=dtype, **options) as model:
        return [
            [layer.kv_cache_dtype.startswith("fp8")]
            + [getattr(layer, f"_{operand}_scale").squeeze().tolist() for operand in operands]
            for layer in attention_layers(model)
        ]


def expected(operands="kv"):
    return [[True] + [scale_of(layer, operand) for operand in operands] for layer in range(2)]


@pytest.mark.parametrize(
    ("format", "operands"),
    [
        *((format, ("k", "v")) for format in STANDARD),
        (CT, ("k", "v", "q")),
        ("fp8", ("k", "v", "q", "prob")),
        ("quark", ("k", "v", "q", "prob")),
    ],
)
def test_its_attention_layers_get_our_scales(source, tmp_path, format, operands):
    start = published(source, tmp_path / "in", "quark", tensors=scales_in("quark", operands), **EXPERTS)
    moeq.convert(start, tmp_path / "ready", target="hopper")
    moeq.convert(tmp_path / "ready", tmp_path / "out", format=format)
    assert as_served(tmp_path / "out", operands) == expected(operands)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "deepseek_v3"])
def test_the_plug_in_loads_them_from_a_kernel_ready_checkpoint(tmp_path, model_type):
    tiny_model(model_type, tmp_path / "source", hidden=128, intermediate=128, topk_method="noaux_tc")
    operands = ("k", "v", "q", "prob")
    start = published(tmp_path / "source", tmp_path / "in", "fp8", tensors=scales_in("fp8", operands), **EXPERTS)
    moeq.convert(start, tmp_path / "ready", target="hopper")
    assert as_served(tmp_path / "ready", operands) == expected(operands)


@pytest.mark.parametrize("format", STANDARD)
def test_the_plug_in_loads_them_from_a_standard_checkpoint(source, tmp_path, format):
    moeq.convert(published(source, tmp_path / "in", **EXPERTS), tmp_path / "out", format=format)
    assert as_served(tmp_path / "out", quantization="moeq") == expected()


@pytest.mark.parametrize("format", STANDARD)
def test_a_declaration_with_no_scales_gives_scales_of_one(source, tmp_path, format):
    moeq.convert(published(source, tmp_path / "in", "modelopt", tensors={}, **EXPERTS), tmp_path / "out", format=format)
    assert as_served(tmp_path / "out") == [[True, 1, 1]] * 2


@pytest.mark.parametrize("format", STANDARD)
def test_a_dropped_cache_is_in_16_bits(source, tmp_path, format):
    moeq.convert(published(source, tmp_path / "in", **EXPERTS), tmp_path / "out", format=format, kv_cache="none")
    assert as_served(tmp_path / "out") == [[False, 1, 1]] * 2


@pytest.mark.parametrize("format", ["fp8", "quark"])
def test_the_printed_option_is_needed(source, tmp_path, format):
    moeq.convert(published(source, tmp_path / "in", **EXPERTS), tmp_path / "out", format=format)
    with vllm_cpu.loaded(tmp_path / "out") as model:
        assert [layer.kv_cache_dtype for layer in attention_layers(model)] == ["auto", "auto"]


def test_quarks_entries_suit_attention_in_another_scheme_than_the_experts(source, tmp_path, monkeypatch):
    block_fp8 = "vllm.model_executor.layers.quantization.quark.schemes.quark_w8a8_fp8"
    monkeypatch.setattr(f"{block_fp8}.init_fp8_linear_kernel", lambda **_: None)  # its CPU kernel needs AMX
    start = with_fp8_attention(write(source, tmp_path / "in", "fp8-block"))
    add_tensors(start, scales_in("fp8", "kvq"))
    moeq.quantize(start, tmp_path / "out", scheme="fp8-channel", format="quark")
    assert moeq.inspect(tmp_path / "out")["other_quantized_modules"] == 8
    assert as_served(tmp_path / "out", "kvq") == expected("kvq")


def test_it_loads_a_scale_for_each_head(source, tmp_path):
    heads = vllm_cpu.engine_config(source).model_config.get_total_num_kv_heads()
    factors = torch.arange(1.0, heads + 1)
    tensors = {name: scale * factors.view(-1, 1, 1) for name, scale in scales_in(CT).items()}
    scheme = FP8_CACHE | {"strategy": "attn_head"}
    moeq.convert(
        published(source, tmp_path / "in", tensors=tensors, kv_cache_scheme=scheme, **EXPERTS), tmp_path / "out"
    )
    wanted = [[True] + [(scale_of(layer, operand) * factors).tolist() for operand in "kv"] for layer in range(2)]
    assert heads > 1 and as_served(tmp_path / "out") == wanted


def test_the_comparison_sees_a_wrong_scale_and_a_lost_declaration(source, tmp_path):
    moeq.convert(published(source, tmp_path / "in", **EXPERTS), folder := tmp_path / "out", format=CT)
    add_tensors(folder, {"model.layers.1.self_attn.v_scale": torch.tensor([3.0])})
    assert as_served(folder) == [expected()[0], [True, scale_of(1, "k"), 3]]
    declare(folder, kv_cache_scheme=None)
    assert not as_served(folder)[0][0]


@pytest.mark.parametrize("format", [CT, "modelopt"])
def test_it_leaves_out_the_scales_of_mla_and_moeq_says_so(tmp_path, format):
    tiny_model("deepseek_v3", tmp_path / "source", hidden=128, intermediate=128, topk_method="noaux_tc")
    moeq.convert(published(tmp_path / "source", tmp_path / "in", **EXPERTS), tmp_path / "out", format=format)
    assert [scales for _, *scales in as_served(tmp_path / "out")] == [[1, 1]] * 2
    assert "not known to load the KV cache's scales" in vllm_entry(tmp_path / "out")["note"]
