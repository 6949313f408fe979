"""`verify` on whole models: input scales, the loader's files, the verdict, and what is left for `upload`."""

import json
import re
import shutil
from pathlib import Path

import pytest

import moeq
from moeq.checkpoint.accuracy import read_accuracy
from moeq.checkpoint.location import locate
from moeq.checkpoint.record import ACCURACY, crc32_of, read_record
from moeq.errors import MoeqError
from moeq.verification.accuracy_update import record_findings
from moeq.verification.checks import run_checks
from moeq.verification.options import VerifyOptions
from moeq.verification.verdict import USUAL_KL
from tests.support.command import run_moeq
from tests.support.faults import edit_json, plant
from tests.support.models import tiny_model
from tests.support.tiny import file_bytes, save_checkpoint, tiny_tensors

CALIBRATION = {"calibration": "default", "calibration_tokens": 128, "method": "nearest"}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole") / "source"
    tiny_model("mixtral", folder, hidden=128, intermediate=128, experts=4, tokenizer=True)
    edit_json(folder / "generation_config.json", stop_strings=["/end/"])
    (folder / "NOTICE").write_text("Ours.")
    return folder


@pytest.fixture
def out(source, tmp_path):
    moeq.quantize(source, tmp_path / "out", scheme="mxfp4")
    return tmp_path / "out"


def accuracy_of(folder):
    return read_accuracy(folder, read_record(folder))


def lose_source(folder):
    edit_json(folder / "moeq.json", source=str(folder.parent / "gone"))


def scale_inputs(factor, module=""):
    def fault(tensors):
        for name, tensor in tensors.items():
            if module in name and name.endswith("input_scale"):
                tensor.mul_(factor)
            elif module in name and name.endswith("input_global_scale"):  # stored as a reciprocal
                tensor.div_(factor)

    return fault


@pytest.mark.parametrize("scheme", ["fp8-tensor", "nvfp4", "w8a8"])
def test_static_input_scales_that_are_far_too_small_fail_with_no_text(scheme, source, tmp_path):
    moeq.quantize(source, out := tmp_path / "out", scheme=scheme, static_activations=True, **CALIBRATION)
    assert moeq.verify(out, tokens=128)["problems"] == []
    for module in ("", ".w2."):
        plant(damaged := shutil.copytree(out, tmp_path / f"damaged{module}"), scale_inputs(2**-10, module))
        result = moeq.verify(damaged, quick=True)
        assert not result["files_right"] and "static input scale that clips" in result["problems"][0]


@pytest.mark.parametrize(("scheme", "factor"), [("fp8-tensor", 1 / 16), ("w8a8", 1000), ("nvfp4", 2.0**30)])
def test_layers_that_are_far_off_on_real_text_fail(scheme, factor, source, tmp_path):
    moeq.quantize(source, out := tmp_path / "out", scheme=scheme, static_activations=True, **CALIBRATION)
    plant(out, scale_inputs(factor))
    assert re.match(r"Layer 0 .* on the text.* static input scales", moeq.verify(out, tokens=128)["problems"][0])
    assert moeq.verify(out, tokens=128, weights_only=True)["passed"] and accuracy_of(out).failures


DAMAGE = {
    "tokenizer.json emptied": lambda folder: (folder / "tokenizer.json").write_text(""),
    "tokenizer.json as {}": lambda folder: (folder / "tokenizer.json").write_text("{}"),
    "tokenizer.json changed": lambda folder: edit_json(folder / "tokenizer.json", normalizer={"type": "Lowercase"}),
    "tokenizer.json removed": lambda folder: (folder / "tokenizer.json").unlink(),
    "tokenizer_config.json changed": lambda folder: edit_json(folder / "tokenizer_config.json", eos_token="x"),
    "chat_template.jinja removed": lambda folder: (folder / "chat_template.jinja").unlink(),
    "added_tokens.json added": lambda folder: (folder / "added_tokens.json").write_text('{"x": 300}'),
    "generation_config.json blanked": lambda folder: edit_json(folder / "generation_config.json", stop_strings=[""]),
}


@pytest.mark.parametrize("has_source", [True, False])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_that_a_loader_needs_fails(damage, has_source, out):
    if not has_source:
        lose_source(out)
    DAMAGE[damage](out)
    result = moeq.verify(out, quick=True)
    assert not result["files_right"] and result["problems"][0].startswith(damage.split()[0])
    assert str(out.parent) not in str(result["problems"] + result["notes"])
    assert accuracy_of(out).failures


def test_a_file_that_no_loader_reads_is_a_note(out):
    (out / "NOTICE").unlink()
    result = moeq.verify(out, quick=True)
    assert result["passed"] and "NOTICE" in result["notes"][0]


@pytest.mark.parametrize("released", [True, False])
def test_a_path_that_an_upload_emptied_is_a_warning(released, source, out):
    edit_json(out / "generation_config.json", stop_strings=[""], _name_or_path="me/model")
    files = None if released else {"generation_config.json": crc32_of(out / "generation_config.json")}
    edit_json(out / "moeq.json", source="", files=files)
    result = moeq.verify(out, quick=True, against=source)
    assert result["passed"] and "stop_strings[0]" in result["warnings"][0]


def test_another_tools_tokenizer_is_judged_by_its_ids(source, out):
    (out / "moeq.json").unlink()
    edit_json(out / "tokenizer.json")
    assert moeq.verify(out, quick=True, against=source)["passed"]
    DAMAGE["tokenizer.json changed"](out)
    assert "other ids" in moeq.verify(out, quick=True, against=source)["problems"][0]


@pytest.mark.parametrize("flags", [["--text", "a.txt"], ["--max-kl", "9"], ["--weights-only"], ["--tokens", "64"]])
def test_a_measurement_with_no_source_fails(flags, out, capsys, monkeypatch):
    monkeypatch.chdir(out.parent)
    Path("a.txt").write_text("Some words.")
    lose_source(out)
    assert run_moeq(capsys, "verify", out, *flags)[0] == 1
    status, printed, _ = run_moeq(capsys, "verify", out)
    assert status == 0 and "\nPASSED, without a source: accuracy was not measured\n" in printed


def test_the_verdict_gives_the_files_and_the_loss_apart(out):
    result = moeq.verify(out, tokens=64, max_kl=0)
    assert result["files_right"] and not result["passed"]
    headline, files, loss = result["verdict"].values()
    assert headline == "FAILED: 1 problem" and files.startswith("Right")
    assert f"KL is {result['kl']:.4f} nats" in loss and re.search(r"granite.* 0.0764 for mxfp4", loss)


def test_the_usual_costs_are_those_of_the_manual():
    page = (Path(__file__).parents[2] / "docs" / "accuracy.md").read_text("utf-8")
    table = {}
    for scheme, method, kl in re.findall(r"^\| `([\w-]+)` \| (\w+) \|[^|]+\|[^|]+\| ([\d.]+) ±", page, re.MULTILINE):
        table.setdefault(scheme, {})[method] = float(kl)
    assert table == USUAL_KL


@pytest.mark.parametrize("line_break", ["\n", "\r", "\u2028", "\x85"])
def test_a_checkpoints_names_print_no_line_of_their_own(line_break, tmp_path, capsys):
    tensors, config = tiny_tensors()
    forged = f"x{line_break}PASSED{line_break}"
    source = save_checkpoint(tmp_path / "source", tensors, config | {"model_type": forged})
    moeq.quantize(source, out := tmp_path / "out", scheme="fp8")
    plant(out, lambda tensors: tensors.update({forged: tensors["model.norm.weight"].clone()}))
    status, printed, _ = run_moeq(capsys, "verify", out, "--quick")
    assert status == 1 and not any(line.startswith("PASSED") for line in printed.splitlines())


def test_the_checks_write_nothing_and_recording_writes_one_file(out):
    options = VerifyOptions(
        against=None, quick=False, text=None, tokens=64, max_kl=0.0, weights_only=False, tp=1, ep=1, device="cpu"
    )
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
