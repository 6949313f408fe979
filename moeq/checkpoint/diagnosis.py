"""The true cause, and a way out, for a folder that holds something else than an MoE model in transformers' format."""

import re
from collections.abc import Iterator
from typing import Any

from moeq.checkpoint.location import Location
from moeq.errors import MoeqError
from moeq.formats.checkpoints.metadata import CheckpointMetadata
from moeq.json_types import Json

MERGE = "Merge it into its base model with PEFT's merge_and_unload(), and give the folder that you save it to."
WITHOUT_CONFIG = {
    "adapter_config.json": f"is a PEFT adapter (adapter_config.json), not a whole model. {MERGE}",
    "params.json": (
        "is in Mistral's or Meta's own format (params.json), and moeq reads transformers' (config.json). Use the "
        "model's release in that format, or make one with the conversion script in transformers' repository."
    ),
    "model_index.json": "is a diffusers pipeline (model_index.json). Give the subfolder that holds the MoE model.",
}
"""What a folder with no config.json is, by the file that it has instead."""
WRAPPED = ".base_layer."
"""The part of a name that PEFT adds to each weight that an adapter wraps."""
EXPERTS_KEY = re.compile(r"(.+_)?(n|num)_(.+_)?experts?|experts?_(num|count)|moe_(num|n)")
"""The pattern of the config keys that count experts."""
EXPERTS_NAME = re.compile(r"(^|[._])(experts?|moe|switch_mlp)([._]|$)")


def check_is_a_model(location: Location) -> None:
    """Refuse a folder that has another kind of config in place of config.json."""
    if location.has("config.json"):
        return
    for file, what in WITHOUT_CONFIG.items():
        if location.has(file):
            raise MoeqError(f"{location.model} {what}")


def check_is_merged(model: str, metadata: CheckpointMetadata) -> None:
    """Refuse weights that were saved while an adapter still wrapped them, since loaders would not find them."""
    for name in metadata.tensors:
        if WRAPPED in name:
            raise MoeqError(f"{model} was saved with a PEFT adapter that is not merged, as {name} shows. {MERGE}")


def no_experts_message(model: str, metadata: CheckpointMetadata) -> str:
    """Return why no MoE layer was found. A model is called dense only if nothing in it speaks of experts."""
    config = metadata.documents["config.json"]
    start = f"No experts were found in {model} (model_type {config.get('model_type')!r})"
    counts = [f"config.json has {key} = {count}" for key, count in _expert_counts(config)]
    largest_first = sorted(metadata.tensors, key=lambda name: -metadata.tensors[name].nbytes)
    names = [f"it has {name} ({metadata.tensors[name]})" for name in largest_first if EXPERTS_NAME.search(name)]
    if not (counts or names):
        return f"{start}. It looks like a dense model, and moeq is only for mixtures of experts."
    return (
        f"{start}, though {' and '.join([*counts[:1], *names[:1]])}. They are not in the files, or lie in a tower, or "
        "have a form that moeq does not know, such as rows of an embedding table. docs/families.md lists the forms, "
        "and says how to add one."
    )


def _expert_counts(config: Json) -> Iterator[tuple[str, Any]]:
    """Yield each key of a config, however deeply it is nested, that counts several experts, with its value."""
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _expert_counts(value)
        elif EXPERTS_KEY.fullmatch(key) and value and (isinstance(value, list) or (type(value) is int and value > 1)):
            yield key, value
