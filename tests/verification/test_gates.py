"""The gates, several texts, the baseline, and inputs that have changed since a checkpoint was made."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

import moeq
from moeq.errors import MoeqError
from tests.support.command import run_moeq
from tests.support.tiny import load_all
from tests.support.verification import accuracy_of, lose_source

TOKENS = 128


@pytest.mark.parametrize(
    ("gate", "figure", "stricter"),
    [("max_kl", "kl", 0.99), ("max_kl_p99", "kl_p99", 0.99), ("min_top1", "top1_agreement", 1.01)],
)
def test_a_limit_fails_just_past_its_figure_and_stands(gate, figure, stricter, out):
    value = moeq.verify(out, tokens=TOKENS)[figure]
    result = moeq.verify(out, tokens=TOKENS, **{gate: value * stricter})
    (problem,) = result["problems"]
    flag = f"--{gate.replace('_', '-')}"
    assert result["files_right"] and flag in problem
    assert moeq.verify(out, tokens=TOKENS, **{gate: value})["passed"]
    (failure,) = accuracy_of(out).failures
    assert flag in str(failure)


@pytest.mark.parametrize(
    "flags", [{"min_top1": 95}, {"max_kl_p99": -1}, {"max_kl": float("nan")}, {"baseline": "a/b", "quick": True}]
)
def test_a_gate_that_makes_no_sense_is_refused(flags, tiny):
    with pytest.raises(MoeqError) as raised:
        moeq.verify(tiny, **flags)
    assert raised.value.code == "invalid_argument"


def test_a_recipes_gates_hold_until_a_flag_or_another_recipe_says_otherwise(source, tmp_path):
    moeq.quantize(source, out := tmp_path / "out", recipe={"scheme": "mxfp4", "max_kl": 1e-9, "min_top1": 0.1})
    result = moeq.verify(out, tokens=TOKENS)
    assert not result["passed"] and result["gates"] == {"max_kl": 1e-9, "min_top1": 0.1}
    result = moeq.verify(out, tokens=TOKENS, max_kl=1)
    assert result["passed"] and result["gates"] == {"max_kl": 1, "min_top1": 0.1}
    assert moeq.verify(out, tokens=TOKENS, recipe={"max_kl_p99": 9})["gates"] == {"max_kl_p99": 9}
    result = moeq.verify(out, quick=True)
    assert result["passed"] and "gates were not applied" in result["notes"][0]
    with pytest.raises(MoeqError, match="has none"):
        moeq.verify(out, recipe="block-fp8")


def test_each_text_is_measured_as_if_alone_and_gated_apart(source, tmp_path, capsys):
    moeq.quantize(source, out := tmp_path / "out", scheme="fp8-tensor")  # its scales span all the tokens of a call
    texts = [tmp_path / "a" / "text.txt", tmp_path / "b" / "text.txt"]
    for path, words in zip(texts, ["Each token goes to a few experts. " * 9, "3 + 4 = 7; 12 * 12 = 144"], strict=True):
        path.parent.mkdir()
        path.write_text(words)
    alone = [moeq.verify(out, text=text, tokens=TOKENS) for text in texts]
    better, worse = sorted(alone, key=lambda result: result["kl"])
    limit = (better["kl"] + worse["kl"]) / 2
    result = moeq.verify(out, text=texts, tokens=TOKENS, max_kl=limit, report=tmp_path / "report.html")
    assert [one | {"text": "text.txt"} for one in result["texts"]] == [one["texts"][0] for one in alone]
    assert (result["kl"], result["layers"]) == (worse["kl"], worse["layers"])
    (problem,) = result["problems"]
    assert f"on text.txt ({alone.index(worse) + 1})," in problem and len(accuracy_of(out).failures) == 1
    assert "<td>text.txt (2)</td>" in (tmp_path / "report.html").read_text("utf-8")
    status, printed, _ = run_moeq(capsys, "verify", out, "--text", texts[0], "--text", "default", "--tokens", TOKENS)
    assert status == 0 and printed.count("\nKL  ") == printed.count("worst window") == 2
    assert moeq.verify(out, text=[texts[0].read_text().strip()], tokens=TOKENS)["kl"] == alone[0]["kl"]


def fine_tune(source, folder):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    tensors, generator = load_all(source), torch.Generator().manual_seed(0)
    noisy = {name: one * (1 + 0.3 * torch.randn(one.shape, generator=generator)) for name, one in tensors.items()}
    save_file({name: one.bfloat16() for name, one in noisy.items()}, folder / "model.safetensors")
    return folder


def test_a_baseline_is_measured_against_its_own_source_or_else_by_its_record(source, out, tmp_path):
    moeq.quantize(fine_tune(source, tmp_path / "earlier"), old := tmp_path / "old", scheme="fp8")
    moeq.quantize(source, new := tmp_path / "new", recipe={"scheme": "w8a16", "baseline": old})
    old_kl = moeq.verify(old, tokens=TOKENS)["kl"]
    for _ in range(2):
        better, worse = moeq.verify(new, tokens=TOKENS), moeq.verify(out, tokens=TOKENS, baseline=old)
        assert better["passed"] and better["baseline"]["outcome"] == "better"
        assert worse["files_right"] and "above the baseline's" in worse["problems"][0]
        assert worse["baseline"]["kl"] == pytest.approx(worse["kl"] - old_kl)
        lose_source(old)
    assert "its recorded KLs were used" in worse["notes"][0]
    assert "--baseline old" in str(accuracy_of(out).failures[0])
    for other in ({"tokens": 64}, {"tokens": TOKENS, "weights_only": True}):
        with pytest.raises(MoeqError, match=r"The baseline .* is not at hand, and .* has no figures"):
            moeq.verify(new, **other)
    assert moeq.verify(new, tokens=64, baseline="none")["gates"] == {}


def test_a_changed_source_or_calibration_text_is_named_as_the_cause(source, tmp_path):
    (text := tmp_path / "mine.txt").write_text("Each token goes to a few experts. " * 9)
    own = shutil.copytree(source, tmp_path / "own")
    moeq.quantize(own, out := tmp_path / "out", scheme="mxfp4", calibration=text, method="search")
    text.write_text("Other words.")
    result = moeq.verify(out, quick=True)
    assert result["passed"] and result["notes"][0].startswith("The calibration text mine.txt has changed")
    shutil.rmtree(own)
    fine_tune(source, own)
    assert moeq.verify(out, quick=True)["problems"][0].startswith("The source, own, has changed")
    assert not accuracy_of(out).failures
    with pytest.raises(MoeqError, match="has changed since"):
        moeq.compare(out, shutil.copytree(out, tmp_path / "copy"))


def test_a_column_and_a_length_choose_the_windows(out, tmp_path, capsys):
    words = "Each token goes to a few experts. " * 9
    (table := tmp_path / "rows.csv").write_text(f"question,answer\n{words},Some other words stand here too.\n")
    (plain := tmp_path / "plain.txt").write_text(words)
    flags = ["--text", table, "--text-column", "question", "--tokens", TOKENS, "--sequence-length", 32, "--json"]
    result = json.loads(run_moeq(capsys, "verify", out, *flags, "--max-kl", 0)[1])
    assert (
        result["kl"]
        == moeq.verify(out, text=plain, tokens=TOKENS, sequence_length=32)["kl"]
        < result["kl_worst_window"]
    )
    whole = moeq.verify(out, text=plain, tokens=TOKENS)
    assert whole["kl"] == pytest.approx(whole["kl_worst_window"]) != result["kl"]
    assert "--sequence-length 32" in str(accuracy_of(out).failures[0])
