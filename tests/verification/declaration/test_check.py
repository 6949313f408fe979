"""A declaration that does not describe the tensors is found, in every format, and a sound one is left alone."""

import json
import shutil
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import moeq
from moeq.checkpoint.reader import Checkpoint
from moeq.errors import MoeqError
from moeq.formats.checkpoints.registry import FORMATS
from moeq.verification.declaration.check import DECLARATION_CHECKS, declaration_problems
from tests.support.interop import with_fp8_attention, write
from tests.support.models import MODEL_TYPES, tiny_model
from tests.support.publishers import BLOCK_FP8, blocks, deepseek_v4, kimi, kimi_config, publish
from tests.support.tiny import load_all, save_checkpoint, tiny_tensors

EXPERTS, ATTENTION = "model.layers.1.mlp.experts", "model.layers.1.self_attn.o_proj"
CT, MODELOPT_FILE, MODELSLIM_FILE = "compressed-tensors", "hf_quant_config.json", "quant_model_description.json"
USUAL_SCHEMES = {
    CT: "w4a16",
    "fp8": "fp8-block",
    "modelopt": "nvfp4-a16",
    "quark": "mxfp4",
    "w4afp8": "w4a8-fp8",
    "modelslim": "w4a8",
}


def problems_of(folder):
    return declaration_problems(Checkpoint.open(folder))


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """moeq's output in a format, for a model with a head of its own."""
    root, (tensors, config) = tmp_path_factory.mktemp("declaration"), tiny_tensors(experts=2, hidden=128)
    source = save_checkpoint(root / "source", tensors | {"lm_head.weight": torch.ones(50, 128)}, config)

    @cache
    def output(format):
        if format == "moeq":
            return write(source, root / format, "mxfp4", target="rocm")
        if format in ("mxfp4", "quark-gpt-oss"):
            tiny_model("gpt_oss", root / "gpt-oss", experts=2)
            scheme, static = ("mxfp4", False) if format == "mxfp4" else ("mxfp4-a8", True)
            return write(root / "gpt-oss", root / format, scheme, static, format=format)
        if format == "deepseek-v4":
            deepseek_v4(root / "published")
            moeq.convert(root / "published", output=root / format, engine="vllm")
            return root / format
        return source if format == "plain" else write(source, root / format, USUAL_SCHEMES[format], format=format)

    return output


def edited(folder, copy, changes):
    """A copy with JSON values changed. A key is a file's name and the keys within it, with `/` between.

    `Q` stands for config.json's `quantization_config`. A function takes the old value, and None removes it.
    """
    shutil.copytree(folder, copy)
    for path, value in changes.items():
        file, *parents, last = path.replace("Q/", "config.json/quantization_config/").split("/")
        parent = document = json.loads((copy / file).read_text()) if (copy / file).exists() else {}
        for key in parents:
            parent = parent.setdefault(key, {})
        old = parent.pop(last, None)
        if value is not None:
            parent[last] = value(old) if callable(value) else value
        (copy / file).write_text(json.dumps(document))
    return copy


def plus(*names):
    return lambda old: [*old, *names]


def minus(piece):
    return lambda old: [name for name in old if piece not in name]


def also_in_groups_of_32(groups):
    first = groups["group_0"]
    return groups | {"later": first | {"weights": first["weights"] | {"group_size": 32}}}


GROUP = "Q/config_groups/group_0"
SIDE = f"{MODELOPT_FILE}/quantization"
FAULTS = [
    (CT, {"Q/ignore": plus("re:.*experts.*")}, "`ignore` leaves it unquantized"),
    (CT, {"Q/ignore": plus(f"{EXPERTS}.1.up_proj")}, f"read by compressed-tensors: {EXPERTS} is stored as w4a16"),
    (CT, {"Q/ignore": plus("Linear")}, "`ignore` leaves it unquantized"),
    (CT, {"Q/ignore": plus("re:(")}, "cannot be read"),
    (CT, {"Q/ignore": "lm_head"}, "list of names"),
    (CT, {"Q/ignore": []}, "read by SGLang: lm_head (like 8 more) is given no scheme"),
    (CT, {f"{GROUP}/targets": ["re:.*nothing$"]}, "nothing gives it a scheme"),
    (CT, {f"{GROUP}/targets": [r"re:.*layers\.0\..*experts"]}, f"{EXPERTS} is stored as w4a16, but nothing"),
    (CT, {f"{GROUP}/targets": ["re:.*experts.*down_proj"]}, "nothing gives it a scheme"),
    (CT, {f"{GROUP}/targets": ["Linear"], "Q/ignore": ["lm_head"]}, "(like 7 more) is stored unquantized"),
    (CT, {f"{GROUP}/targets": ["Linear"], "Q/ignore": ["re:.*attn"]}, "lm_head is stored unquantized"),
    (CT, {f"{GROUP}/format": "int-quantized"}, "its `format` is 'int-quantized'"),
    (CT, {f"{GROUP}/format": None, "Q/format": "dense"}, "its `format` is 'dense'"),
    (CT, {"Q/format": "float-quantized"}, "overall `format` is 'float-quantized'"),
    (CT, {"Q/quantization_status": "frozen"}, "`quantization_status` is not 'compressed'"),
    (CT, {f"{GROUP}/weights/dynamic": True}, "declared `dynamic`"),
    (CT, {"Q/config_groups": also_in_groups_of_32}, "declared as w4a16 (groups of 32), but stored as w4a16"),
    (CT, {f"{SIDE}/quant_algo": "FP8"}, f"{MODELOPT_FILE} declares another format"),
    (CT, {f"{MODELSLIM_FILE}/version": "1.0.0"}, f"{MODELSLIM_FILE} declares another format"),
    (CT, {"config.json/text_config/quantization_config": BLOCK_FP8}, "In config.json's text_config"),
    ("fp8", {"Q/modules_to_not_convert": plus(EXPERTS)}, "vLLM, SGLang, transformers"),
    ("fp8", {"Q/modules_to_not_convert": plus(f"{EXPERTS}.1.up_proj")}, f"read by vLLM, SGLang: {EXPERTS} is"),
    ("fp8", {"Q/modules_to_not_convert": plus(f"re:{EXPERTS}$")}, f"read by vLLM, SGLang: {EXPERTS} is"),
    ("fp8", {"Q/modules_to_not_convert": plus("mlp")}, "read by SGLang:"),
    ("fp8", {"Q/modules_to_not_convert": minus(ATTENTION)}, f"{ATTENTION} is stored unquantized"),
    ("fp8", {"Q/modules_to_not_convert": ["self_attn"]}, "read by vLLM, transformers:"),
    ("fp8", {"Q/ignored_layers": ["lm_head"]}, "missing from `ignored_layers`"),
    ("fp8", {"Q/weight_block_size": None}, "`weight_block_size` is None"),
    ("fp8", {"Q/activation_scheme": "static"}, "`activation_scheme` is 'static'"),
    ("fp8", {"Q/store_dtype": "mxfp4"}, "`store_dtype`"),
    ("deepseek-v4", {"config.json/expert_dtype": "fp8"}, "`expert_dtype` is 'fp8'"),
    ("deepseek-v4", {"Q/modules_to_not_convert": plus("layers.0.self_attn.qkv_proj")}, "k_proj (like 2 more)"),
    ("w4afp8", {"Q/modules_to_not_convert": None}, "stored unquantized"),
    ("w4afp8", {"Q/modules_to_not_convert": plus(EXPERTS)}, "leaves it unquantized"),
    ("mxfp4", {"Q/modules_to_not_convert": plus("model.layers.*.mlp")}, "read by transformers:"),
    ("modelopt", {"Q/ignore": plus("*experts*")}, "In config.json"),
    ("modelopt", {"Q/ignore": plus("layers.1")}, f"read by vLLM: {EXPERTS} is"),
    ("modelopt", {"Q/ignore": minus("lm_head")}, "lm_head is stored unquantized"),
    ("modelopt", {"Q/quant_algo": "NVFP4"}, "declared as nvfp4, but stored as nvfp4-a16"),
    ("modelopt", {"Q/quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
    ("modelopt", {"Q/group_size": 32}, "`group_size` is 32"),
    ("modelopt", {"Q/quant_algo": "MIXED_PRECISION", "Q/quantized_layers": {}}, "nothing gives it a scheme"),
    ("modelopt", {f"{SIDE}/group_size": 32}, f"In {MODELOPT_FILE}"),
    ("modelopt", {f"{SIDE}/exclude_modules": plus("model.layers.1*")}, f"In {MODELOPT_FILE}"),
    ("modelopt", {f"{SIDE}/exclude_modules": minus(ATTENTION)}, f"{ATTENTION} is stored unquantized"),
    ("quark-gpt-oss", {"Q/exclude": plus(f"{EXPERTS}.1.gate_up_proj")}, f"read by vLLM, ATOM, Quark: {EXPERTS} is"),
    ("quark", {"Q/exclude": plus("re:.*experts")}, "read by vLLM, ATOM:"),
    ("quark", {"Q/exclude": plus(f"{EXPERTS}.1.up_proj")}, f"read by vLLM, ATOM, Quark: {EXPERTS} is"),
    ("quark", {"Q/exclude": ["lm_head", "*self_attn*"]}, "read by vLLM:"),
    ("quark", {"Q/layer_quant_config/*up_proj": {"weight": None}}, "nothing gives it a scheme"),
    ("quark", {"Q/export/kv_cache_group": None}, "`export.kv_cache_group` is missing"),
    ("quark", {"Q/export/weight_format": "fake_quantized"}, "`export.weight_format`"),
    ("modelslim", {f"{MODELSLIM_FILE}/{EXPERTS}.0.up_proj.weight": "FLOAT"}, "its type is 'FLOAT'"),
    ("modelslim", {f"{MODELSLIM_FILE}/{ATTENTION}.weight": "W8A8_DYNAMIC"}, f"{ATTENTION} is stored as FLOAT"),
    ("modelslim", {f"{MODELSLIM_FILE}/{ATTENTION}.weight": None}, "its type is None"),
    ("modelslim", {f"{MODELSLIM_FILE}/group_size": 128}, "`group_size` is not 0"),
    ("moeq", {"Q/linears": [{"scheme": {}, "modules": [ATTENTION]}]}, f"{ATTENTION} is declared quantized"),
    ("plain", {"Q/bits": 4}, "nothing is quantized"),
    ("fp8", {"Q/weight_block_size": [64, 64]}, "`weight_block_size` is [64, 64]"),
    ("quark", {"Q/global_quant_config/weight/group_size": 16}, "but stored as mxfp4"),
    ("modelopt", {f"{SIDE}/quant_algo": "FP8"}, "but stored as nvfp4-a16"),
    ("fp8", {"Q/quant_method": "fp9"}, "no `quant_method` that moeq knows"),
]


@pytest.mark.parametrize(("format", "changes", "message"), FAULTS)
def test_a_planted_fault_is_named(outputs, tmp_path, format, changes, message):
    problems = "\n".join(problems_of(edited(outputs(format), tmp_path / "bad", changes)))
    assert message in problems
    assert str(tmp_path) not in problems


@pytest.mark.parametrize(
    ("format", "changes"),
    [
        (CT, {f"{GROUP}/weights/group_size": 64}),
        (CT, {f"{GROUP}/weights/num_bits": 8}),
        (CT, {f"{GROUP}/weights/type": "float"}),
        ("w4afp8", {"Q/group_size": 64}),
    ],
)
def test_an_integer_scheme_that_the_shapes_rule_out_does_not_even_open(outputs, tmp_path, format, changes):
    with pytest.raises(MoeqError, match=r"experts"):
        problems_of(edited(outputs(format), tmp_path / "bad", changes))


@pytest.mark.parametrize("format", [name for name in FORMATS if name in DECLARATION_CHECKS])  # others check their own
def test_every_format_has_a_check_that_passes_our_output_and_fails_a_fault(outputs, format):
    assert format in DECLARATION_CHECKS and format in [fault[0] for fault in FAULTS]
    assert Checkpoint.open(outputs(format)).format.name == format
    assert problems_of(outputs(format)) == []


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_our_output_passes_in_every_family(tmp_path, model_type):
    tiny_model(model_type, tmp_path / "source", hidden=128, intermediate=128, experts=4)
    for format in (CT, "modelopt", "quark"):
        assert problems_of(write(tmp_path / "source", tmp_path / format, "fp8-channel", format=format)) == []


@pytest.mark.parametrize("format", [CT, "modelopt", "quark"])
def test_layers_of_their_own_schemes_pass_beside_fp8_attention(tmp_path, format):
    source = save_checkpoint(tmp_path / "source", *tiny_tensors(layers=12, experts=2, hidden=128))
    source = with_fp8_attention(write(source, tmp_path / "fp8", "fp8-block", format="fp8"))
    (tmp_path / "recipe.yaml").write_text("scheme: mxfp4\nlayers: {1: bf16, 2: fp8-channel}")
    moeq.quantize(source, tmp_path / "out", recipe=tmp_path / "recipe.yaml", format=format)
    assert problems_of(source) == problems_of(tmp_path / "out") == []


@pytest.mark.parametrize("name", ["source", "standard", "kernel-ready"])
def test_released_checkpoints_pass(name):
    assert problems_of(Path(__file__).parents[2] / "data" / "v1" / name) == []


def test_published_checkpoints_pass(tmp_path):
    publish(tmp_path / "deepseek-v3", blocks(), blocks(), BLOCK_FP8)
    deepseek_v4(tmp_path / "deepseek-v4")
    publish(tmp_path / "kimi", kimi, None, kimi_config() | {"ignore": ["lm_head", "re:.*self_attn.*"]})
    assert [problems_of(folder) for folder in tmp_path.iterdir()] == [[], [], []]


def test_matrices_that_engines_never_quantize_need_not_be_listed(tmp_path):
    publish(tmp_path / "model", blocks(), blocks(), BLOCK_FP8, shards=1)
    names = ["lm_head", "model.layers.0.self_attn.indexer.weights_proj", "model.layers.1.eh_proj", "mtp.fc"]
    tensors = load_all(tmp_path / "model") | {f"{name}.weight": torch.ones(8, 8) for name in names}
    save_file(tensors, tmp_path / "model" / "model.safetensors")
    assert problems_of(tmp_path / "model") == []


def test_another_tool_s_checkpoint_need_suit_only_one_engine(outputs, tmp_path):
    for name, exclude in {"globs": ["lm_head", "*self_attn*"], "none": []}.items():
        (edited(outputs("quark"), tmp_path / name, {"Q/exclude": exclude}) / "moeq.json").unlink()
    assert problems_of(tmp_path / "globs") == []
    assert "stored unquantized" in problems_of(tmp_path / "none")[0]
