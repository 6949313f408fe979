"""Looking a config.json up in the family table, for its family and for each layer's routing and activation."""

from moeq.families.activation_rules import UnknownActivation, clamped
from moeq.families.config import LayerConfig, language_config
from moeq.families.defaults import DEFAULTS
from moeq.families.family import Family
from moeq.families.table import BY_MODEL_TYPE
from moeq.formats.moe import Activation, Routing
from moeq.json_types import Json


def family_of(config: Json) -> Family | None:
    """Return the family of a config.json, or None for an unlisted model."""
    model_type = _listed_type(config)
    return BY_MODEL_TYPE[model_type] if model_type else None


def layer_config(config: Json, layer: int) -> LayerConfig:
    """Return what a config.json says of one layer, with its model type's defaults for the keys that it leaves out."""
    model_type = _listed_type(config)
    defaults = DEFAULTS[model_type] if model_type else {}
    return LayerConfig(language_config(config), layer, defaults)


def routing_of(config: Json, layer: int) -> Routing | None:
    """Return how one layer of a model routes its tokens, or None if moeq has no rule for that."""
    family = family_of(config)
    return family.routing(layer_config(config, layer)) if family and family.routing else None


def activation_of(config: Json, layer: int) -> Activation:
    """Return the activation of one layer's routed experts.

    An unlisted model's is taken from `hidden_act` and `swiglu_limit`.
    """
    family = family_of(config)
    rule = family.activation if family else clamped
    return rule(layer_config(config, layer))


def activation_for_comparing(config: Json, layer: int) -> Activation:
    """Return the activation under which to compare a layer's experts with a quantization of them.

    That is their own, or SiLU if moeq cannot run theirs: a wrong weight shows under any activation.
    """
    try:
        return activation_of(config, layer)
    except UnknownActivation:
        return Activation()


def transformers_type(model_type: str) -> str:
    """Return the name under which transformers knows a model type, which is nearly always the type itself."""
    family = BY_MODEL_TYPE.get(model_type)
    return family.transformers_types.get(model_type, model_type) if family else model_type


def _listed_type(config: Json) -> str | None:
    """Return a config's model type as the family table spells it, or None if the table lacks it.

    A multimodal model's language model, saved alone or wrapped anew, has its type with `_text` added.
    """
    for part in (config, language_config(config)):
        model_type = str(part.get("model_type")).removesuffix("_text")
        if model_type in BY_MODEL_TYPE:
            return model_type
    return None
