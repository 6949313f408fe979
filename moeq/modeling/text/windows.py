"""The start of a text file as windows of tokens, which is what a model reads in calibration and verify."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from datetime import datetime
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from moeq.errors import MoeqError
from moeq.modeling.text.chat import Chat, TemplateFailed, render
from moeq.modeling.text.files import CALIBRATION_TEXT, VERIFY_TEXT, PlainText, TextPath, read_documents

if TYPE_CHECKING:
    import torch

log = logging.getLogger("moeq")

WINDOW_TOKENS = 512
"""The number of tokens in a window, unless the user gives another."""
TEMPLATE_DATE = datetime(2025, 1, 1)
"""The date that chat templates are given to print, so that a run's bytes do not depend on the day."""
UNSETTLED_TOKENS = 64
"""The number of tokens before a cut in a text that are left unused, since the cut can change them."""


@dataclass(frozen=True)
class Excerpt:
    """The start of a text, as tokens."""

    name: str
    windows: torch.Tensor
    """The token ids, int64 [windows, tokens in a window]."""
    is_cut: bool
    """Whether the text goes on past the tokens that were asked for."""
    left_over: int
    """The number of tokens that were asked for but dropped, because they fill no whole window."""

    def describe(self, flag: str) -> str:
        """Return a message that says how much of the text is used, and how `flag` uses more."""
        message = f"Using the first {self.windows.numel():,} tokens of {self.name}."
        if self.left_over:
            message += f" The next {self.left_over:,} fill no whole window of {self.windows.shape[1]}."
        if self.is_cut:
            message += f" The text is longer: to use more of it, raise {flag}."
        return message


def token_windows(
    path: TextPath, tokenizer: Any, tokens: int | None, window: int = WINDOW_TOKENS, column: str | None = None
) -> torch.Tensor:
    """Return the windows of `read_excerpt`, and log how much of a user's text they hold."""
    excerpt = read_excerpt(path, tokenizer, tokens, window, column)
    if path not in (CALIBRATION_TEXT, VERIFY_TEXT):
        log.info(excerpt.describe("--tokens"))
    return excerpt.windows


def read_excerpt(
    path: TextPath, tokenizer: Any, tokens: int | None, window: int = WINDOW_TOKENS, column: str | None = None
) -> Excerpt:
    """Return the first `tokens` tokens of a text file, or all of them for None, in windows.

    Tokens past the last whole window are dropped; fewer than `window` in all give one short window.
    If the model's texts start with BOS, so does each window.
    """
    import torch

    name = str(path)
    if window < 1 or (tokens is not None and tokens < 1):
        raise MoeqError(f"Cannot take {tokens} tokens in windows of {window}. Give positive numbers.")
    ids = _read_ids(path, column, tokenizer, None if tokens is None else tokens + 1)  # one more shows that it goes on
    if not ids:
        raise MoeqError(f"{name} gives no tokens with this model's tokenizer. Give another text.")
    ids = _start_each_window(ids, _window_start(ids, tokenizer), window)
    is_cut = tokens is not None and len(ids) > tokens
    ids = ids[:tokens]
    window = min(window, len(ids))
    left_over = len(ids) % window
    return Excerpt(name, torch.tensor(ids[: len(ids) - left_over]).view(-1, window), is_cut, left_over)


def encode(text: str, tokenizer: Any, templated: bool) -> list[int]:
    """Return the token ids of `text`.

    Unless a chat template made the text, it gets the tokenizer's BOS, but never a second one.
    """
    ids = tokenizer(text, add_special_tokens=not templated, verbose=False)["input_ids"]
    if templated:
        return ids
    start = added_start(tokenizer)
    if ids[: 2 * len(start)] == start + start:
        return ids[len(start) :]
    return ids


def _read_ids(path: TextPath, column: str | None, tokenizer: Any, wanted: int | None) -> list[int]:
    """Return the first `wanted` token ids of a file, with EOS after each document that no template closed."""
    ids: list[int] = []
    separator: list[int] = []
    warnings: set[str] = set()
    for document in read_documents(path, column):
        if isinstance(document, Chat):
            text, templated = _chat_text(document, tokenizer, warnings)
        else:
            text, templated = document, False
        ids += separator
        ids += _encode_start(text, tokenizer, templated, None if wanted is None else wanted - len(ids))
        if wanted is not None and len(ids) >= wanted:
            break
        closed = templated or tokenizer.eos_token_id is None or ids[-1:] == [tokenizer.eos_token_id]
        separator = [] if closed else [tokenizer.eos_token_id]
    for warning in sorted(warnings):
        log.warning(f"{path}: {warning}")
    return ids


def _chat_text(chat: Chat, tokenizer: Any, warnings: set[str]) -> tuple[PlainText, bool]:
    """Return a chat's text and whether the model's template made it, and add to `warnings` what was lost."""
    for kind in chat.media_types():
        warnings.add(f"parts of type {kind!r:.40} hold no text, so the model does not read them.")
    if not tokenizer.chat_template:
        return [chat.transcript()], False
    try:
        rendered = render(chat, tokenizer, TEMPLATE_DATE)
    except TemplateFailed as error:
        warnings.add(f'the chat template fails on some chats ({error}), so those are read as "User: ..." lines.')
        return [chat.transcript()], False
    for piece in rendered.left_out:
        warnings.add(f"the chat template leaves out {piece}, in part or whole, so the model does not read that.")
    return [rendered.text], True


def _encode_start(pieces: PlainText, tokenizer: Any, templated: bool, wanted: int | None) -> list[int]:
    """Return the first `wanted` token ids of a text, from a prefix that doubles until it holds them."""
    if wanted is None:
        return encode("".join(pieces), tokenizer, templated)
    enough = wanted + UNSETTLED_TOKENS
    text, characters = "", 5 * enough  # few tokenizers average more characters to a token
    for piece in pieces:
        text += piece
        while len(text) > characters:
            ids = encode(text[:characters], tokenizer, templated)
            if len(ids) >= enough:
                return ids[:wanted]
            characters *= 2
    return encode(text, tokenizer, templated)[:wanted]


def added_start(tokenizer: Any) -> list[int]:
    """Return the special tokens that the tokenizer puts before a text: BOS for many models, none for others."""
    encoding = tokenizer("a", return_special_tokens_mask=True)
    count = len(list(takewhile(bool, encoding["special_tokens_mask"])))
    return encoding["input_ids"][:count]


def _window_start(ids: list[int], tokenizer: Any) -> list[int]:
    """Return the tokens that each window starts with: the tokenizer's own, or a BOS that the text starts with."""
    if start := added_start(tokenizer):
        return start
    if ids[0] == tokenizer.bos_token_id and ids[0] != tokenizer.eos_token_id:
        return ids[:1]
    return []


def _start_each_window(ids: list[int], start: list[int], window: int) -> list[int]:
    """Return `ids` with `start` put in wherever a window would begin without it."""
    if len(start) >= window:
        return ids
    result: list[int] = []
    position = 0
    while position < len(ids):
        added = [] if ids[position : position + len(start)] == start else start
        taken = ids[position : position + window - len(added)]
        result += added + taken
        position += len(taken)
    return result
