"""The record moeq.json, which holds a checkpoint's source, the recipe that makes it, and its files' checksums."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from pydantic import Field, TypeAdapter, ValidationError
from zlib_ng import zlib_ng

from moeq.checkpoint.documents import json_bytes, read_json
from moeq.errors import MoeqError
from moeq.formats.checkpoints.native_versions import FORMAT_VERSION, check_version
from moeq.json_types import Json
from moeq.version import __version__

RECORD = "moeq.json"
RECIPE = "moeq-recipe.yaml"
SMOOTHING = "moeq-smoothing.tensors"
"""The name of the file that holds a smoothed checkpoint's scales and orders of channels."""
ACCURACY = "moeq-accuracy.json"
"""The name of the file in which `verify` keeps what it found, with the checksums of the shards that it checked."""
READ_BYTES = 1 << 22


@dataclass(frozen=True)
class NormFold:
    """The tensors that a layer's input scales are folded into, by their names."""

    weight: str
    """The weight of the norm that feeds the experts, which is multiplied by the scales."""
    bias: str | None
    offset: int
    """What the norm adds to its weight before it multiplies: 0 or 1."""
    readers: list[str]
    """The other matrices that read the norm, such as the router and a shared expert, whose columns are divided."""

    @property
    def tensors(self) -> list[str]:
        return [self.weight, *self.readers, *filter(None, [self.bias])]


@dataclass(frozen=True)
class Record:
    """The contents of moeq.json, in which an output says how it was made."""

    source: str
    """The source model's Hub id, or the absolute path of its folder."""
    revision: str | None
    scheme: str
    method: str
    calibration_sha256: str | None
    recipe: Json
    shards: Annotated[dict[str, str], Field(alias="crc32")]
    """Each shard's CRC-32, in hexadecimal. Unlike a hash, it can be put together from pieces written in any order."""
    moeq_version: str = __version__
    files: dict[str, str] | None = None
    """The CRC-32 of every file that the run wrote, but the shards and moeq.json. moeq 0.1 did not list them."""
    linked_files: list[str] = field(default_factory=list)
    """The names in `files` that were copied through a link out of the source's folder."""
    source_fingerprint: str | None = None
    """The `Checkpoint` fingerprint of a source that is a local folder, which has no revision to pin it."""
    expert_counts: dict[str, list[int]] | None = None
    """The number of calibration tokens that were routed to each expert, by the name of each calibrated layer."""
    smoothing: dict[str, NormFold | None] | None = None
    """The smoothed layers by name, each with the norm that took its input's scales, if any did."""

    def to_bytes(self) -> bytes:
        """Return the bytes of moeq.json."""
        return json_bytes({"format_version": FORMAT_VERSION, **_RECORD.dump_python(self, by_alias=True)})


_RECORD = TypeAdapter(Record)


def read_record(folder: Path) -> Record | None:
    """Return the record of a checkpoint, or None if moeq did not write it."""
    path = folder / RECORD
    if not path.exists():
        return None
    saved = read_json(path)
    check_version(saved.get("format_version"), str(path))
    try:
        return _RECORD.validate_python(saved)
    except ValidationError as error:
        key = error.errors()[0]["loc"][0]
        raise MoeqError(f"{path} has no valid {key!r}. Restore the file that moeq wrote.") from None


def crc32_of(path: Path) -> str:
    """Return a file's CRC-32 as eight hexadecimal digits, the way moeq.json records it."""
    crc = 0
    with path.open("rb", buffering=0) as file:
        while piece := file.read(READ_BYTES):
            crc = zlib_ng.crc32(piece, crc)
    return f"{crc:08x}"


def damaged_shards(folder: Path, record: Record, shards: list[str]) -> list[str]:
    """Return a message for each of `shards` whose bytes are not those that moeq wrote, and for each that is gone."""
    problems = [f"Shard {name} was written, but is not in the index." for name in record.shards if name not in shards]
    for name in shards:
        found, recorded = crc32_of(folder / name), record.shards.get(name)
        if found != recorded:
            problems.append(f"Shard {name} has changed since it was written: its CRC-32 is {found}, not {recorded}.")
    return problems
