"""moeq.json: where a checkpoint came from, the recipe that makes it, and its files' checksums."""

from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import Any

from zlib_ng import zlib_ng

from moeq.checkpoint.documents import Json, json_bytes, read_json
from moeq.errors import MoeqError
from moeq.version import __version__

RECORD = "moeq.json"
RECIPE = "moeq-recipe.yaml"
ACCURACY = "moeq-accuracy.json"
"""What the last full `verify` measured, with the checksums of the shards that it measured."""
FORMAT_VERSION = 1
PIECE_BYTES = 1 << 22
KEYS: dict[str, Any] = {
    "source": str,
    "revision": str | None,
    "scheme": str,
    "method": str,
    "calibration_sha256": str | None,
    "recipe": dict,
    "crc32": dict,
    "moeq_version": str,
}
"""In the order of `Record`'s fields."""


@dataclass(frozen=True)
class Record:
    source: str
    """A Hub id, or the absolute path of a folder."""
    revision: str | None
    scheme: str
    method: str
    calibration_sha256: str | None
    recipe: Json
    shards: dict[str, str] = field(default_factory=dict)
    """Each shard's CRC-32, in hexadecimal. Unlike a hash, it can be put together from pieces written in any order."""
    moeq_version: str = __version__

    def to_bytes(self) -> bytes:
        return json_bytes({"format_version": FORMAT_VERSION, **dict(zip(KEYS, astuple(self), strict=True))})


def read_record(folder: Path) -> Record | None:
    """None for a checkpoint that moeq did not write."""
    path = folder / RECORD
    if not path.exists():
        return None
    saved = read_json(path)
    if saved.get("format_version") != FORMAT_VERSION:
        raise MoeqError(
            f"{path} has format version {saved.get('format_version')!r}, not {FORMAT_VERSION}. Upgrade moeq."
        )
    for key, kind in KEYS.items():
        if key not in saved or not isinstance(saved[key], kind):
            raise MoeqError(f"{path} has no valid {key!r}. Restore the file that moeq wrote.")
    return Record(*(saved[key] for key in KEYS))


def crc32_of(path: Path) -> str:
    crc = 0
    with path.open("rb", buffering=0) as file:
        while piece := file.read(PIECE_BYTES):
            crc = zlib_ng.crc32(piece, crc)
    return f"{crc:08x}"


def damaged_shards(folder: Path, record: Record, shards: list[str]) -> list[str]:
    """A message for each of `shards` whose bytes are not those that moeq wrote, and for each that is gone."""
    gone = [f"Shard {name} was written, but is not in the index." for name in record.shards if name not in shards]
    return gone + [
        f"Shard {name} has changed since it was written: its CRC-32 is {crc}, not {record.shards.get(name)}."
        for name in shards
        if (crc := crc32_of(folder / name)) != record.shards.get(name)
    ]
