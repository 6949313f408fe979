"""`--dense` and a recipe's `modules`: which linears outside the routed experts are quantized, and how."""

import re

import pytest
import torch

import moeq
from moeq.checkpoint.reader import Checkpoint
from moeq.errors import MoeqError
from tests.support.interop import our_weights, relative_error
from tests.support.models import tiny_model
from tests.support.tiny import file_bytes, load_all

CT = "compressed-tensors"
QKV = ("q_proj", "k_proj", "v_proj")
MLP = ("gate_proj", "up_proj", "down_proj")
MLA = ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj")


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source") / "qwen"
    tiny_model("qwen3_moe", folder, hidden=128, intermediate=128, experts=2, head_dim=64, mlp_only_layers=[0])
    return folder


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    """MLA, a dense layer, and a layer with a shared expert."""
    folder = tmp_path_factory.mktemp("source") / "deepseek"
    sizes = {"q_lora_rank": 128, "kv_lora_rank": 128, "v_head_dim": 64, "first_k_dense_replace": 1}
    tiny_model("deepseek_v3", folder, hidden=128, intermediate=128, experts=4, **sizes)
    return folder


def schemes_by_leaf(folder):
    """The names of the schemes of the quantized linears, by each one's name inside its layer."""
    linears = Checkpoint.open(folder).linears
    return {re.sub(r".*layers\.\d+\.", "", module): linear.scheme.name for module, linear in linears.items()}


def named(block, leaves, scheme):
    return {f"{block}.{leaf}": scheme for leaf in leaves}


def by_recipe(source, tmp_path, text, **flags):
    (tmp_path / "recipe.yaml").write_text(text)
    moeq.quantize(source, tmp_path / "out", recipe=tmp_path / "recipe.yaml", **flags)
    return tmp_path / "out"


def assert_sound(folder, source):
    """It passes `verify`, and its saved recipe makes it again."""
    result = moeq.verify(folder, quick=True)
    assert result["passed"], result["problems"]
    moeq.quantize(source, again := folder.with_name("again"), recipe=folder / "moeq-recipe.yaml")
    assert file_bytes(again) == file_bytes(folder)


@pytest.mark.parametrize(
    ("scheme", "dense", "flags", "format"),
    [
        ("fp8-block", "fp8-block", {}, "fp8"),
        ("fp8-tensor", "fp8-tensor", {"format": "fp8"}, "fp8"),
        ("fp8-block", "fp8-channel", {}, CT),
        ("w4a16", "fp8-block", {}, CT),
        ("w4a16", "w8a8", {}, CT),
        ("w4a16", "w4a16", {"group_size": 32}, CT),
        ("mxfp4", "mxfp4", {}, CT),
        ("nvfp4-a16", "nvfp4-a16", {}, CT),
        ("nvfp4-a16", "fp8-channel", {"format": "modelopt"}, "modelopt"),
        ("nvfp4-a16", "nvfp4-a16", {"engine": "trtllm"}, "modelopt"),
        ("mxfp4-a4", "fp8-channel", {"engine": "vllm", "target": "rocm"}, "quark"),
        ("mxfp4-a4", "mxfp4-a4", {"engine": "atom"}, "quark"),
        ("w4a8", "w8a8", {"engine": "vllm-ascend"}, "modelslim"),
        ("w4a8-fp8", "fp8-block", {"format": "w4afp8"}, "w4afp8"),
        ("mxfp4", "fp8-tensor", {"target": "rocm"}, "moeq"),
        ("w4a8", "w4a8", {"target": "paddle"}, "moeq"),
    ],
    ids=str,
)
def test_attention_and_dense_mlps_are_quantized_and_nothing_else(qwen, tmp_path, scheme, dense, flags, format):
    summary = moeq.quantize(qwen, folder := tmp_path / "out", scheme=scheme, dense=dense, **flags)
    assert summary["format"] == format and sum(summary["linears"].values()) == 2 * 4 + 3
    assert schemes_by_leaf(folder) == named("self_attn", (*QKV, "o_proj"), dense) | named("mlp", MLP, dense)
    original, written = load_all(qwen), load_all(folder)
    weights = our_weights(folder)
    for module in Checkpoint.open(folder).linears:
        assert 0 < relative_error(weights[module], original[f"{module}.weight"]) < (0.2 if "4" in dense else 0.04)
    for name in ("lm_head.weight", "model.embed_tokens.weight", "model.layers.1.mlp.gate.weight"):
        assert torch.equal(written[name], original[name])
    assert_sound(folder, qwen)


def test_the_default_is_experts_only(deepseek, tmp_path):
    assert moeq.quantize(deepseek, tmp_path / "out", scheme="fp8-channel")["linears"] == {}


@pytest.mark.parametrize(("dense", "suffix"), [("fp8-tensor", "weight_scale"), ("nvfp4-a16", "weight_global_scale")])
def test_modules_that_engines_join_share_their_scale(tmp_path, dense, suffix):
    model = tiny_model("qwen3_moe", tmp_path / "unused", hidden=128, intermediate=128, experts=2, layers=1)
    attention = model.model.layers[0].self_attn
    attention.k_proj.weight.data *= 16
    model.save_pretrained(tmp_path / "in")
    moeq.quantize(tmp_path / "in", tmp_path / "out", scheme="w4a16", dense=dense)
    tensors = load_all(tmp_path / "out")
    q, k, v, o = (tensors[f"model.layers.0.self_attn.{leaf}.{suffix}"].item() for leaf in (*QKV, "o_proj"))
    assert q == k == v != o
    if dense == "fp8-tensor":
        assert k == pytest.approx(attention.k_proj.weight.abs().max().item() / 448)


@pytest.mark.parametrize(
    ("dense", "reaches_kv_b"), [("fp8-block", True), ("fp8-channel", True), ("mxfp4", False), ("w8a8", False)]
)
def test_kv_b_proj_is_dynamic_fp8_or_stays(deepseek, tmp_path, dense, reaches_kv_b, caplog):
    moeq.quantize(deepseek, folder := tmp_path / "out", scheme="w4a16", dense=dense)
    attention = [leaf for leaf in MLA if reaches_kv_b or leaf != "kv_b_proj"]
    mlps = named("mlp", MLP, dense) | named("mlp.shared_experts", MLP, dense)
    assert schemes_by_leaf(folder) == named("self_attn", attention, dense) | mlps
    assert ("kv_b_proj stays as it is, like 1 more" in caplog.text) != reaches_kv_b
    assert_sound(folder, deepseek)


@pytest.mark.parametrize("flags", [{"shared_experts": True}, {"engine": "sglang"}], ids=str)
def test_shared_experts_follow_the_routed_ones_where_that_is_asked_or_needed(deepseek, tmp_path, flags):
    moeq.quantize(deepseek, folder := tmp_path / "out", scheme="w4a16", dense="fp8-channel", **flags)
    found = schemes_by_leaf(folder)
    assert (found["mlp.shared_experts.up_proj"], found["mlp.up_proj"]) == ("w4a16", "fp8-channel")
    assert_sound(folder, deepseek)


def test_a_shared_expert_gets_static_scales_where_its_layer_has_them(tmp_path):
    tiny_model("glm4_moe", tmp_path / "in", hidden=128, intermediate=128, experts=4, layers=1, tokenizer=True)
    flags = {"scheme": "fp8-tensor", "static_activations": True, "engine": "sglang", "calibration_tokens": 64}
    assert moeq.quantize(tmp_path / "in", tmp_path / "out", **flags)["linears"] == {
        "fp8-tensor (static activations)": 3
    }


def test_a_pattern_beats_a_role_which_beats_dense(deepseek, tmp_path):
    rules = "{Attention: w8a16, shared: bf16, o_proj: {scheme: w4a16, group_size: 32}, '*.q_b_*': fp8, head: fp8}"
    folder = by_recipe(deepseek, tmp_path, f"scheme: w4a16\ndense: mxfp4\nmodules: {rules}")
    wanted = named("self_attn", ("q_a_proj", "kv_a_proj_with_mqa"), "w8a16") | named("mlp", MLP, "mxfp4")
    wanted |= {"self_attn.o_proj": "w4a16", "self_attn.q_b_proj": "fp8-channel", "lm_head": "fp8-channel"}
    assert schemes_by_leaf(folder) == wanted
    assert Checkpoint.open(folder).linears["model.layers.1.self_attn.o_proj"].scheme.weights.block == (1, 32)
    assert_sound(folder, deepseek)


@pytest.mark.parametrize(("pattern", "has_router"), [("layers.1.*", False), ("mlp.gate", True), ("router", True)])
def test_a_router_is_quantized_only_by_name(qwen, tmp_path, pattern, has_router):
    folder = by_recipe(qwen, tmp_path, f"target: hopper\nmodules: {{routed: w4a16, '{pattern}': w8a16}}")
    assert ("mlp.gate" in schemes_by_leaf(folder)) == has_router
    assert_sound(folder, qwen)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("modules: {atention: fp8}", "is no role.*Did you mean attention"),
        ("modules: {'*.experts.*': fp8}", "take `scheme` and `layers`"),
        ("modules: {embed_tokens: fp8}", "matches no linear module"),
        ("modules: {q_a_proj: fp8}", "q_a_proj with kv_a_proj_with_mqa into one matmul"),
        ("modules: {kv_b_proj: mxfp4}", "kv_b_proj cannot be mxfp4"),
        ("modules: {attention: }", "has no scheme"),
        ("modules: [attention]", "must be roles or patterns"),
        ("modules: {routed: mxfp4}", "both speak of the routed experts"),
        ("modules: {head: fp8}\nformat: quark", "its head to be unquantized"),
        ("dense: fp8-channel\nformat: fp8", "holds one scheme"),
        ("dense: fp8-block\nformat: modelopt", "cannot hold fp8-block outside the experts.*--dense fp8-channel"),
        ("dense: fp8-tensor\nformat: modelopt", "What works: --static-activations"),
        ("dense: w4a16\nengine: atom", "it does not load w4a16 outside the experts"),
        ("modules: {router: fp8-block}\nengine: vllm", "not known to load a quantized router"),
    ],
)
def test_what_cannot_be_met_is_refused_by_name(deepseek, tmp_path, text, message):
    with pytest.raises(MoeqError, match=message):
        by_recipe(deepseek, tmp_path, f"scheme: fp8-block\n{text}")
    assert not (tmp_path / "out").exists()


def test_dense_rounds_or_widens_a_sources_quantized_linears(qwen, tmp_path):
    moeq.quantize(qwen, source := tmp_path / "in", scheme="fp8-block", dense="fp8-block")
    moeq.quantize(source, tmp_path / "same", scheme="w4a16", dense="fp8-block")
    published, kept = our_weights(source), our_weights(tmp_path / "same")
    assert all(torch.equal(kept[module], published[module]) for module in Checkpoint.open(source).linears)
    assert moeq.quantize(source, tmp_path / "other", scheme="w4a16", dense="w8a16")["linears"] == {"w8a16": 11}
    assert moeq.quantize(source, tmp_path / "widened", scheme="w4a16", dense="bf16")["widened_modules"] == 11


def test_no_rank_may_split_a_block_of_attention(tmp_path):
    tiny_model("qwen3_moe", tmp_path / "in", hidden=128, intermediate=512, experts=2, layers=1, head_dim=128)
    flags = {"scheme": "fp8-block", "engine": "vllm", "target": "hopper", "tp": 4, "dry_run": True}
    moeq.quantize(tmp_path / "in", tmp_path / "out", **flags)
    with pytest.raises(MoeqError, match=r"64 of the 256 channels of .*_proj.*--tp 1 or 2;"):
        moeq.quantize(tmp_path / "in", tmp_path / "out", dense="fp8-block", **flags)


def test_the_default_format_is_one_that_keeps_a_sources_fp8_attention(qwen, tmp_path):
    moeq.quantize(qwen, source := tmp_path / "in", scheme="fp8-block", dense="fp8-channel", target="hopper")
    for summary in (moeq.convert(source, tmp_path / "a"), moeq.quantize(source, tmp_path / "b", scheme="fp8-block")):
        assert (summary["format"], summary["linears"]) == (CT, {"fp8-channel": 11})


def test_attention_of_unknown_parts_is_left_and_named(tmp_path):
    tiny_model("kimi_linear", tmp_path / "in", hidden=128, intermediate=128, experts=4)
    (left,) = moeq.quantize(tmp_path / "in", tmp_path / "out", scheme="w4a16", dense="fp8")["skipped_modules"].values()
    assert sorted(left) == sorted(f"model.layers.0.self_attn.{leaf}" for leaf in (*QKV, "o_proj"))
    assert "model.layers.1.self_attn.o_proj" in Checkpoint.open(tmp_path / "out").linears


def test_dense_is_refused_where_it_would_change_nothing(tmp_path):
    tiny_model("inkling2_text", tmp_path / "in", hidden=128, intermediate=128, experts=4)
    with pytest.raises(MoeqError, match="--dense finds no attention or MLP"):
        moeq.quantize(tmp_path / "in", tmp_path / "out", scheme="w4a16", dense="fp8")
