"""Reading and writing a checkpoint's small files, with errors that name the file."""

import json
from pathlib import Path
from typing import Any

from moeq.errors import MoeqError
from moeq.json_types import Json

MAX_JSON_BYTES = 100_000_000
"""The size of the largest JSON file that moeq reads.

Listing each tensor of a 2 TB model takes some 40 MB, in an index or in a config that names every module.
"""
MAX_NESTING = 64
"""The deepest nesting of lists and objects that moeq accepts in a JSON file.

The parser takes more than the code that walks a config, here and in transformers, has stack for.
"""
LFS_POINTER = b"version https://git-lfs"
"""The first bytes of the stub that a clone without Git LFS leaves in a large file's place."""


def read_bytes(path: Path, limit: int) -> bytes:
    """Return the bytes of a regular file that has at most `limit` of them."""
    try:
        if not path.is_file():
            raise MoeqError(f"{path} is missing, or is not a regular file.")
        if (size := path.stat().st_size) > limit:
            raise MoeqError(f"{path} is {size:,} bytes, over the limit of {limit:,}. Check that it is the right file.")
        data = path.read_bytes()
    except OSError as error:
        raise MoeqError(f"Cannot read {path}: {error.strerror}.") from None
    refuse_lfs_pointer(data, path)
    return data


def refuse_lfs_pointer(start: bytes, path: Path) -> None:
    """Refuse a file that is only a Git LFS pointer. `start` is the file's first bytes."""
    if start.startswith(LFS_POINTER):
        raise MoeqError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in that folder.")


def parse_object(data: bytes, where: str) -> Json:
    """Parse a JSON object. `where` names its file in a message."""
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise MoeqError(f"{where} is not valid JSON: {error}. Mend it, or fetch it again.") from None
    if not isinstance(value, dict):
        raise MoeqError(f"{where} must hold a JSON object, not {type(value).__name__}. Mend it, or fetch it again.")
    return value


def read_json(path: Path) -> Json:
    """Return the JSON object in a file."""
    document = parse_object(read_bytes(path, MAX_JSON_BYTES), str(path))
    if _nests_deeper(document, MAX_NESTING):
        raise MoeqError(f"{path} is nested more than {MAX_NESTING} deep. Check that it is the right file.")
    return document


def _nests_deeper(container: Json | list[Any], levels: int) -> bool:
    """Return whether a JSON object or list has more than `levels` levels of them, counting itself."""
    if levels == 0:
        return True
    members = container.values() if isinstance(container, dict) else container
    return any(_nests_deeper(member, levels - 1) for member in members if isinstance(member, (dict, list)))


def json_bytes(document: Json) -> bytes:
    """Return a JSON object as moeq writes it to a file."""
    return (json.dumps(document, indent=2) + "\n").encode()
