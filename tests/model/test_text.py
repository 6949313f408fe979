import gzip
import json
import re
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub.errors import DryRunError
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from moeq.errors import MoeqError
from moeq.model import text
from moeq.model.text import CALIBRATION_TEXT, VERIFY_TEXT, read_documents, text_digest, token_windows

PROSE = "The quick grey otter naps, and the café shuts at nine.\n"
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
TEMPLATE = "<s>{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"


@pytest.fixture
def tokenizer():
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False)
    bpe.train_from_iterator([PROSE, " internationalisation"], trainer)
    bpe.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=bpe, bos_token="<s>", eos_token="</s>")


@pytest.fixture
def save(tmp_path):
    def write(name, data):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        return tmp_path / name

    return write


def lines(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


@pytest.mark.parametrize(
    ("record", "document"),
    [
        ("plain", "plain"),
        ({"Text": "a\u2028b", "id": 7, "messages": None}, "a\u2028b"),
        ({"content": [{"type": "text", "text": "a"}, {"type": "image"}, "b"]}, "a\nb"),
        ({"messages": CHAT}, CHAT),
        (CHAT, CHAT),
        ({"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]}, CHAT),
        ({"prompt": "Hi", "completion": "Hello"}, CHAT),
        ({"prompt": CHAT[:1], "completion": CHAT[1:]}, CHAT),
        ({"instruction": "Hi", "input": "", "output": "Hello"}, CHAT),
        ({"instruction": "Add", "input": "1 2"}, [{"role": "user", "content": "Add\n\n1 2"}]),
        ({"system": "Be kind", "messages": CHAT}, [{"role": "system", "content": "Be kind"}, *CHAT]),
        (
            {"messages": [{"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]}]},
            [{"role": "assistant", "content": '[{"name": "f"}]'}],
        ),
    ],
)
def test_record_forms(save, record, document):
    assert read_documents(save("a.jsonl", lines(record, {"text": " "}, {"text": None}, record))) == [document] * 2
    assert read_documents(save("a.json", json.dumps([record, record], indent=2))) == [document] * 2


@pytest.mark.parametrize("suffix", [".txt", ".jsonl"])
@pytest.mark.parametrize(
    "resave",
    [
        lambda clean: clean.encode("utf-8-sig"),
        lambda clean: clean.replace("\n", "\r\n").encode("utf-16"),
        lambda clean: ("\ufeff" + clean).encode("utf-16-be"),
        lambda clean: clean.replace("\n", "\r").encode("utf-32"),
        lambda clean: gzip.compress(clean.encode()),
        lambda clean: (clean + "\r\n \r\n\n").encode(),
    ],
)
def test_digest_ignores_how_the_file_was_saved(save, suffix, resave):
    clean = PROSE * 2 if suffix == ".txt" else lines({"text": PROSE}, {"messages": CHAT})
    assert text_digest(save(f"B{suffix.upper()}", resave(clean))) == text_digest(save(f"a{suffix}", clean))


def test_digest_sees_words_order_and_boundaries(save):
    texts = [("a", "b"), ("a", "c"), ("b", "a"), ("ab",), (CHAT,), (json.dumps(CHAT),)]
    assert len({text_digest(save("a.jsonl", lines(*records))) for records in texts}) == len(texts)


def test_home_blank_lines_and_json_lines_under_another_suffix(save, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    save("é b.JSON.GZ", gzip.compress('\n"a"\n  \n\ufeff"b"'.encode()))
    assert read_documents("~/é b.JSON.GZ") == ["a", "b"]


REFUSED = [
    ("a.txt", " \n", "holds no text"),
    ("a.json", "[]", "holds no text"),
    ("a.txt", b"one\ncaf\xe9", "line 2: not valid UTF-8"),
    ("a.txt", "one".encode("utf-16-le"), "UTF-16 with no BOM"),
    ("a.txt", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ("a.jsonl", '"a"\n\n{"text": "b"\n"c"', "line 3: not valid JSON"),
    ("a.jsonl", '"a"\n{"body": "b"}', r"line 2: no text.*\['body'\]"),
    ("a.json", '["a", {"text": 5}]', "item 2: expected text, found 5"),
    ("a.jsonl", '{"messages": [{"role": "user"}]}', "needs a role and a content"),
    ("a.jsonl", '"\\ud83d"', "line 1: .* lone surrogate"),
    ("a.json", "[" * 100_000, "nested too deeply"),
    ("a.parquet", "PAR1", "Export its rows"),
    ("a.txt.gz", gzip.compress(PROSE.encode())[:-9], "damaged gzip"),
]


@pytest.mark.parametrize(("name", "data", "cause"), REFUSED, ids=[cause for *_, cause in REFUSED])
def test_bad_file_is_refused_by_name_and_cause(save, name, data, cause):
    with pytest.raises(MoeqError, match=f"{name}.*{cause}"):
        read_documents(save(name, data))


def test_bad_path_is_refused(tmp_path):
    with pytest.raises(MoeqError, match="is a folder"):
        read_documents(tmp_path)
    for name in (tmp_path / "absent.txt", "x" * 5000 + ".txt", "~no-such-user/a.txt", "a\0.txt", "hf://datasets/a.txt"):
        with pytest.raises(MoeqError, match="There is no file"):
            read_documents(name)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_size_limit(save, monkeypatch, pack):
    monkeypatch.setattr(text, "MAX_TEXT_BYTES", 1000)
    assert read_documents(save("a.txt", pack(b"a" * 1000))) == ["a" * 1000]
    with pytest.raises(MoeqError, match="the limit for a text"):
        read_documents(save("a.txt", pack(b"a" * 1001)))


@pytest.fixture
def hub(save, tmp_path, monkeypatch):
    state = SimpleNamespace(downloads=[], size=10, dry_run_error=None)

    def download(dry_run=False, **file):
        if not dry_run:
            state.downloads.append(file)
            return str(save("blob", '"from the Hub"'))
        if state.dry_run_error:
            raise state.dry_run_error
        return SimpleNamespace(file_size=state.size)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.chdir(tmp_path)
    return state


@pytest.mark.parametrize(
    ("source", "revision"),
    [
        ("own/set/data/a.jsonl", None),
        ("hf://datasets/own/set/data/a.jsonl", None),
        (Path("hf://datasets/own/set@v1.0/data/a.jsonl"), "v1.0"),
        ("hf://datasets/own/set@refs%2Fpr%2F3/data/a.jsonl", "refs/pr/3"),
    ],
)
def test_hub_file(hub, source, revision):
    assert read_documents(source) == ["from the Hub"]
    assert hub.downloads == [
        {"repo_id": "own/set", "filename": "data/a.jsonl", "revision": revision, "repo_type": "dataset"}
    ]


def test_hub_cache_serves_when_offline(hub):
    hub.dry_run_error = DryRunError("offline")
    assert read_documents("own/set/a.jsonl") == ["from the Hub"]


def test_refusals_download_nothing(hub):
    Path("local").mkdir()
    hub.size = text.MAX_TEXT_BYTES + 1
    for source, cause in [("own/set/a.parquet", "Export"), ("local/x/a.txt", "no file"), ("own/set/a.txt", "limit")]:
        with pytest.raises(MoeqError, match=cause):
            read_documents(source)
    hub.dry_run_error = OSError("404 Not Found")
    with pytest.raises(MoeqError, match=r"dataset own/set \(404 Not Found\)"):
        read_documents("own/set/a.txt")
    assert not hub.downloads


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
        documents = read_documents(path)
    except MoeqError as error:
        assert path.name in str(error)
    else:
        assert documents
        for document in documents:
            parts = [document] if isinstance(document, str) else [turn["content"] for turn in document]
            assert "".join(parts).encode().strip()


@pytest.mark.parametrize("content", [PROSE * 200, " internationalisation" * 3000], ids=["prose", "long tokens"])
@pytest.mark.parametrize(("tokens", "shape"), [(5, (1, 5)), (64, (2, 32)), (1000, (31, 32))])
def test_txt_gives_the_tokenizers_own_first_tokens(save, tokenizer, content, tokens, shape):
    windows = token_windows(save("a.txt", content), tokenizer, tokens, window=32)
    assert windows.shape == shape
    assert windows.flatten().tolist() == tokenizer(content).input_ids[: windows.numel()]


def test_blank_lines_at_the_end_add_no_tokens(save, tokenizer):
    for ending in ("\n", "\n\n\n", "\r\n \r\n"):
        windows = token_windows(save("a.txt", "The end." + ending), tokenizer, None)
        assert windows.tolist() == [tokenizer("The end.").input_ids]


@pytest.mark.parametrize(
    ("template", "chat"),
    [
        (TEMPLATE, "<s>[user]Hi</s>[assistant]Hello</s>"),
        ("{{ strftime_now('%Y-%m-%d') }}", "2025-01-01"),
        (None, "<s>User: Hi\n\nAssistant: Hello</s>"),
        ("{{ raise_exception('no such role') }}", "<s>User: Hi\n\nAssistant: Hello</s>"),
    ],
)
def test_documents_are_joined(save, tokenizer, template, chat):
    tokenizer.chat_template = template
    (window,) = token_windows(save("a.jsonl", lines("one", CHAT, "two")), tokenizer, None)
    assert tokenizer.decode(window) == f"<s>one</s>{chat}<s>two"


def test_a_limit_gives_a_prefix_of_the_whole(save, tokenizer):
    tokenizer.chat_template = TEMPLATE
    path = save("a.jsonl", lines("one", CHAT, "two"))
    (whole,) = token_windows(path, tokenizer, None).tolist()
    for tokens in range(1, len(whole) + 2):
        assert token_windows(path, tokenizer, tokens).tolist() == [whole[:tokens]]
    with pytest.raises(MoeqError, match="positive"):
        token_windows(path, tokenizer, 0)


@pytest.mark.parametrize(("name", "data"), [("a.txt", PROSE * 5000), ("a.jsonl", lines(PROSE) * 5000)], ids=["1", "n"])
def test_little_more_is_tokenized_than_is_needed(save, tokenizer, monkeypatch, name, data):
    lengths, call = [], type(tokenizer).__call__
    monkeypatch.setattr(type(tokenizer), "__call__", lambda t, s, **k: lengths.append(len(s)) or call(t, s, **k))
    assert token_windows(save(name, data), tokenizer, 512).shape == (1, 512)
    assert 512 < sum(lengths) < 20 * 512


def test_default_texts_share_no_passage():
    def passages(source):
        found = set()
        for document in read_documents(source):
            whole = document if isinstance(document, str) else " ".join(turn["content"] for turn in document)
            words = re.findall(r"\w+", whole.lower())
            found.update(zip(*(words[start:] for start in range(8)), strict=False))
        return found

    calibration, verify = passages(CALIBRATION_TEXT), passages(VERIFY_TEXT)
    assert len(calibration) > 12_000 and len(verify) > 1500
    assert not calibration & verify
