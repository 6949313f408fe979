import hashlib
import json
import re

import pytest

from moeq.modeling.text.digest import text_digest
from moeq.modeling.text.records import read_record
from tests.support.texts import CHAT, json_lines, whole_documents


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
        ({"question": "Hi", "answer": "Hello", "id": "a-7", "source": "the web"}, CHAT),
        ({"input": CHAT[:1], "output": "Hello"}, CHAT),
        ({"messages": CHAT[:1], "response": "Hello"}, CHAT),
        ({"prompt": "Hi", "messages": CHAT, "text": "<s>[user]Hi</s>[assistant]Hello</s>"}, CHAT),
        ({"dialogue": CHAT}, CHAT),
        ({"messages": [{"role": "user", "parts": [{"text": "Hi"}]}, {"role": "model", "parts": ["Hello"]}]}, CHAT),
        ({"history": [["Hi", "Hello"]], "instruction": "Hi", "output": "Hello"}, CHAT + CHAT),
        ({"messages": CHAT, "chosen": CHAT, "system": ""}, CHAT),
        ({"title": "Otters", "url": "https://example.org/a", "text": "They nap."}, "Otters\n\nThey nap."),
        ({"system": "Be kind", "messages": CHAT}, [{"role": "system", "content": "Be kind"}, *CHAT]),
        (
            {"messages": [{"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]}]},
            [{"role": "assistant", "content": '[{"name": "f"}]'}],
        ),
    ],
)
def test_record_forms(save, record, document):
    assert whole_documents(save("a.jsonl", json_lines(record, {"text": " "}, {"text": None}, record))) == [document] * 2
    assert whole_documents(save("a.json", json.dumps([record, record], indent=2))) == [document] * 2
    released = hashlib.sha256(json.dumps(document, ensure_ascii=False).encode()).hexdigest()
    assert text_digest(save("a.jsonl", json_lines(record))) == released


def sentence(word):
    return f"This is a whole sentence about {word}."


def message(role, word, **more):
    return {"role": role, "content": sentence(word), **more}


CALL = {"type": "tool_use", "name": "weigh", "input": {"what": "WORD2"}}
RESULT = {"type": "tool_result", "content": [{"type": "text", "text": "WORD3"}]}
SCATTERED = {
    "context and choices": {"context": "WORD0", "question": "WORD1", "choices": ["WORD2", "WORD3"], "answer": 1},
    "nested answers": {"question": "WORD0", "answers": {"text": ["WORD1"], "answer_start": [3]}},
    "two answers": {"problem": "WORD0", "solution": "WORD1", "answer": "WORD2", "system_prompt": "WORD3"},
    "unknown columns": {"prompt": "WORD0", "trace": sentence("WORD1"), "tries": [{"code": sentence("WORD2")}]},
    "beside a text": {"abstract": sentence("WORD0"), "text": "WORD1", "body": "WORD2水獭在河边睡觉咖啡馆九点关门"},
    "beside a null": {"text": None, "article": sentence("WORD0")},
    "preferences": {
        "chosen": [message("user", "WORD0"), message("assistant", "WORD1")],
        "rejected": [message("user", "WORD0"), message("assistant", "WORD2")],
    },
    "parts in parts": [
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "WORD0"}, "WORD1", CALL]},
        {"role": "user", "content": [RESULT]},
    ],
    "fields of a message": [
        message("assistant", "WORD0", reasoning_content="WORD1", function_call={"name": "f", "arguments": "WORD2"})
    ],
}


@pytest.mark.parametrize("record", SCATTERED.values(), ids=SCATTERED)
def test_each_text_of_a_record_is_read_once(record):
    document = read_record(record)
    text = document if isinstance(document, str) else document.transcript()
    assert sorted(re.findall(r"WORD\d", text)) == sorted(set(re.findall(r"WORD\d", json.dumps(record))))
