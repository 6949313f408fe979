"""The rows of a Parquet, CSV or TSV file, as records. They are read as they are asked for."""

import csv
import json
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from moeq.checkpoint.hub import client_errors, explain
from moeq.errors import MoeqError
from moeq.json_types import Json
from moeq.modeling.text.messages import is_conversation

TABLE_SUFFIXES = (".parquet", ".csv", ".tsv")
ROWS_AT_ONCE = 256
BUFFER_BYTES = 1 << 20
"""The bytes of a table that are read at once, so that a row group of gigabytes is not read whole."""
LONGEST_CELL = 64_000_000


def table_rows(file: Path | str, suffix: str, column: str | None) -> Iterator[Json]:
    """Yield the rows of a file on disk, or at an `hf://` address. Of Parquet, only `column` is read, if it is given."""
    import fsspec

    system = fsspec.filesystem("file") if isinstance(file, Path) else fsspec.filesystem("hf", skip_instance_cache=True)
    unreadable: tuple[type[Exception], ...] = (*client_errors(), EOFError, zlib.error)  # pyarrow raises those kinds too
    try:
        if suffix == ".parquet":
            with system.open(file, "rb", compression="infer", block_size=BUFFER_BYTES) as data:
                yield from _parquet_rows(data, column)
        else:
            with system.open(file, "rt", encoding="utf-8-sig", compression="infer", block_size=BUFFER_BYTES) as lines:
                yield from _csv_rows(lines, file)
    except UnicodeDecodeError:
        raise MoeqError(f'{file} is not UTF-8 text. Save it as UTF-8, which a spreadsheet calls "CSV UTF-8".') from None
    except unreadable as error:
        raise MoeqError(
            f"Cannot read {file} ({explain(error)}). Check its name and your access, or fetch it again."
        ) from None


def json_row(row: dict[str, Any]) -> Json:
    """Return a row with null for each value that JSON lacks, such as an image's bytes or a date."""
    return json.loads(json.dumps(row, default=lambda _: None))


def _parquet_rows(data: Any, column: str | None) -> Iterator[Json]:
    from pyarrow.parquet import ParquetFile

    table = ParquetFile(data, buffer_size=BUFFER_BYTES, pre_buffer=False)
    columns = [name for name in table.schema_arrow.names if column and name.lower() == column.lower()]
    for batch in table.iter_batches(ROWS_AT_ONCE, columns=columns or None, use_threads=False):
        yield from map(json_row, batch.to_pylist())


def _csv_rows(lines: Iterator[str], file: Path | str) -> Iterator[Json]:
    """Yield each row by the names in the first. Every cell stays text, so `NA` and `007` are read as they stand."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_CELL))
    top = next((line for line in lines if line.strip(",;\t \n")), "")
    delimiter = max("\t,;" if ".tsv" in Path(file).name.lower() else ",;\t", key=top.count)
    reader = csv.reader(chain([top], lines), delimiter=delimiter, skipinitialspace=f"{delimiter} " in top, strict=True)
    try:
        names = [name.strip() for name in next(reader, [])]
        if len({name.lower() for name in names if name}) < sum(map(bool, names)):
            raise csv.Error(f"two columns have one name, among {names!s:.100}")
        for cells in reader:
            if not "".join(cells).strip():
                yield {}
            elif len(cells) != len(names):
                raise csv.Error(f"the row has {len(cells)} cells, and the first row names {names!s:.100}")
            else:
                yield {name: _cell(cell) for name, cell in zip(names, cells, strict=True)}
    except csv.Error as error:
        raise MoeqError(
            f"{file}, line {reader.line_num} of the table: {error}. "
            'Name the columns in the first row, and put a cell with commas, quotes or line breaks in "quotes".'
        ) from None


def _cell(text: str) -> Any:
    """Return a cell's text, or the messages in it if it is a chat in JSON."""
    if text.startswith(("[{'role':", "[{'from':", "[{'content':")):
        raise csv.Error("a cell holds a chat as Python prints it, and must hold it as JSON")
    if text.startswith("["):
        with suppress(ValueError, RecursionError):
            if is_conversation(messages := json.loads(text)):
                return messages
    return text
