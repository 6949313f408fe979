"""What a user may give as a text: a file's path, an address on the Hub, `default`, or a list of strings."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from moeq.errors import MoeqError
from moeq.modeling.text.files import VERIFY_TEXT, InlineText, TextPath, hub_uri, is_hub_address
from moeq.modeling.text.records import is_prose

DEFAULT_TEXT = "default"
"""The name by which a user asks for a built-in text."""

LONGEST_FILE_NAME = 255
_NAME = re.compile(
    rf"""{DEFAULT_TEXT} | hf:/.*
    | (~|\.\.?)?/\w.*                                    # it starts as a path does
    | .*\.(txt|jsonl?|csv|tsv|parquet|gz)                # it ends as a text file's name does
    | [!-~]*(/[!-~]+|\.[a-z]\w*)                         # one word, with a folder or a suffix""",
    re.VERBOSE | re.IGNORECASE,
)

Texts = TextPath | Sequence[TextPath | Sequence[str]]
"""What `texts_of` takes."""


def texts_of(value: Texts | None, default: TextPath = VERIFY_TEXT) -> list[TextPath]:
    """Return each text that `value` gives, once. `default` stands for None, and for the name `default`.

    A list of strings is one text's documents if it holds prose and nothing that reads as a name. Any other list gives a
    text for each item, and there an inner list is always documents. So a missing file's name is never read as text.
    """
    if value is None:
        return [default]
    items = list(value) if _is_list(value) else [value]  # type: ignore[arg-type]
    if not items:
        raise MoeqError("The list of texts is empty. Give a file's path, or a list of strings that hold the text.")
    strings = [item for item in items if isinstance(item, str)]
    if _is_list(value) and (document := next(filter(_is_document, strings), None)):
        others = [item for item in items if not isinstance(item, str) or _is_name(item)]
        if not others:
            return [InlineText(tuple(strings))]
        raise MoeqError(
            f"A list of texts holds both a document, {document!r:.40}, and what may be a text of its own, "
            f"{others[0]!r:.80}. Put the documents in a list inside the list, as in ['default', documents]."
        )
    return list(dict.fromkeys(_text(item, default) for item in items))


def text_name(text: TextPath) -> str:
    """Return a text's name without its folders, which may be private."""
    return str(text) if isinstance(text, InlineText) else Path(text).name


def _text(item: Any, default: TextPath) -> TextPath:
    if isinstance(item, InlineText):
        return item
    if isinstance(item, str | os.PathLike):
        if is_hub_address(item):
            return hub_uri(str(item))
        return default if str(item) == DEFAULT_TEXT else item
    documents = tuple(item) if _is_list(item) else ()
    if not documents or not all(isinstance(document, str) for document in documents):
        raise MoeqError(f"A text is a file's path, an address on the Hub or a list of strings, not {item!r:.60}.")
    return InlineText(documents)


def _is_list(value: Any) -> bool:
    """Return whether a value holds items in an order. A set has none, so a run on it could not be repeated."""
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | dict | set | frozenset)


def _is_name(string: str) -> bool:
    line = string.strip()
    return len(Path(line).name) <= LONGEST_FILE_NAME and bool(_NAME.fullmatch(line))


def _is_document(string: str) -> bool:
    return not _is_name(string) and (is_prose(string) or "\n" in string.strip() or len(string) > LONGEST_FILE_NAME)
