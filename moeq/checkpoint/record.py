"""moeq.json: where a checkpoint came from, the recipe that makes it, and its files' checksums."""

from dataclasses import dataclass, field
from pathlib import Path

from zlib_ng import zlib_ng

from moeq.checkpoint.documents import Json, json_bytes, read_json
from moeq.errors import MoeqError
from moeq.version import __version__

RECORD = "moeq.json"
FORMAT_VERSION = 1
PIECE_BYTES = 1 << 22


@dataclass(frozen=True)
class Record:
    source: str
    """A Hub id, or the absolute path of a folder."""
    revision: str | None
    scheme: str
    recipe: Json
    shards: dict[str, str] = field(default_factory=dict)
    """Each shard's CRC-32, in hexadecimal. Unlike a hash, it can be put together from pieces written in any order."""
    moeq_version: str = __version__

    @property
    def source_is_local(self) -> bool:
        return self.revision is None

    def to_bytes(self) -> bytes:
        saved = {"format_version": FORMAT_VERSION, "moeq_version": self.moeq_version}
        saved |= {"source": self.source, "revision": self.revision, "scheme": self.scheme, "recipe": self.recipe}  # type: ignore[dict-item]
        return json_bytes(saved | {"crc32": self.shards})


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
    types = {"source": str, "revision": str | None, "scheme": str, "recipe": dict, "crc32": dict, "moeq_version": str}
    for key, kind in types.items():
        if key not in saved or not isinstance(saved[key], kind):  # type: ignore[arg-type]
            raise MoeqError(f"{path} has no valid {key!r}. Restore the file that moeq wrote.")
    return Record(*(saved[key] for key in types))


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
