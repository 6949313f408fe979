"""The shapes that datasets give a message and its content.

A function here raises ValueError, with the cause, for a message that it cannot read.
"""

import json
from typing import Any

from moeq.json_types import Json
from moeq.modeling.text.chat import text_of_parts

ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
"""The usual role for each of ShareGPT's and Gemini's names for the speakers."""
ROLE_KEYS = ("role", "from")
CONTENT_KEYS = ("content", "value", "text", "parts")
PART_KEYS = ("text", "content", "thinking", "refusal")
"""The keys under which a part of a message may hold text, or more parts, as a tool's result does."""
CALL_KEYS = ("input", "arguments", "functioncall", "functionresponse")
"""The keys that show a part to be a tool's call or answer, which is read as JSON."""


def is_conversation(value: Any) -> bool:
    """Return whether `value` is a list of messages, and not a list of records."""
    if not (isinstance(value, list) and value and isinstance(value[0], dict)):
        return False
    keys = fields_of(value[0]).keys()
    return keys >= {"role", "content"} or keys >= {"from", "value"} or keys >= {"role", "parts"}


def fields_of(record: Any) -> Json:
    """Return an object's fields by lower-case name, less the nulls that exported tables put in absent columns."""
    if not isinstance(record, dict):
        raise ValueError(f"expected an object, found {record!r:.40}")
    return {key.lower(): value for key, value in record.items() if value is not None}


def turns(role: str, value: Any) -> list[Json]:
    """Return the messages in `value`, which is a list of them, or a text that `role` speaks."""
    if isinstance(value, list):
        return [_message(message) for message in value]
    return [{"role": role, "content": as_text(value)}] if value else []


def _first_of(fields: Json, keys: tuple[str, ...]) -> Any:
    return next((fields[key] for key in keys if key in fields), None)


def _message(message: Any) -> Json:
    """Return a message with its role, content and tool calls under those names, and its other fields as they are."""
    fields = fields_of(message)
    role, content = _first_of(fields, ROLE_KEYS), _first_of(fields, CONTENT_KEYS)
    calls = fields.get("tool_calls")
    if not calls and isinstance(fields.get("function_call"), dict):  # OpenAI's older form
        calls = [{"type": "function", "function": fields["function_call"]}]
    if not isinstance(role, str) or (content is None and not calls):
        raise ValueError(f"a message needs a role and a content, found {message!r:.100}")
    kept = {key: value for key, value in fields.items() if key not in ("from", "value", "text", "parts")}
    kept["role"] = ROLES.get(role.lower(), role.lower())
    if content is not None:
        kept["content"] = [_part(part) for part in content] if isinstance(content, list) else as_text(content)
    if calls:
        kept["tool_calls"] = objects(calls, "tool_calls")
    return kept


def objects(value: Any, key: str) -> list[Json]:
    """Return the list of objects in `value`, which tables often store as a JSON string."""
    objects = json.loads(value) if isinstance(value, str) and value.lstrip().startswith("[") else value
    if not (isinstance(objects, list) and all(isinstance(one, dict) for one in objects)):
        raise ValueError(f"{key} must be a list of objects, found {value!r:.40}")
    return objects


def _part(part: Any) -> Json:
    """Return one part of a message's content. A part that holds no text, such as an image, keeps only its type."""
    fields = fields_of(part) if isinstance(part, dict) else {"text": part}
    if texts := [as_text(fields[key]) for key in PART_KEYS if key in fields]:
        return {"type": "text", "text": "\n".join(texts)}
    if any(key in fields for key in CALL_KEYS):
        return {"type": "text", "text": json.dumps(part, ensure_ascii=False)}
    return {"type": str(fields.get("type", "untyped"))}


def as_text(content: Any) -> str:
    """Return a string as it is, or the text of a list of parts."""
    if isinstance(content, list):
        return text_of_parts([_part(part) for part in content])
    if not isinstance(content, str):
        raise ValueError(f"expected text, found {content!r:.40}")
    check_encodable(content)
    return content


def check_encodable(text: str) -> None:
    """Refuse a lone surrogate, which JSON can spell and no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{text[error.start]!a} is a lone surrogate, half of a character; remove it") from None
