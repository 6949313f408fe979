"""The check of FusedMoE against a model's own experts. test_every_family.py shows that it passes what is right."""

from dataclasses import replace

import pytest
import torch

import moeq
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.record import ACCURACY
from moeq.errors import MoeqError
from moeq.families.table import BY_MODEL_TYPE
from moeq.formats.naming import NAMINGS
from moeq.integrations.generate import generate
from moeq.modeling import packed_experts
from moeq.modeling.experts_check import check_experts
from tests.support.models import tiny_model


def misread_activation(monkeypatch, layer, **changes):
    right = packed_experts.activation_of
    monkeypatch.setattr(
        packed_experts, "activation_of", lambda c, index: replace(right(c, index), **changes if index == layer else {})
    )


@pytest.mark.parametrize(
    ("model_type", "fault"),
    [
        ("mixtral", {"function": "gelu"}),
        ("mixtral", {"alpha": 1.01}),
        ("mixtral", {"limit": 100.0}),
        ("mixtral", {"up_softcap": 100.0}),
        ("gemma4", {"function": "gelu"}),
        ("gpt_oss", {"up_offset": 0.0}),
        ("step3p7", {"limit_after": False}),
        ("llama4_text", {"function": "relu"}),
        ("nemotron_h", {"function": "relu"}),
        ("dbrx", {"function": "gelu"}),
    ],
)
def test_a_wrong_activation_in_one_layer_is_found(model_type, fault, tmp_path, monkeypatch):
    tiny_model(model_type, tmp_path, experts=4)
    check_experts(checkpoint := Checkpoint.open(tmp_path))
    misread_activation(monkeypatch, 1, **fault)
    with pytest.raises(MoeqError, match=rf"at {checkpoint.layers[1].name} are .*% off the model's own"):
        check_experts(checkpoint)


def test_gate_and_up_read_in_the_wrong_order_are_found(tmp_path, monkeypatch):
    tiny_model("inkling_mm_model", tmp_path, experts=4)
    naming = NAMINGS["fused-interleaved"]
    halves = tuple(replace(weight_name, interleaved=False) for weight_name in naming.weight_names)
    monkeypatch.setitem(NAMINGS, naming.name, replace(naming, weight_names=halves))
    with pytest.raises(MoeqError, match="off the model's own InklingExperts"):
        check_experts(Checkpoint.open(tmp_path))


@pytest.mark.parametrize("model_type", ["granitemoe", "gpt_oss", "dbrx", "llama4_text", "nemotron_h"])
def test_a_quantized_checkpoint_is_checked_too(model_type, tmp_path, monkeypatch):
    tiny_model(model_type, tmp_path / "source", experts=4)
    moeq.quantize(tmp_path / "source", tmp_path / "out", scheme="mxfp4", target="rocm")
    check_experts(checkpoint := Checkpoint.open(tmp_path / "out"))
    misread_activation(monkeypatch, 0, function="gelu")
    with pytest.raises(MoeqError, match="off the model's own"):
        check_experts(checkpoint)


def test_an_expert_of_zeros_is_no_fault(tmp_path):
    model = tiny_model("mixtral", tmp_path, experts=4)
    with torch.no_grad():
        model.model.layers[0].mlp.experts.gate_up_proj[0] = 0
    model.save_pretrained(tmp_path)
    check_experts(Checkpoint.open(tmp_path))


@pytest.mark.parametrize("model_type", ["minimax_m3_vl", "inkling2_text"])
def test_an_unlisted_model_with_its_own_activation_is_never_run(model_type, tmp_path, monkeypatch):
    tiny_model(model_type, source := tmp_path / "source", experts=4, tokenizer=True)
    (text := tmp_path / "text.txt").write_text("Its config does not say that up is shifted or capped.")
    monkeypatch.delitem(BY_MODEL_TYPE, model_type.removesuffix("_text"))
    moeq.quantize(source, out := tmp_path / "out", scheme="w8a16")
    result = moeq.verify(out, text=text)
    assert not result["passed"] and result["kl"] is None and "off the model's own" in result["problems"][0]
    assert result["files_right"] and not (out / ACCURACY).exists()
    with pytest.raises(MoeqError, match="off the model's own"):
        moeq.quantize(source, tmp_path / "calibrated", scheme="mxfp4", calibration=text)
    with pytest.raises(MoeqError, match="off the model's own"):
        next(generate(out, "Why?"))
