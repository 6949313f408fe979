"""What a verify leaves in moeq-accuracy.json for `upload`."""

import json
import shutil

import pytest

import moeq
from moeq.checkpoint.location import locate
from moeq.checkpoint.record import ACCURACY
from moeq.errors import MoeqError
from moeq.verification.accuracy_update import record_findings
from moeq.verification.checks import run_checks
from moeq.verification.gates import Gates
from moeq.verification.options import VerifyOptions
from tests.support.models import tiny_model
from tests.support.tiny import file_bytes
from tests.support.verification import accuracy_of

CALIBRATION = {"calibration": "default", "calibration_tokens": 128, "method": "nearest"}


def test_the_checks_write_nothing_and_recording_writes_one_file(out):
    options = VerifyOptions(tokens=64, gates=Gates(max_kl=0.0), device="cpu")
    before = file_bytes(out)
    findings = run_checks(locate(out), options)
    assert findings.problems and findings.kl > 0 and file_bytes(out) == before
    record_findings(findings)
    after = file_bytes(out)
    assert json.loads(after.pop(ACCURACY))["kl"] == findings.kl and after == before


def test_a_failure_stands_until_a_verify_as_strict_passes(out):
    kl = moeq.verify(out, tokens=64)["kl"]
    assert accuracy_of(out).measurement.kl == kl and str(out.parent) not in (out / ACCURACY).read_text()
    assert moeq.verify(out, quick=True)["passed"] and accuracy_of(out).measurement.kl == kl

    template = (out / "chat_template.jinja").read_bytes()
    (out / "chat_template.jinja").write_text("x")
    assert not moeq.verify(out, quick=True)["passed"]
    (out / "chat_template.jinja").write_bytes(template)
    assert accuracy_of(out).failures and accuracy_of(out).measurement is None
    assert moeq.verify(out, quick=True)["passed"] and not accuracy_of(out).failures

    assert not moeq.verify(out, tokens=64, max_kl=kl / 2)["passed"]
    assert moeq.verify(out, quick=True)["passed"] and accuracy_of(out).failures


def test_another_model_neither_damns_nor_clears_nor_gives_figures(source, out, tmp_path):
    tiny_model("mixtral", other := tmp_path / "other", hidden=128, intermediate=128, experts=4, tokenizer=True, seed=1)
    assert not moeq.verify(out, against=other, max_kl=1)["passed"] and not (out / ACCURACY).exists()

    twin = shutil.copytree(out, tmp_path / "twin")
    result = moeq.verify(out, against=twin, tokens=64)
    assert result["kl"] == 0 and "itself quantized" in result["verdict"]["loss"] and not (out / ACCURACY).exists()

    moved = shutil.copytree(source, tmp_path / "moved")
    assert not moeq.verify(out, against=moved, tokens=64, max_kl=1e-9)["passed"]
    assert moeq.verify(out, against=twin, tokens=64, max_kl=1e-9)["passed"]
    assert accuracy_of(out).failures and accuracy_of(out).measurement is None


def test_figures_from_the_calibration_text_are_flagged(source, tmp_path):
    (text := tmp_path / "mine.txt").write_text("Each token goes to a few experts. " * 9)
    moeq.quantize(
        source, out := tmp_path / "out", scheme="mxfp4", **CALIBRATION | {"calibration": text, "method": "search"}
    )
    moeq.verify(out, text=text, tokens=64)
    measurement = accuracy_of(out).measurement
    assert measurement.on_calibration_text and measurement.text == "mine.txt"


def test_a_text_that_is_mostly_what_calibration_read_is_flagged_too(source, tmp_path):
    lines = [f"Sack {number} holds {number**3} grains.\n" for number in range(100)]
    (text := tmp_path / "mine.txt").write_text("".join(lines))
    settings = {"calibration": text, "calibration_tokens": 256, "method": "search"}
    moeq.quantize(source, out := tmp_path / "out", scheme="mxfp4", **settings)
    for kept, flagged in [(lines[:10], True), (["A title\n", *lines[2:]], True), (lines[50:], False)]:
        (part := tmp_path / "part.txt").write_text("".join(kept))
        result = moeq.verify(out, text=part, tokens=128)
        assert accuracy_of(out).measurement.on_calibration_text == ("flatters" in result["verdict"]["loss"]) == flagged


@pytest.mark.parametrize("kind", ["foreign", "link", "dead link"])
def test_a_file_that_is_not_verifys_own_is_kept_and_the_lost_failure_is_told(kind, out):
    elsewhere = out.parent / "elsewhere.json"
    if kind == "foreign":
        (out / ACCURACY).write_text('{"mmlu": 0.7}')
    else:
        (out / ACCURACY).symlink_to(elsewhere)
    if kind == "link":
        elsewhere.write_text(json.dumps({"crc32": {}, "passed": True}))
    (out / "tokenizer.json").unlink()
    before = file_bytes(out.parent)
    assert "failure was not recorded" in moeq.verify(out, quick=True)["warnings"][0]
    assert file_bytes(out.parent) == before


def test_a_limit_whose_measurement_ends_in_an_error_counts_as_failed(tiny, tmp_path):
    moeq.quantize(tiny, out := tmp_path / "out", scheme="fp8")
    with pytest.raises(MoeqError, match="has no tokenizer"):
        moeq.verify(out, max_kl=0.1)
    assert [failure.max_kl for failure in accuracy_of(out).failures] == [0.1]
