"""A checkpoint's transformers config, and the model class that takes it."""

import copy
from typing import Any

import transformers

from moeq.checkpoint.reader import Checkpoint
from moeq.families import transformers_type
from moeq.json_types import Json
from moeq.modeling import adapter
from moeq.modeling.failures import UnsupportedModel, unsupported_on_failure

QUANTIZATION_KEYS = ("quantization_config", "compression_config")
"""The keys of config.json that say how a checkpoint is quantized."""
LOADING_KEYS = ("auto_map", "transformers_weights")
"""The keys of config.json that point to code or weights, as `*_implementation` can to a kernel on the Hub."""
OUTPUT_KEYS = ("output_router_logits", "output_hidden_states", "output_attentions", "return_dict", "torchscript")
"""The keys that trainers leave in config.json, which change what a forward returns but not its logits."""


def plain_config(checkpoint: Checkpoint) -> Any:
    """Return the checkpoint's transformers config as if unquantized, with no way to run the checkpoint's code."""
    saved = adapter.decode_special_floats(_architecture(checkpoint.config))
    if saved.get("model_type") not in transformers.CONFIG_MAPPING:
        raise UnsupportedModel(
            f"transformers {transformers.__version__} has no model of type {saved.get('model_type')!r}, and moeq "
            "never runs a checkpoint's own code. A newer transformers may have it."
        )
    with unsupported_on_failure(checkpoint, "read the config of"):
        return transformers.CONFIG_MAPPING[saved["model_type"]].from_dict(saved)


def _architecture(config: Json) -> Json:
    """Return a copy of `config`, and of the configs inside it, with only the keys that describe the model."""
    kept: Json = {}
    for key, value in config.items():
        if key in (*QUANTIZATION_KEYS, *LOADING_KEYS, *OUTPUT_KEYS) or "_implementation" in key:
            continue
        kept[key] = _architecture(value) if isinstance(value, dict) else copy.deepcopy(value)
    if isinstance(kept.get("model_type"), str):
        kept["model_type"] = transformers_type(kept["model_type"])
    return kept


def language_model_class(config: Any) -> tuple[Any, Any]:
    """Return the transformers class that gives logits for text, and the part of `config` that it takes."""
    for mapping in (transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        if type(config) in mapping:
            found = mapping[type(config)]
            return found, config if isinstance(config, found.config_class) else config.get_text_config()
    raise UnsupportedModel(f"transformers has no language model of type {config.model_type!r}.")
