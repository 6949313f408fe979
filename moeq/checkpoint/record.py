"""moeq.json: where a checkpoint came from, the recipe that makes it, and its files' checksums."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from pydantic import Field, TypeAdapter, ValidationError
from zlib_ng import zlib_ng

from moeq.checkpoint.documents import json_bytes, read_json
from moeq.errors import MoeqError
from moeq.json_types import Json
from moeq.version import __version__

RECORD = "moeq.json"
RECIPE = "moeq-recipe.yaml"
ACCURACY = "moeq-accuracy.json"
"""What the last full `verify` measured, with the checksums of the shards that it measured."""
FORMAT_VERSION = 1
PIECE_BYTES = 1 << 22


@dataclass(frozen=True)
class Record:
    """What an output says of itself."""

    source: str
    """A Hub id, or the absolute path of a folder."""
    revision: str | None
    scheme: str
    method: str
    calibration_sha256: str | None
    recipe: Json
    shards: Annotated[dict[str, str], Field(alias="crc32")]
    """Each shard's CRC-32, in hexadecimal. Unlike a hash, it can be put together from pieces written in any order."""
    moeq_version: str = __version__
    files: dict[str, str] | None = None
    """The CRC-32 of every other file that the run wrote, this one aside. moeq 0.1 did not list them."""
    linked_files: list[str] = field(default_factory=list)
    """Those of `files` that were copied through a link out of the source's folder."""

    def to_bytes(self) -> bytes:
        return json_bytes({"format_version": FORMAT_VERSION, **_RECORD.dump_python(self, by_alias=True)})


_RECORD = TypeAdapter(Record)


def read_record(folder: Path) -> Record | None:
    """Return the record of a checkpoint, or None if moeq did not write it."""
    path = folder / RECORD
    if not path.exists():
        return None
    saved = read_json(path)
    if saved.get("format_version") != FORMAT_VERSION:
        raise MoeqError(
            f"{path} has format version {saved.get('format_version')!r}, not {FORMAT_VERSION}. Upgrade moeq."
        )
    try:
        return _RECORD.validate_python(saved)
    except ValidationError as error:
        key = error.errors()[0]["loc"][0]
        raise MoeqError(f"{path} has no valid {key!r}. Restore the file that moeq wrote.") from None


def crc32_of(path: Path) -> str:
    """Return a file's CRC-32, as the record spells it."""
    crc = 0
    with path.open("rb", buffering=0) as file:
        while piece := file.read(PIECE_BYTES):
            crc = zlib_ng.crc32(piece, crc)
    return f"{crc:08x}"


def damaged_shards(folder: Path, record: Record, shards: list[str]) -> list[str]:
    """Return a message for each of `shards` whose bytes are not those that moeq wrote, and for each that is gone."""
    gone = [f"Shard {name} was written, but is not in the index." for name in record.shards if name not in shards]
    return gone + [
        f"Shard {name} has changed since it was written: its CRC-32 is {crc}, not {record.shards.get(name)}."
        for name in shards
        if (crc := crc32_of(folder / name)) != record.shards.get(name)
    ]
