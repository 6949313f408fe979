"""vLLM's own loader gets the right values from FP8 attention, 4-bit experts and a KV cache's scales together."""

import json
from unittest import mock

import pytest
import torch

import moeq
from moeq.engines import ENGINES
from tests.support import vllm_cpu
from tests.support.engine_cases import Sources, unloaded_tensors
from tests.support.interop import our_weights, relative_error
from tests.support.kv_caches import SUFFIXES
from tests.support.models import tiny_model
from tests.support.tiny import load_all
from tests.support.vllm_unprocessed import load_unprocessed

pytestmark = pytest.mark.interop

CT = "compressed-tensors"
MIXTURES = {
    CT: {"scheme": "mxfp4", "dense": "fp8-channel"},
    "quark": {"scheme": "mxfp4-a4", "dense": "fp8-channel"},
    "modelopt": {"scheme": "nvfp4", "dense": "fp8-tensor", "static_activations": True},
}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])
LAYERS, EXPERTS = 2, 2


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source") / "model"
    tiny_model(
        "qwen3_moe", folder, hidden=128, intermediate=128, experts=EXPERTS, layers=LAYERS, head_dim=64, tokenizer=True
    )
    return folder


@pytest.fixture(scope="module", params=MIXTURES)
def mixture(request, source, tmp_path_factory):
    format, folder = request.param, tmp_path_factory.mktemp("mixture") / "model"
    moeq.quantize(source, folder, format=format, kv_cache="fp8", calibration_tokens=128, **MIXTURES[format])
    return format, folder


def load(folder):
    """This CPU has no attention kernel for an FP8 cache, so it is given the one for 16 bits."""
    choose = vllm_cpu.CpuPlatform.get_attn_backend_cls

    def choose_as_for_16_bits(selected, attn_selector_config, **options):
        return choose(selected, attn_selector_config._replace(kv_cache_dtype="auto"), **options)

    with mock.patch.object(vllm_cpu.CpuPlatform, "get_attn_backend_cls", staticmethod(choose_as_for_16_bits)):
        return load_unprocessed(folder, kv_cache_dtype="fp8")


def fp8_values(linear):
    """Where each joined part has one scale, vLLM's kernels take the largest for all."""
    scale = getattr(linear, "weight_scale", torch.ones(1)).data
    return linear.weight.float() * (scale.view(-1, 1) if len(scale) == len(linear.weight) else scale.max())


def fp4_values(experts, name):
    """The stack w13 or w2. vLLM's kernels take gate's global scale for up too."""
    found = dict(experts.named_parameters())
    codes = found.get(f"{name}_weight_packed", found.get(f"{name}_weight")).view(torch.uint8).long()
    values, scales = E2M1[torch.stack([codes & 15, codes >> 4], -1).flatten(-2)], found[f"{name}_weight_scale"]
    if scales.dtype == torch.uint8:
        return values * (2.0 ** (scales.float() - 127)).repeat_interleave(32, -1)
    outer = found[f"{name}_weight_scale_2"]
    return values * (scales.float() * outer.view(EXPERTS, -1)[:, :1, None]).repeat_interleave(16, -1)


def weights_in(model):
    """The values of vLLM's joined parameters, by the checkpoint's names for their parts."""
    weights = {}
    for index, layer in enumerate(model.model.layers):
        attention, experts = layer.self_attn, layer.mlp.experts.routed_experts
        parts = [*fp8_values(attention.qkv_proj).chunk(3), fp8_values(attention.o_proj)]
        for name, part in zip("qkvo", parts, strict=True):
            weights[f"model.layers.{index}.self_attn.{name}_proj"] = part
        stacks = [*fp4_values(experts, "w13").chunk(2, 1), fp4_values(experts, "w2")]
        for name, stack in zip(("gate", "up", "down"), stacks, strict=True):
            weights |= {f"model.layers.{index}.mlp.experts.{e}.{name}_proj": stack[e] for e in range(EXPERTS)}
    return weights


def test_its_parameters_have_our_values_and_scales(source, mixture):
    format, folder = mixture
    model, original, stored = load(folder), load_all(source), load_all(folder)
    torch.testing.assert_close(weights_in(model), our_weights(folder), rtol=0, atol=0)
    for module, weight in weights_in(model).items():
        assert 0 < relative_error(weight, original[f"{module}.weight"]) < (0.04 if "attn" in module else 0.2)
    for index, layer in enumerate(model.model.layers):
        attention, prefix = layer.self_attn, f"model.layers.{index}.self_attn"
        attention.attn.quant_method.process_weights_after_loading(attention.attn)
        for operand in "kv":
            scale = stored[f"{prefix}.{SUFFIXES[format][operand]}"].item()
            found = getattr(attention.attn, f"_{operand}_scale").item()
            assert found == pytest.approx(scale, rel=2**-8)  # it may hold them in bf16
        if format == "modelopt":
            assert attention.qkv_proj.input_scale.tolist() == [stored[f"{prefix}.q_proj.input_scale"].item()] * 3
    assert "vllm" in [loader["engine"] for loader in moeq.inspect(folder)["loads_in"]]


@pytest.mark.parametrize(
    ("format", "scheme", "target"),
    [
        (CT, "mxfp4", "rocm"),
        ("quark", "mxfp4-a4", "rocm"),
        ("modelopt", "mxfp4", "rocm"),
        ("modelopt", "nvfp4", "blackwell"),
    ],
)
def test_it_goes_through_a_target_and_back_with_the_same_bytes(source, tmp_path, format, scheme, target):
    """AMD's chips have no kernel for NVFP4, and vLLM no loader for MXFP4 in modelopt."""
    flags = MIXTURES[format] | {"scheme": scheme, "format": format, "kv_cache": "fp8", "calibration_tokens": 128}
    moeq.quantize(source, folder := tmp_path / "out", **flags)
    moeq.convert(folder, tmp_path / "ready", target=target)
    moeq.convert(tmp_path / "ready", tmp_path / "back", format=format)
    for name in ("model.safetensors", "config.json"):
        assert (tmp_path / "back" / name).read_bytes() == (folder / name).read_bytes()


def test_the_comparison_sees_attention_that_is_not_declared(source, tmp_path):
    moeq.quantize(source, tmp_path / "out", scheme="nvfp4-a16", dense="fp8-channel", format="modelopt")
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    del config["quantization_config"]["quantized_layers"]["model.layers.1.self_attn.o_proj"]
    (tmp_path / "out" / "config.json").write_text(json.dumps(config))
    with pytest.raises((AssertionError, ValueError), match=r"layers\.1\.self_attn\.o_proj"):
        torch.testing.assert_close(weights_in(load(tmp_path / "out")), our_weights(tmp_path / "out"))


BESIDE = {CT: "fp8-channel", "quark": "fp8-channel", "modelopt": "nvfp4-a16", "fp8": None}
"""The experts' scheme in each format that holds several. `w4afp8` and `deepseek-v4` have the linears of `fp8`."""
LINEAR_ROWS = {
    (row.scheme, row.format, static)
    for row in (*ENGINES["vllm"].rows, *ENGINES["vllm"].linear_rows)
    for static in row.static
    if row.format in BESIDE and not row.experts_only
}


@pytest.fixture
def hopper_kernels():
    """These schemes ask for their chip and kernel even when told to choose none."""
    package = "vllm.model_executor.layers.quantization.compressed_tensors"
    kernel = mock.Mock(__name__="kernel")
    with (
        mock.patch(f"{package}.compressed_tensors.CompressedTensorsConfig._check_scheme_supported", return_value=True),
        mock.patch(f"{package}.schemes.compressed_tensors_wNa16.choose_mp_linear_kernel", return_value=kernel),
        mock.patch(f"{package}.schemes.compressed_tensors_w4a8_fp8.choose_mp_linear_kernel", return_value=kernel),
    ):
        yield


@pytest.mark.parametrize(("scheme", "format", "static"), sorted(LINEAR_ROWS))
def test_it_loads_every_tensor_of_a_row_outside_the_experts(source, tmp_path, scheme, format, static, hopper_kernels):
    experts = f"scheme: {BESIDE[format]}" if BESIDE[format] else f"scheme: {scheme}\nstatic_activations: {static}"
    rule = f"{{scheme: {scheme}, static_activations: {static}}}"
    (tmp_path / "recipe.yaml").write_text(f"{experts}\nformat: {format}\nmodules: {{attention: {rule}}}")
    moeq.quantize(source, tmp_path / "out", recipe=tmp_path / "recipe.yaml", calibration_tokens=128)
    assert unloaded_tensors(load_unprocessed(tmp_path / "out"), tmp_path / "out") == []


@pytest.mark.parametrize("format", [CT, "quark", "modelopt"])
@pytest.mark.parametrize("model_type", ["deepseek_v3", "minimax_m2", "granitemoeshared"])
def test_it_finds_each_module_of_a_mixture_under_its_own_names(tmp_path, model_type, format):
    """It joins MLA's first two projections, and renames MiniMax's MoE block."""
    experts = "nvfp4-a16" if format == "modelopt" else "w8a8"
    head = "" if format == "quark" else ", head: fp8"
    rules = f"{{o_proj: {experts}{head}}}"
    (tmp_path / "recipe.yaml").write_text(f"scheme: {experts}\ndense: fp8\nformat: {format}\nmodules: {rules}")
    moeq.quantize(Sources(tmp_path)(model_type), tmp_path / "out", recipe=tmp_path / "recipe.yaml")
    assert unloaded_tensors(load_unprocessed(tmp_path / "out"), tmp_path / "out") == []


@pytest.mark.parametrize("model_type", ["qwen3_moe", "deepseek_v3"])
def test_an_fp8_source_s_linears_stay_fp8_beside_nvfp4_experts(tmp_path, model_type):
    release, folder = Sources(tmp_path).written(model_type, "fp8-block", dense="fp8-block"), tmp_path / "out"
    assert moeq.quantize(release, folder, scheme="nvfp4-a16", engine="vllm")["widened_modules"] == 0
    model, published = load_unprocessed(folder), our_weights(release)
    assert unloaded_tensors(model, folder) == []
    o_proj = model.model.layers[0].self_attn.o_proj
    blocks = o_proj.weight.float().unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
    weight = (blocks * o_proj.weight_scale[:, None, :, None]).view(o_proj.weight.shape)
    assert torch.equal(weight, published["model.layers.0.self_attn.o_proj"])


def test_a_mixture_that_it_would_misread_is_never_written(tmp_path):
    source, flags = (
        Sources(tmp_path, layers=2)("granitemoehybrid"),
        {"scheme": "w8a8", "dense": "fp8", "format": "quark"},
    )
    with pytest.raises(moeq.MoeqError, match="vllm would compute it wrongly"):
        moeq.quantize(source, tmp_path / "out", **flags)
    moeq.quantize(source, tmp_path / "out", shared_experts=True, **flags)
    unloaded = unloaded_tensors(load_unprocessed(tmp_path / "out"), tmp_path / "out")
    assert unloaded == ["model.layers.0.mamba.A_log"]  # which it holds as -exp(A_log)


def test_a_shared_expert_keeps_its_own_scheme_beside_mla_in_fp8_blocks(tmp_path):
    """For SGLang's sake the attention's group is then for every `Linear`, which must not take the shared expert."""
    release, folder = Sources(tmp_path).written("deepseek_v3", "fp8-block", dense="fp8-block"), tmp_path / "out"
    moeq.quantize(release, folder, scheme="w4a16", engine="sglang")
    groups = json.loads((folder / "config.json").read_text())["quantization_config"]["config_groups"].values()
    assert [group["weights"]["num_bits"] for group in groups if "Linear" in group["targets"]] == [8]
    model = load_unprocessed(folder)
    assert hasattr(model.model.layers[0].mlp.shared_experts.gate_up_proj, "weight_packed")
    assert unloaded_tensors(model, folder) == []
    assert moeq.verify(folder, quick=True)["problems"] == []
