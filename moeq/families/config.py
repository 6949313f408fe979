"""Reading values from config.json, however a family spells and nests its keys."""

from typing import Any

from moeq.errors import MoeqError
from moeq.json_types import Json

NESTED_CONFIGS = ("thinker_config", "llm_config", "language_config", "text_config", "ffn_config")
"""The keys under which a family may nest its language model's config, outermost first."""

SPELLINGS = {
    "num_local_experts": ("num_experts", "n_routed_experts", "moe_num_experts"),
    "num_experts_per_tok": ("num_experts_per_token", "moe_k", "moe_topk", "moe_top_k", "top_k_experts"),
    "norm_topk_prob": ("moe_renormalize",),
    "scoring_func": ("moe_router_activation_func", "expert_selection_fn"),
    "routed_scaling_factor": (
        "router_scaling_factor",
        "moe_router_scaling_factor",
        "route_scale",
        "moe_routed_scaling_factor",
    ),
    "n_group": ("num_expert_group",),
    "n_shared_experts": ("num_shared_experts", "moe_num_shared_experts"),
    "hidden_act": ("hidden_activation", "mlp_hidden_act", "ffn_act_fn", "activation_function"),
    "swiglu_limits": ("expert_swiglu_limit_list",),
    "swiglu_limits_shared": ("share_expert_swiglu_limit_list",),
}
"""The other names under which families store each config key that moeq reads."""

REQUIRED: Any = object()
"""The default that marks a config key as one that must have a value."""


def language_config(config: Json) -> Json:
    """Return a config.json with its language model's keys lifted to the top level, wherever they were nested."""
    for key in NESTED_CONFIGS:
        if isinstance(config.get(key), dict):
            config = config | config[key]
    return config


class LayerConfig:
    """The values that a language model's config gives to one decoder layer.

    A value that is a list has one entry for each layer. `defaults` stand in for the keys that the config leaves out.
    """

    def __init__(self, config: Json, layer: int, defaults: Json) -> None:
        self.config = config
        self.layer = layer
        self.defaults = defaults

    def get(self, key: str) -> Any:
        """Return the value of `key` in any spelling, or None if it is null, or absent with no default."""
        if given := self._given(key):
            value = next((value for value in given if value is not None), None)
        else:
            value = self.defaults.get(key)
        if isinstance(value, list):
            return value[self.layer] if self.layer < len(value) else None
        return value

    def integer(self, key: str, default: int = REQUIRED) -> int:
        return int(self._of_type(key, default, int))

    def number(self, key: str, default: float = REQUIRED) -> float:
        return float(self._of_type(key, default, int, float))

    def flag(self, key: str, default: bool = REQUIRED) -> bool:
        """Return the value of a boolean key. Null counts as false, as it does in the models' own `if`."""
        if self._given(key):
            default = False
        return bool(self._of_type(key, default, bool, int))

    def text(self, key: str, default: str = REQUIRED) -> str:
        return str(self._of_type(key, default, str))

    def _given(self, key: str) -> list[Any]:
        """Return the values that the config has under all the spellings of `key`."""
        return [self.config[name] for name in (key, *SPELLINGS.get(key, ())) if name in self.config]

    def _of_type(self, key: str, default: Any, *types: type) -> Any:
        value = self.get(key)
        if value is None and default is not REQUIRED:
            return default
        if type(value) not in types:
            found = "no value" if value is None else repr(value)
            raise MoeqError(
                f"config.json has {found} for {key} of layer {self.layer}, where a {types[-1].__name__} is needed. "
                "Restore the config that came with these weights."
            )
        return value


def expert_count(config: Json, layer: int) -> int | None:
    """Return how many routed experts a language model's config gives a layer, or None if it does not say."""
    count = LayerConfig(config, layer, {}).get("num_local_experts")
    return count if type(count) is int and count > 0 else None
