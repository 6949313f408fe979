"""The types that the family table is written in.

Tensor names are relative to the MoE block. A name that starts with `../` lies beside the block, in its decoder layer.
"""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field

from moeq.families.activation_rules import hidden_act
from moeq.families.config import LayerConfig
from moeq.formats.moe import Activation, Routing
from moeq.formats.naming import WeightName


@dataclass(frozen=True)
class SharedExpertRules:
    """How a family stores and runs its shared experts, which every token passes through."""

    weight_names: tuple[WeightName, ...]
    """The names of the shared experts' matrices, with the down projection last."""
    gate: str | None = None
    """The name of a weight [1, H] that gates the output by the sigmoid of its product with the token."""
    activation: Callable[[LayerConfig], Activation] | None = None
    """The rule for the shared experts' activation, if it is not that of the routed experts."""
    weight: Callable[[LayerConfig], float] = lambda _: 1.0
    """The rule for the factor by which the shared experts' output is multiplied."""
    fuse: bool = True
    """Whether the shared experts may run among the routed experts, as extra ones."""


@dataclass(frozen=True)
class Family:
    """A row of the family table: the model types whose MoE blocks have the same tensors and the same arithmetic."""

    name: str
    model_types: tuple[str, ...]
    _: KW_ONLY
    namings: tuple[str, ...]
    """The keys in `NAMINGS` of the ways its experts are stored. The first is what transformers loads unquantized."""
    text_only_naming: str | None = None
    """What transformers loads for the language model saved alone, as type `*_text`, if that is another naming."""
    routing: Callable[[LayerConfig], Routing] | None
    """The rule that reads a layer's routing from the config, or None if only the model's own block can route."""
    activation: Callable[[LayerConfig], Activation] = hidden_act
    """The rule that reads the routed experts' activation from the config."""
    router: str = "gate.weight"
    """The name of the router's weight."""
    router_parts: Mapping[str, str] = field(default_factory=dict, hash=False)
    """The names of the router's other tensors, each under the keyword by which a `Router` takes it."""
    extra_router_rows: str | None = None
    """The config key that counts the router's rows past the routed experts, such as those of identity experts."""
    shared: SharedExpertRules | None = None
    before: tuple[str, ...] = ()
    """The names of the linear modules and RMS norms between the block's input and the routed experts."""
    after: tuple[str, ...] = ()
    """The names of the linear modules and RMS norms that follow the weighted sum of the routed experts."""
    output_norm: bool = False
    """Whether each expert's output is normalised before the weighted sum. Only the model's own block does that."""
    optional: Mapping[str, str] = field(default_factory=dict, hash=False)
    """The parts that only some of the family's models have, each with the config key that promises it.

    A part is "shared", or a name from `router_parts`, `before` or `after`.
    """
    transformers_types: Mapping[str, str] = field(default_factory=dict, hash=False)
    """The model types that transformers knows only by another name, each with that name."""

    def router_rows(self, config: LayerConfig, num_experts: int) -> int:
        """Return how many rows the router's weight must have in a layer of `num_experts` routed experts."""
        if self.extra_router_rows is None:
            return num_experts
        return num_experts + config.integer(self.extra_router_rows, 0)

    def loaded_naming(self, model_type: str) -> str:
        """Return the key of the naming under which transformers loads a model type's unquantized experts."""
        if self.text_only_naming and model_type.endswith("_text"):
            return self.text_only_naming
        return self.namings[0]

    def promises(self, part: str, config: LayerConfig) -> bool:
        """Return whether a layer must have `part`, because all the family's models do or because the config says so."""
        return part not in self.optional or bool(config.get(self.optional[part]))


def tensor_name(block: str, relative: str) -> str:
    """Return the full name of a tensor that the family table names relative to the MoE block `block`."""
    if relative.startswith("../"):
        decoder_layer = block.rpartition(".")[0]
        return f"{decoder_layer}.{relative.removeprefix('../')}"
    return f"{block}.{relative}"
