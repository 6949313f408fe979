"""Whose arithmetic a verify chooses, and that every output names it."""

import json

import pytest

import moeq
from moeq.checkpoint.record import ACCURACY
from moeq.errors import MoeqError
from tests.support.command import run_moeq
from tests.support.faults import edit_json
from tests.support.models import tiny_model
from tests.support.tiny import file_bytes
from tests.support.verification import accuracy_of

QUARK, CT = {"format": "quark"}, {"format": "compressed-tensors"}
FOR_ATOM = {"engine": "atom", "target": "rocm"}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arithmetic") / "source"
    tiny_model("qwen3_moe", folder, hidden=256, intermediate=256, experts=2, tokenizer=True)
    return folder


@pytest.mark.parametrize(
    ("made", "flags", "engine", "hardware", "served"),
    [
        (QUARK, {}, None, None, "16-bit"),
        ({"target": "rocm"}, {}, "vllm", "MI355", "MXFP8"),
        ({"target": "rocm"}, {"target": "hopper"}, "vllm", "Hopper", "16-bit"),
        (FOR_ATOM, {}, "atom", "MI355", "MXFP4"),
        (FOR_ATOM, {"engine": "vLLM"}, "vllm", "MI355", "MXFP8"),
        ({"engine": "vllm", "target": "hopper"}, {"target": "blackwell"}, "vllm", "Blackwell", "MXFP4"),
        (QUARK, FOR_ATOM, "atom", "MI355", "MXFP4"),
    ],
)
def test_what_the_flags_leave_out_is_what_it_was_made_for(source, tmp_path, made, flags, engine, hardware, served):
    moeq.quantize(source, tmp_path / "out", scheme="mxfp4", **made)
    result = moeq.verify(tmp_path / "out", quick=True, **flags)
    assert result["passed"] and (result["engine"], result["hardware"]) == (engine, hardware)
    assert {part["arithmetic"] for part in (result, *result["layers"])} == {f"mxfp4 with {served} activations"}


def test_each_layer_is_served_in_its_own_way(source, tmp_path):
    (recipe := tmp_path / "recipe.yaml").write_text("scheme: mxfp4\nlayers:\n  1: fp8-channel\n")
    moeq.quantize(source, tmp_path / "out", recipe=recipe, **FOR_ATOM)
    result = moeq.verify(tmp_path / "out", tokens=64)
    expected = ["mxfp4 with MXFP4 activations", "fp8-channel with FP8 activations"]
    assert result["passed"] and [layer["arithmetic"] for layer in result["layers"]] == expected
    assert result["arithmetic"] == ", and ".join(expected)


def test_with_no_chip_on_record_the_default_does_not_flatter_the_scheme(source, tmp_path):
    moeq.quantize(source, tmp_path / "out", scheme="mxfp4-a4", engine="vllm")
    result = moeq.verify(tmp_path / "out", quick=True)
    assert (result["hardware"], result["arithmetic"]) == ("Blackwell", "mxfp4-a4 with MXFP4 activations")
    assert "otherwise on Hopper and Ampere and Ada. Give --target" in result["notes"][0]


def test_a_checkpoint_that_its_engine_does_not_load_is_still_verified(source, tmp_path):
    moeq.quantize(source, tmp_path / "out", scheme="w8a8", target="ascend")
    result = moeq.verify(tmp_path / "out", quick=True)
    assert result["passed"] and result["engine"] is None and "scheme's own arithmetic" in result["notes"][0]


@pytest.mark.parametrize("target", ["gone", 7, ["rocm"]])
def test_a_record_with_an_unknown_target_claims_no_engine(source, tmp_path, target):
    moeq.quantize(source, out := tmp_path / "out", scheme="mxfp4", **FOR_ATOM)
    edit_json(out / "moeq.json", recipe={"engine": "atom", "target": target})
    assert moeq.verify(out, quick=True)["engine"] is None


@pytest.mark.parametrize(
    ("made", "flags", "message"),
    [
        (QUARK, {"target": "rocm"}, "needs --engine. On MI355, it loads in: .*atom"),
        (QUARK, {"target": "ascend"}, "No engine is known to load this checkpoint on Ascend"),
        (CT, {"engine": "vllm"}, "Add --target, with one of: hopper, blackwell, ampere"),
        (QUARK, {"engine": "sglang", "target": "rocm"}, "sglang .* on MI355: .*`moeq "),
        ({"target": "rocm"}, {"engine": "atom"}, "atom .* on MI355: .*`moeq convert"),
        (QUARK, {"engine": "atmo"}, "Did you mean atom"),
        (QUARK, {"engine": "atom", "target": "rcom"}, "Did you mean rocm"),
        (QUARK, {"engine": "atom", "target": ""}, "Unknown target"),
    ],
)
def test_a_refusal_gives_the_way_out_and_records_nothing(source, tmp_path, made, flags, message):
    moeq.quantize(source, out := tmp_path / "out", scheme="mxfp4", **made)
    before = file_bytes(out)
    with pytest.raises(MoeqError, match=message):
        moeq.verify(out, **flags)
    assert file_bytes(out) == before


def test_every_output_names_the_engine_the_chip_and_the_arithmetic(source, tmp_path, capsys):
    moeq.quantize(source, out := tmp_path / "out", scheme="mxfp4", **QUARK)
    flags = ["--engine", "atom", "--target", "rocm", "--tokens", "64", "--report", tmp_path / "report.html"]
    status, printed, _ = run_moeq(capsys, "verify", out, *flags)
    words = "mxfp4 with MXFP4 activations, simulating atom on MI355"
    assert status == 0 and f"That is for {words}." in " ".join(printed.split())
    assert f"<dd>{words}</dd>" in (tmp_path / "report.html").read_text("utf-8")

    def recorded():
        return [json.loads((out / ACCURACY).read_text())[key] for key in ("engine", "hardware", "arithmetic")]

    assert recorded() == ["atom", "MI355", "mxfp4 with MXFP4 activations"]
    _, printed, _ = run_moeq(capsys, "verify", out, *flags, "--weights-only")
    printed = " ".join(printed.split())
    assert "That is for the stored weights alone" in printed and f"That is for {words}" not in printed
    assert recorded() == [None, None, "mxfp4 with 16-bit activations"]


def test_a_failure_is_cleared_only_in_its_own_arithmetic(source, tmp_path):
    moeq.quantize(source, out := tmp_path / "out", scheme="mxfp4", engine="vllm", target="rocm")
    kl = moeq.verify(out, tokens=64)["kl"]
    assert not moeq.verify(out, tokens=64, max_kl=1.1 * kl, engine="atom")["passed"]
    assert moeq.verify(out, tokens=64, max_kl=1.1 * kl)["passed"]
    (failure,) = accuracy_of(out).failures
    assert "--engine atom --target MI355" in str(failure)


def test_flags_that_repeat_the_default_clear_its_failure(source, tmp_path):
    moeq.quantize(source, out := tmp_path / "out", scheme="mxfp4", **FOR_ATOM)
    template = (out / "chat_template.jinja").read_bytes()
    (out / "chat_template.jinja").write_text("x")
    assert not moeq.verify(out, quick=True)["passed"] and accuracy_of(out).failures
    (out / "chat_template.jinja").write_bytes(template)
    assert moeq.verify(out, quick=True, **FOR_ATOM)["passed"] and not accuracy_of(out).failures
