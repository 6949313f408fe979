"""Static W8A8 in format modelslim, written and read back."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

import moeq
from tests.support.models import tiny_model
from tests.support.tiny import load_all

Q_PROJ = "model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    root = tmp_path_factory.mktemp("static")
    tiny_model("qwen3_moe", root / "in", hidden=128, intermediate=128, experts=2, layers=1, tokenizer=True)
    moeq.quantize(root / "in", root / "out", recipe="huawei-w8a8", calibration_tokens=128)
    return root / "out"


def test_attention_is_static_beside_dynamic_experts(written):
    types = json.loads((written / "quant_model_description.json").read_text())
    assert {kind for name, kind in types.items() if "self_attn" in name and "_proj" in name} == {"W8A8"}
    assert {kind for name, kind in types.items() if ".experts." in name} == {"W8A8_DYNAMIC"}
    assert moeq.verify(written, tokens=64)["problems"] == []


def test_it_goes_through_another_format_and_back_with_the_same_bytes(written, tmp_path):
    moeq.convert(written, tmp_path / "other", format="compressed-tensors")
    moeq.convert(tmp_path / "other", tmp_path / "back", format="modelslim")
    assert (tmp_path / "back" / "model.safetensors").read_bytes() == (written / "model.safetensors").read_bytes()


@pytest.mark.parametrize("suffix", ["deq_scale", "input_offset", "quant_bias"])
def test_a_tensor_that_would_change_the_engine_s_outputs_is_refused(written, tmp_path, suffix):
    folder, tensors = shutil.copytree(written, tmp_path / "in"), load_all(written)
    tensors[f"{Q_PROJ}.{suffix}"] += torch.ones_like(tensors[f"{Q_PROJ}.{suffix}"])
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(moeq.MoeqError, match=suffix):
        moeq.convert(folder, tmp_path / "out", format="compressed-tensors")
