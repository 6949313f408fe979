"""Reads and writes a checkpoint's small files. One that cannot be read is refused by name."""

import json
from itertools import chain
from pathlib import Path
from typing import Any

from moeq.errors import MoeqError
from moeq.json_types import Json

# Listing each tensor of a 2 TB model takes some 40 MB, in an index or in a config that names every module.
LARGEST_DOCUMENT = 100_000_000
MAX_NESTING = 64
"""The parser takes more than the code that walks a config, here and in transformers, has stack for."""
LFS_POINTER = b"version https://git-lfs"


def read_bytes(path: Path, limit: int) -> bytes:
    """Returns the bytes of a regular file that has at most `limit` of them."""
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
    """Refuses what a clone without Git LFS leaves in a large file's place. `start` is the file's first bytes."""
    if start.startswith(LFS_POINTER):
        raise MoeqError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in that folder.")


def parse_object(data: bytes, where: str) -> Json:
    """Parses a JSON object. `where` names its file in a message."""
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise MoeqError(f"{where} is not valid JSON: {error}. Mend it, or fetch it again.") from None
    if not isinstance(value, dict):
        raise MoeqError(f"{where} must hold a JSON object, not {type(value).__name__}. Mend it, or fetch it again.")
    return value


def read_json(path: Path) -> Json:
    """Returns the JSON object in a file."""
    document = parse_object(read_bytes(path, LARGEST_DOCUMENT), str(path))
    level: list[Any] = [document]
    for _ in range(MAX_NESTING):
        members = chain.from_iterable(one.values() if isinstance(one, dict) else one for one in level)
        level = [member for member in members if isinstance(member, (dict, list))]
    if level:
        raise MoeqError(f"{path} is nested more than {MAX_NESTING} deep. Check that it is the right file.")
    return document


def json_bytes(document: Json) -> bytes:
    """Returns a JSON object as moeq writes it to a file."""
    return (json.dumps(document, indent=2) + "\n").encode()
