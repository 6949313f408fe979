"""Text for calibration and verify: from a file or the Hub to documents, and from documents to windows of tokens."""

from __future__ import annotations

import codecs
import contextlib
import gzip
import hashlib
import json
import os
import re
import zlib
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from moeq.errors import MoeqError

if TYPE_CHECKING:
    import torch

Source = str | os.PathLike[str]
Chat = list[dict[str, str]]  # each message has a role and a content
Document = str | Chat

# Both are model-written, and they share no passage.
CALIBRATION_TEXT = Path(__file__).parent / "texts" / "calibration.jsonl"
VERIFY_TEXT = Path(__file__).parent / "texts" / "verify.jsonl"

MAX_TEXT_BYTES = 256_000_000  # on disk, and again once decompressed

_HUB_FILE = re.compile(r"(?P<scheme>hf:/+datasets/)?(?P<repo>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[^/]+))?/(?P<file>.+)")
_BETWEEN_RECORDS = re.compile(r"[\s\ufeff]*")  # files joined with cat keep their BOMs
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_BOMS = {  # UTF-32's starts with UTF-16's, so it goes first
    "UTF-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "UTF-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_RECORD_FORMS = 'Write each record as {"text": "..."} or {"messages": [{"role": "user", "content": "..."}]}.'

# Chat templates may print today's date, which would make a run's bytes depend on the day.
_TODAY = re.compile(r"""strftime_now\(\s*(?P<format>'[^']*'|"[^"]*")\s*\)""")
_TEMPLATE_DATE = datetime(2025, 1, 1)
# Cutting a text changes the last few tokens before the cut; this many are left unused.
_UNSETTLED_TOKENS = 64


def read_documents(source: Source) -> list[Document]:
    """The documents of a .txt, .jsonl or .json file, which may be gzipped or lie in a dataset on the Hub.

    A .txt is one document, less any blank space at its end. Blank documents are left out. A Hub file is
    `hf://datasets/OWNER/NAME[@REV]/PATH` or, where no local folder is called OWNER, `OWNER/NAME/PATH`.
    """
    name = os.fspath(source)
    text = _decode(_read_bytes(_locate(name), name), name)
    found = [text.rstrip()] if _suffix(name) == ".txt" else _json_documents(text, name)
    documents = [document for document in found if not _is_blank(document)]
    if not documents:
        raise MoeqError(f"{name} holds no text. Give a file with some text in it.")
    return documents


def text_digest(source: Source) -> str:
    """A SHA-256 of the documents, whatever the file's name, encoding, line ends or compression."""
    digest = hashlib.sha256()
    for document in read_documents(source):
        digest.update(json.dumps(document, ensure_ascii=False).encode())
    return digest.hexdigest()


def token_windows(source: Source, tokenizer: Any, tokens: int | None, window: int = 512) -> torch.Tensor:
    """The first `tokens` tokens of `source` (None for all) as int64 [windows, window].

    Tokens past the last whole window are dropped; fewer than `window` in all give one short window.
    Chats go through the chat template, and plain documents are separated by the end-of-text token.
    """
    import torch

    if window < 1 or (tokens is not None and tokens < 1):
        raise MoeqError(f"Cannot take {tokens} tokens in windows of {window}. Give positive numbers.")
    ids: list[int] = []
    separator: list[int] = []
    for document in read_documents(source):
        ids += separator
        if tokens is not None and len(ids) >= tokens:
            break
        text, templated = _render(document, tokenizer)
        ids += _encode(text, tokenizer, None if tokens is None else tokens - len(ids), add_special_tokens=not templated)
        closed = templated or tokenizer.eos_token_id is None or ids[-1:] == [tokenizer.eos_token_id]
        separator = [] if closed else [tokenizer.eos_token_id]
    if not ids:
        raise MoeqError(f"{os.fspath(source)} gives no tokens with this model's tokenizer. Give another text.")
    ids = ids[:tokens]
    window = min(window, len(ids))
    return torch.tensor(ids[: len(ids) // window * window]).view(-1, window)


def _render(document: Document, tokenizer: Any) -> tuple[str, bool]:
    """The document as one string, and whether a chat template has put the special tokens in it."""
    from jinja2 import TemplateError

    if isinstance(document, str):
        return document, False
    if tokenizer.chat_template:
        template = _TODAY.sub(lambda call: _TEMPLATE_DATE.strftime(call["format"]), tokenizer.get_chat_template())
        with contextlib.suppress(TemplateError, TypeError):  # some templates refuse a system or tool turn
            return tokenizer.apply_chat_template(document, chat_template=template, tokenize=False), True
    return "\n\n".join(f"{message['role'].capitalize()}: {message['content']}" for message in document), False


def _encode(text: str, tokenizer: Any, wanted: int | None, add_special_tokens: bool) -> list[int]:
    """The first `wanted` tokens of `text`, from a prefix that doubles until it holds them."""
    enough = len(text) if wanted is None else wanted + _UNSETTLED_TOKENS
    characters = 5 * enough
    while True:
        ids = tokenizer(text[:characters], add_special_tokens=add_special_tokens, verbose=False)["input_ids"]
        if characters >= len(text) or len(ids) >= enough:
            return ids[:wanted]
        characters *= 2


def _suffix(name: str) -> str:
    suffix = Path(name.lower().removesuffix(".gz")).suffix
    if suffix not in (".txt", ".jsonl", ".json"):
        way_out = "Export its rows as JSON Lines." if suffix in (".parquet", ".arrow", ".csv") else "Give one of those."
        raise MoeqError(f"{name} is not a .txt, .jsonl or .json file (plain or .gz). {way_out}")
    return suffix


def _locate(name: str) -> Path:
    """The local file that `name` stands for, downloaded if it is on the Hub."""
    # os.path answers False where pathlib raises, as for an over-long name or an unknown ~user.
    path = os.path.expanduser(name)  # noqa: PTH111
    hub = _HUB_FILE.fullmatch(name)
    if hub and (hub["scheme"] or not os.path.lexists(name.split("/")[0])):
        _suffix(name)
        return _download(hub, name)
    if os.path.isdir(path):  # noqa: PTH112
        raise MoeqError(f"{name} is a folder. Name a .txt, .jsonl or .json file in it.")
    if not os.path.isfile(path):  # noqa: PTH113
        raise MoeqError(
            f"There is no file {name}. Give a text file's path, or hf://datasets/OWNER/NAME/PATH for one on the Hub."
        )
    _suffix(name)
    return Path(path)


def _download(hub: re.Match[str], name: str) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import DryRunError

    revision = hub["revision"] and unquote(hub["revision"])
    file: dict[str, Any] = {"repo_id": hub["repo"], "filename": hub["file"], "revision": revision}
    try:
        with contextlib.suppress(DryRunError):  # offline, the cache may still hold the file
            _check_size(hf_hub_download(**file, repo_type="dataset", dry_run=True).file_size or 0, name)
        return Path(hf_hub_download(**file, repo_type="dataset"))
    except MoeqError:
        raise
    except Exception as error:  # the client lets its HTTP library's errors through, and they share no base class
        cause = " ".join(str(error).split()) or type(error).__name__
        raise MoeqError(
            f"{name} is not a local file, and {hub['file']} could not be fetched from the Hub dataset {hub['repo']} "
            f"({cause}). Check the name and the connection; for a gated or private dataset, run `hf auth login`."
        ) from error


def _check_size(size: int, name: str) -> None:
    if size > MAX_TEXT_BYTES:
        raise MoeqError(
            f"{name} holds more than {MAX_TEXT_BYTES / 1e6:g} MB, the limit for a text. "
            "Only its start would be used, so give a file with its first few thousand lines."
        )


def _read_bytes(path: Path, name: str) -> bytes:
    try:
        _check_size(path.stat().st_size, name)
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            data = bytearray()
            while chunk := stream.read(1 << 20):
                data += chunk
                _check_size(len(data), name)
        return bytes(data)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise MoeqError(f"{name} is a damaged gzip file ({error}). Download or compress it again.") from error
    except OSError as error:
        raise MoeqError(f"Cannot read {name} ({error.strerror}). Check the file and its permissions.") from error


def _decode(data: bytes, name: str) -> str:
    """The text with no BOM and with \\n for every line end."""
    encoding = next((encoding for encoding, boms in _BOMS.items() if data.startswith(boms)), "UTF-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise MoeqError(f"{name}, line {line}: not valid {encoding}. Save the file as UTF-8 text.") from error
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        line = _line_at(text, text.index("\0"))
        raise MoeqError(f"{name}, line {line}: a NUL byte, as in binary data or UTF-16 with no BOM. Save it as UTF-8.")
    if text.startswith("version https://git-lfs"):
        raise MoeqError(f"{name} is a Git LFS pointer, not the text. Run `git lfs pull` in its repository.")
    return text


def _line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def _json_documents(text: str, name: str) -> Iterator[Document]:
    """One reader serves .json and .jsonl, since datasets often give one the other's suffix."""
    decoder = json.JSONDecoder()
    end = 0
    while (gap := _BETWEEN_RECORDS.match(text, end)) and (start := gap.end()) < len(text):
        item = ""
        try:
            value, end = decoder.raw_decode(text, start)
            if isinstance(value, list) and not _is_chat(value):
                for number, record in enumerate(value, 1):
                    item = f", item {number}"
                    yield _document(record)
            else:
                yield _document(value)
        except (ValueError, RecursionError) as error:
            cause = "the JSON is nested too deeply" if isinstance(error, RecursionError) else str(error)
            if isinstance(error, json.JSONDecodeError):
                cause = f"not valid JSON ({cause})"
            raise MoeqError(f"{name}, line {_line_at(text, start)}{item}: {cause}. {_RECORD_FORMS}") from None


def _document(record: Any) -> Document:
    """Raises ValueError, with the cause, for a record in none of the usual forms."""
    if isinstance(record, str):
        return _content(record)
    if _is_chat(record):
        return [_message(message) for message in record]
    fields = _fields(record)
    for key in ("messages", "conversations", "conversation"):
        if key in fields:
            return _turns("system", fields.get("system")) + _turns("user", fields[key])
    for key in ("text", "content"):
        if key in fields:
            return _content(fields[key])
    if "prompt" in fields:
        question = fields["prompt"]
    elif "instruction" in fields or {"input", "output"} <= fields.keys():
        parts = (_content(fields.get(key, "")) for key in ("instruction", "input", "context"))
        question = "\n\n".join(filter(None, parts))
    elif any(key.lower() in ("text", "content") for key in record):
        return ""  # null, as tables write an empty cell
    else:
        raise ValueError(f"no text, content, messages, conversations, prompt or instruction in {list(fields)!s:.100}")
    answer = next((fields[key] for key in ("completion", "output", "response") if key in fields), None)
    return _turns("system", fields.get("system")) + _turns("user", question) + _turns("assistant", answer)


def _fields(record: Any) -> dict[str, Any]:
    """An object's fields by lower-case name. Exported tables fill absent columns with null, so those are left out."""
    if not isinstance(record, dict):
        raise ValueError(f"expected an object, found {record!r:.40}")
    return {key.lower(): value for key, value in record.items() if value is not None}


def _is_chat(value: Any) -> bool:
    if not (isinstance(value, list) and value and isinstance(value[0], dict)):
        return False
    keys = _fields(value[0]).keys()
    return keys >= {"role", "content"} or keys >= {"from", "value"}


def _turns(role: str, value: Any) -> Chat:
    """A list of messages, or a text that `role` speaks."""
    if isinstance(value, list):
        return [_message(message) for message in value]
    return [{"role": role, "content": _content(value)}] if value else []


def _message(message: Any) -> dict[str, str]:
    fields = _fields(message)
    role = fields.get("role", fields.get("from"))
    body = next((fields[key] for key in ("content", "value", "text") if key in fields), None)
    calls = fields.get("tool_calls")
    if not isinstance(role, str) or (body is None and not calls):
        raise ValueError(f"a message needs a role and a content, found {message!r:.100}")
    content = _content("" if body is None else body)
    if calls:  # templates disagree on the form of a call, but all of them print the content
        content += _content(json.dumps(calls, ensure_ascii=False))
    role = _content(role).lower()
    return {"role": _ROLES.get(role, role), "content": content}


def _content(value: Any) -> str:
    """A string, or a list of parts, of which those without text (images, audio) are left out."""
    if isinstance(value, list):
        parts = (_fields(part).get("text", "") if isinstance(part, dict) else part for part in value)
        return "\n".join(filter(None, map(_content, parts)))
    if not isinstance(value, str):
        raise ValueError(f"expected text, found {value!r:.40}")
    if surrogate := _SURROGATE.search(value):
        raise ValueError(f"{surrogate[0]!a} is a lone surrogate, half of a character; remove it")
    return value


def _is_blank(document: Document) -> bool:
    return not document.strip() if isinstance(document, str) else all(_is_blank(turn["content"]) for turn in document)
