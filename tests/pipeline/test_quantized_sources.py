"""Sources with no bf16 copy, and what becomes of the modules beside the routed experts."""

import json
import re
from fnmatch import fnmatchcase

import pytest
import torch
from safetensors.torch import save_file

import moeq
from moeq.checkpoint.reader import Checkpoint
from tests.support.interop import block_fp8, our_weights, quantization_config, relative_error, write
from tests.support.models import tiny_model
from tests.support.publishers import BLOCK_FP8, blocks, deepseek_v4, fp4, kimi, kimi_config, publish
from tests.support.tiny import load_all, save_checkpoint, tiny_checkpoint, tiny_tensors

POWERS = blocks(dtype=torch.float8_e8m0fnu, powers_of_two=True)
PUBLISHERS = {
    "partial-blocks": lambda folder: publish(folder, blocks(), blocks(), BLOCK_FP8, hidden=320, intermediate=192),
    "ue8m0": lambda folder: publish(folder, POWERS, POWERS, BLOCK_FP8 | {"scale_fmt": "ue8m0"}),
    "deepseek-v4": deepseek_v4,
    "kimi": lambda folder: publish(folder, kimi, None, kimi_config()),
}


def assert_verified(folder):
    result = moeq.verify(folder, quick=True)
    assert result["passed"] and result["source"], result["problems"]


def assert_unquantized(folder):
    assert "quantization_config" not in json.loads((folder / "config.json").read_text())
    assert [path.name for path in folder.glob("*quant*")] == []
    assert {tensor.dtype for tensor in load_all(folder).values()} == {torch.bfloat16}


def expert_tensors(folder):
    return {name: tensor.view(torch.uint8) for name, tensor in load_all(folder).items() if ".experts." in name}


@pytest.mark.parametrize("publisher", PUBLISHERS)
def test_bf16_gives_the_published_values(tmp_path, publisher):
    values = PUBLISHERS[publisher](tmp_path / "in")
    tensors = load_all(write(tmp_path / "in", tmp_path / "out", "bf16"))
    assert all(torch.equal(tensors[f"{module}.weight"], value.bfloat16()) for module, value in values.items())
    assert_unquantized(tmp_path / "out")
    assert_verified(tmp_path / "out")


@pytest.mark.parametrize("flags", [{"scheme": "fp8-channel"}, {"scheme": "w8a8", "target": "rocm"}], ids=str)
@pytest.mark.parametrize("publisher", PUBLISHERS)
def test_another_scheme_rounds_once_from_the_exact_values(tmp_path, publisher, flags):
    values = PUBLISHERS[publisher](tmp_path / "in")
    tensors = {name: one for name, one in load_all(tmp_path / "in").items() if name.rpartition(".")[0] not in values}
    config = json.loads((tmp_path / "in" / "config.json").read_text())
    del config["quantization_config"]
    exact = save_checkpoint(tmp_path / "exact", tensors | {f"{key}.weight": one for key, one in values.items()}, config)
    found, wanted = write(tmp_path / "in", tmp_path / "out", **flags), write(exact, tmp_path / "wanted", **flags)
    torch.testing.assert_close(expert_tensors(found), expert_tensors(wanted))
    assert_verified(found)


@pytest.fixture
def gpt_oss(tmp_path):
    """The published form, and the value of each fused tensor as the bf16 release has it."""
    tiny_model("gpt_oss", tmp_path / "bf16", experts=3, layers=1)
    tensors, values = load_all(tmp_path / "bf16"), {}
    torch.manual_seed(0)
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        codes, scales, value = map(torch.stack, zip(*map(fp4, tensors.pop(name).mT), strict=True))
        tensors[f"{name}_blocks"] = codes.view(torch.uint8).unflatten(-1, (-1, 16))
        tensors[f"{name}_scales"], values[name] = scales.view(torch.uint8), value.mT.bfloat16()
    config = json.loads((tmp_path / "bf16" / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}
    return save_checkpoint(tmp_path / "in", tensors, config, shards=2), values


def test_gpt_oss_to_bf16_and_back(gpt_oss, tmp_path):
    source, values = gpt_oss
    widened = write(source, tmp_path / "widened", "bf16")
    torch.testing.assert_close(load_all(widened), load_all(tmp_path / "bf16") | values, rtol=0, atol=0)
    torch.testing.assert_close(our_weights(write(widened, tmp_path / "back", "mxfp4")), our_weights(source))
    assert_verified(widened)


@pytest.mark.parametrize("flags", [{"scheme": "mxfp4-a8", "target": "rocm", "tp": 2}, {"scheme": "mxfp4"}], ids=str)
def test_gpt_oss_keeps_its_codes_under_other_activations(gpt_oss, tmp_path, flags):
    folder = write(gpt_oss[0], tmp_path / "out", **flags)
    torch.testing.assert_close(our_weights(folder), our_weights(gpt_oss[0]), rtol=0, atol=0)
    assert_verified(folder)


@pytest.mark.parametrize(
    ("scheme", "flags"),
    [
        ("nvfp4", {"format": "compressed-tensors"}),
        ("fp8-tensor", {"format": "fp8"}),
        ("nvfp4", {"format": "modelopt"}),
        ("w4a8-fp8", {"format": "quark"}),
        ("w4a8", {"format": "modelslim"}),
        ("w4a8-fp8", {"format": "w4afp8"}),
        ("mxfp4", {"target": "rocm", "tp": 2}),
        ("fp8-block", {"target": "mi300"}),
        ("w4a8", {"target": "paddle"}),
    ],
    ids=str,
)
def test_every_format_that_we_write_is_a_source(tmp_path, scheme, flags):
    original = tiny_checkpoint(tmp_path / "original", layers=1, experts=2)
    source = write(original, tmp_path / "in", scheme, **flags)
    widened = write(source, tmp_path / "widened", "bf16")
    found = our_weights(widened)
    assert all(relative_error(found[module], weight) < 0.2 for module, weight in our_weights(original).items())
    if flags.get("target") != "paddle":  # whose down_proj is rotated back
        assert all(torch.equal(found[module], one.bfloat16().float()) for module, one in our_weights(source).items())
    assert_unquantized(widened)
    assert_verified(widened)
    assert_verified(write(source, tmp_path / "again", "w8a8"))


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    """Block FP8 throughout, with a shared expert and a prediction layer, and a tower in bf16."""
    tensors, config = tiny_tensors(layers=2, experts=2, hidden=256, intermediate=256)
    tensors |= {
        name.replace("experts.0", "shared_experts"): -one for name, one in tensors.items() if "experts.0" in name
    }
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[name], tensors[f"{name}_scale_inv"] = block_fp8(tensors[name])
    tensors["visual.blocks.0.mlp.up_proj.weight"] = torch.ones(8, 8, dtype=torch.bfloat16)
    config |= {"num_hidden_layers": 1, "quantization_config": BLOCK_FP8}
    return save_checkpoint(tmp_path_factory.mktemp("source") / "model", tensors, config, shards=3)


def declared_quantized(folder, module):
    """By the rule of the format's engines, from the config alone."""
    if (description := folder / "quant_model_description.json").exists():
        return json.loads(description.read_text())[f"{module}.weight"] != "FLOAT"
    config = quantization_config(folder)
    if config["quant_method"] == "moeq":
        return any(module in group["modules"] for group in config["linears"])
    left = next(config[key] for key in ("ignore", "exclude", "modules_to_not_convert") if key in config)
    names = module, re.sub(r"(?<=\.experts)\..*", "", module)
    return not any(
        re.match(one[3:], module) if one[:3] == "re:" else fnmatchcase(n, one) for one in left for n in names
    )


@pytest.mark.parametrize(
    ("scheme", "flags", "kept"),
    [
        ("fp8-block", {}, True),
        ("w4a16", {}, True),
        ("w4a8-fp8", {"format": "w4afp8"}, True),
        ("mxfp4-a4", {"engine": "vllm", "target": "rocm"}, True),
        ("mxfp4", {"target": "rocm"}, True),
        ("fp8-tensor", {"format": "fp8"}, False),
        ("nvfp4-a16", {"engine": "trtllm"}, False),
        ("w8a8", {"engine": "vllm-ascend"}, False),
        ("w8a8", {"engine": "vllm-ascend", "format": "compressed-tensors"}, False),
    ],
    ids=str,
)
def test_other_quantized_modules_are_kept_and_declared_or_widened(deepseek, tmp_path, scheme, flags, kept):
    summary = moeq.quantize(deepseek, folder := tmp_path / "out", scheme=scheme, **flags)
    tensors, published, found = load_all(folder), our_weights(deepseek), our_weights(folder)
    others = [module for module in published if not module.startswith("model.layers.0.mlp.experts.")]
    assert len(others) == 2 * (4 + 3) + 2 * 3 and summary["widened_modules"] == (0 if kept else len(others))
    for module in others:
        assert declared_quantized(folder, module) == kept, module
        if kept:
            assert torch.equal(found[module], published[module])
        else:
            assert torch.equal(tensors[f"{module}.weight"], published[module].bfloat16())
    for module in ("visual.blocks.0.mlp.up_proj", "model.layers.0.mlp.gate", "model.layers.1.mlp.gate"):
        assert not declared_quantized(folder, module) and tensors[f"{module}.weight"].dtype == torch.bfloat16
    assert_verified(folder)


@pytest.mark.parametrize(("scheme", "suffix"), [("bf16", "weight"), ("w4a16", "weight_scale")])
def test_verify_compares_those_modules_with_the_source(deepseek, tmp_path, scheme, suffix):
    folder, module = write(deepseek, tmp_path / "out", scheme), "model.layers.1.mlp.experts.1.up_proj"
    tensors = load_all(folder)
    tensors[f"{module}.{suffix}"] *= 1.25
    save_file(tensors, folder / "model.safetensors")
    assert any(module in problem for problem in moeq.verify(folder, quick=True)["problems"])


@pytest.mark.parametrize(
    ("model_type", "scheme", "format", "matrices"),
    [
        ("deepseek_v3", "w4a16", "compressed-tensors", 3),
        ("qwen2_moe", "fp8-block", "fp8", 3),
        ("qwen3_5_moe", "mxfp4-a4", "quark", 3),
        ("granitemoeshared", "nvfp4-a16", "modelopt", 2),
    ],
)
def test_shared_experts_stay_bf16_unless_asked_for(tmp_path, model_type, scheme, format, matrices):
    tiny_model(model_type, source := tmp_path / "in", hidden=128, intermediate=256, experts=4, layers=1)
    original = load_all(source)
    shared = [name.removesuffix(".weight") for name in original if re.search(r"\.shared_(experts?|mlp)\.", name)]
    towers = [name.removesuffix(".weight") for name in original if re.search(r"visual.*(qkv|fc1)\.weight", name)]
    assert len(shared) == matrices and bool(towers) == (model_type == "qwen3_5_moe")
    for asked in (False, True):
        folder = write(source, tmp_path / str(asked), scheme, format=format, shared_experts=asked)
        assert set(Checkpoint.open(folder).linears) == set(shared * asked)
        assert all(declared_quantized(folder, module) == asked for module in shared)
        assert not any(declared_quantized(folder, module) for module in towers)
        assert_verified(folder)
