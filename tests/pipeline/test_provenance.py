"""What a record says of its source and its texts, and what a replay makes of that."""

import json
import shutil

import pytest

import moeq
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.record import RECIPE, read_record
from moeq.errors import MoeqError
from moeq.modeling.text.digest import text_digest
from moeq.modeling.text.files import CALIBRATION_TEXT, VERIFY_TEXT
from moeq.pipeline.provenance import calibration_at_hand, changed_inputs, was_calibrated_on
from tests.support.models import tiny_model
from tests.support.stand_in_hub import stand_in_hub
from tests.support.tiny import file_bytes, tiny_checkpoint
from tests.support.uploads import REPO, SOURCE, everything_sent, weights

JOB = {"scheme": "mxfp4", "calibration_tokens": 128}
DOCUMENTS = ["The confidential first document has these words in it.", "A second confidential one."]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tiny_model("qwen3_moe", folder := tmp_path_factory.mktemp("model") / "source", tokenizer=True)
    return folder


@pytest.fixture
def text(tmp_path):
    (tmp_path / "confidential.jsonl").write_text("\n".join(map(json.dumps, DOCUMENTS)))
    return tmp_path / "confidential.jsonl"


def test_a_replay_names_a_changed_source(tmp_path, caplog):
    moeq.quantize(source := tiny_checkpoint(tmp_path / "source"), out := tmp_path / "out", scheme="w8a8")
    moeq.quantize(shutil.copytree(source, tmp_path / "moved"), tmp_path / "again", recipe=out / RECIPE)
    assert "will not give" not in caplog.text
    shutil.rmtree(source)
    moeq.quantize(tiny_checkpoint(source, seed=1), tmp_path / "new", recipe=out / RECIPE)
    assert f"will not give the bytes of {out}. The source, {source}, has changed" in caplog.text
    (message,) = changed_inputs(read_record(tmp_path / "new"), Checkpoint.open(tmp_path / "moved"))
    assert "moved is not the model" in message


def test_each_of_several_texts_is_read_recorded_and_named_when_it_changes(model, text, tmp_path, caplog):
    for name, texts in {"out": ["default", text], "default": "default", "own": text}.items():
        moeq.quantize(model, tmp_path / name, calibration=texts, **JOB)
    out, record = tmp_path / "out", read_record(tmp_path / "out")
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("out", "default", "own")}) == 3
    moeq.quantize(model, tmp_path / "again", recipe=out / RECIPE)
    assert file_bytes(tmp_path / "again") == file_bytes(out) and "will not give" not in caplog.text
    digests = map(text_digest, (CALIBRATION_TEXT, text, VERIFY_TEXT))
    assert [was_calibrated_on(record, digest) for digest in digests] == [True, True, False]
    assert calibration_at_hand(record).texts == [CALIBRATION_TEXT, text]

    text.write_text('"Other words."')
    moeq.quantize(model, tmp_path / "new", recipe=out / RECIPE, calibration="default", dry_run=True)
    assert "will not give" not in caplog.text and calibration_at_hand(record).texts == [CALIBRATION_TEXT]
    moeq.quantize(model, tmp_path / "new", recipe=out / RECIPE, dry_run=True)
    assert f"The calibration text {text} has changed" in caplog.text


def test_strings_calibrate_as_their_file_does_and_are_written_nowhere(model, text, tmp_path):
    moeq.quantize(model, tmp_path / "file", calibration=text, **JOB)
    moeq.quantize(model, out := tmp_path / "out", recipe=JOB | {"calibration": DOCUMENTS})
    assert weights(file_bytes(out)) == weights(file_bytes(tmp_path / "file"))
    assert not any(b"confidential" in data for data in file_bytes(out).values())
    assert moeq.quantize(model, out, calibration=DOCUMENTS, **JOB)["up_to_date"]
    with pytest.raises(MoeqError, match="calibration text changed"):
        moeq.quantize(model, out, calibration=DOCUMENTS[::-1], **JOB)
    with pytest.raises(MoeqError, match="list of strings, which is saved nowhere"):
        moeq.quantize(model, tmp_path / "again", recipe=out / RECIPE)
    moeq.quantize(model, tmp_path / "again", recipe=out / RECIPE, calibration=DOCUMENTS)
    assert file_bytes(tmp_path / "again") == file_bytes(out)


def test_a_missing_file_with_a_wordy_name_is_no_text(model, tmp_path):
    with pytest.raises(MoeqError, match="There is no file"):
        moeq.quantize(model, tmp_path / "out", calibration="The name of my own notes is here", **JOB)


@pytest.mark.parametrize("baseline", ["folder", "me/confidential", "confidential/gone", SOURCE])
def test_an_upload_names_no_text_or_baseline_that_readers_cannot_find(model, text, tmp_path, baseline):
    name = str(text.with_name("confidential")) if baseline == "folder" else baseline
    text.with_name("confidential").mkdir()
    recipe = JOB | {"calibration": ["default", text, DOCUMENTS[:1]], "baseline": name, "max_kl": 0.5}
    moeq.quantize(model, tmp_path / "out", recipe=recipe)
    with stand_in_hub(tmp_path / "hf") as hub:
        hub.put(SOURCE, {})
        hub.put("me/confidential", {}, private=True)
        card = moeq.upload(tmp_path / "out", REPO)["card"]
        hub.requests = hub.seen("POST|PUT")
        assert b"confidential" not in everything_sent(hub) and "text is not published" in card
        published = json.loads(hub.repos[REPO].files["moeq.json"])["recipe"]
    assert published["calibration"] == ["default", "unpublished-text", "unpublished-text"]
    assert (published["max_kl"], published.get("baseline")) == (0.5, SOURCE if baseline == SOURCE else None)


def test_a_saved_recipe_keeps_the_group_size_of_fp8(tiny, tmp_path):
    moeq.quantize(tiny, out := tmp_path / "out", scheme="fp8-channel", group_size=32)
    moeq.quantize(tiny, tmp_path / "again", recipe=out / RECIPE)
    assert file_bytes(tmp_path / "again") == file_bytes(out)
    assert {layer.codec.scheme.weights.block for layer in Checkpoint.open(out).layers} == {(1, 32)}
