"""moeq-accuracy.json: which verify clears which failure, and what the file vouches for."""

import json

import pytest

from moeq.checkpoint.accuracy import Checks, Measurement, read_accuracy, write_accuracy
from moeq.checkpoint.record import ACCURACY, Record
from moeq.errors import MoeqError

RECORD = Record("me/model", None, "mxfp4", "nearest", None, {}, {"model.safetensors": "0000abcd"})
FIGURES = {"kl": 0.08, "kl_standard_error": 0.01, "kl_p99": 1, "top1_agreement": 0.9, "routing_changed": 0.1}
FIGURES |= {"perplexity": 9.0, "source_perplexity": None, "text": "a.txt", "tokens": 64, "weights_only": False}
ATOM = {"engine": "atom", "hardware": "MI355"}
CAVEATS = {"on_calibration_text": False, "source_is_quantized": False}
MEASURED = Measurement(**FIGURES, **CAVEATS, **ATOM, arithmetic="mxfp4 with MXFP4 activations")
QUICK = Checks(with_source=True)


def whole(**changes):
    usual = {"with_activations": True, "text_sha256": "a", "tokens": 64, "max_kl": 0.05}
    return Checks(with_source=True, whole_model=True, **usual | changes)


@pytest.fixture
def folder(tmp_path):
    for name in ("config.json", "tokenizer.json", "README.md"):
        (tmp_path / name).write_text("{}")
    return tmp_path


@pytest.mark.parametrize(
    ("failed", "passed", "cleared"),
    [
        (whole(), QUICK, False),
        (whole(), whole(max_kl=None), False),
        (whole(), whole(max_kl=0.1), False),
        (whole(), whole(text_sha256="b"), False),
        (whole(), whole(tokens=2), False),
        (whole(sequence_length=64), whole(), False),
        (whole(max_kl_p99=1.0), whole(max_kl_p99=2.0), False),
        (whole(min_top1=0.9), whole(min_top1=0.8), False),
        (whole(baseline="old"), whole(baseline="older"), False),
        (whole(min_top1=0.9, baseline="old"), whole(min_top1=0.95, max_kl_p99=1.0, baseline="old"), True),
        (whole(), whole(with_activations=False), False),
        (whole(), whole(max_kl=0.01, tokens=128), True),
        (whole(**ATOM), whole(), False),
        (whole(), whole(**ATOM), False),
        (whole(**ATOM), whole(**ATOM), True),
        (QUICK, whole(**ATOM), False),
        (Checks(), whole(**ATOM), True),
        (QUICK, Checks(), False),
        (QUICK, whole(), True),
        (Checks(tp=2), whole(), False),
        (Checks(tp=2), whole(tp=2), True),
    ],
)
def test_only_a_verify_at_least_as_strict_clears_a_failure(folder, failed, passed, cleared):
    write_accuracy(folder, read_accuracy(folder, RECORD).after_failure(failed, None))
    write_accuracy(folder, read_accuracy(folder, RECORD).after_pass(passed, None))
    assert read_accuracy(folder, RECORD).failures == (() if cleared else (failed,))


@pytest.mark.parametrize(("name", "kept"), [("README.md", True), ("config.json", False), ("tokenizer.json", False)])
def test_an_edit_withdraws_the_figures_and_not_the_failure(folder, name, kept):
    write_accuracy(folder, read_accuracy(folder, RECORD).after_failure(whole(), MEASURED))
    (folder / name).write_text("{ }")
    accuracy = read_accuracy(folder, RECORD)
    assert accuracy.failures == (whole(),) and accuracy.measurement == (MEASURED if kept else None)


@pytest.mark.parametrize("passed", [True, False])
def test_a_released_file_keeps_its_failure_and_vouches_for_no_figure(folder, passed):
    (folder / ACCURACY).write_text(json.dumps({"crc32": RECORD.shards, "passed": passed, **FIGURES}))
    accuracy = read_accuracy(folder, RECORD)
    assert bool(accuracy.failures) != passed and accuracy.measurement is None
    assert bool(accuracy.after_pass(QUICK, None).failures) != passed


def test_figures_that_name_no_arithmetic_are_not_shown(folder):
    status = {"crc32": RECORD.shards, "passed": True, "files": read_accuracy(folder, RECORD).files}
    (folder / ACCURACY).write_text(json.dumps(status | FIGURES | CAVEATS))
    assert read_accuracy(folder, RECORD).measurement is None


def test_a_file_about_other_shards_says_nothing(folder):
    (folder / ACCURACY).write_text(json.dumps({"crc32": {"model.safetensors": "0"}, "passed": False, **FIGURES}))
    assert read_accuracy(folder, RECORD).failures == ()


def test_a_foreign_file_is_refused(folder):
    (folder / ACCURACY).write_text('{"mmlu": 0.7}')
    with pytest.raises(MoeqError, match="is not as"):
        read_accuracy(folder, RECORD)
