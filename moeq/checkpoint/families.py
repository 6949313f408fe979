"""Model families, as data: where their experts are, and how they route and activate."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from moeq.checkpoint.documents import Json
from moeq.checkpoint.rules import Activation, Routing

EXPERT_COUNT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")


def language_config(config: Json) -> Json:
    """The keys of the language model, wherever the family nests them."""
    nested = [config.get(key) for key in ("text_config", "ffn_config")]
    return config | {key: value for part in nested if isinstance(part, dict) for key, value in part.items()}


def expert_count(config: Json, layer: int) -> int | None:
    """`config` is the language model's."""
    count: Any = next((config[key] for key in EXPERT_COUNT_KEYS if config.get(key)), None)
    count = count[layer] if isinstance(count, list) and layer < len(count) else count
    return count if type(count) is int and count > 0 else None


@dataclass(frozen=True)
class Family:
    name: str
    model_types: tuple[str, ...]
    storages: tuple[str, ...]
    """Keys of `STORAGES`. The first is the form that transformers loads unquantized."""
    router: str
    """The router's weight, relative to the MoE block."""
    routing: Callable[[Json], Routing]
    activation: Callable[[Json], Activation] = lambda _: Activation()


def _softmax(config: Json) -> Routing:
    return Routing(config["num_experts_per_tok"])


FAMILIES = (
    Family("GraniteMoE", ("granitemoe",), ("granite",), "router.layer.weight", _softmax),
    Family("Mixtral", ("mixtral",), ("per-expert-w123",), "gate.weight", _softmax),
)


def family_of(config: Json) -> Family | None:
    types = (config.get("model_type"), language_config(config).get("model_type"))
    return next((family for name in types for family in FAMILIES if name in family.model_types), None)
