"""The config, the tokenizer and the other files that a loader reads."""

import pytest

import moeq
from moeq.checkpoint.record import crc32_of
from tests.support.faults import edit_json
from tests.support.verification import accuracy_of, lose_source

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
