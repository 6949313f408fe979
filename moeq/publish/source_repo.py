"""What the Hub says of a checkpoint's source: who can see it, and which files it has."""

import hashlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from huggingface_hub import HfApi, RepoFile, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError

from moeq.checkpoint.hub import parse_address, status_of
from moeq.checkpoint.hub_cache import cached_origin
from moeq.checkpoint.location import Location
from moeq.checkpoint.record import Record
from moeq.modeling.text.hub_datasets import dataset_address
from moeq.publish.hub_calls import hub_call, retried
from moeq.publish.repository import repo_files

Access = Literal["public", "gated", "private", "local", "unchecked"]
"""Who can see a source. A `local` one is a folder, and an `unchecked` one was not looked up, for want of a token."""
DATASET_PREFIX = "hf://datasets/"


@dataclass(frozen=True)
class SourceRepo:
    """The Hub repository of the model that a checkpoint was made from. For a local folder, its id is empty."""

    id: str = ""
    revision: str | None = None
    access: Access = "local"
    files: dict[str, RepoFile] = field(default_factory=dict)

    def holds(self, name: str, path: Path) -> bool:
        """Return whether the source has a file of this name with the very bytes of `path`."""
        entry = self.files.get(name)
        if entry is None or entry.size != path.stat().st_size:
            return False
        if entry.lfs:
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest() == entry.lfs.sha256
        git_blob = f"blob {entry.size}\0".encode() + path.read_bytes()
        return hashlib.sha1(git_blob, usedforsecurity=False).hexdigest() == entry.blob_id


def recorded_source(record: Record) -> SourceRepo:
    """Return the source as far as the record tells. A folder in the Hub cache counts as its repository."""
    origin = (record.source, record.revision) if record.revision else cached_origin(record.source)
    if origin is None:
        return SourceRepo()
    repo, revision = origin
    return SourceRepo(repo, revision, access="unchecked")


def fetch_source(record: Record, checkpoint: Location) -> SourceRepo:
    """Return the source with its access and files. A checkpoint that is itself restricted on the Hub restricts it."""
    source = recorded_source(record)
    if not source.id:
        return source
    source = replace(source, access=_access(source.id, "model"))
    with hub_call(f"list {source.id}"):
        try:
            source = replace(source, files=repo_files(source.id, source.revision))
        except HfHubHTTPError as error:
            if not _is_hidden(error):
                raise
    checkpoint_origin = cached_origin(str(checkpoint.folder))
    if checkpoint_origin is not None and source.access == "public":
        return replace(source, access=_access(checkpoint_origin[0], "model"))
    return source


def is_listed_dataset(text: str) -> bool:
    """Return whether a calibration text is all or part of a dataset that anyone can find. It takes a token to ask."""
    if address := dataset_address(text):
        dataset = address.id
    elif text.startswith(DATASET_PREFIX):
        dataset = "/".join(text.removeprefix(DATASET_PREFIX).split("/")[:2]).partition("@")[0]
    else:
        return False
    return bool(get_token()) and _access(dataset, "dataset") != "private"


def is_listed_model(name: str) -> bool:
    """Return whether a name is that of a Hub model that anyone can find. It takes a token to ask."""
    address = None if Path(name).is_absolute() else parse_address(name)
    return bool(address and get_token() and _access(address[0], "model") != "private")


def _access(repo: str, repo_type: str) -> Access:
    """Return who can see a repository. One that this token cannot find counts as private."""
    with hub_call(f"find out who can see {repo}"):
        try:
            info = retried(HfApi().repo_info)(repo, repo_type=repo_type)
        except (HfHubHTTPError, HFValidationError) as error:
            if _is_hidden(error):
                return "private"
            raise
    if info.private:
        return "private"
    return "gated" if info.gated else "public"


def _is_hidden(error: Exception) -> bool:
    return isinstance(error, HFValidationError) or status_of(error) in (401, 403, 404)
