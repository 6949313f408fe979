"""How an engine looks a module up in a quantization config: under which names, and by which rules of matching."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from moeq.checkpoint.layers import Layer
from moeq.json_types import Json
from moeq.verification.declaration.name_matching import MatchRule, NameList
from moeq.verification.declaration.stored_modules import StoredModule

MERGED_NAMES = {
    "q_proj": "qkv_proj",
    "k_proj": "qkv_proj",
    "v_proj": "qkv_proj",
    "gate_proj": "gate_up_proj",
    "up_proj": "gate_up_proj",
}
"""The names of the modules into which serving engines merge linears, by each linear's own name."""
ANY_VALUE = object()
"""The value in `EngineLookup.needs` of a key that only has to be present."""


def as_one_module(layer: Layer) -> list[str]:
    """Return the name of a layer's experts as one module."""
    return [f"{layer.name}.experts"]


def every_matrix(layer: Layer) -> list[str]:
    """Return the name of each projection of each of a layer's experts."""
    stored, usual = layer.codec.weight_names, layer.codec.naming.per_expert.weight_names
    weight_names = stored if stored[0].per_expert else usual
    return [
        weight_name.module(layer.name, expert) for expert in range(layer.shape.count) for weight_name in weight_names
    ]


def first_expert(layer: Layer) -> list[str]:
    """Return the names of the projections of a layer's expert 0. A missing gate is asked for as `None`."""
    names = [weight_name.module(layer.name) for weight_name in layer.codec.naming.per_expert.weight_names]
    return names if layer.shape.gated else [*names, f"{layer.name}.experts.0.None"]


def first_expert_as_proj(layer: Layer) -> list[str]:
    """Return the names `gate_proj`, `up_proj` and `down_proj` of expert 0, whatever the checkpoint calls them."""
    return [f"{layer.name}.experts.0.{projection}_proj" for projection in ("gate", "up", "down")]


@dataclass(frozen=True)
class EngineLookup:
    """How one engine looks modules up in one format's quantization config."""

    engine: str
    rules: tuple[MatchRule, ...]
    """The rules for matching the list of unquantized modules. One match is enough to leave a module unquantized."""
    asks_for: Callable[[Layer], list[str]] = as_one_module
    """A function that gives the names under which the engine looks up a layer's experts."""
    fuses: bool = True
    """Whether the engine merges q, k and v, and gate and up, and looks up the merged name too."""
    needs_every_module: bool = False
    """Whether the engine raises on a module that is neither targeted nor listed as unquantized."""
    needs: Mapping[str, Any] = field(default_factory=dict)
    """The config keys that the engine cannot do without, as dotted paths, each with its value or `ANY_VALUE`."""

    def names(self, module: StoredModule) -> list[str]:
        """Return the names under which the engine looks up a module."""
        return self.asks_for(module.layer) if module.layer else [module.name]

    def excludes(self, listed: NameList, module: StoredModule, name: str) -> bool:
        """Return whether the engine finds `name`, one of a module's `names`, in the list of unquantized modules."""
        parent, _, last = name.rpartition(".")
        spellings = [name]
        if self.fuses and module.layer is None and last in MERGED_NAMES:
            spellings.append(f"{parent}.{MERGED_NAMES[last]}")
        return any(rule(listed, spelling) for spelling in spellings for rule in self.rules)

    def unmet_needs(self, config: Json) -> Iterator[str]:
        """Yield a phrase for each key that the engine needs, and that the config lacks or sets otherwise."""
        for path, wanted in self.needs.items():
            found: Any = config
            for key in path.split("."):
                found = (found or {}).get(key)
            if wanted is ANY_VALUE and found is None:
                yield f"`{path}` is missing"
            elif wanted is not ANY_VALUE and found != wanted:
                yield f"`{path}` is not {wanted!r}"
