"""Models that lack what most have: a head, an activation that moeq knows, a plain sum of experts, or one pass."""

import json

import pytest
import torch
import transformers

import moeq
from moeq.checkpoint.reader import Checkpoint
from moeq.families import activation_of
from moeq.formats.moe import Activation
from moeq.integrations.transformers_loader import load_pretrained
from moeq.modeling.config import language_model_class, plain_config
from tests.support.models import tiny_model
from tests.support.tiny import file_bytes, load_all, save_checkpoint

IDS = torch.randint(3, 250, (2, 12), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text("A quiet river ran past the mill, and the miller counted sacks until dusk.")
    return tmp_path / "text.txt"


@pytest.mark.parametrize("auto", ["AutoModelForSequenceClassification", "AutoModel"])
def test_a_model_with_no_head_is_calibrated_and_compared_as_it_is_with_one(auto, text, tmp_path):
    tiny_model("qwen3_moe", tmp_path / "whole", experts=4, tokenizer=True)
    getattr(transformers, auto).from_pretrained(tmp_path / "whole").save_pretrained(tmp_path / "headless")
    transformers.AutoTokenizer.from_pretrained(tmp_path / "whole").save_pretrained(tmp_path / "headless")
    results = {}
    for name in ("whole", "headless"):
        moeq.quantize(tmp_path / name, tmp_path / f"{name}-out", scheme="nvfp4", calibration=text)
        results[name] = moeq.verify(tmp_path / f"{name}-out", text=text)
    whole, headless = ([layer["real_error"] for layer in result["layers"]] for result in results.values())
    assert headless == whole
    result = results["headless"]
    assert result["passed"] and result["kl"] is None and "no lm_head" in result["verdict"]["loss"]
    assert not moeq.verify(tmp_path / "headless-out", text=text, max_kl=1.0)["passed"]
    with pytest.raises(moeq.MoeqError, match=r"no lm_head.*Leave out --bits"):
        moeq.quantize(tmp_path / "headless", tmp_path / "mixed", bits=6, calibration=text)


def test_an_unknown_activation_blocks_only_what_must_run_it(text, tmp_path):
    tiny_model("qwen3_moe", source := tmp_path / "source", experts=4, tokenizer=True, hidden_act="mish")
    moeq.quantize(source, out := tmp_path / "out", scheme="w8a16")
    quick, full = moeq.verify(out, quick=True), moeq.verify(out, text=text)
    assert quick["passed"] and "run with SiLU" in quick["notes"][0]
    assert full["passed"] and full["kl"] is None and "activation 'mish'" in full["notes"][-1]
    with pytest.raises(moeq.MoeqError, match=r"activation 'mish'.*no calibration"):
        moeq.quantize(source, tmp_path / "calibrated", scheme="mxfp4", calibration=text)
    with pytest.raises(moeq.MoeqError, match="activation 'mish'"):
        moeq.FusedMoE.from_checkpoint(out)

    tensors, name = load_all(source), "model.layers.1.mlp.experts.2.gate_proj.weight"
    config = json.loads(file_bytes(source)["config.json"])
    other = save_checkpoint(tmp_path / "other", tensors | {name: tensors[name].flip(0)}, config)
    assert any("gate" in problem for problem in moeq.verify(out, against=other, quick=True)["problems"])


def test_swigluoai_is_the_activation_of_gpt_oss():
    config = {"model_type": "newcomer", "hidden_act": "swigluoai"}
    assert activation_of(config, 0) == activation_of({"model_type": "gpt_oss"}, 0)
    given = config | {"swiglu_alpha": 1.5, "swiglu_limit": 4}
    assert activation_of(given, 0) == Activation("silu", alpha=1.5, limit=4.0, up_offset=1)


@pytest.mark.parametrize("model_type", ["qwen3_omni_moe", "muse_spark", "ergo"])
@torch.no_grad()
def test_a_nested_or_normed_model_is_loaded_whole_and_calibrated(model_type, text, tmp_path):
    saved = tiny_model(model_type, source := tmp_path / "source", experts=4, dtype=torch.float32, tokenizer=True)
    expected = getattr(saved, "thinker", saved)(input_ids=IDS, use_cache=False).logits
    checkpoint = Checkpoint.open(source)
    model_class, config = language_model_class(plain_config(checkpoint))
    loaded = load_pretrained(model_class, checkpoint, config, dtype=torch.float32)
    torch.testing.assert_close(loaded(input_ids=IDS, use_cache=False).logits, expected, rtol=1e-4, atol=1e-4)

    moeq.quantize(source, tmp_path / "out", scheme="nvfp4", calibration=text)
    result = moeq.verify(tmp_path / "out", text=text)
    assert result["passed"] and result["kl"] > 0


def test_fused_moe_refuses_experts_whose_outputs_are_normalised(tmp_path):
    tiny_model("muse_spark", tmp_path, experts=4)
    with pytest.raises(moeq.MoeqError, match=r"normalises each expert's output.*moeq\.hf"):
        moeq.FusedMoE.from_checkpoint(tmp_path, routed_only=True)


def test_a_model_with_two_banks_is_not_called_incomplete_by_the_loader(tmp_path):
    saved = tiny_model("ernie4_5_vl_moe", tmp_path, experts=4)
    with pytest.raises(moeq.MoeqError, match=r"second bank of experts.*--scheme bf16"):
        load_pretrained(type(saved), Checkpoint.open(tmp_path), saved.config)


def test_a_model_that_loops_is_not_calibrated_on_its_first_pass_alone(text, tmp_path):
    tiny_model("inkling2_loop_text", tmp_path / "source", experts=4, layers=3, tokenizer=True)
    with pytest.raises(moeq.MoeqError, match=r"runs layer 1 more than once.*no calibration"):
        moeq.quantize(tmp_path / "source", tmp_path / "out", scheme="nvfp4", calibration=text)
