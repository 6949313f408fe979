"""The checkpoint behind a model that vLLM is loading."""

from functools import cache
from pathlib import Path

from huggingface_hub import snapshot_download
from vllm.config import get_current_vllm_config

from moeq.checkpoint.reader import Checkpoint
from moeq.errors import MoeqError

LOAD_FORMATS = ("auto", "hf", "safetensors", "fastsafetensors")
"""The values of `--load-format` whose stream of tensors `weights.py` can edit."""
MODEL_FILES = ["*.json", "*.safetensors"]


def open_source(model: str, revision: str | None) -> Checkpoint:
    """Open a folder, or the same download of a Hub model that vLLM reads."""
    load_config = get_current_vllm_config().load_config
    if load_config.load_format not in LOAD_FORMATS:
        raise MoeqError(
            f"moeq reads the experts itself, from a folder or the Hub, so --load-format {load_config.load_format} "
            "cannot work. Leave it out, and give a folder or a Hub id."
        )
    return _open(model, revision, load_config.download_dir)


@cache
def _open(model: str, revision: str | None, download_dir: str | None) -> Checkpoint:
    if Path(model).is_dir():
        return Checkpoint.open(model)
    if download_dir is None:
        return Checkpoint.open(model, revision)
    folder = snapshot_download(
        model, revision=revision, cache_dir=download_dir, allow_patterns=MODEL_FILES, ignore_patterns="*/*"
    )
    return Checkpoint.open(folder)
