"""The model families, as data: what their tensors are called, and how their layers route and activate."""

from moeq.families.activation_rules import UnknownActivation
from moeq.families.config import LayerConfig, expert_count, language_config
from moeq.families.family import Family
from moeq.families.lookup import (
    activation_for_comparing,
    activation_of,
    family_of,
    layer_config,
    routing_of,
    transformers_type,
)
from moeq.families.shared_experts import shared_expert_differs, shared_expert_module
from moeq.families.table import FAMILIES

__all__ = [
    "FAMILIES",
    "Family",
    "LayerConfig",
    "UnknownActivation",
    "activation_for_comparing",
    "activation_of",
    "expert_count",
    "family_of",
    "language_config",
    "layer_config",
    "routing_of",
    "shared_expert_differs",
    "shared_expert_module",
    "transformers_type",
]
