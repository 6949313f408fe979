"""The shapes that datasets give a record, and the text or chat that each one means.

No column's text is lost: what has no part to play in the record's shape is added to its text. A function here raises
ValueError, with the cause, for a record that it cannot read.
"""

import json
from collections.abc import Iterator
from typing import Any

from moeq.json_types import Json
from moeq.modeling.text.chat import Chat
from moeq.modeling.text.messages import as_text, check_encodable, fields_of, is_conversation, objects, turns

CONVERSATIONS = ("messages", "conversations", "conversation")
TEXTS = ("text", "content")
SYSTEMS = ("system", "system_prompt")
QUESTIONS = ("prompt", "instruction", "question", "problem", "query", "input", "inputs")
CONTEXTS = ("context", "choices", "options")
ANSWERS = ("reasoning", "solution", "completion", "output", "response", "answer", "answers", "targets", "chosen")
"""The columns that the assistant speaks, in this order."""
ALWAYS_TEXT = {*TEXTS, *QUESTIONS, *CONTEXTS, *ANSWERS, "title"}
"""The columns that are read however short they are."""
PROSE_WORDS = 6
"""The fewest words with which any other column counts as text, and not as a label, an id or an address."""


def read_record(record: Any) -> str | Chat:
    """Return the text or the chat that a record holds."""
    if isinstance(record, str):
        return as_text(record)
    fields = {"messages": record} if is_conversation(record) else fields_of(record)
    if conversation := next((key for key in CONVERSATIONS if key in fields), None):
        return _chat(fields, turns("user", fields[conversation]), conversation)
    if text := next((key for key in TEXTS if key in fields), None):
        return _plain_text(fields, text)
    if any(key in fields for key in QUESTIONS):
        asked = QUESTIONS + CONTEXTS
        return _chat(fields, _history(fields) + _said("user", fields, asked, []), "history", *asked)
    if conversation := next((key for key, value in fields.items() if is_conversation(value)), None):
        return _chat(fields, turns("user", fields[conversation]), conversation)
    if any(key.lower() in TEXTS for key in record):
        return _plain_text(fields | {"text": ""}, "text")  # null, as tables write an empty cell
    raise ValueError(f"no text, messages, prompt or question among the columns {list(fields)!s:.100}")


def read_column(record: Any, column: str) -> str | Chat:
    """Return the text or the chat in one column of a record. A string or a bare chat is read whole."""
    if not isinstance(record, dict):
        return read_record(record)
    if column.lower() not in map(str.lower, record):
        raise ValueError(f"there is no column {column!r:.40} among {list(record)!s:.100}")
    value = fields_of(record).get(column.lower(), "")
    return read_record(value) if is_conversation(value) else as_text(value)


def _plain_text(fields: Json, key: str) -> str:
    """Return the text under `key`, with that of the other columns around it in the record's order."""
    text, pieces = as_text(fields[key]), []
    for name, value in fields.items():
        if name == key:
            pieces.append(text)
        elif not (isinstance(value, str) and value in text):
            pieces += _texts_of_column(name, value)
    return as_text("\n\n".join(filter(None, pieces)))


def _chat(fields: Json, messages: list[Json], *keys: str) -> Chat:
    """Return a chat of `messages`, which came from the columns `keys`, with all that the other columns add."""
    fields = {name: value for name, value in fields.items() if name not in keys}
    messages = _said("system", fields, SYSTEMS, messages) + messages
    messages += _said("assistant", fields, ANSWERS, messages)
    said, unread = set(_texts(messages)), []
    for name, value in fields.items():
        is_printed_chat = isinstance(value, str) and said and all(text in value for text in said)
        if name not in ("tools", *SYSTEMS, *ANSWERS) and not is_printed_chat:
            unread += [text for text in _texts_of_column(name, value) if text and text not in said]
    role = "assistant" if messages and messages[-1]["role"] == "user" else "user"
    chat = Chat(messages + turns(role, "\n\n".join(unread)), objects(fields.get("tools") or [], "tools"))
    check_encodable(json.dumps([chat.messages, chat.tools], ensure_ascii=False))
    return chat


def _said(role: str, fields: Json, keys: tuple[str, ...], before: list[Json]) -> list[Json]:
    """Return the messages in the columns `keys`, unless they repeat `before`. Plain texts become a turn of `role`."""
    messages, texts = [], []
    for value in (fields[key] for key in keys if key in fields):
        if is_conversation(value):
            new = turns(role, value)
            messages += new[len(before) :] if new[: len(before)] == before else new
        elif (text := "\n".join(_strings(value))) not in texts:
            texts.append(text)
    turn = turns(role, "\n\n".join(filter(None, texts)))
    return messages if turn in (before[:1], before[-1:]) else messages + turn


def _history(fields: Json) -> list[Json]:
    """Return the turns before a record's question, which Alpaca's form gives as pairs of a question and an answer."""
    history = fields.get("history") or []
    if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        return [turn for question, answer in history for turn in turns("user", question) + turns("assistant", answer)]
    return turns("user", history)


def _texts_of_column(key: str, value: Any) -> list[str]:
    """Return the texts in a column that has no part in the record's shape."""
    if is_conversation(value):
        return _texts(turns("user", value))
    return [text for text in _strings(value) if key in ALWAYS_TEXT or is_prose(text)]


def _texts(messages: list[Json]) -> list[str]:
    return [message["content"] for message in Chat(messages).plain_messages()]


def _strings(value: Any) -> Iterator[str]:
    """Yield a string or a number as it is, and each string in a list or an object, however deep."""
    if isinstance(value, list | dict):
        for member in value.values() if isinstance(value, dict) else value:
            if isinstance(member, str | list | dict):
                yield from _strings(member)
    else:
        yield str(value)


def is_prose(text: str) -> bool:
    """Return whether a text has `PROSE_WORDS` words. In scripts that use no spaces, two letters count as one."""
    if len(text.split(maxsplit=PROSE_WORDS)) >= PROSE_WORDS:
        return True
    return not text.isascii() and sum(letter >= "\u0e00" for letter in text) >= 2 * PROSE_WORDS
