"""Sample texts and chats, and helpers that write and read them."""

import json

from moeq.modeling.text import files
from moeq.modeling.text.chat import Chat

PROSE = "The quick grey otter naps, and the café shuts at nine.\n"
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
TEMPLATE = "<s>{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"


def whole_documents(source):
    return [one.plain_messages() if isinstance(one, Chat) else "".join(one) for one in files.read_documents(source)]


def json_lines(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
