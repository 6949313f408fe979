"""The files that lie beside a checkpoint's weights, and which of them an output carries."""

import logging
import os
import re
import stat
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from moeq.checkpoint.hub import HubError
from moeq.checkpoint.location import WEIGHT_SUFFIXES, Location
from moeq.checkpoint.record import RECORD
from moeq.errors import MoeqError

log = logging.getLogger("moeq")

TRAINER_FOLDER = re.compile(r"(tmp-)?checkpoint-\d+|global_step_?\d+")
TRAINER_STATE = re.compile(r"(optimizer|scheduler|scaler|rng_state|training_args)\b.*|rng_state_\d+.*|.*optim_states.*")
MODEL_FILE = re.compile(r"((pytorch|tf|flax|adapter)_)?model([-_.].*)|consolidated.*")
"""The pattern of the names that libraries give to the weights of a folder's own model."""
EXPORT_FOLDERS = {"original", "metal", "onnx", "openvino", "coreml", "gguf"}
"""The subfolders in which publishers keep the same model for another runtime."""
SMALLEST_COPY = 1 / 5
"""The share of the checkpoint's bytes from which weights that cannot be looked into count as a copy of it."""
ADAPTER_CONFIG = "adapter_config.json"
"""The config of a PEFT adapter, which is left behind with the adapter's weights.

Beside config.json, it would make transformers look for them.
"""
TOKENIZER = re.compile(r"tokenizer\.json|tekken\.json|vocab\.(json|txt)|[^/]*\.(model|tiktoken)")
NEEDED_CONFIGS = ("tokenizer_config.json", "generation_config.json")
"""The configs without which a model still loads, but behaves otherwise."""


@dataclass(frozen=True)
class SideFiles:
    """The files beside a checkpoint's shards, by their paths in its folder.

    Hidden files and moeq's work folders are in no list.
    """

    sizes: dict[str, int]
    """The size of each file that is copied: tokenizers, licences, code, and other models such as a speech codec."""
    left_behind: list[str]
    """The paths that are not copied: other copies of the weights, a trainer's state, and links that lead nowhere.

    A folder's path ends in `/`.
    """
    linked: list[str]
    """The copied files that are reached through a link out of the folder, other than the Hub cache's own links."""


def find_side_files(
    location: Location, weight_files: Collection[str], nbytes: int, is_expert: Callable[[str], bool]
) -> SideFiles:
    """Sort the files beside a model's weights into those that an output carries and those that it leaves behind.

    `weight_files` take `nbytes` in all, and `is_expert` says whether a tensor name is one of their experts'.
    """
    listed = {name: size for name, size in location.listing.items() if not any(map(_is_hidden, name.split("/")))}
    found = listed | dict(_walk(location.folder, "", set()))
    files = {name: size for name, size in sorted(found.items()) if size is not None and name not in weight_files}
    unreachable = {name for name, size in found.items() if size is None}

    other_runs = _other_runs(files, weight_files)
    files = {name: size for name, size in files.items() if not name.startswith(other_runs)}
    copies = _other_copies(location, files, nbytes, is_expert)
    copies |= files.keys() & {ADAPTER_CONFIG}
    sizes = {name: size for name, size in files.items() if name not in copies}
    if location.offline:
        sizes = _cached_only(location, sizes)
    linked = [name for name in sizes if _leads_out(location.folder, name)]
    return SideFiles(sizes, sorted({*other_runs, *copies, *unreachable}), linked)


def _cached_only(location: Location, sizes: dict[str, int]) -> dict[str, int]:
    """Return the files that the Hub cache holds, and names the rest. A cache that lacks the tokenizer is refused."""
    cached = {name: size for name, size in sizes.items() if (location.folder / name).is_file()}
    missing = [name for name in sizes if name not in cached]
    needed = [name for name in missing if name in NEEDED_CONFIGS]
    if not any(map(TOKENIZER.fullmatch, cached)):
        if location.listing:
            needed += [name for name in missing if TOKENIZER.fullmatch(name)]
        else:
            needed.append("a tokenizer")
    if needed:
        raise MoeqError(
            f"The cached copy of {location.hub_id} lacks {', '.join(needed)}. Run once with access to the Hub, "
            f"or give the folder {location.folder} to use only what it holds."
        )
    if missing:
        log.warning("The cached copy of %s lacks %s. Going on without.", location.hub_id, ", ".join(missing))
    elif not location.listing:
        log.warning("The cached copy of %s may lack files: it has only %s.", location.hub_id, ", ".join(cached))
    return cached


def _is_hidden(name: str) -> bool:
    if name == ".gitattributes":
        return False
    return name.startswith(".") or name.endswith(".moeq-partial") or name == "__pycache__"


def _walk(root: Path, prefix: str, followed: set[Path]) -> Iterator[tuple[str, int | None]]:
    """Yield each file under `root / prefix` with its size, and what cannot be reached with None.

    A link to a folder is followed once, and never to a folder that holds the link or `root`, so loops end.
    """
    folder = (root / prefix).resolve()
    try:
        entries = sorted(path for path in folder.iterdir() if not _is_hidden(path.name))
    except OSError:
        yield prefix, None
        return
    for path in entries:
        name = prefix + path.name
        try:
            status = path.stat()
        except OSError:
            yield name, None
            continue
        if not stat.S_ISDIR(status.st_mode):
            yield name, status.st_size if stat.S_ISREG(status.st_mode) else None
        elif path in followed or any(inside.is_relative_to(path.resolve()) for inside in (root, folder)):
            yield f"{name}/", None
        else:
            if path.is_symlink():
                followed.add(path)
            yield from _walk(root, f"{name}/", followed)


def _other_runs(files: Collection[str], weight_files: Collection[str]) -> tuple[str, ...]:
    """Return the outermost subfolders that are a trainer's checkpoint or an output of moeq."""
    folders = {parent for name in files for parent in PurePosixPath(name).parents[:-1]}
    folders -= {parent for name in weight_files for parent in PurePosixPath(name).parents}
    runs = set()
    for folder in folders:
        is_moeq_output = f"{folder}/{RECORD}" in files and f"{folder}/config.json" in files
        if is_moeq_output or TRAINER_FOLDER.fullmatch(folder.name):
            runs.add(folder)
    return tuple(f"{folder}/" for folder in runs if runs.isdisjoint(folder.parents))


def _other_copies(location: Location, files: dict[str, int], nbytes: int, is_expert: Callable[[str], bool]) -> set[str]:
    """Return the weight files, and their indexes, that hold the checkpoint's own model or its trainer's state."""
    paths = {name: PurePosixPath(name.removesuffix(".index.json")) for name in files}
    weights = {name: path for name, path in paths.items() if path.suffix.lower() in WEIGHT_SUFFIXES}
    copies = {name for name, path in weights.items() if _is_named_as_a_copy(path)}
    unknown = {name: path for name, path in weights.items() if name not in copies}

    # A safetensors file shows by its tensor names whether it is the same model. Other files can be judged only by size.
    same_model: set[PurePosixPath] = set()
    opaque_bytes: Counter[tuple[PurePosixPath, str]] = Counter()
    for name, path in unknown.items():
        if path.suffix != ".safetensors":
            opaque_bytes[path.parent, path.suffix] += files[name]
        elif path.parent in same_model or name.endswith(".index.json"):
            continue
        elif any(map(is_expert, _tensor_names(location, name))):
            same_model.add(path.parent)
    for name, path in unknown.items():
        if path.parent in same_model or opaque_bytes[path.parent, path.suffix] >= SMALLEST_COPY * nbytes:
            copies.add(name)
    return copies


def _is_named_as_a_copy(path: PurePosixPath) -> bool:
    """Return whether a weight file's path alone shows that it is a copy of the model, or a trainer's state."""
    *folders, name = (part.lower() for part in path.parts)
    if name.endswith(".gguf") or TRAINER_STATE.fullmatch(name):
        return True
    if folders:
        return folders[0] in EXPORT_FOLDERS
    # Where there is no index, engines load every .safetensors file beside config.json as part of the model.
    return name.endswith(".safetensors") or MODEL_FILE.fullmatch(name) is not None


def _tensor_names(location: Location, file: str) -> list[str]:
    """Return the names of the tensors in a safetensors file, or none if it is damaged, since moeq only copies it."""
    try:
        return list(location.open_shard(file).header)
    except HubError:
        raise
    except MoeqError:
        return []


def _leads_out(folder: Path, name: str) -> bool:
    """Return whether a file is reached through a link out of `folder`, other than the Hub cache's own links."""
    path = folder / name
    if path.resolve().is_relative_to(folder):
        return False
    if not path.is_symlink():
        return True
    target = Path(os.path.normpath(path.parent.resolve() / path.readlink()))
    repository = target.parent.parent
    in_hub_cache = target.parent.name == "blobs" and repository.name.startswith("models--")
    return not (in_hub_cache and folder.is_relative_to(repository / "snapshots"))
