"""A source's quantized KV cache goes through every format that can hold it, and no other drops it unasked."""

import json
from itertools import product

import pytest
import torch
import transformers
from safetensors.torch import save_file
from typer.testing import CliRunner

import moeq
import moeq.hf
from moeq.checkpoint.reader import Checkpoint
from moeq.cli import app
from moeq.display.checkpoint import inspection_text, summary_text
from moeq.integrations.generate import generate
from tests.support.interop import quantization_config, with_fp8_attention, write
from tests.support.kv_caches import (
    FP8_CACHE,
    SIDE_FILE,
    SUFFIXES,
    add_tensors,
    declare,
    declare_modelopt,
    declare_quark,
    flags_for,
    published,
    scales_in,
    update,
)
from tests.support.models import tiny_model
from tests.support.tiny import file_bytes, load_all, tiny_checkpoint

CT = "compressed-tensors"
VENDORS = (CT, "fp8", "modelopt", "quark")
ATTENTION = "model.layers.0.self_attn"
DESCRIPTION = "quant_model_description.json"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("source") / "model", experts=2, hidden=128)


@pytest.fixture(scope="module")
def latent_source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("latent") / "model"
    tiny_model("deepseek_v3", folder, hidden=128, intermediate=128, experts=8)
    return folder


def cache_tensors(folder):
    return {name: one for name, one in load_all(folder).items() if "attn" in name and "weight" not in name}


def assert_holds(folder, tensors):
    torch.testing.assert_close(cache_tensors(folder), tensors, rtol=0, atol=0)


def declaration(folder):
    """What each format's engines look at."""
    config = quantization_config(folder)
    found = {key: config[key] for key in ("kv_cache_scheme", "kv_cache_quant_algo") if config.get(key)}
    if (folder / SIDE_FILE).exists():
        found["side"] = json.loads((folder / SIDE_FILE).read_text())["quantization"]["kv_cache_quant_algo"]
    for glob in config.get("export", {}).get("kv_cache_group", []):
        outputs = config["layer_quant_config"][glob]["output_tensors"]
        found[glob] = outputs["dtype"], outputs["qscheme"], outputs["is_dynamic"]
    return {key: value for key, value in found.items() if value}


DECLARATIONS = {
    CT: {"kv_cache_scheme": FP8_CACHE},
    "moeq": {"kv_cache_scheme": FP8_CACHE},
    "fp8": {"kv_cache_quant_algo": "FP8"},
    "modelopt": {"kv_cache_scheme": FP8_CACHE, "side": "FP8"},
    "quark": dict.fromkeys(("*k_proj", "*v_proj"), ("fp8_e4m3", "per_tensor", False)),
}


def problems(folder, **options):
    return " ".join(moeq.verify(folder, quick=True, **options)["problems"])


# Carrying


@pytest.mark.parametrize(("first", "second"), list(product(VENDORS, SUFFIXES)))
def test_each_format_gets_it_under_its_own_keys_and_names(source, tmp_path, first, second):
    moeq.convert(published(source, tmp_path / "in", first), tmp_path / "out", **flags_for(second))
    assert_holds(tmp_path / "out", scales_in(second))
    assert declaration(tmp_path / "out") == DECLARATIONS[second]
    assert problems(tmp_path / "out") == ""


@pytest.mark.parametrize("format", SUFFIXES)
def test_quantize_carries_it_too(source, tmp_path, format):
    start = published(source, tmp_path / "in", "modelopt", "nvfp4-a16")
    moeq.quantize(start, tmp_path / "out", scheme="fp8-block", **flags_for(format))
    assert_holds(tmp_path / "out", scales_in(format))
    assert declaration(tmp_path / "out") == DECLARATIONS[format]


@pytest.mark.parametrize(
    ("operands", "route"),
    [
        ((), ("fp8", "modelopt", "quark", "moeq", CT)),
        (("k", "v"), ("fp8", "modelopt", "quark", "moeq", CT)),
        (("k", "v", "q"), ("fp8", "quark", CT, "moeq")),
        (("k", "v", "q", "prob"), ("fp8", "quark", "moeq")),
    ],
)
def test_a_round_trip_gives_the_same_bytes(source, tmp_path, operands, route):
    folder = published(source, tmp_path / "in", "quark", tensors=scales_in("quark", operands))
    for step, format in enumerate([*route, route[0]]):
        moeq.convert(folder, folder := tmp_path / str(step), **flags_for(format))
        assert_holds(folder, scales_in(format, operands))
        assert declaration(folder) == DECLARATIONS[format]
    assert file_bytes(folder) == file_bytes(tmp_path / "0")
    assert problems(folder) == ""


def test_llm_compressors_bf16_scales_are_widened_and_its_zero_points_left_out(source, tmp_path):
    tensors = {name: scale.bfloat16() for name, scale in scales_in(CT).items()}
    tensors |= {name.replace("scale", "zero_point"): torch.zeros(1, dtype=torch.float8_e4m3fn) for name in tensors}
    moeq.convert(published(source, tmp_path / "in", tensors=tensors), tmp_path / "out", format="quark")
    assert_holds(tmp_path / "out", scales_in("quark"))
    assert problems(tmp_path / "out") == ""


def test_one_kv_scale_becomes_both(source, tmp_path):
    tensors = {f"{ATTENTION}.kv_scale": torch.tensor(0.5)}
    start = published(source, tmp_path / "in", "fp8", tensors=tensors, kv_cache_scheme="static")
    moeq.convert(start, tmp_path / "out", format=CT)
    assert_holds(tmp_path / "out", {f"{ATTENTION}.{name}_scale": torch.tensor([0.5]) for name in "kv"})


def test_modelopts_side_file_alone_declares_it(source, tmp_path):
    start = published(source, tmp_path / "in", "modelopt")
    update(start / "config.json", lambda config: config.pop("quantization_config"))
    moeq.convert(start, tmp_path / "out", format="modelopt")
    assert declaration(tmp_path / "out") == DECLARATIONS["modelopt"]


def test_quarks_entries_keep_the_scheme_of_quantized_projections(source, tmp_path):
    start = with_fp8_attention(write(source, tmp_path / "in", "fp8-block"))
    add_tensors(start, scales_in("fp8"))
    moeq.quantize(start, tmp_path / "out", scheme="mxfp4", format="quark")
    config = quantization_config(tmp_path / "out")
    assert [glob for glob in config["layer_quant_config"] if "k_proj" in glob] == ["*k_proj"]
    assert config["layer_quant_config"]["*k_proj"]["weight"]["qscheme"] == "per_block"
    assert problems(tmp_path / "out") == ""


@pytest.mark.parametrize("format", SUFFIXES)
def test_without_a_cache_nothing_speaks_of_one(source, tmp_path, format):
    folder = write(source, tmp_path / "out", "fp8-block", **flags_for(format))
    assert Checkpoint.open(folder).kv_cache is None
    assert not [key for key in quantization_config(folder) if "kv_cache" in key]


def test_scales_that_nothing_declares_are_copied_and_turn_no_cache_on(source, tmp_path):
    start = published(source, tmp_path / "in", kv_cache_scheme=None)
    for format in ("quark", "fp8"):
        moeq.convert(start, tmp_path / format, format=format)
        assert_holds(tmp_path / format, scales_in(CT))
        assert declaration(tmp_path / format) == {}
        assert problems(tmp_path / format) == ""


# Refusing and dropping


def per_head(source, folder):
    tensors = {name: scale * torch.tensor([1.0, 2.0]).view(2, 1, 1) for name, scale in scales_in(CT).items()}
    return published(source, folder, tensors=tensors, kv_cache_scheme=FP8_CACHE | {"strategy": "attn_head"})


def dynamic(source, folder):
    return published(source, folder, tensors={}, kv_cache_scheme=FP8_CACHE | {"dynamic": True})


def with_prob(source, folder):
    return published(source, folder, "quark", tensors=scales_in("quark", ("k", "v", "prob")))


def without_v(source, folder):
    return published(source, folder, "fp8", tensors=scales_in("fp8", "k"))


def nvfp4(source, folder):
    tensors = scales_in("modelopt") | {f"{ATTENTION}.k_proj.k_bias": torch.ones(2, 64)}
    declare_modelopt(published(source, folder, "modelopt", tensors=tensors), "NVFP4_AFFINE", "NVFP4_AFFINE")
    return folder


def int8(source, folder):
    write(source, folder, "w8a8", format="modelslim")
    (folder / "moeq.json").unlink()
    names = [f"{ATTENTION}.{name}_proj.kv_cache_{part}" for name in "kv" for part in ("scale", "offset")]
    add_tensors(folder, {name: torch.full((128,), 0.5) for name in names})
    update(folder / DESCRIPTION, lambda types: types.update(dict.fromkeys(["kv_cache_type", *names], "C8")))
    return folder


def latent_by_quark(source, folder):
    tensors = {f"{ATTENTION}.kv_b_proj.output_scale": torch.tensor(0.5)}
    declare_quark(published(source, folder, "quark", tensors=tensors, kv_cache_quant_config={}), ["*kv_b_proj"])
    return folder


def latent_by_modelopt(source, folder):
    return published(source, folder, "modelopt")


UNUSUAL = [
    (per_head, CT, {"target": "hopper"}, "a scale for each head"),
    (per_head, CT, {"format": "quark"}, "a scale for each head"),
    (dynamic, CT, {"format": "modelopt"}, "dynamic scales"),
    (with_prob, "quark", {"format": CT}, "prob scales"),
    (without_v, "fp8", {"format": CT}, f"the k scale of {ATTENTION} alone"),
    (nvfp4, "modelopt", {"target": "hopper"}, "the type nvfp4_affine"),
    (int8, "modelslim", {"engine": "vllm"}, "the type int8"),
    (latent_by_quark, "quark", {"format": "fp8"}, "the tensor .*kv_b_proj.output_scale"),
    (latent_by_modelopt, "modelopt", {"format": "quark"}, "scales for MLA's latent cache"),
]


@pytest.fixture(params=UNUSUAL, ids=lambda case: case[0].__name__)
def unusual(request, source, latent_source, tmp_path):
    make, own, flags, cause = request.param
    return make(latent_source if "latent" in make.__name__ else source, tmp_path / "in"), own, flags, cause


def test_what_a_format_cannot_hold_is_refused_by_name_and_both_ways_out_work(unusual, tmp_path):
    start, own, flags, cause = unusual
    with pytest.raises(moeq.MoeqError, match=f"which has {cause}.* --kv-cache none .* --format .*{own}"):
        moeq.convert(start, tmp_path / "out", **flags)
    assert not (tmp_path / "out").exists()

    moeq.convert(start, tmp_path / "kept", format=own)
    assert_holds(tmp_path / "kept", cache_tensors(start))
    assert Checkpoint.open(tmp_path / "kept").kv_cache.spec == Checkpoint.open(start).kv_cache.spec
    for name, options in {"dropped": flags, "dropped-in-own": {"format": own}}.items():
        moeq.convert(start, tmp_path / name, kv_cache="none", **options)
        assert_holds(tmp_path / name, {})
        assert Checkpoint.open(tmp_path / name).kv_cache is None
    assert [problems(tmp_path / name) for name in ("kept", "dropped", "dropped-in-own")] == ["", "", ""]


def test_with_no_flag_a_format_that_holds_it_is_picked(unusual, tmp_path):
    start = unusual[0]
    assert moeq.convert(start, tmp_path / "out")["kv_cache"] == moeq.inspect(start)["kv_cache"]


def test_modelslim_keeps_the_types_of_its_scales(source, tmp_path):
    moeq.convert(start := int8(source, tmp_path / "in"), tmp_path / "out")
    assert json.loads((tmp_path / "out" / DESCRIPTION).read_text()) == json.loads((start / DESCRIPTION).read_text())


@pytest.mark.parametrize(("scheme", "format"), [("w4a8-fp8", "w4afp8"), ("mxfp4", "mxfp4")])
def test_a_format_with_no_convention_keeps_only_what_it_came_with(source, tmp_path, scheme, format):
    if format == "mxfp4":
        tiny_model("gpt_oss", source := tmp_path / "gpt-oss", hidden=128, intermediate=128, experts=4)
    start = published(source, tmp_path / "in", format, scheme, scales_in("fp8"), kv_cache_quant_algo="FP8")
    moeq.convert(start, tmp_path / "own", format=format)
    assert declaration(tmp_path / "own") == DECLARATIONS["fp8"]
    moeq.convert(start, tmp_path / "other", format=CT)
    assert_holds(tmp_path / "other", cache_tensors(start) | scales_in(CT))
    with pytest.raises(moeq.MoeqError, match=f"format {format}: it cannot hold the source's KV cache"):
        moeq.convert(tmp_path / "other", tmp_path / "back", format=format)


def test_dequantizing_needs_the_flag_and_the_recipe_keeps_it(source, tmp_path):
    start = published(source, tmp_path / "in")
    with pytest.raises(moeq.MoeqError, match=r"format plain: it cannot hold the source's KV cache .*--kv-cache none"):
        moeq.quantize(start, tmp_path / "out", scheme="bf16")
    moeq.quantize(start, tmp_path / "out", scheme="bf16", kv_cache="None")
    moeq.quantize(start, tmp_path / "again", recipe=tmp_path / "out" / "moeq-recipe.yaml")
    assert "kv_cache: none" in (tmp_path / "out" / "moeq-recipe.yaml").read_text()
    assert file_bytes(tmp_path / "again") == file_bytes(tmp_path / "out")
    assert_holds(tmp_path / "out", {})


def test_a_drop_is_remembered_by_conversions_before_and_after_it(source, tmp_path):
    moeq.convert(published(source, tmp_path / "in"), tmp_path / "kept", format="quark")
    moeq.convert(tmp_path / "kept", tmp_path / "dropped", kv_cache="none")
    moeq.convert(tmp_path / "dropped", tmp_path / "later", target="hopper")
    assert problems(tmp_path / "dropped") == problems(tmp_path / "later") == ""


def test_another_value_of_the_flag_is_refused(source, tmp_path):
    with pytest.raises(moeq.MoeqError, match="kv_cache is 'int8', but must be fp8"):
        moeq.quantize(source, tmp_path / "out", scheme="mxfp4", kv_cache="int8")


def test_a_scale_that_is_not_finite_is_refused(source, tmp_path):
    tensors = scales_in(CT) | {f"{ATTENTION}.v_scale": torch.tensor([torch.nan])}
    with pytest.raises(moeq.MoeqError, match=f"{ATTENTION}.v_scale holds NaN"):
        moeq.convert(published(source, tmp_path / "in", tensors=tensors), tmp_path / "out")


# Verifying


@pytest.fixture(params=SUFFIXES)
def carried(request, source, tmp_path):
    """With no moeq.json, so that no checksum gives a fault away."""
    moeq.convert(start := published(source, tmp_path / "in"), tmp_path / "out", **flags_for(request.param))
    (tmp_path / "out" / "moeq.json").unlink()
    assert problems(tmp_path / "out", against=start) == ""
    return tmp_path / "out", start, f"{ATTENTION}.{SUFFIXES[request.param]['v']}"


def test_verify_fails_on_a_changed_scale(carried):
    folder, start, name = carried
    add_tensors(folder, {name: load_all(folder)[name] * (1 + 2.0**-20)})
    assert f"Tensor {name}, a scale of the KV cache, differs" in problems(folder, against=start)


def test_verify_fails_on_a_missing_scale(carried):
    folder, start, name = carried
    save_file({key: one for key, one in load_all(folder).items() if key != name}, folder / "model.safetensors")
    assert f"The KV cache lacks the v scale of {ATTENTION}" in problems(folder, against=start)


def test_verify_fails_on_a_lost_declaration(carried):
    folder, start, _ = carried
    declare(folder, kv_cache_scheme=None, kv_cache_quant_algo=None, layer_quant_config={})
    assert "KV cache" in problems(folder, against=start)


def test_verify_fails_on_a_declaration_that_was_changed_or_added(source, tmp_path):
    moeq.convert(published(source, tmp_path / "in"), tmp_path / "changed", format=CT)
    declare(tmp_path / "changed", kv_cache_scheme=FP8_CACHE | {"dynamic": True})
    assert "declared as fp8 per tensor, dynamic, and in the source as fp8" in problems(tmp_path / "changed")
    declare(write(source, tmp_path / "added", "fp8-block", format=CT), kv_cache_scheme=FP8_CACHE)
    assert "its source has none" in problems(tmp_path / "added")


def test_verify_passes_a_vendors_cache_against_the_original(source, tmp_path):
    moeq.convert(published(source, tmp_path / "in"), tmp_path / "out", format="quark")
    assert problems(tmp_path / "out", against=source) == ""


# Telling the user


def test_inspect_and_the_summary_show_it(source, tmp_path):
    summary = moeq.convert(published(source, tmp_path / "in"), tmp_path / "out", target="hopper")
    for text in (summary_text(summary), inspection_text(moeq.inspect(tmp_path / "out"))):
        assert "fp8 per tensor; scales in 4 tensors (k, v)" in text
    assert moeq.inspect(source)["kv_cache"] is None


@pytest.mark.parametrize(
    ("format", "engine", "flag"),
    [
        (CT, "vllm", None),
        ("modelopt", "vllm", None),
        ("fp8", "vllm", "--kv-cache-dtype fp8"),
        ("quark", "vllm", "--kv-cache-dtype fp8"),
        ("fp8", "sglang", None),
        (CT, "sglang", "--kv-cache-dtype fp8_e4m3"),
        ("quark", "atom", "--kv_cache_dtype fp8"),
    ],
)
def test_the_command_turns_the_cache_on_where_the_engine_does_not(source, tmp_path, format, engine, flag):
    start = published(source, tmp_path / "in", scheme="fp8-block" if format == "fp8" else "fp8-channel")
    scheme = "nvfp4-a16" if format == "modelopt" else "fp8-block" if format == "fp8" else "fp8-channel"
    summary = moeq.quantize(start, tmp_path / "out", scheme=scheme, format=format, engine=engine, dry_run=True)
    commands = [loader["command"] for loader in summary["loads_in"] if loader["engine"] == engine]
    assert commands and all(flag in command if flag else "cache" not in command for command in commands)
    assert ("atom discards the KV cache's scales." in summary["cautions"]) == (engine == "atom")


def test_an_engine_that_ignores_the_scales_is_not_told_to_round_without_them(source, tmp_path):
    loaders = moeq.inspect(per_head(source, tmp_path / "in"))["loads_in"]
    sglang = next(loader for loader in loaders if loader["engine"] == "sglang")
    assert "not known to load the KV cache's scales" in sglang["note"] and "cache" not in sglang["command"]


@pytest.mark.parametrize("format", ["quark", "moeq"])
def test_the_whole_model_loads_and_runs_alike_in_each_format(tmp_path, format):
    tiny_model("qwen3_moe", tmp_path / "source", hidden=128, intermediate=128, tokenizer=True)
    start = published(tmp_path / "source", tmp_path / "in")
    moeq.convert(start, tmp_path / "kept", **flags_for(format))
    _, info = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "kept", output_loading_info=True)
    assert not info["unexpected_keys"] and not info["missing_keys"]
    kept, before = ("".join(generate(folder, "Why?", 8, "cpu")) for folder in (tmp_path / "kept", start))
    assert kept == before != ""
    assert moeq.verify(tmp_path / "kept", tokens=64)["passed"]


def test_the_command_line_drops_it(source, tmp_path):
    start = published(source, tmp_path / "in")
    for name, options in {"convert": [], "quantize": ["--scheme", "mxfp4"]}.items():
        arguments = [name, str(start), "-o", str(tmp_path / name), "--kv-cache", "none", *options]
        assert CliRunner().invoke(app, arguments).exit_code == 0
        assert_holds(tmp_path / name, {})
