import gzip
import hashlib
import json
import re
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from moeq.errors import MoeqError
from moeq.modeling.text import files
from moeq.modeling.text.chat import Chat
from moeq.modeling.text.digest import text_digest
from moeq.modeling.text.files import CALIBRATION_TEXT, VERIFY_TEXT
from moeq.modeling.text.windows import read_excerpt, token_windows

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


def read_documents(source):
    return [one.plain_messages() if isinstance(one, Chat) else "".join(one) for one in files.read_documents(source)]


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
    released = hashlib.sha256(json.dumps(document, ensure_ascii=False).encode()).hexdigest()
    assert text_digest(save("a.jsonl", lines(record))) == released


@pytest.mark.parametrize("suffix", [".txt", ".jsonl"])
@pytest.mark.parametrize(
    "resave",
    [
        lambda clean: clean.encode("utf-8-sig"),
        lambda clean: clean.replace("\n", "\r\n").encode(),
        lambda clean: clean.replace("\n", "\r").encode(),
        lambda clean: (clean + "\r\n \r\n\n").encode(),
    ],
)
def test_digest_ignores_how_the_file_was_saved(save, suffix, resave):
    clean = PROSE * 2 if suffix == ".txt" else lines({"text": PROSE}, {"messages": CHAT})
    assert text_digest(save(f"B{suffix.upper()}", resave(clean))) == text_digest(save(f"a{suffix}", clean))


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(content=st.text(' \n\t"aé\\').filter(str.strip), chunk=st.integers(1, 5))
def test_a_txt_read_in_chunks_is_the_whole_less_its_trailing_space(tmp_path_factory, content, chunk):
    (path := tmp_path_factory.getbasetemp() / "chunks.txt").write_text(content, "utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "CHUNK_SIZE", chunk)
        assert (
            text_digest(path) == hashlib.sha256(json.dumps(content.rstrip(), ensure_ascii=False).encode()).hexdigest()
        )


def test_digest_sees_words_order_and_boundaries(save):
    texts = [("a", "b"), ("a", "c"), ("b", "a"), ("ab",), (CHAT,), (json.dumps(CHAT),)]
    assert len({text_digest(save("a.jsonl", lines(*records))) for records in texts}) == len(texts)


def test_home_blank_lines_and_json_lines_under_another_suffix(save, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    save("é [b]::c.JSON.GZ", gzip.compress('\n"a"\n  \n\ufeff"b"'.encode()))
    assert read_documents("~/é [b]::c.JSON.GZ") == ["a", "b"]


REFUSED = [
    ("a.txt", " \n", "holds no text"),
    ("a.json", "[]", "holds no text"),
    ("a.txt", b"one\ncaf\xe9 two", "not UTF-8 text, at .*caf"),
    ("a.txt", "one".encode("utf-16"), "Save it as UTF-8"),
    ("a.txt", gzip.compress(b"one"), "end its name with .gz"),
    ("a.json", '[\n"a",\n"b"\n"c"]', "line 4: not valid JSON"),
    ("a.jsonl", lines({"messages": CHAT, "tools": "weigh"}), "tools must be a list"),
    ("a.txt", "one".encode("utf-16-le"), "NUL bytes"),
    ("a.txt", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ("a.jsonl", '"a"\n\n{"text": "b"\n"c"', "line 3: not valid JSON"),
    ("a.jsonl", '"a"\n{"body": "b"}', r"line 2: no text.*\['body'\]"),
    ("a.json", '["a", {"text": 5}]', "item 2: expected text, found 5"),
    ("a.jsonl", '{"messages": [{"role": "user"}]}', "needs a role and a content"),
    ("a.jsonl", '"\\ud83d"', "line 1: .* lone surrogate"),
    ("a.json", "[" * 100_000, "nested too deeply"),
    ("a.parquet", "PAR1", "Export its rows"),
    ("a.txt.gz", gzip.compress(PROSE.encode())[:-9], "fetch it again"),
]


@pytest.mark.parametrize(("name", "data", "cause"), REFUSED, ids=[cause for *_, cause in REFUSED])
def test_bad_file_is_refused_by_name_and_cause(save, name, data, cause):
    with pytest.raises(MoeqError, match=f"{name}.*{cause}"):
        read_documents(save(name, data))


def test_bad_path_is_refused(tmp_path):
    with pytest.raises(MoeqError, match="is a folder"):
        read_documents(tmp_path)
    for name in (tmp_path / "absent.txt", "x" * 5000 + ".txt", "~no-such-user/a.txt", "a\0.txt", "own/set/a.txt"):
        with pytest.raises(MoeqError, match=r"There is no file|Cannot use the path"):
            read_documents(name)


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
    assert len(read_documents(save(name + suffix, pack(content(1000).encode())))) == 1
    with pytest.raises(MoeqError, match=message):
        read_documents(save(name + suffix, pack(content(1001).encode())))


def test_a_gzip_of_empty_records_is_refused_before_any_is_parsed(save, monkeypatch):
    monkeypatch.setattr(files, "read_record", None)
    with pytest.raises(MoeqError, match="1,000,000 lines"):
        text_digest(save("a.jsonl.gz", gzip.compress(b'""\n' * 1_000_001)))


@pytest.mark.parametrize(("name", "data"), [("a.txt", PROSE * 50), ("a.jsonl", lines(PROSE * 50))], ids=["1", "n"])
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
    assert windows[:, 0].unique().tolist() == [tokenizer.bos_token_id]
    words = windows[:, 1:].flatten().tolist()
    assert words == tokenizer(content, add_special_tokens=False).input_ids[: len(words)]


def test_a_tokenizer_that_adds_no_bos_gets_it_only_from_the_template(save, tokenizer):
    tokenizer.backend_tokenizer.post_processor = processors.ByteLevel()
    windows = token_windows(save("a.txt", PROSE * 20), tokenizer, 64, window=16)
    assert windows.flatten().tolist() == tokenizer(PROSE * 20).input_ids[:64]
    tokenizer.chat_template = TEMPLATE
    windows = token_windows(save("a.jsonl", lines(*[CHAT] * 9)), tokenizer, 64, window=16)
    assert windows[:, 0].unique().tolist() == [tokenizer.bos_token_id]


@pytest.mark.parametrize("window", range(3, 12))
def test_bos_never_comes_twice(save, tokenizer, window):
    for row in token_windows(save("a.jsonl", lines(*["<s>otter naps"] * 9)), tokenizer, None, window):
        assert tokenizer.decode(row).startswith("<s>") and "<s><s>" not in tokenizer.decode(row)


def test_an_excerpt_says_what_it_leaves_out(save, tokenizer):
    path = save("a.txt", PROSE * 2)
    count = token_windows(path, tokenizer, None).numel()
    assert read_excerpt(path, tokenizer, count).describe("--n") == f"Using the first {count} tokens of {path}."
    assert read_excerpt(path, tokenizer, count - 1).describe("--n").endswith("to use more of it, raise --n.")
    assert "first 8 tokens" in (message := read_excerpt(path, tokenizer, 11, window=8).describe("--n"))
    assert "The next 3 fill no whole window of 8." in message


def test_blank_lines_at_the_end_add_no_tokens(save, tokenizer):
    for ending in ("\n", "\n\n\n", "\r\n \r\n"):
        windows = token_windows(save("a.txt", "The end." + ending), tokenizer, None)
        assert windows.tolist() == [tokenizer("The end.").input_ids]


@pytest.mark.parametrize(
    ("template", "chat"),
    [
        (TEMPLATE, "<s>[user]Hi</s>[assistant]Hello</s>"),
        ("<s>{{ strftime_now('%Y-%m-%d') }}{{ messages[0].content }}", "<s>2025-01-01Hi"),
        (None, "<s>User: Hi\n\nAssistant: Hello</s>"),
        ("{{ raise_exception('no such role') }}", "<s>User: Hi\n\nAssistant: Hello</s>"),
    ],
)
def test_documents_are_joined(save, tokenizer, template, chat):
    tokenizer.chat_template = template
    (window,) = token_windows(save("a.jsonl", lines("one", CHAT, "two")), tokenizer, None)
    assert tokenizer.decode(window) == f"<s>one</s>{chat}<s>two"


CALL = {"type": "function", "function": {"name": "weigh", "arguments": {"sack": 3}}}
STRING_CALL = {"type": "function", "function": {"name": "weigh", "arguments": '{"sack": 3}'}}
TOOLS = [{"type": "function", "function": {"name": "weigh"}}]
PARTS = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in CHAT]
STRINGS = "{{ m.content }}"
LOOP = "{% for p in m.content %}{{ p.text }}{% endfor %}"


def calling(call):
    return {"messages": [CHAT[0], {"role": "assistant", "content": None, "tool_calls": [call]}]}


def calls(body):
    return "{{ m.content or '' }}{% for c in m.tool_calls %}{% set a = c.function.arguments %}" + body + "{% endfor %}"


@pytest.mark.parametrize(
    ("turn", "record", "read", "warning"),
    [
        (LOOP, PARTS, "Hi|Hello|", None),
        (LOOP, CHAT, "Hi|Hello|", None),
        (STRINGS, PARTS, "Hi|Hello|", None),
        ("{{ '>' + m.content }}", PARTS, ">Hi|>Hello|", None),
        ("{{ m.content | trim | tojson }}", [{"role": "tool", "content": ' a\n"b" '}], '"a\\n\\"b\\""|', None),
        ("{{ m.name }}:{{ m.content }}", [CHAT[0] | {"name": "Ann"}], "Ann:Hi|", None),
        (calls("{{ a | tojson }}"), calling(CALL), 'Hi|{"sack": 3}|', None),
        (calls("{{ '(' + a }}"), calling(CALL), 'Hi|({"sack": 3}|', None),
        (calls("{% if a is mapping %}{{ a | join }}{% endif %}"), calling(STRING_CALL), "Hi|sack|", None),
        (STRINGS, calling(CALL), f"Hi|{json.dumps([CALL])}|", None),
        ("{{ tools[0].function.name }}" + STRINGS, {"messages": CHAT[:1], "tools": TOOLS}, "weighHi|", None),
        ("{{ tools[0].function.name }}" + STRINGS, {"prompt": "Hi", "tools": json.dumps(TOOLS)}, "weighHi|", None),
        (STRINGS, {"messages": CHAT, "tools": TOOLS}, "Hi|Hello|", "leaves out the list of tools"),
        (STRINGS, [CHAT[1] | {"reasoning_content": "Hm"}], "Hello|", "leaves out reasoning"),
        ("{{ m.content if m.role == 'user' }}", CHAT, "Hi||", "leaves out text of assistant messages"),
        ("{{ m.content.split('</think>')[-1] }}", [CHAT[1] | {"content": "Hm</think>No"}], "No|", "leaves out text"),
        (LOOP, [CHAT[0] | {"content": [{"type": "image"}, "Hi"]}], "Hi|", "parts of type 'image'"),
        ("{{ m.role }}", CHAT, "User: Hi\n\nAssistant: Hello", "prints none of the content"),
        ("{{ 1 / 0 }}", CHAT, "User: Hi\n\nAssistant: Hello", "ZeroDivisionError"),
    ],
)
def test_the_model_reads_the_chat_or_the_user_is_told(save, tokenizer, caplog, turn, record, read, warning):
    tokenizer.chat_template = "<s>{% for m in messages %}" + turn + "|{% endfor %}"
    (window,) = token_windows(save("a.jsonl", lines(record)), tokenizer, None)
    assert tokenizer.decode(window) == f"<s>{read}"
    warnings = [entry.message for entry in caplog.records if entry.levelname == "WARNING"]
    assert len(warnings) == (1 if warning else 0)
    assert all(warning in message for message in warnings)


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
