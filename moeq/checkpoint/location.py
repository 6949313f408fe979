"""Where a model is: a folder, or a Hub repository whose weights are fetched only once they are needed."""

import glob
import json
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from moeq.checkpoint.header import parse_header, read_header
from moeq.checkpoint.hub import FIRST_CONTACT_SECONDS, TIMEOUT_SECONDS, explain, is_transient, retrying, status_of
from moeq.errors import MoeqError, RunError
from moeq.formats.dtypes import TensorType

log = logging.getLogger("moeq")

HUB_ID = re.compile(r"(?:hf://|(?:https://)?(?:huggingface|hf)\.co/)?(\w[\w.-]*/\w[\w.-]*)(?:/tree/main)?/?", re.ASCII)
CACHED = re.compile(r"(?:.*/)?models--(\w[\w.-]*?)--(\w[\w.-]*)/snapshots/([0-9a-f]{40})/?", re.ASCII | re.DOTALL)
WEIGHT_SUFFIXES = (
    *(".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".distcp", ".gguf", ".onnx", ".onnx_data"),
    *(".h5", ".msgpack", ".nemo", ".pdparams", ".tflite"),
)


@dataclass(frozen=True)
class Location:
    folder: Path
    hub_id: str | None = None
    revision: str | None = None
    """The commit, for a Hub repository."""
    listing: dict[str, int] = field(default_factory=dict, compare=False, repr=False)
    """The size of each file of a Hub repository, downloaded or not."""

    @property
    def model(self) -> str:
        """What finds this model again."""
        return self.hub_id or str(self.folder)

    @property
    def name(self) -> str:
        hub_id, _ = cached_origin(self.model) or (self.model, None)
        return Path(hub_id).name

    def header(self, file: str) -> dict[str, tuple[TensorType, int]]:
        path = self.folder / file
        if path.is_file():
            return read_header(path)
        if self.hub_id is None:
            raise MoeqError(f"Shard {path} is missing. Fetch it again.")
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        url = hf_hub_url(self.hub_id, file, revision=self.revision)
        with hub_errors(self.hub_id, file):
            size = retrying(partial(get_hf_file_metadata, url, timeout=TIMEOUT_SECONDS), reached=False).size or 0
            return parse_header(Path(self.hub_id, file), size, lambda *span: retrying(partial(_read, url, *span)))

    def fetch(self, files: Iterable[str]) -> None:
        missing = [glob.escape(file) for file in files if not (self.folder / file).is_file()]
        if not (self.hub_id and missing):
            return
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import httpx

        with hub_errors(self.hub_id):
            try:
                retrying(partial(snapshot_download, self.hub_id, revision=self.revision, allow_patterns=missing))
            except (OSError, RuntimeError, httpx.HTTPError) as error:
                if status_of(error) and not is_transient(error):
                    raise
                raise RunError(
                    f"The weights of {self.hub_id} could not be downloaded to {self.folder}: {explain(error)}. "
                    "Mend that, then run the same command: the shards that arrived are kept."
                ) from None


def _read(url: str, offset: int, length: int) -> bytes:
    from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

    if not length:  # which no range can say
        return b""
    headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + length - 1}", "Accept-Encoding": "identity"}
    with get_session().stream("GET", url, headers=headers, timeout=TIMEOUT_SECONDS) as response:
        hf_raise_for_status(response)
        skip = 0 if response.status_code == 206 else offset  # a mirror may ignore the range
        data = bytearray()
        for chunk in response.iter_bytes():
            data += chunk
            if len(data) >= skip + length and response.status_code != 206:
                break
    return bytes(data[skip : skip + length])


def locate(model: str | Path, revision: str | None = None) -> Location:
    """For a Hub id, this downloads every file but the weights."""
    if not str(model).strip():
        raise MoeqError("The model's name is empty. Give a folder, or a Hub id of the form owner/name.")
    path = expanded(model)
    if path.is_dir():
        if revision:
            raise MoeqError(f"{model} is a folder, and --revision applies only to a Hub id. Leave it out.")
        return Location(path.resolve())
    if path.exists():
        raise MoeqError(f"{model} is a file. Give the folder that holds config.json and the .safetensors files.")
    if not (match := HUB_ID.fullmatch(str(model).strip())):
        raise MoeqError(f"{model} is neither a folder nor a Hub id of the form owner/name.")
    from huggingface_hub.utils import disable_progress_bars

    with hub_errors(match[1]), disable_progress_bars():  # these files are small
        folder = _snapshot(match[1], revision or None)
    return Location(folder, match[1], folder.name, _listing(match[1], folder.name))


def _listing(hub_id: str, commit: str) -> dict[str, int]:
    from huggingface_hub import errors, get_cached_repo_tree

    try:
        return {file.path: file.size for file in get_cached_repo_tree(hub_id, revision=commit)}
    except errors.CachedRepoTreeNotFoundError:
        return {}


def _snapshot(hub_id: str, revision: str | None) -> Path:
    """The Hub is asked once with a time limit, which the client's own first request lacks."""
    from huggingface_hub import errors, model_info, snapshot_download
    from huggingface_hub.utils import httpx

    weights = [f"*{suffix}" for suffix in WEIGHT_SUFFIXES]
    download = partial(snapshot_download, hub_id, revision=revision, ignore_patterns=weights)
    try:
        info = retrying(partial(model_info, hub_id, revision=revision, timeout=FIRST_CONTACT_SECONDS), reached=False)
    except errors.RevisionNotFoundError:
        raise
    except (OSError, httpx.HTTPError) as error:
        with suppress(OSError):
            folder = Path(download(local_files_only=True))
            if not isinstance(error, errors.OfflineModeIsEnabled):
                log.warning("Using the cached copy of %s, since the Hub gave none: %s.", hub_id, explain(error))
            return folder
        raise
    files = sorted(sibling.rfilename for sibling in info.siblings or ())
    if files and not any(file.endswith(".safetensors") for file in files):
        others = [f", only {file}" for file in files if file.lower().endswith(WEIGHT_SUFFIXES)]
        raise MoeqError(
            f"{hub_id} has no .safetensors weights{''.join(others[:1])}. moeq reads neither GGUF nor pickles, "
            "which can run code: give the model's safetensors release."
        )
    return Path(retrying(download))


def cached_origin(path: str) -> tuple[str, str] | None:
    """The Hub id and commit of a folder in the Hub cache."""
    match = CACHED.fullmatch(path)
    return (f"{match[1]}/{match[2]}", match[3]) if match else None


def expanded(path: str | Path) -> Path:
    """A path as the user typed it, `~` included."""
    try:
        result = Path(path).expanduser()
        result.exists()  # raises for a name that the file system cannot hold
    except (RuntimeError, OSError, ValueError) as error:
        raise MoeqError(f"Cannot use the path {str(path)!r}: {getattr(error, 'strerror', error)}.") from None
    return result


@contextmanager
def hub_errors(hub_id: str, file: str | None = None) -> Iterator[None]:
    from huggingface_hub import errors
    from huggingface_hub.utils import httpx

    try:
        yield
    except errors.GatedRepoError:
        raise MoeqError(f"{hub_id} is gated. Accept its terms on its Hub page, then run `hf auth login`.") from None
    except errors.RevisionNotFoundError:
        raise MoeqError(f"{hub_id} has no such revision. Give a branch, tag or commit that it has.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise MoeqError(
            f"{hub_id} is not a folder, and the Hub has no such model. Check the spelling; "
            "for a private model, run `hf auth login`."
        ) from None
    except errors.RemoteEntryNotFoundError:
        raise MoeqError(
            f"{hub_id} lacks {file or 'a file that it lists'}. moeq reads only complete safetensors checkpoints."
        ) from None
    except (OSError, httpx.HTTPError, httpx.InvalidURL, json.JSONDecodeError) as error:
        what = f"{file} of {hub_id}" if file else f"{hub_id} is not a folder, and it"
        raise MoeqError(
            f"{what} could not be fetched from the Hub: {explain(error)}. "
            "Check the id, your access and the network, or download it and give the folder."
        ) from None
