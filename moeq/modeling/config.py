"""A checkpoint's transformers config, and the model class that takes it."""

import copy
from itertools import product
from typing import Any

import transformers

from moeq.checkpoint.reader import Checkpoint
from moeq.families import transformers_type
from moeq.families.config import NESTED_CONFIGS
from moeq.json_types import Json
from moeq.modeling import adapter
from moeq.modeling.failures import WITHOUT_THE_MODEL, UnsupportedModel, unsupported_on_failure

QUANTIZATION_KEYS = ("quantization_config", "compression_config")
"""The keys of config.json that say how a checkpoint is quantized."""
LOADING_KEYS = ("auto_map", "transformers_weights")
"""The keys of config.json that point to code or weights, as `*_implementation` can to a kernel on the Hub."""
OUTPUT_KEYS = ("output_router_logits", "output_hidden_states", "output_attentions", "return_dict", "torchscript")
"""The keys that trainers leave in config.json, which change what a forward returns but not its logits."""
LANGUAGE_MODELS = (
    transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING,
)
"""The tables in which transformers lists the classes that generate text, in the order in which they are tried."""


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
    """Return the transformers class that gives logits for text, and the part of `config` that it takes.

    An omni model's own class may only generate, so the language model that is nested in it comes first.
    """
    nested = [getattr(config, key) for key in NESTED_CONFIGS if key != "text_config" and key in config.sub_configs]
    for mapping, part in product(LANGUAGE_MODELS, (*nested, config)):
        if type(part) not in mapping:
            continue
        found = mapping[type(part)]
        if not issubclass(found, transformers.GenerationMixin):
            raise UnsupportedModel(
                f"{found.__name__} does not predict the next token, which is all that moeq measures, calibrates on "
                f"and generates by. {WITHOUT_THE_MODEL}"
            )
        return found, part if isinstance(part, found.config_class) else part.get_text_config()
    raise UnsupportedModel(f"transformers has no language model of type {config.model_type!r}. {WITHOUT_THE_MODEL}")
