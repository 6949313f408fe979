import copy
import json
import math
from dataclasses import replace

import pytest
import torch
import transformers

import moeq
from moeq.checkpoint.reader import Checkpoint
from moeq.errors import MoeqError, RunError
from moeq.modeling.text.tokenizer import load_tokenizer
from moeq.modeling.text.windows import token_windows
from moeq.verification.arithmetic import choose_arithmetic
from moeq.verification.candidate import Candidate
from moeq.verification.options import MeasureOptions
from moeq.verification.whole_model.compare_models import compare_models
from tests.support.models import tiny_model

TEXT = "Each token goes to a few of many small networks, and a router decides which of them. Is that all? No: 42!"


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT * 12)
    return tmp_path / "text.txt"


@pytest.fixture
def source(tmp_path):
    return tiny_model("mixtral", tmp_path / "source", dtype=torch.float32, tokenizer=True)


def candidate(folder, name):
    checkpoint = Checkpoint.open(folder / name)
    return Candidate(checkpoint, Checkpoint.open(folder / "source"), choose_arithmetic(checkpoint, None, None))


def compare(folder, text, name="changed", tokens=100):
    return compare_models([candidate(folder, name)], MeasureOptions(text=text, tokens=tokens), "cpu")[0].texts[0]


def changed_copy(source, folder, change):
    model = copy.deepcopy(source)
    with torch.no_grad():
        change(model)
    model.save_pretrained(folder / "changed")
    return model


def traced(model, ids):
    """Log-probabilities, the loss, and each layer's expert inputs, all from transformers' own forward."""
    inputs = []
    hooks = [
        layer.mlp.experts.register_forward_pre_hook(lambda _, args: inputs.append(args)) for layer in model.model.layers
    ]
    output = model(ids, labels=ids)
    for hook in hooks:
        hook.remove()
    return output.logits.flatten(0, 1).double().log_softmax(1), output.loss, inputs


@torch.no_grad()
def test_figures_equal_those_from_two_fully_loaded_models(source, tmp_path, text, monkeypatch):
    def add_noise(model):
        generator = torch.Generator().manual_seed(1)
        for layer in model.model.layers:
            weight = layer.mlp.experts.gate_up_proj
            weight += 0.03 * torch.randn(weight.shape, generator=generator)

    monkeypatch.setattr("moeq.verification.whole_model.token_sample.TOKENS_PER_LAYER", 1024)
    changed = changed_copy(source, tmp_path, add_noise)
    result = compare(tmp_path, text, tokens=1100)
    ids = token_windows(text, load_tokenizer(Checkpoint.open(tmp_path / "source")), 1100)
    (p, source_loss, source_inputs), (q, loss, inputs) = traced(source, ids), traced(changed, ids)
    kl = torch.nn.functional.kl_div(q, p, log_target=True, reduction="none").sum(1)
    expected = {
        "kl": kl.mean(),
        "kl_p99": kl.quantile(0.99),
        "kl_worst_window": kl.view(2, 512).mean(1).max(),
        "kl_standard_error": kl.view(32, -1).mean(1).std() / 32**0.5,
    }
    expected |= {"perplexity": loss.exp(), "source_perplexity": source_loss.exp()}
    assert result.tokens == 1024
    expected["top1_agreement"] = (p.argmax(1) == q.argmax(1)).double().mean()
    assert {key: result.figures[key] for key in expected} == pytest.approx(
        {k: float(v) for k, v in expected.items()}, rel=1e-3
    )
    assert result.figures["kl"] > 1e-3

    for index, layer in enumerate(result.layers):
        x, chosen, weights = source_inputs[index]
        pairs = zip(chosen.tolist(), inputs[index][1].tolist(), strict=True)
        assert layer.routing_changed == pytest.approx(sum(len(set(a) - set(b)) for a, b in pairs) / chosen.numel())
        errors = []
        for kept in [weights, *(weights * (chosen == expert) for expert in range(8))]:
            before, after = (model.model.layers[index].mlp.experts(x, chosen, kept) for model in (source, changed))
            errors.append(float((after - before).norm() / before.norm()) if kept.any() else None)
        assert [layer.relative_error, *layer.expert_errors] == pytest.approx(errors, abs=1e-4)
    assert result.figures["routing_changed"] == result.layers[1].routing_changed / 2 > 0


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(changes)
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("model_type", ["qwen3_vl_moe", "qwen3_5_moe", "gemma4"])
@torch.no_grad()
def test_a_dtype_inside_text_config_does_not_change_the_figures(model_type, tmp_path, text):
    for seed, name in enumerate(["source", "changed"]):
        kind = type(tiny_model(model_type, tmp_path / name, hidden=96, intermediate=64, tokenizer=True, seed=seed))
        edit_config(tmp_path / name, dtype="bfloat16")
    result = compare(tmp_path, text)
    ids = token_windows(text, load_tokenizer(Checkpoint.open(tmp_path / "source")), 100)
    models = [kind.from_pretrained(tmp_path / name, dtype=torch.float32) for name in ("source", "changed")]
    p, q = (model(input_ids=ids, use_cache=False).logits[0].double().log_softmax(1) for model in models)
    assert result.figures["kl"] == pytest.approx(float((p.exp() * (p - q)).sum(1).mean()), rel=1e-5)
    perplexity = torch.nn.functional.nll_loss(p[:-1], ids[0, 1:]).exp()
    assert result.figures["source_perplexity"] == pytest.approx(float(perplexity), rel=1e-5)


@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_vl_moe"])
def test_keys_that_do_not_describe_the_model_do_not_change_the_figures(model_type, tmp_path, text):
    tiny_model(model_type, tmp_path / "source", tokenizer=True)
    moeq.quantize(tmp_path / "source", tmp_path / "changed", scheme="mxfp4")
    expected = compare(tmp_path, text)
    flags = dict.fromkeys(["output_router_logits", "output_hidden_states", "output_attentions", "torchscript"], True)
    for name in ("source", "changed"):
        edit_config(tmp_path / name, **flags, return_dict=False, transformers_weights="no such file")
    assert compare(tmp_path, text) == expected


def test_the_two_models_give_the_same_figures_at_once_as_in_turn(source, tmp_path, text, monkeypatch):
    changed_copy(source, tmp_path, lambda model: model.model.layers[0].mlp.experts.down_proj.mul_(1.5))
    settings, results = (torch.get_num_threads(), transformers.logging.get_verbosity()), []
    for threads in "12":
        monkeypatch.setenv("MOEQ_THREADS", threads)
        result = compare(tmp_path, text)
        results.append(
            [result.figures["kl"], result.figures["perplexity"], *(layer.relative_error for layer in result.layers)]
        )
    assert results[0] == pytest.approx(results[1], rel=1e-3)
    assert results[0][2:] == pytest.approx([0.5, 0])
    assert (torch.get_num_threads(), transformers.logging.get_verbosity()) == settings


def test_a_model_does_not_differ_from_itself(source, tmp_path, text):
    result = compare(tmp_path, text, "source")
    assert (result.figures["kl"], result.figures["top1_agreement"], result.figures["routing_changed"]) == (0, 1, 0)
    assert result.figures["perplexity"] == result.figures["source_perplexity"]


def test_one_damaged_expert_is_singled_out_even_if_few_tokens_come_to_it(source, tmp_path, text, monkeypatch):
    monkeypatch.setattr("moeq.verification.whole_model.token_sample.TOKENS_PER_LAYER", 1)
    changed_copy(source, tmp_path, lambda model: model.model.layers[1].mlp.experts.down_proj[5].mul_(1.5))
    first, second = compare(tmp_path, text).layers
    assert second.expert_errors.pop(5) == pytest.approx(0.5)
    assert set(first.expert_errors + second.expert_errors) <= {0, None}


def test_an_expert_that_no_token_came_to_has_no_error(source, tmp_path, text):
    assert compare(tmp_path, text, "source", tokens=2).layers[0].expert_errors.count(None) >= 4


def test_nan_weights_fail_any_limit(source, tmp_path, text):
    changed_copy(source, tmp_path, lambda model: model.model.layers[1].mlp.experts.down_proj.fill_(math.nan))
    result = compare(tmp_path, text)
    assert result.figures["kl"] == result.layers[1].relative_error == math.inf


def test_activations_are_quantized_as_the_scheme_says(tmp_path, text):
    tiny_model("mixtral", tmp_path / "source", tokenizer=True)
    for scheme in ("mxfp4", "mxfp4-a4"):
        moeq.quantize(tmp_path / "source", scheme=scheme, output=tmp_path / scheme)
    weights_alone = compare(tmp_path, text, "mxfp4")
    a4 = candidate(tmp_path, "mxfp4-a4")
    assert compare_models(
        [replace(a4, arithmetic=a4.arithmetic.weights_only())], MeasureOptions(text=text, tokens=100), "cpu"
    )[0].texts == [weights_alone]
    assert compare(tmp_path, text, "mxfp4-a4").figures["kl"] > 1.2 * weights_alone.figures["kl"] > 0


@pytest.mark.gpu
def test_cuda_gives_the_cpus_figures(tmp_path, text):
    tiny_model("mixtral", tmp_path / "source", tokenizer=True)
    moeq.quantize(tmp_path / "source", scheme="mxfp4", output=tmp_path / "changed", device="cpu")
    on_cpu = compare(tmp_path, text, tokens=1024)
    (result,) = compare_models([candidate(tmp_path, "changed")], MeasureOptions(text=text, tokens=1024), "cuda")
    (on_gpu,) = result.texts
    assert result.backend == "triton"
    # The kernels round activations to bf16, whose error is a thirtieth of MXFP4's but can tip a router's choice.
    assert on_gpu.figures["kl"] == pytest.approx(on_cpu.figures["kl"], abs=3 * on_cpu.figures["kl_standard_error"])
    for found, expected in zip(on_gpu.layers, on_cpu.layers, strict=True):
        assert found.relative_error == pytest.approx(expected.relative_error, rel=1 / 30)


def test_what_cannot_be_compared_is_refused(source, tmp_path, text):
    tiny_model("mixtral", tmp_path / "deeper", layers=3)
    with pytest.raises(MoeqError, match="differ in their layers"):
        compare(tmp_path, text, "deeper")
    with pytest.raises(MoeqError, match="start from 2"):
        compare(tmp_path, text, "source", tokens=1)
    (one_token := tmp_path / "one.txt").write_text("a")
    with pytest.raises(MoeqError, match="One token is too few"):
        compare(tmp_path, one_token, "source")
    (tmp_path / "source" / "tokenizer.json").unlink()
    with pytest.raises(MoeqError, match="has no tokenizer"):
        compare(tmp_path, text, "source")


def test_max_kl_gates_and_the_calibration_text_draws_a_warning(source, tmp_path, text, caplog):
    moeq.quantize(tmp_path / "source", out := tmp_path / "out", scheme="mxfp4", calibration=text, calibration_tokens=64)
    other = moeq.verify(out, tokens=64, max_kl=100)
    assert other["passed"] and "same one" not in caplog.text
    assert not moeq.verify(out, tokens=64, max_kl=other["kl"] / 2)["passed"]
    (copied := tmp_path / "copy.txt").write_text(text.read_text() + "\n\n")
    moeq.verify(out, text=copied, tokens=64)
    assert "same one that calibrated" in caplog.text


def test_only_a_model_that_transformers_has_no_class_for_goes_unmeasured(source, tmp_path, monkeypatch):
    moeq.quantize(tmp_path / "source", tmp_path / "out", scheme="mxfp4")
    monkeypatch.setattr(type(source.model.norm), "forward", lambda *_: 1 / 0)
    with pytest.raises(RunError, match=r"cannot run .*ZeroDivisionError"):
        moeq.verify(tmp_path / "out", tokens=64)

    edit_config(tmp_path / "source", model_type="home_made")
    moeq.quantize(tmp_path / "source", tmp_path / "unknown", scheme="mxfp4")
    result = moeq.verify(tmp_path / "unknown")
    assert result["passed"] and result["layers"] and result["kl"] is None
