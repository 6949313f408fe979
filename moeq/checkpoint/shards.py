"""Which files hold a checkpoint's tensors, and which merely lie beside them."""

import logging
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath

from moeq.checkpoint.documents import read_json
from moeq.checkpoint.header import Located
from moeq.checkpoint.location import WEIGHT_SUFFIXES, Location
from moeq.errors import MoeqError

log = logging.getLogger("moeq")

SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"


def find_tensors(location: Location) -> dict[str, Located]:
    """Every tensor. Where there is an index it is followed, and must agree with the headers."""
    folder = location.folder
    indexes = [folder / INDEX] if (folder / INDEX).exists() else sorted(folder.glob("*.safetensors.index.json"))
    weight_map = _read_index(indexes[0]) if indexes else None
    files = sorted(set(weight_map.values())) if weight_map else [_only_file(location)]
    if stray := sorted(path.name for path in folder.glob("*.safetensors") if path.name not in files):
        log.warning("Ignoring %s in %s: not part of the checkpoint's index.", ", ".join(stray), folder)

    tensors = {}
    with ThreadPoolExecutor(8 if location.hub_id else 1) as pool:
        for file, header in zip(files, pool.map(location.header, files), strict=True):
            for name, (tensor, start) in header.items():
                if weight_map and weight_map.get(name) != file:
                    listed = f"puts it in {weight_map[name]}" if name in weight_map else "does not list it"
                    raise MoeqError(f"Tensor {name} is in {file}, but {indexes[0]} {listed}. Fetch both again.")
                tensors[name] = Located(tensor.dtype, tensor.shape, file, start)
    for name, file in (weight_map or {}).items():
        if name not in tensors:
            raise MoeqError(f"{indexes[0]} puts tensor {name} in {file}, which does not hold it. Fetch both again.")
    return tensors


def _read_index(path: Path) -> dict[str, str]:
    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map or not all(type(v) is str for v in weight_map.values()):
        raise MoeqError(f"{path} has no weight_map from tensor names to file names. Fetch it again.")
    for file in set(weight_map.values()):
        parts = PurePosixPath(file)
        if parts.is_absolute() or ".." in parts.parts or "\\" in file:
            raise MoeqError(f"{path} points outside its folder, to {file!r}. Use a checkpoint that is whole in itself.")
        if not file.isprintable() or len(file.encode()) > 255:
            raise MoeqError(f"{path} lists {file[:80]!r}, which is not a file name. Fetch it again.")
    return weight_map


def _only_file(location: Location) -> str:
    folder = location.folder
    found = sorted(path.name for path in folder.glob("*.safetensors"))
    if SINGLE_FILE in found or location.hub_id:
        return SINGLE_FILE
    if len(found) == 1 and not re.search(r"-of-0*(?!1\.)[1-9]\d*\.", found[0]):
        return found[0]
    if found:
        raise MoeqError(f"{folder} has shards such as {found[0]}, but no {INDEX}. Fetch the index too.")
    if others := sorted(path.name for path in folder.iterdir() if path.suffix.lower() in WEIGHT_SUFFIXES):
        raise MoeqError(
            f"{folder} has only {others[0]}, and no .safetensors weights. moeq reads neither GGUF nor pickles, "
            "which can run code: fetch the model's safetensors release, or convert it first."
        )
    raise MoeqError(f"{folder} has no .safetensors weights. Give the folder of a whole checkpoint.")


def side_files(folder: Path) -> list[str]:
    """Tokenizers, licences, code and the like: every file that is not weights, an index or a tool's own state."""
    found = []
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".") and name != "__pycache__"]
        for name in files:
            path, stem = Path(parent, name), name.lower().removesuffix(".index.json")
            if path.is_file() and not stem.endswith(WEIGHT_SUFFIXES) and (name == ".gitattributes" or name[0] != "."):
                found.append(path.relative_to(folder).as_posix())
    return sorted(found)
