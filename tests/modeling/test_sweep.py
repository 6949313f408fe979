"""Every mixture of experts that the installed transformers can build, tiny, through quantize and the full verify.

transformers gives the list, so an architecture that a new release adds is tested with no change here.
"""

import pytest
import torch
import transformers

import moeq
from moeq.checkpoint.reader import Checkpoint
from moeq.modeling.replace_experts import RoutedExperts
from tests.support.architectures import moe_model_types
from tests.support.models import tiny_model

TEXT = "A quiet river ran past the mill."
MODEL_TYPES = moe_model_types()
REFUSED = {"doge": "num_experts = 16.*rows of an embedding table"}
"""The types that quantize refuses, each with the cause that it must name."""
UNMEASURED = {
    "diffusion_gemma": "does not predict the next token",
    "jetmoe": "routes and runs its experts in one function",
}
"""The types that quantize and pass the quick checks, each with the reason that verify must give for having no KL."""
# Logits of unit size agree to 1e-4, as in test_every_family.py. A perplexity's relative error is at most twice that.
PERPLEXITY_TOLERANCE = 2e-4
KL_TOLERANCE = 1e-3
# verify takes log-probabilities in float32. Near log(1 / 258), each side's is off by up to half of this step.
LOG_PROB_STEP = 2.0**-21


@pytest.fixture(autouse=True)
def _skip_the_oldest_transformers(pytestconfig):
    if pytestconfig.getoption("oldest_transformers"):
        pytest.skip("this transformers builds some of these models otherwise; test_every_family.py runs with it")


@torch.no_grad()
def log_probs(model, ids):
    language_model = getattr(model, "thinker", model).float()
    return language_model(input_ids=ids, use_cache=False).logits[0].double().log_softmax(1)


def perplexity(log_probs, ids):
    return float(torch.nn.functional.nll_loss(log_probs[:-1], ids[0, 1:]).exp())


def quantize_and_verify(folder):
    (folder / "text.txt").write_text(TEXT)
    moeq.quantize(folder / "source", folder / "out", scheme="mxfp4")
    result = moeq.verify(folder / "out", text=folder / "text.txt", weights_only=True)
    assert result["passed"], result["problems"]
    assert all(layer.scheme.quantized for layer in Checkpoint.open(folder / "out").layers)
    return result


def test_the_list_has_the_models_with_experts_and_no_others():
    assert {"mixtral", "dbrx", "llama4", "kimi_k25", "qwen3_omni_moe", "jetmoe"} <= set(MODEL_TYPES)
    assert not {"llama", "bamba", "llava"} & set(MODEL_TYPES)


def compare_with_transformers(model_type, tmp_path):
    source = tiny_model(model_type, tmp_path / "source", experts=4, tokenizer=True)
    result = quantize_and_verify(tmp_path)

    moeq.quantize(tmp_path / "out", tmp_path / "widened", scheme="bf16")  # which holds MXFP4's values exactly
    options = {"dtype": torch.float32, "experts_implementation": "eager", "output_loading_info": True}
    output, loading = type(source).from_pretrained(tmp_path / "widened", **options)
    assert not loading["missing_keys"]

    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "source")(TEXT, return_tensors="pt").input_ids
    expected, found = log_probs(source, ids), log_probs(output, ids)
    source_perplexity = pytest.approx(perplexity(expected, ids), rel=PERPLEXITY_TOLERANCE)
    assert result["source_perplexity"] == source_perplexity, "the source's perplexity is not transformers'"
    assert result["perplexity"] == pytest.approx(perplexity(found, ids), rel=PERPLEXITY_TOLERANCE)
    kl = float((expected.exp() * (expected - found)).sum(1).mean())
    assert kl > 0 and result["kl"] == pytest.approx(kl, rel=KL_TOLERANCE, abs=LOG_PROB_STEP)


@pytest.mark.parametrize("model_type", [name for name in MODEL_TYPES if name not in REFUSED | UNMEASURED])
def test_verify_measures_what_transformers_computes_for_the_source_and_the_output(model_type, tmp_path):
    compare_with_transformers(model_type, tmp_path)


def test_a_fault_that_moeq_makes_on_both_sides_passes_verify_and_fails_here(tmp_path, monkeypatch):
    forward = RoutedExperts.forward
    monkeypatch.setattr(RoutedExperts, "forward", lambda *arguments: 1.05 * forward(*arguments))
    with pytest.raises(AssertionError, match="source's perplexity"):
        compare_with_transformers("mixtral", tmp_path)


@pytest.mark.parametrize("model_type", UNMEASURED)
def test_a_model_that_cannot_be_run_is_quantized_and_verify_says_why_it_has_no_kl(model_type, tmp_path):
    tiny_model(model_type, tmp_path / "source", experts=4, tokenizer=True)
    result = quantize_and_verify(tmp_path)
    assert result["kl"] is None and "accuracy was not measured" in result["verdict"]["headline"]
    assert UNMEASURED[model_type] in result["notes"][-1] and "verify --quick" in result["notes"][-1]


@pytest.mark.parametrize("model_type", REFUSED)
def test_a_refusal_names_its_cause(model_type, tmp_path):
    tiny_model(model_type, tmp_path / "source", experts=4)
    with pytest.raises(moeq.MoeqError, match=REFUSED[model_type]) as refusal:
        moeq.quantize(tmp_path / "source", tmp_path / "out", scheme="mxfp4")
    assert "dense" not in str(refusal.value)
