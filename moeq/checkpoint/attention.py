"""The attention modules that keep keys and values in a cache, found from a checkpoint's names and config."""

from collections.abc import Collection
from typing import NamedTuple

from moeq.checkpoint.layers import BESIDE_THE_MODEL, LAYER_NUMBER, natural_order
from moeq.checkpoint.reader import Checkpoint
from moeq.families import LayerConfig, language_config
from moeq.formats.checkpoints.kv_cache import LATENT_PROJECTIONS

KEY_PROJECTIONS = ("k_proj", "qkv_proj", "Wqkv", "query_key_value", "wk", "wk_dv", *LATENT_PROJECTIONS)
"""The names of the linear modules by which an attention module is known."""
DECAY = "A_log"
"""The tensor by which linear attention is known. It may have a k_proj too, and keeps a state in place of a cache."""
WITHOUT_CACHE = {"layer_types": "linear_attention", "attn_type_list": 0}
"""The config keys that list each layer's kind, with the value that stands for linear attention."""


class Attention(NamedTuple):
    """An attention module that has a KV cache."""

    name: str
    """The module's name in the files, such as `model.layers.0.self_attn`."""
    layer_index: int
    projection: str
    """The name of one of its linear modules, by which it is found in a model that renames its tensors."""
    is_latent: bool
    """Whether it caches one vector for keys and values together, as MLA does."""


def cached_attentions(checkpoint: Checkpoint) -> list[Attention]:
    """Return the language model's attention modules that have a KV cache, in order."""
    config = language_config(checkpoint.config)
    modules = [*(name.removesuffix(".weight") for name in checkpoint.others), *checkpoint.linears]
    found = {}
    for module in sorted(modules, key=natural_order):
        name, _, last = module.rpartition(".")
        number = LAYER_NUMBER.search(name)
        if last not in KEY_PROJECTIONS or number is None or BESIDE_THE_MODEL.search(name):
            continue
        layer = LayerConfig(config, int(number[1]), {})
        if _has_cache(layer) and f"{name}.{DECAY}" not in checkpoint.tensors:
            found[name] = Attention(name, layer.layer, module, last in LATENT_PROJECTIONS)
    return [attention for name, attention in found.items() if not _is_inside(name, found)]


def _has_cache(layer: LayerConfig) -> bool:
    """Return whether the config allows a layer a cache. One past the last is for multi-token prediction."""
    is_past_the_last = layer.layer >= layer.integer("num_hidden_layers", default=layer.layer + 1)
    return not is_past_the_last and all(layer.get(key) != kind for key, kind in WITHOUT_CACHE.items())


def _is_inside(name: str, attentions: Collection[str]) -> bool:
    """Return whether a module is part of an attention module, as a sparse indexer or a compressor is."""
    return any(name.startswith(f"{other}.") for other in attentions)
