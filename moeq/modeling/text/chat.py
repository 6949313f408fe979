"""Chats, and how a model's chat template turns one into text."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import product
from typing import Any

from moeq.json_types import Json

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
"""The keys under which a message may hold the model's reasoning."""

_STRFTIME_NOW = re.compile(r"""strftime_now\(\s*(?P<format>'[^']*'|"[^"]*")\s*\)""")


@dataclass(frozen=True)
class Chat:
    """A conversation, in the form that transformers' `apply_chat_template` takes."""

    messages: list[Json]
    """The messages, each with a role, and most with a content that is a string or a list of parts."""
    tools: list[Json] = field(default_factory=list)

    def plain_messages(self) -> list[dict[str, str]]:
        """Return the messages as a role and one string each, with tool calls as JSON at the string's end."""
        messages = (_with_calls_in_content(message) for message in self.messages)
        return [{"role": message["role"], "content": _text_of(message)} for message in messages]

    def media_types(self) -> set[str]:
        """Return the types of the parts that hold no text, such as `image`."""
        contents = [message["content"] for message in self.messages if isinstance(message.get("content"), list)]
        return {part["type"] for content in contents for part in content if "text" not in part}

    def transcript(self) -> str:
        """Return the chat as text with no template: `User: ...` and `Assistant: ...`, with blank lines between."""
        turns = []
        for message, plain in zip(self.messages, self.plain_messages(), strict=True):
            reasoning = next((f"{message[key]}\n" for key in REASONING_KEYS if message.get(key)), "")
            turns.append(f"{plain['role'].capitalize()}: {reasoning}{plain['content']}")
        if self.tools:
            turns.insert(0, f"Tools: {json.dumps(self.tools, ensure_ascii=False)}")
        return "\n\n".join(turns)


@dataclass(frozen=True)
class RenderedChat:
    """The text that a chat template made of a chat, and what it left out."""

    text: str
    left_out: list[str]
    """A description of each piece of the chat that the template did not print in full."""


class TemplateFailed(Exception):
    """The error for a chat template that fails on a chat, or prints none of it."""


def text_of_parts(parts: list[Json]) -> str:
    """Return the text of a message's content that is a list of parts, one part a line."""
    return "\n".join(part["text"] for part in parts if part.get("text"))


def render(chat: Chat, tokenizer: Any, date: datetime, add_generation_prompt: bool = False) -> RenderedChat:
    """Return the chat as text, through the tokenizer's chat template, which is told that today is `date`.

    The chat goes in as it is, less its images and other media. Templates differ in the form of content and tool calls
    that they take, and many skip another form with no error. So a marked copy is rendered too, and if marks are lost,
    the other forms are tried.
    """
    chat = replace(chat, messages=[_without_media(message) for message in chat.messages])
    marks = _Marks()
    marked = marks.mark_chat(chat)
    best, failure = None, "it prints none of the content"
    for form, marked_form in zip(_forms(chat), _forms(marked), strict=True):
        try:
            text = _apply_template(form, tokenizer, date, add_generation_prompt)
            left_out = marks.missing_from(_apply_template(marked_form, tokenizer, date, add_generation_prompt))
        except Exception as error:  # a template is a program, and can raise anything
            failure = f"{type(error).__name__}: {error}"
            continue
        if not left_out:
            return RenderedChat(text, [])
        prints_some = len(left_out) < len(marks)
        if prints_some and (best is None or len(left_out) < len(best.left_out)):
            best = RenderedChat(text, left_out)
    if best is None:
        raise TemplateFailed(failure)
    return best


def _apply_template(chat: Chat, tokenizer: Any, date: datetime, add_generation_prompt: bool) -> str:
    """Return the text that the tokenizer's chat template makes of a chat, taking `date` as today."""
    tools = chat.tools or None
    template = _STRFTIME_NOW.sub(lambda call: date.strftime(call["format"]), tokenizer.get_chat_template(tools=tools))
    text = tokenizer.apply_chat_template(
        chat.messages, tools=tools, chat_template=template, add_generation_prompt=add_generation_prompt, tokenize=False
    )
    contents = (message.get("content") for message in chat.messages)
    if any(repr(content) in text for content in contents if content and isinstance(content, list)):
        raise TypeError("it prints a list of parts as Python does")
    return text


def _forms(chat: Chat) -> Iterator[Chat]:
    """Yield the chat as it is, and then in each other form that a template may want."""
    call_forms = [_unchanged]
    if any(message.get("tool_calls") for message in chat.messages):
        call_forms += [_with_arguments_switched, _with_calls_in_content]
    for with_calls, with_content in product(call_forms, [_unchanged, _with_string_content, _with_parts]):
        yield replace(chat, messages=[with_content(with_calls(message)) for message in chat.messages])


def _unchanged(message: Json) -> Json:
    return message


def _without_media(message: Json) -> Json:
    if not isinstance(message.get("content"), list):
        return message
    return message | {"content": [part for part in message["content"] if "text" in part]}


def _with_string_content(message: Json) -> Json:
    return message | {"content": _text_of(message)}


def _with_parts(message: Json) -> Json:
    return message | {"content": [{"type": "text", "text": _text_of(message)}]}


def _with_arguments_switched(message: Json) -> Json:
    """Return the message with its tool calls' arguments as objects if they were JSON strings, and vice versa."""
    if not message.get("tool_calls"):
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = _function_of(call).get("arguments", {})
        switched = _parsed(arguments) if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        calls.append(_with_function(call, arguments=switched))
    return message | {"tool_calls": calls}


def _with_calls_in_content(message: Json) -> Json:
    if not message.get("tool_calls"):
        return message
    others = {key: value for key, value in message.items() if key != "tool_calls"}
    return others | {"content": _text_of(message) + json.dumps(message["tool_calls"], ensure_ascii=False)}


def _text_of(message: Json) -> str:
    content = message.get("content", "")
    return content if isinstance(content, str) else text_of_parts(content)


def _function_of(tool: Json) -> Json:
    """Return the name and arguments of a tool or a tool call, which OpenAI's form keeps one level down."""
    return tool["function"] if isinstance(tool.get("function"), dict) else tool


def _with_function(tool: Json, **changes: Any) -> Json:
    function = _function_of(tool)
    if function is tool:
        return tool | changes
    return tool | {"function": function | changes}


def _parsed(arguments: Any) -> Any:
    """Return a tool call's arguments parsed from JSON, or unchanged if they are not JSON."""
    try:
        return json.loads(arguments)
    except (TypeError, ValueError, RecursionError):
        return arguments


class _Marks:
    """Numbered words that are planted in a chat, to see which pieces of it a template prints.

    They outlast trimming and escaping, so one that is not printed was dropped.
    """

    def __init__(self) -> None:
        self._descriptions: list[str] = []

    def __len__(self) -> int:
        return len(self._descriptions)

    def missing_from(self, text: str) -> list[str]:
        """Return the description of each mark that `text` lacks."""
        found = {int(number) for number in re.findall(r"moeqmark(\d+)x", text, re.IGNORECASE)}
        return [description for number, description in enumerate(self._descriptions) if number not in found]

    def mark_chat(self, chat: Chat) -> Chat:
        """Return a copy of the chat with marks in every text, tool and call."""
        tools = [_with_function(tool, name=self._new("the list of tools")) for tool in chat.tools]
        return Chat([self._mark_message(message) for message in chat.messages], tools)

    def _new(self, description: str) -> str:
        self._descriptions.append(description)
        return f"moeqmark{len(self._descriptions) - 1}x"

    def _mark_text(self, text: str, description: str) -> str:
        if not text.strip():
            return text
        return self._new(description) + text + self._new(description)

    def _mark_message(self, message: Json) -> Json:
        marked, description = dict(message), f"text of {message['role']} messages"
        if isinstance(content := message.get("content"), str):
            marked["content"] = self._mark_text(content, description)
        elif content:
            marked["content"] = [part | {"text": self._mark_text(part["text"], description)} for part in content]
        if keys := [key for key in REASONING_KEYS if isinstance(message.get(key), str)]:
            marked |= dict.fromkeys(keys, self._mark_text(message[keys[0]], "reasoning"))
        if message.get("tool_calls"):
            marked["tool_calls"] = [self._mark_call(call) for call in message["tool_calls"]]
        return marked

    def _mark_call(self, call: Json) -> Json:
        mark = self._new("tool calls")
        arguments = {mark: mark}
        is_string = isinstance(_function_of(call).get("arguments"), str)
        return _with_function(call, arguments=json.dumps(arguments) if is_string else arguments)
