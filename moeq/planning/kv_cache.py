"""The memory that a model's KV cache and recurrent states take on each GPU."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from moeq.checkpoint.attention import DECAY, Attention, cached_attentions
from moeq.checkpoint.reader import Checkpoint
from moeq.families import LayerConfig
from moeq.json_types import Json
from moeq.planning.heads import HEAD_KEYS, KV_HEAD_KEYS, attention_config, first_count

PREFILL_TOKENS = 8192
"""The tokens of one step of a prompt, which a sliding-window layer holds beside its window."""
WINDOW_KEYS = {"sliding": ("sliding_window", "sliding_window_size"), "chunked": ("attention_chunk_size",)}
"""The config keys that limit a layer's tokens, by a word in its entry of `layer_types`."""
LATENT_INPUTS = ("kv_a_proj_with_mqa", "wkv_a_with_mqa", "wkv")
"""The modules whose output is all that latent attention caches of a token."""
VALUE_PROJECTIONS = {"k_proj": "v_proj", "wk": "wv", "wk_dv": "wv_dv"}
STATE_KEYS = (
    ("linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"),
    ("linear_num_heads", "linear_head_dim", "linear_head_dim"),
    ("mamba_n_heads", "mamba_d_head", "mamba_d_state"),
    ("mamba_num_heads", "mamba_head_dim", "ssm_state_size"),
    ("mamba_expand", "hidden_size", "mamba_d_state"),
)
"""The config keys whose product is the size of a layer's state, for each kind of linear attention."""
STATE_BYTES = 4


@dataclass(frozen=True)
class LayerCache:
    """What one attention module keeps of a request."""

    width: int
    """The values for each token, over all heads."""
    heads: int = 1
    """The KV heads that ranks share out. Each rank holds the whole of MLA's latent vector, as of a single head."""
    window: int = 0
    """The latest tokens that the layer sees, or 0 if it sees all."""
    compression: int = 0
    """How many earlier tokens make one entry that is kept beside the window, as in DeepSeek-V4, or 0 for none."""

    def values(self, tokens: int, tp: int, frees_windows: bool) -> int:
        """Return the values that one rank holds for a request of `tokens`."""
        entries = min(tokens, self.window + PREFILL_TOKENS) if self.window and frees_windows else tokens
        entries += tokens // self.compression if self.compression else 0
        return entries * self.width // min(tp, self.heads)


@dataclass(frozen=True)
class ModelCache:
    """What a whole model keeps of its requests."""

    layers: Mapping[LayerCache, int]
    """The number of attention modules of each kind."""
    state_values: int
    """The size of the states of all linear-attention layers, for one request."""
    longest: int | None
    """The most tokens that a request can have, if the config says."""

    @classmethod
    def of(cls, source: Checkpoint) -> Self:
        config, shapes = attention_config(source.config), source.other_shapes
        indexed = {name.partition(".index")[0] for name in shapes if ".index" in name}
        layers: Counter[LayerCache] = Counter()
        for attention in cached_attentions(source):
            cache = _layer_cache(attention, config, shapes)
            layers[cache] += 1
            if attention.name in indexed:  # a sparse indexer keeps one key for each entry
                width = first_count(config, "index_head_dim", "indexer_head_dim")
                layers[LayerCache(width, window=cache.window, compression=cache.compression)] += 1
        states = (math.prod(first_count(config, key) for key in keys) for keys in STATE_KEYS)
        recurrent_layers = sum(name.endswith(f".{DECAY}") for name in shapes)
        return cls(layers, recurrent_layers * next(filter(None, states), 0), _longest_request(config))

    def nbytes(self, tokens: int, tp: int, value_bytes: int, frees_windows: bool) -> int:
        """Return the bytes on each of `tp` ranks for `tokens`, which are those of as few requests as can have them."""

        def of_request(length: int) -> int:
            values = sum(count * layer.values(length, tp, frees_windows) for layer, count in self.layers.items())
            return values * value_bytes + self.state_values * STATE_BYTES // tp if length else 0

        whole, rest = divmod(tokens, self.longest) if self.longest else (0, tokens)
        return whole * of_request(self.longest or 0) + of_request(rest)


def _layer_cache(attention: Attention, config: Json, shapes: Mapping[str, tuple[int, ...]]) -> LayerCache:
    def rows(*leaves: str) -> int:
        names = (f"{attention.name}.{leaf}.weight" for leaf in leaves)
        return next((shapes[name][0] for name in names if name in shapes), 0)

    layer = LayerConfig(config, attention.layer_index, {})
    window = _window(layer)
    if attention.is_latent:
        compression = _compression(layer)
        window = first_count(config, "sliding_window") if compression else window
        return LayerCache(rows(*LATENT_INPUTS), window=window, compression=compression)

    heads_key = "swa_num_key_value_heads" if window else "num_global_key_value_heads"
    heads = first_count(config, heads_key, *KV_HEAD_KEYS) or 1
    leaf = attention.projection.rpartition(".")[2]
    if leaf in VALUE_PROJECTIONS:
        return LayerCache(rows(leaf) + rows(VALUE_PROJECTIONS[leaf], leaf), heads, window)
    head_dim = rows(leaf) // (first_count(config, *HEAD_KEYS) + 2 * heads)  # q, k and v are one matrix
    return LayerCache(2 * heads * head_dim, heads, window)


def _window(layer: LayerConfig) -> int:
    """Return the window that the config gives a layer by its kind, or 0. A layer of no stated kind sees all tokens."""
    kind = "sliding" if layer.get("hybrid_layer_pattern") == 1 else str(layer.get("layer_types"))
    return next((first_count(layer.config, *keys) for word, keys in WINDOW_KEYS.items() if word in kind), 0)


def _compression(layer: LayerConfig) -> int:
    rates = layer.config.get("compress_rates")
    rate = rates.get(str(layer.get("layer_types"))) if isinstance(rates, dict) else layer.get("compress_ratios")
    return rate if type(rate) is int and rate > 0 else 0


def _longest_request(config: Json) -> int | None:
    """Return the model's number of positions, with those that YaRN adds."""
    positions = first_count(config, "max_position_embeddings", "max_seq_len", "model_max_length")
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    if isinstance(rope, dict) and "yarn" in (rope.get("rope_type"), rope.get("type")):
        factor, original = rope.get("factor"), first_count(rope, "original_max_position_embeddings")
        if original and isinstance(factor, int | float) and 1 <= factor < 10**6:
            positions = int(factor * original)
    return positions or None
