"""`moeq compare` gives the figures of separate verifies, from one run of their source."""

import json
import shutil

import pytest

import moeq
from moeq.errors import MoeqError
from moeq.verification.result import Figures
from moeq.verification.whole_model import model_run
from tests.support.command import run_moeq
from tests.support.models import tiny_model
from tests.support.tiny import file_bytes

TOKENS = 256
SCHEMES = ["mxfp4", "w8a16", "fp8-block"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("private")
    for seed, name in enumerate(["source", "another"]):
        tiny_model(
            "qwen3_moe", root / name, hidden=128, intermediate=128, experts=4, layers=3, tokenizer=True, seed=seed
        )
    for scheme in SCHEMES:
        moeq.quantize(root / "source", root / scheme, scheme=scheme)
    moeq.quantize(root / "another", root / "later" / "mxfp4", scheme="mxfp4")
    return root


def test_the_figures_are_verifys_and_a_shared_source_runs_once(root, monkeypatch):
    built, real = [], model_run.LayerwiseModel
    monkeypatch.setattr(
        model_run, "LayerwiseModel", lambda one, device: built.append(one.folder.name) or real(one, device)
    )
    folders, before = [root / name for name in ("mxfp4", "later/mxfp4", *SCHEMES[1:])], file_bytes(root)
    result = moeq.compare(*folders, tokens=TOKENS)
    assert built == [*SCHEMES, "source", "mxfp4", "another"] and file_bytes(root) == before
    assert "The sources differ" in result["notes"][0]

    (text,) = result["texts"]
    names = [one["name"] for one in result["checkpoints"]]
    assert names == [f"{root.name}/mxfp4", "later/mxfp4", *SCHEMES[1:]]
    verified = {name: moeq.verify(folder, tokens=TOKENS) for name, folder in zip(names, folders, strict=True)}
    assert [row["name"] for row in text["ranking"]] == sorted(names, key=lambda name: verified[name]["kl"])
    for row in text["ranking"]:
        assert all(row[key] == pytest.approx(verified[row["name"]][key]) for key in Figures.__annotations__)
    for layer in text["layers"]:
        assert layer["errors"] == pytest.approx({n: verified[n]["layers"][layer["index"]]["real_error"] for n in names})
    best, *others = text["ranking"]
    assert best["against_best"] is None and others[-1]["against_best"]["outcome"] == "worse"
    assert others[-1]["against_best"]["kl"] == pytest.approx(others[-1]["kl"] - best["kl"])


@pytest.mark.parametrize(("to", "flags"), [({"format": "quark"}, {}), ({"target": "rocm"}, {"weights_only": True})])
def test_a_checkpoint_and_its_conversion_are_equal(to, flags, root, tmp_path):
    moeq.convert(root / "mxfp4", tmp_path / "converted", **to)
    result = moeq.compare([root / "mxfp4", tmp_path / "converted"], tokens=TOKENS, **flags)
    assert result["texts"][0]["ranking"][1]["against_best"]["outcome"] == "equal"


def test_the_command_shows_the_layer_that_differs_for_each_text_and_in_a_report(root, tmp_path, capsys):
    mixed = tmp_path / "<b>$mixed$"
    moeq.quantize(root / "source", mixed, recipe={"scheme": "mxfp4", "layers": {1: "bf16"}})
    (text := tmp_path / "mine.txt").write_text("Each token goes to a few experts. " * 9)
    command = ["compare", root / "mxfp4", mixed, "--text", "default", "--text", text, "--tokens", TOKENS]
    status, printed, _ = run_moeq(capsys, *command, "--json", "--report", tmp_path / "report.html")
    assert status == 0 and [one["layers"][0]["index"] for one in json.loads(printed)["texts"]] == [1, 1]
    kl = f"{json.loads(printed)['texts'][1]['ranking'][0]['kl']:.4f} +/- "
    page = (tmp_path / "report.html").read_text("utf-8")
    assert kl in page and "&lt;b&gt;$mixed$" in page and "<b>" not in page and "private" not in page
    status, printed, _ = run_moeq(capsys, *command, "--report", tmp_path / "report.html")
    assert status == 0 and kl in printed.partition("tokens of mine.txt")[2]


def test_another_tools_smoothed_checkpoint_has_its_layers_true_errors(tmp_path):
    pytest.importorskip("compressed_tensors")
    from tests.support.other_tools import pack, rotate, save_source, smooth

    source = save_source(tmp_path / "source")
    theirs = [pack(source, tmp_path / transform.__name__, transform) for transform in (smooth, rotate)]
    (text,) = moeq.compare(theirs, against=source, tokens=64)["texts"]
    assert all(0.05 < error < 0.3 for layer in text["layers"] for error in layer["errors"].values())


def test_what_cannot_be_compared_is_refused(root, tmp_path):
    (shutil.copytree(root / "mxfp4", theirs := tmp_path / "theirs") / "moeq.json").unlink()
    for others, message in [([], "two checkpoints or more"), ([root / "mxfp4"], "twice"), ([theirs], "--against")]:
        with pytest.raises(MoeqError, match=message):
            moeq.compare(root / "mxfp4", *others)
