import hashlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moeq.modeling.text import files
from moeq.modeling.text.digest import text_digest
from tests.support.texts import CHAT, PROSE, json_lines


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
    clean = PROSE * 2 if suffix == ".txt" else json_lines({"text": PROSE}, {"messages": CHAT})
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
    assert len({text_digest(save("a.jsonl", json_lines(*records))) for records in texts}) == len(texts)
