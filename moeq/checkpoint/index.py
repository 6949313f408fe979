"""Finding a checkpoint's shards through its index, in the order in which transformers looks for weights."""

import logging
import re
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path, PurePosixPath

from moeq.checkpoint.diagnosis import check_is_a_model
from moeq.checkpoint.documents import read_json
from moeq.checkpoint.header import StoredTensor
from moeq.checkpoint.layers import LAYER_NUMBER
from moeq.checkpoint.location import Location, require_safetensors
from moeq.checkpoint.other_modules import with_scales_of_parts
from moeq.checkpoint.shard_file import ShardFile
from moeq.errors import MoeqError
from moeq.formats.checkpoints.placement import rank_folder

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

    entries: list[str]
    """The files that a loader opens first: the index or the only shard, or the index of each rank's folder."""
    shards: dict[str, ShardFile]
    tensors: dict[str, StoredTensor]
    """The tensors by their names, which start with the folder's if each rank has one."""


def open_shards(location: Location) -> ShardSet:
    """Find a model's shards and read their headers.

    As in transformers, the index only names the shards. All that they hold is the model, and of two tensors with one
    name, that of the later shard counts.
    """
    check_is_a_model(location)
    names = _top_level_files(location)
    if not any(name.endswith((".safetensors", INDEX_SUFFIX)) for name in names) and (ranks := _rank_folders(location)):
        return _open_rank_folders(location, ranks)
    entry = _entry_file(location, names)
    weight_map = _read_index(location.folder / entry) if entry.endswith(INDEX_SUFFIX) else None
    files = sorted(set(weight_map.values())) if weight_map else [entry]
    if stray := [name for name in names if name.endswith(".safetensors") and name not in files]:
        log.warning("Ignoring %s in %s: the weights are those of %s.", ", ".join(stray), location.model, entry)

    shards, tensors = _read_headers(location, files)
    if weight_map:
        _check_index(location.folder / entry, weight_map, tensors)
    return ShardSet([entry], shards, with_scales_of_parts(tensors))


def _rank_folders(location: Location) -> list[str]:
    """Return the folders in which tensor-parallel ranks each have their own index and shards."""
    return list(takewhile(lambda folder: location.has(folder + INDEX), map(rank_folder, count())))


def _open_rank_folders(location: Location, folders: list[str]) -> ShardSet:
    all_shards: dict[str, ShardFile] = {}
    all_tensors: dict[str, StoredTensor] = {}
    for folder in folders:
        index = location.folder / folder / INDEX
        weight_map = {name: folder + file for name, file in _read_index(index).items()}
        shards, tensors = _read_headers(location, sorted(set(weight_map.values())))
        _check_index(index, weight_map, tensors)
        all_shards |= shards
        all_tensors |= {folder + name: tensor for name, tensor in tensors.items()}
    return ShardSet([folder + INDEX for folder in folders], all_shards, all_tensors)


def _read_headers(location: Location, files: list[str]) -> tuple[dict[str, ShardFile], dict[str, StoredTensor]]:
    """Open shards, and return them with the tensors that they hold."""
    with ThreadPoolExecutor(HUB_THREADS if location.hub_id else 1) as pool:
        shards = dict(zip(files, pool.map(location.open_shard, files), strict=True))
    tensors = {
        name: StoredTensor(tensor.dtype, tensor.shape, file, start)
        for file, shard in shards.items()
        for name, (tensor, start) in shard.header.items()
    }
    return shards, tensors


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


def _check_index(index: Path, weight_map: dict[str, str], tensors: dict[str, StoredTensor]) -> None:
    """Warn of where an index and its shards disagree, and refuse one that shows a layer to have lost a tensor."""
    absent = [name for name in weight_map if name not in tensors]
    if lost := next(_lost(absent, tensors), None):
        raise MoeqError(f"{index} puts tensor {lost} in {weight_map[lost]}, which does not hold it. Fetch both again.")
    faults = {
        "lists {} that no shard holds": absent,
        "does not list {} that its shards hold": [name for name in tensors if name not in weight_map],
        "gives another shard for {} than the last that holds each": [
            name for name, tensor in tensors.items() if weight_map.get(name, tensor.file) != tensor.file
        ],
    }
    for fault, names in faults.items():
        if names:
            subject = f"{len(names)} tensors, such as {names[0]}," if len(names) > 1 else f"tensor {names[0]}"
            log.warning("%s %s. Going by the shards, as transformers does.", index, fault.format(subject))


def _lost(absent: list[str], held: Collection[str]) -> Iterator[str]:
    """Yield each absent tensor that other layers have, unless its whole layer was taken out, as MTP layers are."""
    if not absent:
        return
    parts = [LAYER_NUMBER.split(name, maxsplit=1) for name in held]
    layers, kinds = {tuple(part[:2]) for part in parts}, {tuple(part[::2]) for part in parts}
    for name in absent:
        part = LAYER_NUMBER.split(name, maxsplit=1)
        if tuple(part[:2]) in layers and tuple(part[::2]) in kinds:
            yield name
