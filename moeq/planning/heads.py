"""A model's attention heads, and the tensor-parallel sizes that they and its widths allow."""

from moeq.checkpoint.module_groups import module_groups
from moeq.checkpoint.reader import Checkpoint
from moeq.families import language_config
from moeq.families.roles import split_size
from moeq.formats.layouts.shapes import round_up
from moeq.json_types import Json

MOST_GPUS = 64
"""The largest tensor-parallel size that is considered."""
HEAD_KEYS = ("num_attention_heads", "n_heads")
KV_HEAD_KEYS = ("num_key_value_heads", "kv_n_heads", *HEAD_KEYS)
DIVIDED_HEAD_KEYS = (
    *HEAD_KEYS,
    *("swa_num_attention_heads", "num_sliding_attention_heads"),
    *("linear_num_key_heads", "linear_num_value_heads", "linear_num_heads", "mamba_n_heads", "mamba_num_heads"),
)
"""The config keys that count heads of which every rank must get as many."""
VOCABULARY_MULTIPLE = 64
"""The multiple to which engines pad a vocabulary before they divide it."""


def attention_config(config: Json) -> Json:
    """Return a language model's config, with what DBRX and Kimi nest of their attention lifted to the top level."""
    lifted = language_config(config)
    plain, linear = (lifted.get(key) for key in ("attn_config", "linear_attn_config"))
    if isinstance(plain, dict):
        lifted = plain | lifted
    if isinstance(linear, dict):
        lifted = {f"linear_{key}": value for key, value in linear.items()} | lifted
    return lifted


def first_count(config: Json, *keys: str) -> int:
    """Return the first of `keys` that a config gives a whole number above 0, or 0 if it has none."""
    return next((config[key] for key in keys if type(config.get(key)) is int and config[key] > 0), 0)


def tp_sizes(source: Checkpoint) -> list[int]:
    """Return the tensor-parallel sizes that a model allows outside its routed experts, from 1 up.

    Where there are more ranks than KV heads, as many ranks must share each head.
    """
    config = attention_config(source.config)
    divided = {first_count(config, key) for key in DIVIDED_HEAD_KEYS}
    divided.add(round_up(first_count(config, "vocab_size"), VOCABULARY_MULTIPLE))
    for group in module_groups(source):
        if group.sees_text:
            divided.update(size for size in map(split_size, group.modules, group.shapes) if size)
    kv_heads = first_count(config, *KV_HEAD_KEYS)
    sizes = [tp for tp in range(1, MOST_GPUS + 1) if all(size % tp == 0 for size in divided)]
    return [tp for tp in sizes if kv_heads % tp == 0 or tp % kv_heads == 0]
