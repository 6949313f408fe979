"""Finding a checkpoint's shards through its index, in the order in which transformers looks for weights."""

import logging
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from moeq.checkpoint.documents import read_json
from moeq.checkpoint.header import StoredTensor
from moeq.checkpoint.location import Location, require_safetensors
from moeq.checkpoint.shard_file import ShardFile
from moeq.errors import MoeqError

log = logging.getLogger("moeq")

SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
INDEX_SUFFIX = ".safetensors.index.json"
ONE_OF_SEVERAL = re.compile(r"-of-0*(?!1\.)[1-9]\d*\.")
"""The pattern of a shard's name that says that there are others, such as `-of-00003.`."""
HUB_THREADS = 8
"""The number of shard headers that are fetched from the Hub at once."""


@dataclass(frozen=True)
class ShardSet:
    """A checkpoint's shards by their names, and the tensors in them."""

    entry: str
    """The file that a loader opens first: the index, or the only shard."""
    shards: dict[str, ShardFile]
    tensors: dict[str, StoredTensor]


def open_shards(location: Location) -> ShardSet:
    """Find a model's shards and read their headers. An index that disagrees with them is refused."""
    names = _top_level_files(location)
    entry = _entry_file(location, names)
    weight_map = _read_index(location.folder / entry) if entry.endswith(INDEX_SUFFIX) else None
    files = sorted(set(weight_map.values())) if weight_map else [entry]
    if stray := [name for name in names if name.endswith(".safetensors") and name not in files]:
        log.warning("Ignoring %s in %s: the weights are those of %s.", ", ".join(stray), location.model, entry)

    with ThreadPoolExecutor(HUB_THREADS if location.hub_id else 1) as pool:
        shards = dict(zip(files, pool.map(location.open_shard, files), strict=True))
    if weight_map:
        _check_index(location.folder / entry, weight_map, shards)
    tensors = {
        name: StoredTensor(tensor.dtype, tensor.shape, file, start)
        for file, shard in shards.items()
        for name, (tensor, start) in shard.header.items()
    }
    return ShardSet(entry, shards, tensors)


def _top_level_files(location: Location) -> list[str]:
    try:
        on_disk = [path.name for path in location.folder.iterdir()]
    except OSError as error:
        raise MoeqError(f"Cannot read {location.folder}: {error.strerror}.") from None
    return sorted(name for name in {*on_disk, *location.listing} if "/" not in name and not name.startswith("."))


def _entry_file(location: Location, names: list[str]) -> str:
    """Return the name of the file that a loader opens first: the index, or the only shard.

    `names` are the files beside config.json.
    """
    config = read_json(location.folder / "config.json") if "config.json" in names else {}
    declared = config.get("transformers_weights")  # in moeq's outputs it may name no file, to stop stock transformers
    if isinstance(declared, str) and declared.endswith((".safetensors", INDEX_SUFFIX)):
        _check_file_name(declared, location.folder / "config.json")
        if location.has(declared):
            return declared
    if SINGLE_FILE in names and not _is_one_shard_of_several(location.folder):
        return SINGLE_FILE
    if INDEX in names:
        return INDEX
    if indexes := [name for name in names if name.endswith(INDEX_SUFFIX)]:
        return indexes[0]
    require_safetensors(location.model, names)
    first, *others = (name for name in names if name.endswith(".safetensors"))
    if others or ONE_OF_SEVERAL.search(first):
        raise MoeqError(f"{location.model} has shards such as {first}, but no {INDEX}. Fetch the index too.")
    return first


def _is_one_shard_of_several(folder: Path) -> bool:
    """Return whether the index lists model.safetensors with other files, as when an MTP layer has its own file."""
    with suppress(MoeqError):
        return set(_read_index(folder / INDEX).values()) > {SINGLE_FILE}
    return False


def _read_index(path: Path) -> dict[str, str]:
    """Return an index file's map from each tensor's name to its shard's."""
    weight_map = read_json(path).get("weight_map")
    if not (isinstance(weight_map, dict) and weight_map and all(type(file) is str for file in weight_map.values())):
        raise MoeqError(f"{path} has no weight_map from tensor names to file names. Fetch it again.")
    for file in set(weight_map.values()):
        _check_file_name(file, path)
    return weight_map


def _check_file_name(file: str, named_in: Path) -> None:
    """Refuse a shard's name that is no file name, or that leads out of the model's folder."""
    path = PurePosixPath(file)
    if path.is_absolute() or ".." in path.parts or "\\" in file:
        raise MoeqError(f"{named_in} points outside its folder, to {file!r}. Use a checkpoint that is whole in itself.")
    if not file.isprintable() or len(file.encode()) > 255:
        raise MoeqError(f"{named_in} lists {file[:80]!r}, which is not a file name. Fetch it again.")


def _check_index(index: Path, weight_map: dict[str, str], shards: dict[str, ShardFile]) -> None:
    """Refuse an index that does not list exactly the tensors that the shards hold, each in its own shard."""
    for file, shard in shards.items():
        for name in shard.header:
            if weight_map.get(name) != file:
                listed = f"puts it in {weight_map[name]}" if name in weight_map else "does not list it"
                raise MoeqError(f"Tensor {name} is in {file}, but {index} {listed}. Fetch both again.")
    for name, file in weight_map.items():
        if name not in shards[file].header:
            raise MoeqError(f"{index} puts tensor {name} in {file}, which does not hold it. Fetch both again.")
