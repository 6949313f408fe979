"""A checkpoint's transformers config, and the model class that takes it."""

import copy
from typing import Any

import transformers

from moeq.checkpoint.reader import Checkpoint
from moeq.json_types import Json
from moeq.modeling import adapter
from moeq.modeling.failures import UnsupportedModel, unsupported_on_failure

RUNS_AS = {"kimi_k2": "deepseek_v3"}
"""Model types that transformers knows by another name."""
QUANTIZATION_KEYS = ("quantization_config", "compression_config")
LOADING_KEYS = ("auto_map", "transformers_weights")
"""Keys that point to code or to weights. So does any `*_implementation`, which can name a kernel on the Hub."""
OUTPUT_KEYS = ("output_router_logits", "output_hidden_states", "output_attentions", "return_dict", "torchscript")
"""Keys that trainers leave behind. They change what a forward returns, and not its logits."""


def plain_config(checkpoint: Checkpoint) -> Any:
    """The checkpoint's transformers config, as if unquantized. None of the checkpoint's own code can run from it."""
    saved = adapter.decode_special_floats(_architecture(checkpoint.config))
    if saved.get("model_type") not in transformers.CONFIG_MAPPING:
        raise UnsupportedModel(
            f"transformers {transformers.__version__} has no model of type {saved.get('model_type')!r}, and moeq "
            "never runs a checkpoint's own code. A newer transformers may have it."
        )
    with unsupported_on_failure(checkpoint, "read the config of"):
        return transformers.CONFIG_MAPPING[saved["model_type"]].from_dict(saved)


def _architecture(config: Json) -> Json:
    """A copy of `config`, and of the configs inside it, with only the keys that describe the model."""
    kept: Json = {
        key: _architecture(value) if isinstance(value, dict) else copy.deepcopy(value)
        for key, value in config.items()
        if key not in (*QUANTIZATION_KEYS, *LOADING_KEYS, *OUTPUT_KEYS) and "_implementation" not in key
    }
    if kept.get("model_type") in RUNS_AS:
        kept["model_type"] = RUNS_AS[kept["model_type"]]
    return kept


def model_class(config: Any) -> tuple[Any, Any]:
    """The class that gives logits for text, and the part of `config` that it takes."""
    for mapping in (transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        if type(config) in mapping:
            found = mapping[type(config)]
            return found, config if isinstance(config, found.config_class) else config.get_text_config()
    raise UnsupportedModel(f"transformers has no language model of type {config.model_type!r}.")
