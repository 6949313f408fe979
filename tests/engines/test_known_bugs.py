"""What an engine would misread is written another way, guarded, given its flag, or refused."""

import json
from fnmatch import fnmatch

import pytest

import moeq
from moeq.checkpoint.reader import Checkpoint
from moeq.engines import ENGINES, CheckpointTraits
from moeq.formats.moe import ExpertShape
from moeq.formats.schemes import SCHEMES
from tests.support.engine_cases import edited
from tests.support.interop import quantization_config, with_fp8_attention, write
from tests.support.models import tiny_model

CT = "compressed-tensors"
NO_FUSION = "--disable-shared-experts-fusion"


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    root = tmp_path_factory.mktemp("sources")

    def source(model_type):
        if not (root / model_type).exists():
            tiny_model(model_type, root / model_type, hidden=256, intermediate=256, experts=4, layers=1)
        return root / model_type

    return source


def commands(folder, engine):
    return [one["command"] for one in moeq.inspect(folder)["loads_in"] if one["engine"] == engine]


@pytest.mark.parametrize(
    ("model_type", "flags"),
    [
        ("deepseek_v3", {"scheme": "fp8-block", "target": "rocm"}),
        ("deepseek_v3", {"scheme": "w8a8"}),
        ("qwen3_next", {"scheme": "fp8-block"}),
        ("glm4_moe", {"scheme": "mxfp4-a4", "target": "rocm"}),
        ("glm4_moe", {"scheme": "w4a16"}),
        ("glm5_next", {"scheme": "w4a16"}),
        ("bailing_hybrid", {"scheme": "fp8-block"}),
        ("minimax_m3_vl", {"scheme": "fp8-block"}),
        ("qwen4_exp", {"scheme": "fp8-block"}),
    ],
)
def test_a_shared_expert_that_sglang_fuses_gets_its_layer_s_scheme(sources, tmp_path, model_type, flags):
    folder = write(sources(model_type), tmp_path / "out", engine="sglang", **flags)
    written = Checkpoint.open(folder)
    assert [linear.scheme for linear in written.linears.values()] == [written.layers[0].scheme] * 3
    assert commands(folder, "sglang") and not any(NO_FUSION in command for command in commands(folder, "sglang"))
    assert moeq.verify(folder, quick=True)["passed"]


def test_a_shared_expert_that_sglang_leaves_alone_stays_unquantized(sources, tmp_path):
    assert not Checkpoint.open(write(sources("deepseek_v3"), tmp_path / "out", "w4a16", engine="sglang")).linears


def test_an_fp8_source_s_shared_expert_is_not_left_for_sglang_to_fuse(sources, tmp_path):
    """In compressed-tensors, SGLang asks only whether the shared expert is ignored."""
    source = write(sources("deepseek_v3"), tmp_path / "fp8", "fp8-block", shared_experts=True)
    written = Checkpoint.open(write(source, tmp_path / "out", "w4a16", engine="sglang"))
    assert [linear.scheme.name for linear in written.linears.values()] == ["w4a16"] * 3
    mixed = write(source, tmp_path / "mixed", "w4a16")
    assert all(NO_FUSION in command for command in commands(mixed, "sglang"))
    with pytest.raises(moeq.MoeqError, match=NO_FUSION):
        moeq.convert(mixed, tmp_path / "converted", engine="sglang")


@pytest.mark.parametrize(("experts", "fused"), [(256, True), (384, False)])
def test_sglang_fuses_kimi_s_shared_expert_only_at_deepseek_s_size(experts, fused):
    layers = [(SCHEMES["fp8-block"], ExpertShape(experts, 7168, 2048))]
    assert bool(ENGINES["sglang"].bugs(CheckpointTraits("kimi_k2", "fp8", layers, shared_expert_differs=True))) == fused


@pytest.mark.parametrize(("model_type", "differs"), [("glm4_moe", True), ("deepseek_v3", True), ("qwen3_moe", False)])
def test_sglang_s_command_turns_fusion_off_where_a_shared_expert_differs(sources, tmp_path, model_type, differs):
    summary = moeq.quantize(sources(model_type), tmp_path / "out", scheme="w8a8")
    assert summary["loads_in"] == moeq.inspect(tmp_path / "out")["loads_in"]
    loaders = [one for one in summary["loads_in"] if one["engine"] == "sglang"]
    assert {(NO_FUSION in one["command"], NO_FUSION in one["note"]) for one in loaders} == {(differs, differs)}


def test_sglang_is_refused_where_the_shared_expert_must_stay(sources, tmp_path):
    folder = write(sources("glm4_moe"), tmp_path / "fp8", "fp8-block")
    with pytest.raises(moeq.MoeqError, match=f"leave out --engine, and serve it with {NO_FUSION}"):
        moeq.convert(folder, tmp_path / "out", engine="sglang")
    (tmp_path / "recipe.yaml").write_text("scheme: w4a16\nmodules: {shared: bf16}")
    with pytest.raises(moeq.MoeqError, match=NO_FUSION):
        moeq.quantize(sources("glm4_moe"), tmp_path / "out", recipe=tmp_path / "recipe.yaml", engine="sglang")


def test_sglang_s_quark_w4a8_is_refused_and_guarded(sources, tmp_path):
    with pytest.raises(moeq.MoeqError, match="gpt-oss's activation"):
        write(sources("qwen3_moe"), tmp_path / "sglang", "mxfp4-a8", static=True, engine="sglang", target="rocm")
    folder = write(sources("qwen3_moe"), tmp_path / "atom", "mxfp4-a8", static=True, engine="atom")
    assert quantization_config(folder)["requantization_method"] == "quark_mxfp4"
    assert commands(folder, "atom") and not commands(folder, "sglang") and moeq.inspect(folder)["cautions"] == []


@pytest.mark.parametrize(("model_type", "guarded"), [("qwen3_moe", True), ("minimax_m2", True), ("granitemoe", False)])
def test_packed_mxfp4_that_sglang_would_skip_is_guarded(sources, tmp_path, model_type, guarded):
    folder = write(sources(model_type), tmp_path / "out", "mxfp4")
    assert ("linear_fp8_config" in quantization_config(folder)) == guarded != bool(commands(folder, "sglang"))
    assert moeq.inspect(folder)["cautions"] == []
    moeq.convert(folder, tmp_path / "quark", format="quark")
    assert "linear_fp8_config" not in quantization_config(tmp_path / "quark")


@pytest.mark.parametrize(
    ("model_type", "root", "modules"),
    [
        ("deepseek_v3", "deepseek_v3", ["self_attn.qkv_a_proj_with_mqa", "self_attn.kv_b_proj", "self_attn.o_proj"]),
        ("deepseek_v3", "deepseek_v3", ["mlp.shared_experts.up_gate_proj", "mlp.shared_experts.down_proj"]),
        ("deepseek_v32", "deepseek_v3", ["self_attn.wq_b", "self_attn.wk", "self_attn.weights_proj"]),
        ("glm4_moe", "model", ["self_attn.qkv_proj", "self_attn.enable_all_reduce.o_proj"]),
        ("ernie4_5_moe", "ernie", ["self_attn.qkv_proj", "mlp.shared_experts.up_gate_proj"]),
    ],
)
def test_fastdeploy_finds_unquantized_modules_under_its_own_names(sources, tmp_path, model_type, root, modules):
    folder = write(sources(model_type), tmp_path / "out", "fp8-block", engine="fastdeploy")
    patterns = quantization_config(folder)["modules_to_not_convert"]

    def is_left_alone(module):
        name = f"{root}.layers.0.{module}"
        return any(fnmatch(name, pattern) or fnmatch(name, f"{pattern}.*") for pattern in patterns)

    assert all(map(is_left_alone, modules)) and not is_left_alone("mlp.experts")
    assert commands(folder, "fastdeploy")


def test_fastdeploy_is_not_listed_for_a_config_that_lacks_its_names(sources, tmp_path):
    folder = write(sources("deepseek_v3"), tmp_path / "out", "fp8-block", engine="fastdeploy")
    config = json.loads((folder / "config.json").read_text())
    names = config["quantization_config"]["modules_to_not_convert"]
    names[:] = [name for name in names if not name.startswith("deepseek_v3.")]
    (folder / "config.json").write_text(json.dumps(config))
    assert not commands(folder, "fastdeploy")


@pytest.mark.parametrize(
    ("model_type", "flags", "cause"),
    [
        ("mixtral", {"scheme": "fp8-block", "engine": "fastdeploy"}, "not known to load mixtral"),
        ("llama4_text", {"scheme": "w4a8-fp8"}, "router weights twice"),
        ("llama4_text", {"scheme": "fp8-channel", "engine": "vllm", "target": "blackwell"}, "--moe-backend triton"),
        ("qwen3_moe", {"scheme": "w4a8-fp8", "engine": "vllm", "static_activations": True}, "no --static-activations"),
        ("qwen3_moe", {"scheme": "mxfp4", "engine": "sglang", "format": CT}, "skips"),
        ("qwen3_moe", {"scheme": "nvfp4-a16", "engine": "transformers", "format": "modelopt"}, "cannot load"),
        ("granitemoe", {"scheme": "w4a16", "engine": "trtllm", "format": CT}, "not known to load granitemoe"),
        ("qwen3_moe", {"scheme": "w4a16", "engine": "trtllm", "format": CT, "target": "rocm"}, "on MI355"),
    ],
)
def test_what_an_engine_would_get_wrong_is_refused(sources, tmp_path, model_type, flags, cause):
    with pytest.raises(moeq.MoeqError, match=cause):
        moeq.quantize(sources(model_type), tmp_path / "out", dry_run=True, **flags)


def test_llama_4_for_vllm_avoids_the_kernel_that_weights_twice(sources, tmp_path):
    made_for_it = write(sources("llama4_text"), tmp_path / "vllm", "fp8-channel", engine="vllm")
    assert quantization_config(made_for_it)["quant_method"] == "quark"
    loaders = moeq.quantize(sources("llama4_text"), tmp_path / "out", scheme="fp8-channel")["loads_in"]
    with_flag = {one["hardware"] for one in loaders if "--moe-backend triton" in one["command"]}
    assert with_flag == {"Hopper", "Blackwell"}


def test_mxfp4_for_vllm_on_blackwell_declares_the_activations_that_it_computes_with(sources, tmp_path):
    flags = {"scheme": "mxfp4", "engine": "vllm", "target": "blackwell"}
    assert moeq.quantize(sources("qwen3_moe"), tmp_path / "out", dry_run=True, **flags)["scheme"] == "mxfp4-a4"


@pytest.mark.parametrize("tp", [1, 2])
def test_commands_have_the_size_that_the_checkpoint_was_made_for(sources, tmp_path, tp):
    summary = moeq.quantize(sources("qwen3_moe"), tmp_path / "out", scheme="w4a16", engine="vllm", tp=tp)
    assert summary["loads_in"] == moeq.inspect(tmp_path / "out")["loads_in"]
    command = f"vllm serve {{model}} --tensor-parallel-size {tp}"
    assert set(commands(tmp_path / "out", "vllm")) == {command, f"VLLM_ROCM_USE_AITER=1 {command}"}


def test_sglang_keeps_deepseek_s_latent_projection_out_of_mxfp4(sources, tmp_path):
    for model_type, is_needed in (("deepseek_v3", True), ("glm4_moe", False)):
        flags = {"scheme": "mxfp4-a4", "engine": "sglang", "target": "rocm", "dry_run": True}
        command = moeq.quantize(sources(model_type), tmp_path / "out", **flags)["served"]["command"]
        assert ("SGLANG_USE_MLA_ABSORB_BF16=1" in command) == is_needed


def test_sglang_s_int8_loader_gets_no_other_scheme(sources, tmp_path):
    source = with_fp8_attention(write(sources("qwen3_moe"), tmp_path / "fp8", "fp8-block"))
    assert not commands(write(source, tmp_path / "any", "w8a8"), "sglang")
    made_for_it = write(source, tmp_path / "sglang", "w8a8", engine="sglang")
    assert commands(made_for_it, "sglang") and not Checkpoint.open(made_for_it).linears


def test_a_kernel_ready_checkpoint_is_guarded_against_atom_and_an_older_one_is_warned_of(sources, tmp_path):
    folder = write(sources("qwen3_moe"), tmp_path / "out", "mxfp4", target="rocm")
    assert moeq.inspect(folder)["cautions"] == []
    older = edited(folder, tmp_path / "older", lambda config: config.pop("activation_scheme"))
    assert "atom may load this without an error" in moeq.inspect(older)["cautions"][0]
    assert moeq.verify(older, quick=True, against=sources("qwen3_moe"))["passed"]
