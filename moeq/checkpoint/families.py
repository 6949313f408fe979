"""Model families, as data: where their experts are, and how they route and activate."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from moeq.checkpoint.documents import Json
from moeq.checkpoint.rules import Routing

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
    correction_bias: str | None = None
    shared: str | None = None
    shared_gate: str | None = None


def _softmax(config: Json) -> Routing:
    return Routing(config["num_experts_per_tok"])


def _qwen(config: Json) -> Routing:
    return Routing(config["num_experts_per_tok"], renormalize=bool(config.get("norm_topk_prob")))


def _grouped(config: Json) -> Routing:
    groups = config["n_group"], config["topk_group"]
    return Routing(
        config["num_experts_per_tok"], "sigmoid", config["norm_topk_prob"], config["routed_scaling_factor"], *groups
    )


P, GATE = ("per-expert",), "gate.weight"
FAMILIES = (
    Family("GraniteMoE", ("granitemoe",), ("granite",), "router.layer.weight", _softmax),
    Family("Mixtral", ("mixtral",), ("per-expert-w123",), GATE, _softmax),
    Family("Qwen2-MoE", ("qwen2_moe",), P, GATE, _qwen, None, "shared_expert", "shared_expert_gate.weight"),
    Family("Qwen3-MoE", ("qwen3_moe",), P, GATE, _qwen),
    Family("OLMoE", ("olmoe",), P, GATE, _qwen),
    Family("DeepSeek-V3", ("deepseek_v3",), P, GATE, _grouped, "gate.e_score_correction_bias", "shared_experts"),
)


def family_of(config: Json) -> Family | None:
    types = (config.get("model_type"), language_config(config).get("model_type"))
    return next((family for name in types for family in FAMILIES if name in family.model_types), None)
