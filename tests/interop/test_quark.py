"""AMD Quark's own importer reads what we write, and we read what its exporter writes."""

import shutil

import pytest
import torch
from safetensors.torch import save_file

import moeq
from moeq.checkpoint.reader import Checkpoint
from moeq.verification.declaration.check import declaration_problems
from tests.support.declarations import is_faulted
from tests.support.interop import assert_same_weights, our_weights, quantization_config, write
from tests.support.tiny import load_all, tiny_checkpoint

pytest.importorskip("quark.torch")

from quark.torch import LLMTemplate, ModelQuantizer, import_model_from_safetensors
from quark.torch.quantization.config.config import QConfig
from quark.torch.quantization.model_transformation import setup_config_per_layer

pytestmark = pytest.mark.interop

DYNAMIC = "fp8-tensor fp8-channel fp8-block fp8-block-ue8m0 mxfp4 mxfp4-a8 mxfp4-a4 w8a8 w4a8-fp8"
"""Quark 0.13 cannot decode mxfp8."""
STATIC = "fp8-tensor mxfp4-a8 w8a8 w4a8-fp8"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("source") / "model", layers=3, experts=2)


def skeleton(source):
    """A linear module for each matrix of the source: all that Quark needs of a model."""
    model = torch.nn.Module()
    for name, tensor in load_all(source).items():
        *parents, last, _ = name.split(".")
        parent = model
        for part in parents:
            if not hasattr(parent, part):
                parent.add_module(part, torch.nn.Module())
            parent = getattr(parent, part)
        if tensor.dim() == 2 and "embed" not in name:
            parent.add_module(last, torch.nn.Linear(*tensor.shape[::-1], bias=False))
    return model


def add_int4_zero_points(folder):
    """Quark's importer insists on these zeros, and vLLM has no place for them."""
    tensors = load_all(folder)
    for name in [name for name in tensors if name.endswith(".weight_scale_2")]:
        zeros = torch.zeros(len(tensors[name]) // 8, dtype=torch.int32)
        tensors.setdefault(name.replace("scale_2", "zero_point_2"), zeros)
    save_file(tensors, folder / "model.safetensors")


def their_weights(folder, source):
    """Of every module that Quark takes for quantized, by the config alone."""
    folder = shutil.copytree(folder, folder.with_name("theirs"))
    add_int4_zero_points(folder)
    model = import_model_from_safetensors(skeleton(source), str(folder))
    quantized = {name: one for name, one in model.named_modules() if getattr(one, "weight_quantizer", None)}
    return {name: module.weight_quantizer(module.weight.data) for name, module in quantized.items()}


@pytest.mark.parametrize(
    ("scheme", "static"), [*((name, False) for name in DYNAMIC.split()), *((name, True) for name in STATIC.split())]
)
def test_its_importer_gives_our_values(source, tmp_path, scheme, static):
    folder = write(source, tmp_path / "out", scheme, static, 0 if scheme == "w4a8-fp8" else None, format="quark")
    assert_same_weights(their_weights(folder, source), folder, source)


def test_it_finds_each_layer_s_own_scheme(source, tmp_path):
    (tmp_path / "recipe.yaml").write_text("scheme: mxfp4\nformat: quark\nlayers: {1: bf16, 2: fp8-channel}")
    moeq.quantize(source, tmp_path / "out", recipe=tmp_path / "recipe.yaml")
    ours = {module: weight for module, weight in our_weights(tmp_path / "out").items() if ".layers.1." not in module}
    torch.testing.assert_close(their_weights(tmp_path / "out", source), ours, rtol=0, atol=0, check_dtype=False)


def test_the_comparison_sees_nibbles_in_another_order(source, tmp_path):
    good, bad = (write(source, tmp_path / name, "mxfp4", format="quark") for name in ("good", "bad"))
    tensors, name = load_all(bad), "model.layers.1.mlp.experts.1.up_proj.weight"
    save_file(tensors | {name: tensors[name] << 4 | tensors[name] >> 4}, bad / "model.safetensors")
    theirs = their_weights(bad, source)
    with pytest.raises(AssertionError):
        assert_same_weights(theirs, good, source)


@pytest.mark.parametrize(
    ("preset", "ours"), [("ptpc_fp8", "fp8-channel"), ("mxfp4", "mxfp4-a4"), ("int4_fp8", "w4a8-fp8")]
)
def test_we_read_what_it_exports_attention_included(source, tmp_path, preset, ours):
    config = LLMTemplate.get("qwen3_moe").get_config(preset, exclude_layers=["*.gate", "*embed_tokens", "lm_head"])
    ModelQuantizer(config).direct_quantize_checkpoint(str(source), str(tmp_path / "out"), device="cpu")
    assert Checkpoint.open(tmp_path / "out").layers[0].scheme.name == ours
    found = our_weights(tmp_path / "out")
    assert "model.layers.0.self_attn.q_proj" in found
    torch.testing.assert_close(their_weights(tmp_path / "out", source), found, rtol=2.0**-7, atol=0, check_dtype=False)
    assert declaration_problems(Checkpoint.open(tmp_path / "out")) == []


@pytest.mark.parametrize(
    "exclude",
    [["*attn*"], ["*attn*", "*.1.up_proj"], ["*attn*", "*.experts"], ["re:.*attn"], ["self_attn"], ["*attn.[qkv]*"]],
)
def test_verify_faults_a_declaration_just_where_its_matcher_goes_wrong(source, tmp_path, exclude):
    folder = write(source, tmp_path / "out", "mxfp4", format="quark")
    config, model, theirs = quantization_config(folder) | {"exclude": [*exclude, "*.gate"]}, skeleton(source), {}
    setup_config_per_layer(QConfig.from_dict(config), dict(model.named_modules()), theirs)
    assert is_faulted(folder, config, "Quark") == (theirs.keys() != our_weights(folder).keys())
