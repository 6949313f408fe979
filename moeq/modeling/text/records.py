"""The shapes that datasets give a record, and the text or chat that each one means.

A function here raises ValueError, with the cause, for a record that it cannot read.
"""

import json
from collections.abc import Callable
from typing import Any

from moeq.json_types import Json
from moeq.modeling.text.chat import Chat, text_of_parts

ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
"""The usual role for each of ShareGPT's and Gemini's names for the speakers."""


def _read_text(fields: Json, key: str) -> str:
    return _as_text(fields[key])


def _read_conversation(fields: Json, key: str) -> Chat:
    return _chat(fields, _turns("user", fields[key]))


def _read_prompt(fields: Json, key: str) -> Chat:
    return _chat(fields, _turns("user", fields[key]) + _answer(fields))


def _read_instruction(fields: Json, key: str) -> Chat:
    parts = [_as_text(fields.get(name, "")) for name in ("instruction", "input", "context")]
    return _chat(fields, _turns("user", "\n\n".join(filter(None, parts))) + _answer(fields))


RECORD_READERS: dict[tuple[str, ...], Callable[[Json, str], str | Chat]] = {
    ("messages",): _read_conversation,
    ("conversations",): _read_conversation,
    ("conversation",): _read_conversation,
    ("text",): _read_text,
    ("content",): _read_text,
    ("prompt",): _read_prompt,
    ("instruction",): _read_instruction,
    ("input", "output"): _read_instruction,
}
"""The reader of each shape of record, by its keys. A record is read by the first row whose keys it has."""


def read_record(record: Any) -> str | Chat:
    """Return the text or the chat that a record holds."""
    if isinstance(record, str):
        return _as_text(record)
    if is_conversation(record):
        return _chat({}, _turns("user", record))
    fields = _fields(record)
    for keys, read in RECORD_READERS.items():
        if all(key in fields for key in keys):
            return read(fields, keys[0])
    if any(key.lower() in ("text", "content") for key in record):
        return ""  # null, as tables write an empty cell
    raise ValueError(f"no text, content, messages, conversations, prompt or instruction in {list(fields)!s:.100}")


def is_conversation(value: Any) -> bool:
    """Return whether `value` is a list of messages, and not a list of records."""
    if not (isinstance(value, list) and value and isinstance(value[0], dict)):
        return False
    keys = _fields(value[0]).keys()
    return keys >= {"role", "content"} or keys >= {"from", "value"}


def _fields(record: Any) -> Json:
    """Return an object's fields by lower-case name, less the nulls that exported tables put in absent columns."""
    if not isinstance(record, dict):
        raise ValueError(f"expected an object, found {record!r:.40}")
    return {key.lower(): value for key, value in record.items() if value is not None}


def _chat(fields: Json, turns: list[Json]) -> Chat:
    """Return `turns` as a chat, with the record's system prompt and tools."""
    chat = Chat(_turns("system", fields.get("system")) + turns, _objects(fields.get("tools") or [], "tools"))
    _check_encodable(json.dumps([chat.messages, chat.tools], ensure_ascii=False))
    return chat


def _answer(fields: Json) -> list[Json]:
    return _turns("assistant", _first_of(fields, "completion", "output", "response"))


def _first_of(fields: Json, *keys: str) -> Any:
    return next((fields[key] for key in keys if key in fields), None)


def _turns(role: str, value: Any) -> list[Json]:
    """Return the messages in `value`, which is a list of them, or a text that `role` speaks."""
    if isinstance(value, list):
        return [_message(message) for message in value]
    return [{"role": role, "content": _as_text(value)}] if value else []


def _message(message: Any) -> Json:
    """Return a message with its role and content under those names, and its other fields as they are."""
    fields = _fields(message)
    role, content = _first_of(fields, "role", "from"), _first_of(fields, "content", "value", "text")
    if not isinstance(role, str) or (content is None and not fields.get("tool_calls")):
        raise ValueError(f"a message needs a role and a content, found {message!r:.100}")
    kept = {key: value for key, value in fields.items() if key not in ("from", "value", "text")}
    kept["role"] = ROLES.get(role.lower(), role.lower())
    if content is not None:
        kept["content"] = [_part(part) for part in content] if isinstance(content, list) else _as_text(content)
    if fields.get("tool_calls"):
        kept["tool_calls"] = _objects(fields["tool_calls"], "tool_calls")
    return kept


def _objects(value: Any, key: str) -> list[Json]:
    """Return the list of objects in `value`, which tables often store as a JSON string."""
    objects = json.loads(value) if isinstance(value, str) and value.lstrip().startswith("[") else value
    if not (isinstance(objects, list) and all(isinstance(one, dict) for one in objects)):
        raise ValueError(f"{key} must be a list of objects, found {value!r:.40}")
    return objects


def _part(part: Any) -> Json:
    """Return one part of a message's content. A part that holds no text, such as an image, keeps only its type."""
    fields = _fields(part) if isinstance(part, dict) else {"text": part}
    if "text" in fields:
        return {"type": "text", "text": _as_text(fields["text"])}
    return {"type": str(fields.get("type", "untyped"))}


def _as_text(content: Any) -> str:
    """Return a string as it is, or the text of a list of parts."""
    if isinstance(content, list):
        return text_of_parts([_part(part) for part in content])
    if not isinstance(content, str):
        raise ValueError(f"expected text, found {content!r:.40}")
    _check_encodable(content)
    return content


def _check_encodable(text: str) -> None:
    """Refuse a lone surrogate, which JSON can spell and no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{text[error.start]!a} is a lone surrogate, half of a character; remove it") from None
