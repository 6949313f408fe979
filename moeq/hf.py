"""Import this, and transformers' `from_pretrained` loads every checkpoint that moeq writes.

Registering a quantization method is not enough: most outputs name a standard one, for the engines' sake, and
transformers would misread some of those, so their config makes it raise. Hence `from_pretrained` is wrapped, and
passes on whatever moeq did not write.
"""

import functools
import os
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from transformers import PreTrainedConfig, PreTrainedModel

from moeq.checkpoint.documents import read_json
from moeq.checkpoint.hub import hub_errors
from moeq.checkpoint.reader import CONFIG, Checkpoint
from moeq.checkpoint.record import RECORD
from moeq.errors import MoeqError
from moeq.integrations.transformers_loader import METHOD, load_pretrained
from moeq.modeling.adapter import cached_file, stock_from_pretrained

__all__: list[str] = []

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "token")


@functools.wraps(stock_from_pretrained)
def _from_pretrained(cls: Any, pretrained_model_name_or_path: Any, *args: Any, **options: Any) -> Any:
    model = pretrained_model_name_or_path
    checkpoint = None if model is None else _open_if_ours(os.fspath(model), options)
    if checkpoint is None:
        return stock_from_pretrained(cls, model, *args, **options)
    if options.pop("quantization_config", None) is not None:
        raise MoeqError(f"{model} is already quantized. Leave out quantization_config.")
    config = options.pop("config", None)
    if not isinstance(config, PreTrainedConfig):
        overrides = {key: value for key, value in options.items() if key not in (*_HUB_OPTIONS, "subfolder", "dtype")}
        config, unused = cls.config_class.from_pretrained(
            config or checkpoint.folder, return_unused_kwargs=True, **overrides
        )
        own = ("dtype", "torch_dtype", "trust_remote_code", "attn_implementation")
        options = {key: value for key, value in options.items() if key in unused or key in own}
    loaded = load_pretrained(cls, checkpoint, config, *args, **options)
    result = loaded[0] if isinstance(loaded, tuple) else loaded
    result.name_or_path = result.config.name_or_path = os.fspath(model)
    return loaded


def _open_if_ours(model: str, options: dict[str, Any]) -> Checkpoint | None:
    """Returns the checkpoint if moeq wrote it, or else None.

    Plain 16-bit weights give None too, since transformers loads them rightly and can train them.
    """
    hub, subfolder = {key: options[key] for key in _HUB_OPTIONS if key in options}, options.get("subfolder") or ""
    try:
        config = Path(cached_file(model, CONFIG, subfolder=subfolder, **hub) or CONFIG)
        quantization = read_json(config).get("quantization_config")
        native = isinstance(quantization, dict) and quantization.get("quant_method") == METHOD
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
    return checkpoint if quantization or any(layer.scheme.quantized for layer in checkpoint.layers) else None


PreTrainedModel.from_pretrained = classmethod(_from_pretrained)
