import pytest
from tokenizers import processors

from moeq.errors import MoeqError
from moeq.modeling.text.windows import read_excerpt, token_windows
from tests.support.texts import CHAT, PROSE, TEMPLATE, json_lines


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
    windows = token_windows(save("a.jsonl", json_lines(*[CHAT] * 9)), tokenizer, 64, window=16)
    assert windows[:, 0].unique().tolist() == [tokenizer.bos_token_id]


@pytest.mark.parametrize("window", range(3, 12))
def test_bos_never_comes_twice(save, tokenizer, window):
    for row in token_windows(save("a.jsonl", json_lines(*["<s>otter naps"] * 9)), tokenizer, None, window):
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
    (window,) = token_windows(save("a.jsonl", json_lines("one", CHAT, "two")), tokenizer, None)
    assert tokenizer.decode(window) == f"<s>one</s>{chat}<s>two"


def test_a_limit_gives_a_prefix_of_the_whole(save, tokenizer):
    tokenizer.chat_template = TEMPLATE
    path = save("a.jsonl", json_lines("one", CHAT, "two"))
    (whole,) = token_windows(path, tokenizer, None).tolist()
    for tokens in range(1, len(whole) + 2):
        assert token_windows(path, tokenizer, tokens).tolist() == [whole[:tokens]]
    with pytest.raises(MoeqError, match="positive"):
        token_windows(path, tokenizer, 0)


@pytest.mark.parametrize(
    ("name", "data"), [("a.txt", PROSE * 5000), ("a.jsonl", json_lines(PROSE) * 5000)], ids=["1", "n"]
)
def test_little_more_is_tokenized_than_is_needed(save, tokenizer, monkeypatch, name, data):
    lengths, call = [], type(tokenizer).__call__
    monkeypatch.setattr(type(tokenizer), "__call__", lambda t, s, **k: lengths.append(len(s)) or call(t, s, **k))
    assert token_windows(save(name, data), tokenizer, 512).shape == (1, 512)
    assert 512 < sum(lengths) < 20 * 512
