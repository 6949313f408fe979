"""The rows of a dataset on the Hub, which the `datasets` library streams."""

import atexit
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from urllib.parse import unquote

from moeq.checkpoint.hub import FIRST_CONTACT_SECONDS, SILENCE_SECONDS, explain, time_limit
from moeq.checkpoint.location import expanded
from moeq.errors import MoeqError
from moeq.json_types import Json
from moeq.modeling.text.tables import json_row

USUAL_SPLITS = ("train", "validation", "test")
_ADDRESS = re.compile(
    r"(?P<prefix>hf://?datasets/)?(?P<id>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[^:/]+))?"
    r"(:(?P<config>[^:]*))?(:(?P<split>[^:]+))?",
    re.ASCII,
)


@dataclass(frozen=True)
class DatasetAddress:
    """A split of a dataset, which users spell `OWNER/NAME[@REVISION][:CONFIG][:SPLIT]`."""

    id: str
    revision: str | None
    config: str | None
    split: str | None


def dataset_address(name: str) -> DatasetAddress | None:
    """Return the dataset that a text's name gives, or None for a file's name.

    Without `hf://datasets/`, a name is a file's if it ends in a suffix or starts with a folder that exists.
    """
    if not (match := _ADDRESS.fullmatch(name)):
        return None
    if not match["prefix"] and (re.search(r"\.[A-Za-z]+$", name) or expanded(Path(name).parts[0]).is_dir()):
        return None
    config, split = match["config"] or None, match["split"]
    if split is None and config in USUAL_SPLITS:
        config, split = None, config
    return DatasetAddress(match["id"], match["revision"] and unquote(match["revision"]), config, split)


def dataset_rows(address: DatasetAddress, name: str) -> Iterator[Json]:
    """Yield the rows of a split, in order, fetching them as they are asked for. No script of the dataset's is run."""
    import datasets
    from huggingface_hub import HfApi

    _pause_at_exit()
    try:
        with time_limit(SILENCE_SECONDS):
            commit = HfApi().dataset_info(address.id, revision=address.revision, timeout=FIRST_CONTACT_SECONDS).sha
            splits = datasets.load_dataset(
                f"hf://datasets/{address.id}", address.config, revision=commit, streaming=True
            )
        yield from map(json_row, splits[_split_name(address, list(map(str, splits)), name)].decode(False))
    except MoeqError:
        raise
    except Exception as error:  # datasets raises errors of every kind
        raise MoeqError(
            f"There is no file {name}, and it cannot be read as a dataset on the Hub ({explain(error)}). "
            "Give OWNER/NAME:CONFIG:SPLIT; for a gated or private dataset, run `hf auth login`."
        ) from error


@cache
def _pause_at_exit() -> None:
    """Let Arrow's threads end before Python does. One that asks for the GIL later aborts (apache/arrow#45214)."""
    atexit.register(time.sleep, 1)


def _split_name(address: DatasetAddress, splits: list[str], name: str) -> str:
    """Return the split that an address names, or else the only one, or else `train`."""
    split = address.split or (splits[0] if len(splits) == 1 else "train")
    if split not in splits:
        raise MoeqError(
            f"{name} has no split {split!r}. Name one of {', '.join(splits)}, "
            f"as in {address.id}:{address.config or ''}:{splits[0]}."
        )
    return split
