"""Where a model is: a folder, or a Hub repository whose weights are fetched only once they are needed."""

import glob
import logging
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from moeq.checkpoint.header import parse_header
from moeq.checkpoint.hub import client_errors, explain, hub_errors, list_files, read_range
from moeq.checkpoint.shard_file import ShardFile
from moeq.errors import MoeqError, RunError

log = logging.getLogger("moeq")

CACHED = re.compile(r"(?:.*/)?models--(\w[\w.-]*?)--(\w[\w.-]*)/snapshots/([0-9a-f]{40})/?", re.ASCII | re.DOTALL)
WEIGHT_SUFFIXES = (
    *(".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".distcp", ".gguf", ".onnx", ".onnx_data"),
    *(".h5", ".msgpack", ".nemo", ".pdparams", ".tflite"),
)
WEIGHT_PATTERNS = [f"*{suffix}" for suffix in WEIGHT_SUFFIXES]


@dataclass(frozen=True)
class Location:
    """A model's folder. For a Hub repository it is a snapshot in the Hub cache, which `fetch` fills."""

    folder: Path
    hub_id: str | None = None
    revision: str | None = None
    """The commit, for a Hub repository."""
    listing: dict[str, int] = field(default_factory=dict, compare=False, repr=False)
    """The size of each file of a Hub repository, downloaded or not. A cache may hold no listing."""
    offline: bool = False
    """The Hub gave no answer, so there is only what the cache holds."""

    @property
    def model(self) -> str:
        """The Hub id or the path that finds this model again."""
        return self.hub_id or str(self.folder)

    @property
    def name(self) -> str:
        """The model's name without its owner or its parent folders."""
        hub_id, _ = cached_origin(self.model) or (self.model, None)
        return Path(hub_id).name

    def has(self, file: str) -> bool:
        """Says whether the model has this file, downloaded or not."""
        return file in self.listing or (self.folder / file).is_file()

    def open_shard(self, file: str) -> ShardFile:
        """Reads a safetensors file's header, from the Hub if the file is not downloaded yet."""
        path = self.folder / file
        if path.is_file():
            return ShardFile.open(path)
        if self.hub_id is None:
            raise MoeqError(f"Shard {path} is missing. Fetch it again.")
        if self.offline:
            raise MoeqError(f"The cached copy of {self.hub_id} lacks {file}. Run once with access to the Hub.")
        if file not in self.listing:
            raise MoeqError(f"{self.hub_id} lacks {file}. moeq reads only complete safetensors checkpoints.")
        from huggingface_hub import hf_hub_url

        read = partial(read_range, hf_hub_url(self.hub_id, file, revision=self.revision))
        with hub_errors(self.hub_id, file):
            return ShardFile(path, parse_header(Path(self.hub_id, file), self.listing[file], read))

    def fetch(self, files: Iterable[str]) -> None:
        """Downloads those of a Hub repository's `files` that the cache lacks."""
        missing = [glob.escape(file) for file in files if not (self.folder / file).is_file()]
        if not (self.hub_id and missing):
            return
        from huggingface_hub import snapshot_download

        try:
            snapshot_download(self.hub_id, revision=self.revision, allow_patterns=missing)
        except client_errors() as error:
            raise RunError(
                f"The weights of {self.hub_id} could not be downloaded to {self.folder}: {explain(error)}. "
                "Mend that, then run the same command: the shards that arrived are kept."
            ) from None


def locate(model: str | Path, revision: str | None = None) -> Location:
    """Finds a model by its folder or its Hub id. For a Hub id, this downloads every file but the weights."""
    if not str(model).strip():
        raise MoeqError("The model's name is empty. Give a folder, or a Hub id of the form owner/name.")
    path = expanded(model)
    if path.is_dir():
        if revision:
            raise MoeqError(f"{model} is a folder, and --revision applies only to a Hub id. Leave it out.")
        return Location(path.resolve())
    if path.exists():
        raise MoeqError(f"{model} is a file. Give the folder that holds config.json and the .safetensors files.")
    if (address := parse_address(str(model))) is None:
        raise MoeqError(f"{model} is neither a folder nor a Hub id of the form owner/name.")
    from huggingface_hub.utils import disable_progress_bars

    hub_id, revision_in_address = address
    with hub_errors(hub_id), disable_progress_bars():  # these files are small
        return _locate_on_hub(hub_id, revision or revision_in_address)


def parse_address(text: str) -> tuple[str, str | None] | None:
    """Returns the Hub id and the revision in `owner/name`, an hf:// address or a model's web address."""
    from huggingface_hub import parse_hf_uri

    text = text.strip()
    if "://" not in text and not text.startswith(("/", "huggingface.co/", "hf.co/")):
        text = f"hf://{text}"
    try:
        address = parse_hf_uri(text)
    except ValueError:
        return None
    if address.type != "model" or address.path_in_repo:
        return None
    return address.id, address.revision


def _locate_on_hub(hub_id: str, revision: str | None) -> Location:
    from huggingface_hub import errors, snapshot_download

    try:
        files = list_files(hub_id, revision)
    except errors.RevisionNotFoundError:
        raise
    except client_errors() as error:
        if (folder := _cached_snapshot(hub_id, revision)) is None:
            raise
        if not isinstance(error, errors.OfflineModeIsEnabled):
            log.warning("Using the cached copy of %s, since the Hub gave none: %s.", hub_id, explain(error))
        return Location(folder, hub_id, folder.name, _cached_listing(hub_id, folder.name), offline=True)
    if files:
        require_safetensors(hub_id, files)
    folder = Path(snapshot_download(hub_id, revision=revision, ignore_patterns=WEIGHT_PATTERNS))
    listing = _cached_listing(hub_id, folder.name)
    # With no listing, the client lost the Hub and gave what the cache holds.
    return Location(folder, hub_id, folder.name, listing, offline=not listing)


def _cached_snapshot(hub_id: str, revision: str | None) -> Path | None:
    """Returns the revision's folder in the Hub cache, whole or not. What it must hold depends on the command."""
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(hub_id, revision=revision, allow_patterns="config.json", local_files_only=True))
    except errors.LocalEntryNotFoundError:
        return None


def _cached_listing(hub_id: str, commit: str) -> dict[str, int]:
    from huggingface_hub import errors, get_cached_repo_tree

    try:
        return {file.path: file.size for file in get_cached_repo_tree(hub_id, revision=commit)}
    except errors.CachedRepoTreeNotFoundError:
        return {}


def require_safetensors(model: str, files: Collection[str]) -> None:
    """Refuses a model that has no .safetensors file among `files`."""
    if any(file.endswith(".safetensors") for file in files):
        return
    if others := sorted(file for file in files if file.lower().endswith(WEIGHT_SUFFIXES)):
        raise MoeqError(
            f"{model} has only {others[0]}, and no .safetensors weights. moeq reads neither GGUF nor pickles, "
            "which can run code: fetch the model's safetensors release, or convert it first."
        )
    raise MoeqError(f"{model} has no .safetensors weights. Give a whole checkpoint.")


def cached_origin(path: str) -> tuple[str, str] | None:
    """Returns the Hub id and the commit of a folder in the Hub cache."""
    match = CACHED.fullmatch(path)
    return (f"{match[1]}/{match[2]}", match[3]) if match else None


def expanded(path: str | Path) -> Path:
    """Returns a user's path with `~` expanded. It need not exist, but one that cannot, such as a loop, is refused."""
    try:
        result = Path(path).expanduser()
        resolved = result.resolve()
        with suppress(FileNotFoundError, NotADirectoryError):
            resolved.stat()
    except (RuntimeError, OSError, ValueError) as error:
        cause = str(getattr(error, "strerror", error)).rstrip(".")
        raise MoeqError(f"Cannot use the path {str(path)!r}: {cause}. Mend it, or give another.") from None
    return result
