"""The wrappers that `moeq.hf` installs: they load what moeq wrote, and pass the rest on to transformers."""

import functools
import os
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from transformers import PreTrainedConfig
from transformers.quantizers import AutoQuantizationConfig

from moeq.checkpoint.documents import read_json
from moeq.checkpoint.hub import hub_errors
from moeq.checkpoint.reader import CONFIG, Checkpoint
from moeq.checkpoint.record import RECORD
from moeq.errors import MoeqError
from moeq.integrations.transformers_loader import QUANT_METHOD, load_pretrained
from moeq.json_types import Json
from moeq.modeling.adapter import cached_file, stock_auto_config, stock_from_pretrained, stock_parse_quantization

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "token")
"""The options of `from_pretrained` that say how files are fetched."""
LOADER_OPTIONS = ("dtype", "torch_dtype", "trust_remote_code", "attn_implementation")
"""The options of `from_pretrained` that the model's loader needs, even if the config takes them too."""


class _OwnQuantization(dict[str, Any]):
    """The `quantization_config` of a checkpoint that moeq wrote, unchanged but marked as such.

    Programs such as lm-evaluation-harness have transformers parse it, and then hand it to `from_pretrained`.
    transformers knows only some of the methods, and needs other packages for some of those.
    """


@functools.wraps(stock_auto_config)
def auto_config(cls: Any, pretrained_model_name_or_path: Any, **options: Any) -> Any:
    """Read a config as `AutoConfig` does, and mark its `quantization_config` if moeq wrote it."""
    found = stock_auto_config(cls, pretrained_model_name_or_path, **options)
    config = found[0] if isinstance(found, tuple) else found
    quantization = getattr(config, "quantization_config", None)
    if isinstance(quantization, dict) and _config_if_ours(os.fspath(pretrained_model_name_or_path), options):
        config.quantization_config = _OwnQuantization(quantization)
    return found


@functools.wraps(stock_parse_quantization)
def parse_quantization(cls: Any, quantization_config_dict: Json) -> Any:
    """Parse a `quantization_config` as transformers does, but leave a marked one as it is."""
    if isinstance(quantization_config_dict, _OwnQuantization):
        return quantization_config_dict
    return stock_parse_quantization(cls, quantization_config_dict)


@functools.wraps(stock_from_pretrained)
def from_pretrained(cls: Any, pretrained_model_name_or_path: Any, *args: Any, **options: Any) -> Any:
    """Load a model as transformers does, but with packed experts if moeq quantized it or laid it out."""
    name = pretrained_model_name_or_path
    checkpoint = None if name is None else _open_if_ours(os.fspath(name), options)
    if checkpoint is None:
        return stock_from_pretrained(cls, name, *args, **options)
    asked, config = options.pop("quantization_config", None), options.pop("config", None)
    if not isinstance(config, PreTrainedConfig):
        config, options = _read_config(cls, config or checkpoint.folder, options)
    # A config class may add keys to what config.json has.
    own = checkpoint.config.get("quantization_config"), getattr(config, "quantization_config", None)
    if asked is not None and not any(_says_the_same(asked, one) for one in own if isinstance(one, dict)):
        raise MoeqError(f"{name} is already quantized, and not as this quantization_config says. Leave it out.")
    loaded = load_pretrained(cls, checkpoint, config, *args, **options)
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    model.name_or_path = model.config.name_or_path = os.fspath(name)
    return loaded


def _says_the_same(asked: Any, declared: Json) -> bool:
    """Return whether a caller's quantization config is the checkpoint's own, as it stands or as parsed."""
    if isinstance(asked, dict):
        return asked == declared
    if asked.quant_method != declared.get("quant_method"):
        return False
    return asked.to_dict() == stock_parse_quantization(AutoQuantizationConfig, declared).to_dict()


def _read_config(cls: Any, path: str | Path, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return the config at `path` with `options` applied to it, and the options that are left for the loader."""
    overrides = {key: value for key, value in options.items() if key not in (*HUB_OPTIONS, "subfolder", "dtype")}
    config, unused = cls.config_class.from_pretrained(path, return_unused_kwargs=True, **overrides)
    return config, {key: value for key, value in options.items() if key in unused or key in LOADER_OPTIONS}


def _hub_options(options: dict[str, Any]) -> dict[str, Any]:
    return {key: options[key] for key in HUB_OPTIONS if key in options}


def _config_if_ours(model: str, options: dict[str, Any]) -> Path | None:
    """Return the path of the model's config.json if moeq wrote it, or else None. It fetches no weights."""
    find = functools.partial(cached_file, model, subfolder=options.get("subfolder") or "", **_hub_options(options))
    try:
        config = Path(find(CONFIG) or CONFIG)
        quantization = read_json(config).get("quantization_config")
        native = isinstance(quantization, dict) and quantization.get("quant_method") == QUANT_METHOD
        return config if native or find(RECORD) else None
    except (OSError, ValueError, MoeqError):  # no record; or a fault that the stock loader will name
        return None


def _open_if_ours(model: str, options: dict[str, Any]) -> Checkpoint | None:
    """Return the checkpoint if moeq wrote it, or else None.

    Plain 16-bit weights give None too, since transformers loads them rightly and can train them.
    """
    config = _config_if_ours(model, options)
    if config is None:
        return None
    if not Path(model).is_dir():
        subfolder = Path(options.get("subfolder") or "")
        hub = _hub_options(options)
        hub["revision"] = config.parents[len(subfolder.parts)].name  # the commit
        wanted = [(subfolder / pattern).as_posix() for pattern in ("*.json", "*.safetensors")]
        with hub_errors(model):
            snapshot_download(model, allow_patterns=wanted, **hub)
    checkpoint = Checkpoint.open(config.parent)
    if checkpoint.config.get("quantization_config") or any(layer.scheme.quantized for layer in checkpoint.layers):
        return checkpoint
    return None
