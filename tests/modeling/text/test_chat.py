import json

import pytest

from moeq.modeling.text.windows import token_windows
from tests.support.texts import CHAT, json_lines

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
    (window,) = token_windows(save("a.jsonl", json_lines(record)), tokenizer, None)
    assert tokenizer.decode(window) == f"<s>{read}"
    warnings = [entry.message for entry in caplog.records if entry.levelname == "WARNING"]
    assert len(warnings) == (1 if warning else 0)
    assert all(warning in message for message in warnings)
