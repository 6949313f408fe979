"""Parquet and CSV files, and the choice of one column."""

import csv
import datetime
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moeq.errors import MoeqError
from moeq.modeling.text import files
from moeq.modeling.text.chat import Chat
from moeq.modeling.text.digest import text_digest
from moeq.modeling.text.files import CALIBRATION_TEXT, read_documents
from moeq.pipeline.recipe import load_recipe
from tests.support.texts import json_lines

TEXTS = ['One, "quoted";\nand a second line', "NA", "007", "née 中文"]
ROWS = [{"id": str(number), "Text": text} for number, text in enumerate(TEXTS)]
CHAT = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]


def contents(path, column=None):
    return [one if isinstance(one, Chat) else "".join(one) for one in read_documents(path, column)]


def as_csv(rows, **dialect):
    writer = csv.DictWriter(out := io.StringIO(), list(rows[0]), **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


def as_parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), out := io.BytesIO())
    return out.getvalue()


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.parquet", as_parquet([*ROWS, {"id": "9", "Text": None}])),
        ("a [1]*.CSV", as_csv(ROWS)),
        ("a.csv", as_csv(ROWS, delimiter=";").encode("utf-8-sig")),
        ("a.csv", f"\n,\n{as_csv(ROWS, lineterminator=chr(10))}\n,\n9,\n"),
        ("a.tsv", as_csv(ROWS, delimiter="\t")),
        ("a.csv.gz", gzip.compress(as_csv(ROWS).encode())),
    ],
    ids=range(6),
)
def test_a_table_is_read_as_its_json_lines_are(save, name, data):
    assert contents(save(name, data)) == contents(save(name, data), "text") == TEXTS
    assert text_digest(save(name, data)) == text_digest(save("a.jsonl", json_lines(*ROWS)))


@given(st.lists(st.text(st.sampled_from('a,;"\t\n é[')).filter(str.strip), min_size=1))
def test_any_cell_comes_back(save, texts):
    assert contents(save("a.csv", as_csv([{"text": text} for text in texts]))) == texts


def test_a_space_after_the_delimiter_is_text_unless_the_first_row_has_one_too(save):
    assert contents(save("a.csv", 'id, text\n1, "a, b"\n')) == ["a, b"]
    assert contents(save("a.csv", "id,text\n1,    indented\n")) == ["    indented"]


def test_a_chat_is_a_chat_in_any_table(save):
    extras = {"image": b"one two three four five six seven", "day": datetime.date(2025, 1, 1)}
    assert contents(save("a.parquet", as_parquet([{"messages": CHAT, **extras}]))) == [Chat(CHAT)]
    assert contents(save("a.csv", as_csv([{"messages": json.dumps(CHAT)}]))) == [Chat(CHAT)]
    assert contents(save("b.csv", "question,answer\nHello,Hi\n")) == [Chat(CHAT)]


@pytest.mark.parametrize(("name", "write"), [("a.parquet", as_parquet), ("a.jsonl", lambda rows: json_lines(*rows))])
def test_a_column_is_read_alone(save, name, write):
    path = save(name, write([{"text": "not this", "Body": "this", "talk": CHAT, "number": 5}]))
    assert (contents(path, "body"), contents(path, "talk")) == (["this"], [Chat(CHAT)])
    with pytest.raises(MoeqError, match=r"no column 'bod' among \['text', 'Body'"):
        contents(path, "bod")
    with pytest.raises(MoeqError, match="expected text, found 5"):
        contents(path, "number")


def test_a_recipes_column_and_length_reach_its_texts_and_spare_the_default(save, tokenizer):
    path = save("a.csv", "text,body\n" + "$$$$,####\n" * 50)
    keys = {"calibration": ["default", path], "calibration_tokens": 32, "text_column": "body", "sequence_length": 16}
    texts = load_recipe(keys).calibration_set()
    windows = texts.windows(tokenizer)
    assert (
        windows.shape == (2, 16) and "####" in tokenizer.decode(windows[1]) and "$" not in tokenizer.decode(windows[1])
    )
    assert texts.sha256().split() == [text_digest(CALIBRATION_TEXT), text_digest(path, "body")]


def test_a_table_ends_at_the_limit_and_the_rest_is_not_read(save, monkeypatch):
    monkeypatch.setattr(files, "MAX_TABLE_SIZE", 10)
    assert contents(save("a.csv", "text\n" + "four\n" * 9 + "a,faulty,row\n")) == ["four"] * 3


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", "", "holds no text"),
        ("a.csv", "text\n", "holds no text"),
        ("a.csv", "id,body\n1,a\n", r"row 1: .*\['id', 'body'\].*--text-column"),
        ("a.csv", "text\none\ntwo, three\n", "line 3 .* has 2 cells"),
        ("a.csv", 'text\n"never closed\nmore\n', "unexpected end of data"),
        ("a.csv", "text,Text\na,b\n", "two columns have one name"),
        ("a.csv", as_csv([{"messages": CHAT}]), "must hold it as JSON"),
        ("a.csv", "text\nnée".encode("cp1252"), "CSV UTF-8"),
        ("a.csv", "text\na".encode("utf-16"), "CSV UTF-8"),
        ("a.csv.gz", gzip.compress(b"text\na")[:-9], "fetch it again"),
        ("a.parquet", as_parquet(ROWS)[:-9], "fetch it again"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "fetch it again"),
    ],
    ids=range(12),
)
def test_a_bad_table_is_refused_by_name_and_cause(save, name, data, message):
    with pytest.raises(MoeqError, match=f"{name}.*{message}"):
        contents(save(name, data))
