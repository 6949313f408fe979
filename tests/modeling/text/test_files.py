import gzip
import json
import re
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moeq.errors import MoeqError
from moeq.modeling.text import files
from moeq.modeling.text.digest import text_digest
from moeq.modeling.text.files import CALIBRATION_TEXT, VERIFY_TEXT
from moeq.modeling.text.windows import token_windows
from tests.support.texts import CHAT, PROSE, json_lines, whole_documents


def test_home_blank_lines_and_json_lines_under_another_suffix(save, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    save("é [b]::c.JSON.GZ", gzip.compress('\n"a"\n  \n\ufeff"b"'.encode()))
    assert whole_documents("~/é [b]::c.JSON.GZ") == ["a", "b"]


REFUSED = [
    ("a.txt", " \n", "holds no text"),
    ("a.json", "[]", "holds no text"),
    ("a.txt", b"one\ncaf\xe9 two", "not UTF-8 text, at .*caf"),
    ("a.txt", "one".encode("utf-16"), "Save it as UTF-8"),
    ("a.txt", gzip.compress(b"one"), "end its name with .gz"),
    ("a.json", '[\n"a",\n"b"\n"c"]', "line 4: not valid JSON"),
    ("a.jsonl", json_lines({"messages": CHAT, "tools": "weigh"}), "tools must be a list"),
    ("a.txt", "one".encode("utf-16-le"), "NUL bytes"),
    ("a.txt", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ("a.jsonl", '"a"\n\n{"text": "b"\n"c"', "line 3: not valid JSON"),
    ("a.jsonl", '"a"\n{"body": "b"}', r"line 2: no text.*\['body'\]"),
    ("a.json", '["a", {"text": 5}]', "item 2: expected text, found 5"),
    ("a.jsonl", '{"messages": [{"role": "user"}]}', "needs a role and a content"),
    ("a.jsonl", '"\\ud83d"', "line 1: .* lone surrogate"),
    ("a.json", "[" * 100_000, "nested too deeply"),
    ("a.arrow", "ARROW1", "Save it as one of those"),
    ("a.txt.gz", gzip.compress(PROSE.encode())[:-9], "fetch it again"),
]


@pytest.mark.parametrize(("name", "data", "cause"), REFUSED, ids=[cause for *_, cause in REFUSED])
def test_bad_file_is_refused_by_name_and_cause(save, name, data, cause):
    with pytest.raises(MoeqError, match=f"{name}.*{cause}"):
        whole_documents(save(name, data))


def test_bad_path_is_refused(tmp_path):
    with pytest.raises(MoeqError, match="is a folder"):
        whole_documents(tmp_path)
    for name in (tmp_path / "absent.txt", "x" * 5000 + ".txt", "~no-such-user/a.txt", "a\0.txt", "own/set/a.txt"):
        with pytest.raises(MoeqError, match=r"There is no file|Cannot use the path"):
            whole_documents(name)


@pytest.mark.parametrize(("suffix", "pack"), [("", bytes), (".gz", gzip.compress)])
@pytest.mark.parametrize(
    ("limit", "name", "content", "message"),
    [
        ("MAX_TEXT_SIZE", "a.txt", lambda size: "a" * size, "the limit for a text"),
        ("MAX_RECORDS", "a.jsonl", lambda size: '"a"' + "\n" * size, "1,000 lines"),
        ("MAX_RECORDS", "a.json", lambda size: json.dumps(["a"] + [""] * (size - 1)), "1,000 records"),
        ("MAX_RECORDS", "a.json", lambda size: json.dumps([CHAT[:1] * size]), "1,000 messages"),
        ("MAX_BLANK_RECORDS", "a.jsonl", lambda size: '""\n' * size + '"a"\n' + '""\n' * 900, "in a row are blank"),
        ("MAX_JSON_SIZE", "a.json", lambda size: '[\n"' + "a" * (size - 5) + '"]', "jq -c"),
    ],
)
def test_limits(save, monkeypatch, suffix, pack, limit, name, content, message):
    monkeypatch.setattr(files, limit, 1000)
    assert len(whole_documents(save(name + suffix, pack(content(1000).encode())))) == 1
    with pytest.raises(MoeqError, match=message):
        whole_documents(save(name + suffix, pack(content(1001).encode())))


def test_a_gzip_of_empty_records_is_refused_before_any_is_parsed(save, monkeypatch):
    monkeypatch.setattr(files, "read_record", None)
    with pytest.raises(MoeqError, match="1,000,000 lines"):
        text_digest(save("a.jsonl.gz", gzip.compress(b'""\n' * 1_000_001)))


@pytest.mark.parametrize(("name", "data"), [("a.txt", PROSE * 50), ("a.jsonl", json_lines(PROSE * 50))], ids=["1", "n"])
def test_a_long_text_is_never_in_memory_whole(save, tokenizer, monkeypatch, name, data):
    monkeypatch.setattr(files, "CHUNK_SIZE", 10_000)
    token_windows(save(name, data), tokenizer, 512)  # imports are not counted
    path = save(name, data * 1500)
    tracemalloc.start()
    try:
        text_digest(path)
        token_windows(path, tokenizer, 512)
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 4
    finally:
        tracemalloc.stop()


KEYS = ["text", "content", "messages", "role", "from", "value", "prompt", "instruction", "output", "tool_calls"]
VALUES = st.recursive(
    st.none() | st.floats() | st.sampled_from(["", "user", "\ud800"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
    max_leaves=6,
)
STARTS = st.sampled_from([b"", b"\xff\xfe", b"\xef\xbb\xbf", b"\x1f\x8b\x08\x00", b'{"text": "'])
FILES = st.builds(bytes.__add__, STARTS, st.binary()) | VALUES.map(lambda value: json.dumps(value).encode())


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(data=FILES, suffix=st.sampled_from([".txt", ".jsonl"]))
def test_any_bytes_give_documents_or_a_refusal(tmp_path_factory, data, suffix):
    path = tmp_path_factory.getbasetemp() / f"any{suffix}"
    path.write_bytes(data)
    try:
        documents = whole_documents(path)
    except MoeqError as error:
        assert path.name in str(error)
    else:
        assert documents
        for document in documents:
            parts = [document] if isinstance(document, str) else [turn["content"] for turn in document]
            assert "".join(parts).encode().strip()


def test_default_texts_share_no_passage():
    def passages(source):
        found = set()
        for document in whole_documents(source):
            whole = document if isinstance(document, str) else " ".join(turn["content"] for turn in document)
            words = re.findall(r"\w+", whole.lower())
            found.update(zip(*(words[start:] for start in range(8)), strict=False))
        return found

    calibration, verify = passages(CALIBRATION_TEXT), passages(VERIFY_TEXT)
    assert len(calibration) > 12_000 and len(verify) > 1500
    assert not calibration & verify
