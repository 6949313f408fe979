import hashlib
import json

import pytest

from moeq.modeling.text.digest import text_digest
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
