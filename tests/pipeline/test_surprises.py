"""The warnings of an output that is valid but unexpected, and the better flags that they name."""

import re

import pytest

import moeq
from moeq.display.text import size_text
from tests.support.command import run_moeq
from tests.support.tiny import load_all, tiny_checkpoint

SURPRISES = [
    (
        "quantize bf16 --scheme mxfp4 --target rocm --tp 8",
        "from 256 x 96 to 256 x 256, so 4.25 bits per weight become 11.33",
        "--tp 1",
    ),
    ("convert mxfp4 --target rocm --tp 8", "4.25 bits per weight become 11.33", "--engine vllm"),
    ("quantize bf16 --scheme w4a8", "4-bit code of w4a8 in a byte, so 4.12 bits per weight become 8.12", "--scheme"),
    ("quantize bf16 --scheme w4a8 --engine vllm", "only on a CPU", "--engine vllm-ascend"),
    ("quantize mxfp4 --scheme fp8", "is larger than its source", "--scheme mxfp4"),
    ("quantize bf16 --scheme w8a8 --target ascend", "No engine serves kernel-ready output on Ascend", "--engine"),
    ("quantize bf16 --scheme w4a16 --engine vllm --group-size 16", "gets groups of 128", "--group-size 32"),
]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Qwen3-30B-A3B's experts have 768 channels too."""
    root = tmp_path_factory.mktemp("surprises")
    moeq.quantize(tiny_checkpoint(root / "bf16", layers=1, intermediate=768), root / "mxfp4", scheme="mxfp4")
    return root


def with_flag(words, flag, value):
    """The command with a flag's value changed, or the flag added."""
    if flag not in words:
        return [*words, flag, value]
    at = words.index(flag) + 1
    return [*words[:at], value, *words[at + 1 :]]


@pytest.mark.parametrize(("command", "cause", "way_out"), SURPRISES)
def test_a_surprise_is_one_warning_whose_better_flags_work(
    root, command, cause, way_out, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(root)
    words = [*command.split(), "-o", tmp_path / "out"]
    code, printed, warning = run_moeq(capsys, *words, "--dry-run")
    assert code == 0 and warning.count("Warning: ") == 1 and cause in warning and cause not in printed
    assert run_moeq(capsys, *words)[2].startswith(warning)

    advice = warning.partition("Better: ")[2]
    assert way_out in advice
    for flag, value, size in re.findall(r"(--\S+) (\S+) \((.*?)\)", advice):
        code, _, errors = run_moeq(capsys, *with_flag(words, flag, value), "--overwrite")
        assert code == 0 and "Warning" not in errors
        assert size_text(sum(tensor.nbytes for tensor in load_all(tmp_path / "out").values())) == size


def test_python_callers_are_warned_by_the_logger(root, tmp_path, caplog):
    moeq.quantize(root / "bf16", tmp_path, scheme="w4a8", dry_run=True)
    (record,) = caplog.records
    assert (record.name, record.levelname) == ("moeq", "WARNING") and "in a byte" in record.message


def test_a_layer_in_another_scheme_was_not_asked_for_the_group_size(tiny, tmp_path, caplog):
    recipe = {"scheme": "w4a16", "group_size": 32, "layers": {0: "w8a16"}}
    summary = moeq.quantize(tiny, tmp_path, recipe=recipe, engine="vllm", target="mi300", dry_run=True)
    assert len(summary["schemes"]) == 2 and not caplog.records


def test_nothing_is_offered_where_no_flag_would_help(tmp_path, caplog):
    narrow = tiny_checkpoint(tmp_path / "in", layers=1, hidden=64, intermediate=64)
    moeq.quantize(narrow, tmp_path / "out", scheme="w4a8", target="ascend", recipe={"format": "moeq"}, dry_run=True)
    assert "Better" not in caplog.text and "`moeq plan`" in caplog.text


@pytest.mark.parametrize("scheme", ["fp8", "fp8-block", "mxfp4", "nvfp4-a16", "w8a8", "w4a16", "bf16"])
@pytest.mark.parametrize("flags", [{}, {"engine": "vllm", "tp": 2}, {"target": "blackwell", "tp": 2}])
def test_an_ordinary_output_draws_no_warning(root, scheme, flags, tmp_path, caplog):
    moeq.quantize(root / "bf16", tmp_path, scheme=scheme, dry_run=True, **flags)
    assert not caplog.records
