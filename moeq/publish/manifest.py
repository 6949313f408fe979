"""The content of an upload, gathered from a checkpoint that is only read."""

import hashlib
import logging
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from moeq.checkpoint.accuracy import Accuracy
from moeq.checkpoint.documents import json_bytes, parse_object, read_json
from moeq.checkpoint.index import INDEX
from moeq.checkpoint.inference_files import inference_files
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.record import ACCURACY, RECIPE, RECORD, Record
from moeq.checkpoint.shard_file import ShardFile
from moeq.errors import MoeqError
from moeq.modeling.text.sources import DEFAULT_TEXT
from moeq.pipeline.output_folder import content_crc32
from moeq.pipeline.recipe import recipe_yaml, saved_recipe
from moeq.publish.card import LOCAL_TEXT, model_card
from moeq.publish.card_metadata import inherited_metadata
from moeq.publish.model_files import is_config
from moeq.publish.own_card import OwnCard
from moeq.publish.public_config import public_config
from moeq.publish.refs import Address
from moeq.publish.selection import CARD, select_files
from moeq.publish.source_repo import SourceRepo, is_listed_dataset, is_listed_model

log = logging.getLogger("moeq")

Content = Path | bytes
"""A file to send: its path on disk, or its bytes if the upload made or edited it."""
ACCESS_TOKEN = re.compile(
    rb"(?:hf_|hf_oauth_|api_org_|gh[pousr]_)[A-Za-z0-9]{30}|github_pat_\w{30}|sk-(?:proj-|ant-|[A-Za-z0-9]{16})[\w-]{30}"
    rb"|\bAKIA[A-Z2-7]{16}\b|-----BEGIN [A-Z ]*PRIVATE KEY-----"
)
"""Matches the start of a token of the Hub, GitHub, OpenAI, Anthropic or AWS, or of a private key."""
LARGEST_SEARCHED = 100_000_000
"""The size in bytes above which a file is not searched for tokens and local paths."""


@dataclass(frozen=True)
class UploadManifest:
    """Every file of an upload, by its path in the repository."""

    shards: dict[str, Path]
    files: dict[str, Content]
    """Every file but the shards and moeq.json, which `record_bytes` makes."""
    sha256: dict[str, str]
    """The SHA-256 of each of `files`. Those of the shards are found as they are sent."""
    record: Record
    card: str
    held_back: list[str]
    """The files of the folder that are not sent."""

    @property
    def paths(self) -> dict[str, Path]:
        """The files that are sent straight from the disk."""
        return self.shards | {name: content for name, content in self.files.items() if isinstance(content, Path)}

    def record_bytes(self, shard_sha256: Mapping[str, str]) -> bytes:
        """Return the moeq.json to send. Its hashes let a later upload tell moeq's files from anyone else's."""
        digests = dict(sorted({**self.sha256, **shard_sha256}.items()))
        return json_bytes(parse_object(self.record.to_bytes(), RECORD) | {"sha256": digests})

    def sizes(self) -> dict[str, int]:
        """Return the size of every file, in the order of their names."""
        record = self.record_bytes(dict.fromkeys(self.shards, hashlib.sha256().hexdigest()))
        contents = {**self.shards, **self.files, RECORD: record}
        return {name: _size(contents[name]) for name in sorted(contents)}


def build_manifest(
    checkpoint: Checkpoint,
    record: Record,
    accuracy: Accuracy,
    source: SourceRepo,
    address: Address,
    include: Sequence[str],
    own_card: OwnCard | None,
) -> UploadManifest:
    """Return every file of an upload. `source` holds only what its readers may learn of the source."""
    folder = checkpoint.folder
    files, held_back = _side_files(folder, record, source, include)
    inherited = inherited_metadata(folder, files)
    if own_card and (secret := _secret_in(own_card.path, _local_paths(folder, record))):
        raise MoeqError(f"{own_card.path} holds {secret}, and moeq publishes none. Take it out of that file.")
    if "license" not in inherited and not (own_card and "license" in own_card.metadata):
        log.warning("The model card will name no licence: there is no `license` at the top of %s.", folder / CARD)

    if accuracy.measurement or accuracy.failures:
        checksums = {name: content_crc32(files[name]) for name in inference_files(folder) if name in files}
        files[ACCURACY] = replace(accuracy, files=checksums).to_bytes()
    public = _public_record(record, source, files)
    card = model_card(address, public, checkpoint, inherited, accuracy, own_card)
    files |= {RECIPE: recipe_yaml(public.recipe), CARD: card.encode()}
    return UploadManifest(
        shards={name: folder / name for name in checkpoint.shards},
        files=files,
        sha256={name: _sha256(content) for name, content in files.items()},
        record=replace(public, files={name: content_crc32(files[name]) for name in sorted(files) if name != ACCURACY}),
        card=card,
        held_back=held_back,
    )


def _side_files(
    folder: Path, record: Record, source: SourceRepo, include: Sequence[str]
) -> tuple[dict[str, Content], list[str]]:
    """Return the folder's files as they are sent, and the names of those that are held back."""
    selection = select_files(folder, record, source, include)
    local_paths = _local_paths(folder, record)
    files: dict[str, Content] = {}
    held_back = list(selection.held_back)
    for name in (*selection.needed, *selection.included, *selection.optional):
        path = folder / name
        if not name.isprintable():
            raise MoeqError(f"{name!r} is no name for a file on the Hub. Rename it.")
        content = _needed_content(name, path, source, local_paths) if name in selection.needed else path
        secret = _secret_in(content, local_paths)
        if not secret or (source.access == "public" and source.holds(name, path)):
            files[name] = content
        elif name in selection.optional:
            log.warning("Holding back %s: it holds %s.", name, secret)
            held_back.append(name)
        else:
            raise MoeqError(f"{path} holds {secret}, and moeq publishes none. Take it out of that file.")
    return files, sorted(held_back)


def _needed_content(name: str, path: Path, source: SourceRepo, local_paths: Collection[str]) -> Content:
    """Return what is sent for a file that loaders read. A config goes without its local paths."""
    _check_loadable(path)
    if is_config(name):
        return public_config(path, source.id, local_paths)
    if name == INDEX:
        return path.read_bytes()
    return path


def _check_loadable(path: Path) -> None:
    """Refuse a needed file that is gone, emptied or cannot be parsed."""
    if not path.is_file():
        raise MoeqError(f"The model needs {path}, which is not a regular file. Copy it from the source again.")
    if path.suffix == ".safetensors":
        ShardFile.open(path)
    if _is_emptied(path):
        raise MoeqError(f"The model needs {path}, which has been emptied. Copy it from the source again.")


def _is_emptied(path: Path) -> bool:
    if path.stat().st_size == 0:
        return not path.name.endswith((".py", "merges.txt", "requirements.txt"))
    if path.suffix != ".json":
        return False
    document = read_json(path)
    if path.name == "tokenizer.json":
        return not document.get("model")
    return path.name == "vocab.json" and not document


def _local_paths(folder: Path, record: Record) -> list[str]:
    """Return the paths that the run is known to have used. One as short as /root is also a tokenizer's word."""
    recipe = saved_recipe(record.recipe)
    paths = (folder, Path.home(), *(Path(str(name)) for name in (record.source, recipe.baseline, *recipe.calibration)))
    return [str(path) for path in paths if path.is_absolute() and len(path.parts) > 2]


def _secret_in(content: Content, local_paths: Collection[str]) -> str | None:
    """Return a phrase such as "an access token" if a file holds a token or a local path, or else None.

    This search only backs up the list of known files, and edits nothing.
    """
    if isinstance(content, Path) and (content.suffix == ".safetensors" or _size(content) > LARGEST_SEARCHED):
        return None
    data = content if isinstance(content, bytes) else content.read_bytes()
    if ACCESS_TOKEN.search(data):
        return "an access token"
    for path in local_paths:
        if os.fsencode(path) in data:
            return f"the local path {path}"
    return None


def _public_record(record: Record, source: SourceRepo, sent: Collection[str]) -> Record:
    """Return the record to publish, field by field, so that a field added later stays private until it is named."""
    recipe = dict(record.recipe)
    saved = saved_recipe(recipe)
    if texts := [_public_text(str(text), sent) for text in saved.calibration]:
        recipe["calibration"] = texts[0] if len(texts) == 1 else texts
    if saved.baseline and not is_listed_model(saved.baseline):
        del recipe["baseline"]
    return Record(
        source=source.id,
        revision=source.revision,
        scheme=record.scheme,
        method=record.method,
        calibration_sha256=record.calibration_sha256,
        recipe=recipe,
        shards=record.shards,
        moeq_version=record.moeq_version,
        expert_counts=record.expert_counts,
        smoothing=record.smoothing,
    )


def _public_text(text: str, sent: Collection[str]) -> str:
    """Return the name by which readers find a calibration text, or `LOCAL_TEXT` if they cannot."""
    if text == DEFAULT_TEXT:
        return text
    if copies := [name for name in sent if f"/{text}".endswith(f"/{name}")]:
        return max(copies, key=len)
    return text if is_listed_dataset(text) else LOCAL_TEXT


def _size(content: Content) -> int:
    return len(content) if isinstance(content, bytes) else content.stat().st_size


def _sha256(content: Content) -> str:
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()
    with content.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
