"""Where a model is: a folder, or a Hub repository whose weights are fetched only once they are needed."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from moeq.checkpoint.header import parse_header, read_header
from moeq.errors import MoeqError
from moeq.formats.dtypes import TensorType

HUB_ID = re.compile(r"(?:hf://|https://huggingface\.co/)?(\w[\w.-]*/\w[\w.-]*)/?", re.ASCII)
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".onnx_data", ".h5", ".msgpack")
TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class Location:
    folder: Path
    hub_id: str | None = None
    revision: str | None = None
    """The commit, for a Hub repository."""

    @property
    def model(self) -> str:
        """What finds this model again."""
        return self.hub_id or str(self.folder)

    @property
    def name(self) -> str:
        return Path(self.model).name

    def header(self, file: str) -> dict[str, tuple[TensorType, int]]:
        path = self.folder / file
        if path.is_file():
            return read_header(path)
        if self.hub_id is None:
            raise MoeqError(f"Shard {path} is missing. Fetch it again.")
        from huggingface_hub import get_hf_file_metadata, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

        url = hf_hub_url(self.hub_id, file, revision=self.revision)

        def read(offset: int, length: int) -> bytes:
            headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + length - 1}"}
            with get_session().stream("GET", url, headers=headers, timeout=TIMEOUT_SECONDS) as response:
                hf_raise_for_status(response)
                skip = 0 if response.status_code == 206 else offset  # a mirror may ignore the range
                data = bytearray()
                for chunk in response.iter_bytes():
                    data += chunk
                    if len(data) >= skip + length:
                        break
            return bytes(data[skip : skip + length])

        with hub_errors(self.hub_id, file):
            return parse_header(Path(self.hub_id, file), get_hf_file_metadata(url).size or 0, read)

    def fetch(self, files: Iterable[str]) -> None:
        missing = [file for file in files if not (self.folder / file).is_file()]
        if self.hub_id and missing:
            from huggingface_hub import snapshot_download

            with hub_errors(self.hub_id):
                snapshot_download(self.hub_id, revision=self.revision, allow_patterns=missing)


def locate(model: str | Path, revision: str | None = None) -> Location:
    """For a Hub id, this downloads every file but the weights."""
    path = expanded(model)
    if path.is_dir():
        if revision:
            raise MoeqError(f"{model} is a folder, and --revision applies only to a Hub id. Leave it out.")
        return Location(path.resolve())
    if path.exists():
        raise MoeqError(f"{model} is a file. Give the folder that holds config.json and the .safetensors files.")
    if not (match := HUB_ID.fullmatch(str(model).strip())):
        raise MoeqError(f"{model} is neither a folder nor a Hub id of the form owner/name.")
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    were_disabled = are_progress_bars_disabled()
    try:
        if not were_disabled:  # these files are small
            disable_progress_bars()
        with hub_errors(match[1]):
            weights = [f"*{suffix}" for suffix in WEIGHT_SUFFIXES]
            folder = Path(snapshot_download(match[1], revision=revision, ignore_patterns=weights))
    finally:
        if not were_disabled:
            enable_progress_bars()
    return Location(folder, match[1], folder.name)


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
        raise MoeqError(f"{hub_id} has no file {file}. moeq reads only complete safetensors checkpoints.") from None
    except (OSError, httpx.HTTPError) as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise MoeqError(
            f"{hub_id} is not a folder, and it could not be fetched from the Hub: {cause} "
            "Check the id, your access and the network, or download it and give the folder."
        ) from None
