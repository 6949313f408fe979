"""The reader of text files, which yields their documents one at a time."""

import contextlib
import json
import os
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from moeq.checkpoint.location import expanded
from moeq.display.text import counted
from moeq.errors import MoeqError
from moeq.modeling.text.chat import Chat
from moeq.modeling.text.hub_datasets import dataset_address, dataset_rows
from moeq.modeling.text.messages import check_encodable, is_conversation
from moeq.modeling.text.records import read_column, read_record
from moeq.modeling.text.tables import TABLE_SUFFIXES, table_rows


@dataclass(frozen=True)
class InlineText:
    """A text that was given in Python, as its documents. It prints without them, so no message or file holds them."""

    documents: tuple[str, ...] = field(repr=False)

    def __str__(self) -> str:
        return f"a list of {counted(len(self.documents), 'string')}"


TextPath = str | os.PathLike[str] | InlineText
"""One text: the path of a file, the address of a file or a dataset on the Hub, or the documents themselves."""
PlainText = Iterable[str]
"""A text in consecutive pieces, so that a long one need not be in memory. The pieces can be read once."""
Document = PlainText | Chat
"""One record of a JSON file, one row of a table, or the whole of a .txt file."""

CALIBRATION_TEXT = Path(__file__).with_name("calibration.jsonl")
"""The default text for calibration, which is model-written."""
VERIFY_TEXT = Path(__file__).with_name("verify.jsonl")
"""The default text for verify, which is model-written and shares no passage with `CALIBRATION_TEXT`."""

MAX_TEXT_SIZE = 256_000_000
"""The limit on a text file, both in bytes on disk and in characters once decompressed."""
MAX_JSON_SIZE = 64_000_000
"""The limit on the characters of one JSON value, which is parsed whole."""
MAX_RECORDS = 1_000_000
"""The limit on each of a JSON file's lines, its records, and the messages of all its chats."""
MAX_BLANK_RECORDS = 10_000
"""The limit on blank records in a row."""
MAX_TABLE_SIZE = 8_000_000
"""The characters after which a table or a dataset counts as ended. One may hold terabytes, and has a digest too."""
CHUNK_SIZE = 1 << 20
"""The number of characters that are read at once."""

SUFFIXES = (".txt", ".jsonl", ".json", *TABLE_SUFFIXES)

_COLUMN_ADVICE = "Name the column to read with --text-column."
_RECORD_FORMS = 'Write one record a line: {"text": "..."} or {"messages": [{"role": "user", "content": "..."}]}.'


def read_documents(text: TextPath, column: str | None = None) -> Iterator[Document]:
    """Yield the documents of a text. With `column`, only that is read of each record, but for the built-in texts.

    A .txt is one document, less any blank space at its end. Blank documents are left out.
    """
    if isinstance(text, InlineText):
        documents = _inline_documents(text)
    else:
        documents = _named_documents(str(text), None if text in (CALIBRATION_TEXT, VERIFY_TEXT) else column)
    if (first := next(documents, None)) is None:
        raise MoeqError(f"{text} holds no text. Give one with some text in it.")
    yield first
    yield from documents


def is_hub_address(text: TextPath) -> bool:
    """Return whether a text lies on the Hub."""
    return str(text).startswith("hf:/")  # a Path keeps only one of the slashes


def _inline_documents(text: InlineText) -> Iterator[Document]:
    for number, document in enumerate(text.documents, 1):
        try:
            check_encodable(document)
        except ValueError as error:
            raise MoeqError(f"String {number} of {text}: {error}.") from None
        if not _is_blank(document):
            yield [document]


def _named_documents(name: str, column: str | None) -> Iterator[Document]:
    if address := dataset_address(name):
        yield from _row_documents(dataset_rows(address, name), name, column)
        return
    local, suffix = None if is_hub_address(name) else _local_file(name), _suffix(name)
    if suffix in TABLE_SUFFIXES:
        yield from _row_documents(table_rows(local or hub_uri(name), suffix, column), name, column)
        return
    path = local or _download(name)
    _check_file(path, name, is_json=suffix != ".txt")
    with _open(path) as file:
        if suffix == ".txt":
            yield from _txt_documents(file)
        else:
            records = _read_records(_json_records(file, name), name, column, f"{_RECORD_FORMS} Or use --text-column.")
            yield from map(_as_document, records)


def _open(path: Path) -> TextIO:
    import fsspec

    # `fsspec.open` would read a `::` in the name as a chain of file systems.
    return fsspec.filesystem("file").open(path, "rt", encoding="utf-8-sig", compression="infer")


def _suffix(name: str) -> str:
    """Return the file's suffix less any .gz, and refuse a kind of file that moeq does not read."""
    suffix = Path(name.lower().removesuffix(".gz")).suffix
    if suffix not in SUFFIXES:
        raise MoeqError(f"{name} is none of {', '.join(SUFFIXES)} (plain or .gz). Save it as one of those.")
    return suffix


def _local_file(name: str) -> Path:
    path = expanded(name)
    if path.is_dir():
        raise MoeqError(f"{name} is a folder. Name a text file in it.")
    if not path.is_file():
        raise MoeqError(
            f"There is no file {name}. Give a text file's path, or hf://datasets/OWNER/NAME/PATH for one on the Hub."
        )
    return path


def hub_uri(name: str) -> str:
    """Return an address on the Hub as its client takes it."""
    return "hf://" + name.removeprefix("hf:").lstrip("/")  # a Path has only one of the slashes


def _download(name: str) -> Path:
    """Return the Hub cache's copy of an `hf://` file.

    A run reads its text more than once, and may be offline, so the file is not streamed.
    """
    from huggingface_hub import hf_hub_download, parse_hf_uri
    from huggingface_hub.errors import DryRunError

    try:
        uri = parse_hf_uri(hub_uri(name))
        download: Any = partial(hf_hub_download, uri.id, uri.path_in_repo, repo_type=uri.type, revision=uri.revision)
        with contextlib.suppress(DryRunError):  # offline, the cache may still hold the file
            _check_size(download(dry_run=True).file_size or 0, name)
        return Path(download())
    except MoeqError:
        raise
    except Exception as error:  # the client lets its HTTP library's errors through, and they share no base class
        cause = " ".join(str(error).split()) or type(error).__name__
        raise MoeqError(
            f"Cannot fetch {name} ({cause}). Check the name and the connection; "
            "for a gated or private dataset, run `hf auth login`."
        ) from error


def _check_file(path: Path, name: str, is_json: bool) -> None:
    """Refuse a file that is not UTF-8 text or is past a limit.

    Nothing is parsed, so a refusal is quick.
    """
    size = lines = 0
    try:
        _check_size(path.stat().st_size, name)
        with _open(path) as file:
            for chunk in _chunks(file):
                if size == 0 and chunk.startswith("version https://git-lfs"):
                    raise MoeqError(f"{name} is a Git LFS pointer, not the text. Run `git lfs pull` in its repository.")
                if "\0" in chunk:
                    raise MoeqError(f"{name} holds NUL bytes, as binary data and UTF-16 do. Save it as UTF-8 text.")
                size += len(chunk)
                _check_size(size, name)
                if is_json:
                    lines += chunk.count("\n")
                    _check_count(lines, "lines", name)
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end + 20]
        raise MoeqError(
            f"{name} is not UTF-8 text, at {near!r}. Save it as UTF-8, or if it is gzipped, end its name with .gz."
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise MoeqError(f"Cannot read {name} ({error}). Check its permissions, or fetch it again.") from None


def _check_size(size: int, name: str) -> None:
    if size > MAX_TEXT_SIZE:
        raise MoeqError(
            f"{name} holds more than {MAX_TEXT_SIZE / 1e6:g} MB, the limit for a text. "
            "Only its start would be used, so give a file with its first few thousand lines."
        )


def _check_count(count: int, things: str, name: str) -> None:
    if count > MAX_RECORDS:
        raise MoeqError(
            f"{name} has more than {MAX_RECORDS:,} {things}, the limit for a text. "
            "Only its start would be used, so give a file with its first few thousand records."
        )


def _chunks(file: TextIO) -> Iterator[str]:
    return iter(partial(file.read, CHUNK_SIZE), "")


def _txt_documents(file: TextIO) -> Iterator[Document]:
    pieces = _without_trailing_space(_chunks(file))
    if first := next(pieces, ""):
        yield chain([first], pieces)


def _without_trailing_space(chunks: Iterable[str]) -> Iterator[str]:
    """Yield the chunks of a text, holding back blank space until more text follows it."""
    space: list[str] = []
    for chunk in chunks:
        if text := chunk.rstrip():
            yield from filter(None, space)
            yield text
            space.clear()
        space.append(chunk[len(text) :])


def _row_documents(rows: Iterator[Any], name: str, column: str | None) -> Iterator[Document]:
    """Yield the documents of a table's first rows, up to the one that passes `MAX_TABLE_SIZE`."""
    numbered = ((f"row {number}", row or "") for number, row in enumerate(islice(rows, MAX_RECORDS), 1))
    size = 0
    for record in _read_records(numbered, name, column, _COLUMN_ADVICE):
        yield _as_document(record)
        size += len(record if isinstance(record, str) else record.transcript())
        if size > MAX_TABLE_SIZE:
            return


def _read_records(
    records: Iterator[tuple[str, Any]], name: str, column: str | None, advice: str
) -> Iterator[str | Chat]:
    """Yield the text or the chat of each record that is not blank. Each comes with its place in the text `name`."""
    messages = blanks = 0
    for place, record in records:
        try:
            content = read_record(record) if column is None else read_column(record, column)
            if isinstance(content, Chat):
                messages += len(content.messages)
                _check_count(messages, "messages", name)
            blanks = blanks + 1 if _is_blank(content) else 0
            if blanks > MAX_BLANK_RECORDS:
                raise ValueError(f"more than {MAX_BLANK_RECORDS:,} records in a row are blank, which is the limit")
        except (ValueError, RecursionError) as error:
            raise MoeqError(f"{name}, {place}: {error}. {advice}") from None
        if not blanks:
            yield content


def _as_document(content: str | Chat) -> Document:
    return [content] if isinstance(content, str) else content


def _json_records(file: TextIO, name: str) -> Iterator[tuple[str, Any]]:
    """Yield each record of a JSON file, after its place."""
    count = 0
    for line, value in _json_values(file, name):
        is_list = isinstance(value, list) and not is_conversation(value)
        count += len(value) if is_list else 1
        _check_count(count, "records", name)
        if is_list:
            yield from ((f"line {line}, item {number}", record) for number, record in enumerate(value, 1))
        else:
            yield f"line {line}", value


def _json_values(file: TextIO, name: str) -> Iterator[tuple[int, Any]]:
    """Yield each JSON value with its line number: one a line, or else the whole file as one.

    The suffix does not tell which, since many datasets keep JSON Lines in a .json file.
    """
    is_first = True
    for number, line in enumerate(iter(partial(file.readline, MAX_JSON_SIZE + 1), ""), 1):
        line = line.removeprefix("\ufeff")  # files joined with cat keep their BOMs
        if not line.strip():
            continue
        try:
            value = _parse_json(line, number, name)
        except MoeqError:
            if not is_first:
                raise
            value = _parse_json(line + file.read(MAX_JSON_SIZE + 1), number, name, whole_file=True)
        is_first = False
        yield number, value


def _parse_json(text: str, line: int, name: str, whole_file: bool = False) -> Any:
    """Parse the JSON value that starts at `line` of the file `name`, or raise an error that names the place."""
    if len(text) > MAX_JSON_SIZE:
        raise MoeqError(
            f"{name}, line {line}: this is no whole record, and a JSON value may hold {MAX_JSON_SIZE / 1e6:g} MB at "
            "most. Write one record a line, as `jq -c '.[]'` does with a list."
        )
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        if whole_file:
            line += error.lineno - 1
        cause = f"not valid JSON ({error.msg}, at column {error.colno})"
    except RecursionError:
        cause = "the JSON is nested too deeply"
    except ValueError as error:
        cause = str(error)
    raise MoeqError(f"{name}, line {line}: {cause}. {_RECORD_FORMS}")


def _is_blank(document: str | Chat) -> bool:
    if isinstance(document, str):
        return not document.strip()
    return not any(message["content"].strip() for message in document.plain_messages())
