import json
from pathlib import Path

import pytest

from moeq.errors import MoeqError
from moeq.modeling.text.digest import text_digest
from moeq.modeling.text.files import CALIBRATION_TEXT, VERIFY_TEXT, InlineText
from moeq.modeling.text.sources import text_name, texts_of
from moeq.modeling.text.windows import read_excerpt

DOCUMENTS = ["The first document has a few words in it.", "Short", "", "def f():\n    return 1"]
INLINE = InlineText(tuple(DOCUMENTS))
ADDRESS = "hf://datasets/me/set/a.jsonl"


@pytest.mark.parametrize(
    ("value", "texts"),
    [
        (None, [VERIFY_TEXT]),
        ("default", [VERIFY_TEXT]),
        (Path(ADDRESS), [ADDRESS]),
        (DOCUMENTS[0], [DOCUMENTS[0]]),
        (["default", "a.txt", Path("b"), ADDRESS, "a.txt"], [VERIFY_TEXT, "a.txt", Path("b"), ADDRESS]),
        (DOCUMENTS, [INLINE]),
        (iter(DOCUMENTS), [INLINE]),
        (["default", DOCUMENTS], [VERIFY_TEXT, INLINE]),
        ([["a.txt"]], [InlineText(("a.txt",))]),
        (["这是一个没有空格但是足够长的中文句子"], [InlineText(("这是一个没有空格但是足够长的中文句子",))]),
    ],
)
def test_each_form_gives_its_texts(value, texts):
    assert texts_of(value) == texts


def test_default_is_the_callers():
    assert texts_of(["default"], CALIBRATION_TEXT) == [CALIBRATION_TEXT]


@pytest.mark.parametrize(
    "name",
    [
        "gone.txt",
        "some/data/gone",
        "gone.txtt",
        "my notes from the last week of May.TXT",
        "/no/such folder of any of my texts",
    ],
)
def test_a_missing_files_name_is_never_a_document(name, tokenizer):
    with pytest.raises(MoeqError, match="There is no file"):
        read_excerpt(*texts_of([name]), tokenizer, 8)
    with pytest.raises(MoeqError, match="a list inside the list"):
        texts_of([*DOCUMENTS, name])


@pytest.mark.parametrize(
    "value", [[], 3, [3], b"a.txt", {"text": "a"}, {"a.txt"}, [[]], [["a", None]], [*DOCUMENTS, None]]
)
def test_anything_else_is_refused(value):
    with pytest.raises(MoeqError):
        texts_of(value)


def test_strings_are_read_as_a_file_of_them_is(save, tokenizer):
    path = save("same.jsonl", "\n".join(json.dumps({"text": text}) for text in DOCUMENTS))
    assert text_digest(INLINE) == text_digest(path)
    assert read_excerpt(INLINE, tokenizer, None, 8).windows.equal(read_excerpt(path, tokenizer, None, 8).windows)
    assert (text_name(INLINE), text_name(path)) == ("a list of 4 strings", "same.jsonl")
    assert "Short" not in repr(INLINE)


@pytest.mark.parametrize(("documents", "message"), [((" ", ""), "holds no text"), (("a", "\ud800"), "String 2 of")])
def test_strings_that_are_no_text_are_refused(documents, message):
    with pytest.raises(MoeqError, match=message):
        text_digest(InlineText(documents))
