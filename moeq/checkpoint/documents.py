"""JSON files, read as people really save them and refused by name when they cannot be."""

import json
from pathlib import Path
from typing import Any

from moeq.errors import MoeqError

Json = dict[str, Any]

# Listing each tensor of a 2 TB model takes some 40 MB, in an index or in a config that names every module.
LARGEST_DOCUMENT = 100_000_000
# Parsed, a container takes up to 30 times its text. A header has three for each tensor, and no more is real.
MOST_CONTAINERS = 3_000_000
DEEPEST_NESTING = 64
LFS_POINTER = b"version https://git-lfs"


def read_bytes(path: Path, limit: int) -> bytes:
    if not path.is_file():
        raise MoeqError(f"{path} is missing, or is not a regular file.")
    try:
        if (size := path.stat().st_size) > limit:
            raise MoeqError(f"{path} is {size:,} bytes, over the limit of {limit:,}. Check that it is the right file.")
        data = path.read_bytes()
    except OSError as error:
        raise MoeqError(f"Cannot read {path}: {error.strerror}.") from None
    refuse_lfs_pointer(data, path)
    return data


def refuse_lfs_pointer(start: bytes, path: Path) -> None:
    if start.startswith(LFS_POINTER):
        raise MoeqError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in that folder.")


def parse_object(data: bytes, where: str) -> Json:
    """Bytes may be UTF-8, UTF-16 or UTF-32, with or without a BOM."""
    if data.count(b"[") + data.count(b"{") > MOST_CONTAINERS:
        raise MoeqError(f"{where} holds more than {MOST_CONTAINERS:,} lists and objects, which no real model needs.")
    try:
        value = json.loads(data, object_pairs_hook=_unique)
    except (ValueError, RecursionError) as error:
        raise MoeqError(f"{where} is not valid JSON: {error}. Mend it, or fetch it again.") from None
    if not isinstance(value, dict):
        raise MoeqError(f"{where} must hold a JSON object, not {type(value).__name__}. Mend it, or fetch it again.")
    return value


def _unique(pairs: list[tuple[str, Any]]) -> Json:
    members = dict(pairs)
    if len(members) < len(pairs):
        for key, value in pairs:
            if members[key] != value:
                raise ValueError(f"{key!r} is given twice, with different values")
    return members


def read_json(path: Path) -> Json:
    document = parse_object(read_bytes(path, LARGEST_DOCUMENT), str(path))
    level: list[Any] = [document]
    for _ in range(DEEPEST_NESTING):
        members = (member for parent in level for member in (parent.values() if isinstance(parent, dict) else parent))
        level = [member for member in members if isinstance(member, dict | list)]
    if level:
        raise MoeqError(f"{path} is nested more than {DEEPEST_NESTING} deep. Check that it is the right file.")
    return document


def json_bytes(document: Json) -> bytes:
    return (json.dumps(document, indent=2) + "\n").encode()
