"""The `from_pretrained` that `moeq.hf` installs: it loads what moeq wrote, and passes the rest on to transformers."""

import functools
import os
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from transformers import PreTrainedConfig

from moeq.checkpoint.documents import read_json
from moeq.checkpoint.hub import hub_errors
from moeq.checkpoint.reader import CONFIG, Checkpoint
from moeq.checkpoint.record import RECORD
from moeq.errors import MoeqError
from moeq.integrations.transformers_loader import QUANT_METHOD, load_pretrained
from moeq.modeling.adapter import cached_file, stock_from_pretrained

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "token")
"""The options of `from_pretrained` that say how files are fetched."""
LOADER_OPTIONS = ("dtype", "torch_dtype", "trust_remote_code", "attn_implementation")
"""The options of `from_pretrained` that the model's loader needs, even if the config takes them too."""


@functools.wraps(stock_from_pretrained)
def from_pretrained(cls: Any, pretrained_model_name_or_path: Any, *args: Any, **options: Any) -> Any:
    """Load a model as transformers does, but with packed experts if moeq quantized it or laid it out."""
    name = pretrained_model_name_or_path
    checkpoint = None if name is None else _open_if_ours(os.fspath(name), options)
    if checkpoint is None:
        return stock_from_pretrained(cls, name, *args, **options)
    if options.pop("quantization_config", None) is not None:
        raise MoeqError(f"{name} is already quantized. Leave out quantization_config.")
    config = options.pop("config", None)
    if not isinstance(config, PreTrainedConfig):
        config, options = _read_config(cls, config or checkpoint.folder, options)
    loaded = load_pretrained(cls, checkpoint, config, *args, **options)
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    model.name_or_path = model.config.name_or_path = os.fspath(name)
    return loaded


def _read_config(cls: Any, path: str | Path, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return the config at `path` with `options` applied to it, and the options that are left for the loader."""
    overrides = {key: value for key, value in options.items() if key not in (*HUB_OPTIONS, "subfolder", "dtype")}
    config, unused = cls.config_class.from_pretrained(path, return_unused_kwargs=True, **overrides)
    return config, {key: value for key, value in options.items() if key in unused or key in LOADER_OPTIONS}


def _open_if_ours(model: str, options: dict[str, Any]) -> Checkpoint | None:
    """Return the checkpoint if moeq wrote it, or else None.

    Plain 16-bit weights give None too, since transformers loads them rightly and can train them.
    """
    hub = {key: options[key] for key in HUB_OPTIONS if key in options}
    subfolder = options.get("subfolder") or ""
    try:
        config = Path(cached_file(model, CONFIG, subfolder=subfolder, **hub) or CONFIG)
        quantization = read_json(config).get("quantization_config")
        native = isinstance(quantization, dict) and quantization.get("quant_method") == QUANT_METHOD
        if not native and not cached_file(model, RECORD, subfolder=subfolder, **hub):
            return None
    except (OSError, ValueError, MoeqError):  # no record; or a fault that the stock loader will name
        return None
    if not Path(model).is_dir():
        hub["revision"] = config.parents[len(Path(subfolder).parts)].name  # the commit
        wanted = [Path(subfolder, pattern).as_posix() for pattern in ("*.json", "*.safetensors")]
        with hub_errors(model):
            snapshot_download(model, allow_patterns=wanted, **hub)
    checkpoint = Checkpoint.open(config.parent)
    if quantization or any(layer.scheme.quantized for layer in checkpoint.layers):
        return checkpoint
    return None
