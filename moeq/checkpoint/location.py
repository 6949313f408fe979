"""Where a model is: a folder, or a Hub repository whose weights are fetched only once they are needed."""

import glob
import logging
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from moeq.checkpoint.header import parse_header
from moeq.checkpoint.hub import client_errors, explain, hub_errors, list_files, parse_address
from moeq.checkpoint.hub_cache import cached_listing, cached_origin, cached_snapshot, has_blob
from moeq.checkpoint.shard_file import ShardFile
from moeq.errors import MoeqError, NotFound, RunError

log = logging.getLogger("moeq")

WEIGHT_SUFFIXES = (
    *(".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".distcp", ".gguf", ".onnx", ".onnx_data"),
    *(".h5", ".msgpack", ".nemo", ".pdparams", ".tflite"),
)
"""The endings of weight files, in every framework's format."""
WEIGHT_PATTERNS = [f"*{suffix}" for suffix in WEIGHT_SUFFIXES]


@dataclass(frozen=True)
class Location:
    """A model's folder. For a Hub repository it is a snapshot in the Hub cache, which `fetch` fills."""

    folder: Path
    hub_id: str | None = None
    revision: str | None = None
    """The commit of a Hub repository, or None for a folder."""
    listing: dict[str, int] = field(default_factory=dict, compare=False, repr=False)
    """The size of each file of a Hub repository, downloaded or not. A cache may hold no listing."""
    offline: bool = False
    """Whether the Hub gave no answer, so that there is only what the cache holds."""

    @property
    def model(self) -> str:
        """The Hub id or the path that finds this model again."""
        return self.hub_id or str(self.folder)

    @property
    def name(self) -> str:
        """The model's name without its owner or its parent folders."""
        origin = cached_origin(self.model)
        return Path(origin[0] if origin else self.model).name

    def has(self, file: str) -> bool:
        """Return whether the model has this file, downloaded or not."""
        return file in self.listing or (self.folder / file).is_file()

    def open_shard(self, file: str) -> ShardFile:
        """Read a safetensors file's header, from the Hub if the file is not downloaded yet."""
        path = self.folder / file
        if path.is_file():
            return ShardFile.open(path)
        if self.hub_id is None:
            raise MoeqError(f"Shard {path} is missing. Fetch it again.")
        if self.offline:
            raise MoeqError(f"The cached copy of {self.hub_id} lacks {file}. Run once with access to the Hub.")
        if file not in self.listing:
            raise MoeqError(f"{self.hub_id} lacks {file}. moeq reads only complete safetensors checkpoints.")
        with hub_errors(self.hub_id, file):
            return self._open_on_hub(file)

    def _open_on_hub(self, file: str) -> ShardFile:
        """Read a shard's header from the Hub, unless the cache has the same file from another commit."""
        from huggingface_hub import hf_hub_download

        from moeq.checkpoint.hub_file import HubFile

        hub_file = HubFile(self.model, self.folder.name, file, self.listing[file])
        if has_blob(self.folder, hub_file.etag()):
            return ShardFile.open(Path(hf_hub_download(self.model, file, revision=self.revision)))  # it only links
        header = parse_header(Path(self.model, file), hub_file.size, hub_file.read_start)
        return ShardFile(self.folder / file, header, hub_file=hub_file)

    def missing_bytes(self, files: Iterable[str]) -> int:
        """Return the size of those of a Hub repository's `files` that the cache lacks."""
        return sum(self.listing.get(file, 0) for file in files if not (self.folder / file).is_file())

    def fetch(self, files: Iterable[str]) -> None:
        """Download those of a Hub repository's `files` that the cache lacks."""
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
    """Find a model by its folder or its Hub id. For a Hub id, this downloads every file but the weights."""
    if not str(model).strip():
        raise MoeqError("The model's name is empty. Give a folder, or a Hub id of the form owner/name.")
    path = expanded(model)
    if path.is_dir():
        if revision:
            raise MoeqError(f"{model} is a folder, and --revision applies only to a Hub id. Leave it out.")
        return Location(path.resolve())
    if path.exists():
        raise MoeqError(f"{model} is a file. Give the folder that holds config.json and the .safetensors files.")
    address = parse_address(str(model))
    if address is None:
        raise NotFound(f"{model} is neither a folder nor a Hub id of the form owner/name.")
    from huggingface_hub.utils import disable_progress_bars

    hub_id, revision_in_address = address
    with hub_errors(hub_id), disable_progress_bars():  # these files are small
        return _locate_on_hub(hub_id, revision or revision_in_address)


def _locate_on_hub(hub_id: str, revision: str | None) -> Location:
    """Download a Hub model's small files, and return its location. If the Hub fails, a cached copy stands in."""
    from huggingface_hub import errors, snapshot_download

    try:
        files = list_files(hub_id, revision)
    except errors.RevisionNotFoundError:
        raise
    except client_errors() as error:
        folder = cached_snapshot(hub_id, revision)
        if folder is None:
            raise
        if not isinstance(error, errors.OfflineModeIsEnabled):
            log.warning("Using the cached copy of %s, since the Hub gave none: %s.", hub_id, explain(error))
        return Location(folder, hub_id, folder.name, cached_listing(hub_id, folder.name), offline=True)
    if files:
        require_safetensors(hub_id, files)
    folder = Path(snapshot_download(hub_id, revision=revision, ignore_patterns=WEIGHT_PATTERNS))
    listing = cached_listing(hub_id, folder.name)
    # With no listing, the client lost the Hub and gave what the cache holds.
    return Location(folder, hub_id, folder.name, listing, offline=not listing)


def require_safetensors(model: str, files: Collection[str]) -> None:
    """Refuse a model that has no .safetensors file among `files`."""
    if any(file.endswith(".safetensors") for file in files):
        return
    if others := sorted(file for file in files if file.lower().endswith(WEIGHT_SUFFIXES)):
        raise MoeqError(
            f"{model} has only {others[0]}, and no .safetensors weights. moeq reads neither GGUF nor pickles, "
            "which can run code: fetch the model's safetensors release, or convert it first."
        )
    raise MoeqError(f"{model} has no .safetensors weights. Give a whole checkpoint.")


def expanded(path: str | Path) -> Path:
    """Return a user's path with `~` expanded.

    The path need not exist, but one that cannot, such as a loop of links, is refused.
    """
    try:
        result = Path(path).expanduser()
        resolved = result.resolve()
        with suppress(FileNotFoundError, NotADirectoryError):
            resolved.stat()
    except (RuntimeError, OSError, ValueError) as error:
        cause = str(getattr(error, "strerror", error)).rstrip(".")
        raise MoeqError(f"Cannot use the path {str(path)!r}: {cause}. Mend it, or give another.") from None
    return result
