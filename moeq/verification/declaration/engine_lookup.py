"""What an engine's loader makes of a declaration: which modules it builds quantized, and in which scheme."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from moeq.checkpoint.layers import LAYER_NUMBER, Layer
from moeq.checkpoint.reader import Checkpoint
from moeq.families import language_config
from moeq.families.family import tensor_name
from moeq.formats.schemes import Scheme
from moeq.json_types import Json
from moeq.verification.declaration.name_matching import NameList, Rule

NEVER_QUANTIZED = re.compile(
    r"emb|norm|router|(^|\.)(wte|gate|shared_expert_gate|weights_proj)$|\.compressor\.|(^|[._])(mtp|nextn)([._]|$)"
)
"""Matrices that engines build unquantized whatever a config says, and prediction layers, which they load on request."""
HEAD = re.compile(r"(^|\.)(lm_head|head)$")
FUSED = {"q_proj": "qkv_proj", "k_proj": "qkv_proj", "v_proj": "qkv_proj"}
FUSED |= {"gate_proj": "gate_up_proj", "up_proj": "gate_up_proj"}
ANY_VALUE = object()


@dataclass(frozen=True)
class Module:
    """A linear module, or the routed experts of one layer: what an engine gives one scheme."""

    name: str
    scheme: Scheme | None
    """As stored. None: it is not quantized."""
    layer: Layer | None = None

    @property
    def matrix(self) -> str:
        """The name under which its tensors, or those of one expert's `down`, are stored."""
        return self.layer.codec.weight_names[-1].module(self.layer.name) if self.layer else self.name


def modules_of(checkpoint: Checkpoint, with_head: bool) -> list[Module]:
    """Every module that is quantized, or that an engine would build quantized if the config let it."""
    modules = [
        Module(f"{layer.name}.experts", layer.scheme if layer.scheme.quantized else None, layer)
        for layer in checkpoint.layers
    ]
    modules += [Module(name, linear.scheme) for name, linear in checkpoint.linears.items() if ".experts." not in name]
    return modules + [Module(name, None) for name in _plain_linears(checkpoint) if with_head or not HEAD.search(name)]


def _plain_linears(checkpoint: Checkpoint) -> Iterator[str]:
    family, depth = checkpoint.family, language_config(checkpoint.config).get("num_hidden_layers")
    routers = {tensor_name(layer.name, family.router) for layer in checkpoint.layers} if family else set()
    for name in checkpoint.others:
        module, number = name.removesuffix(".weight"), LAYER_NUMBER.search(name)
        is_matrix = name.endswith(".weight") and len(checkpoint.tensors[name].shape) == 2
        past_the_last_layer = number and type(depth) is int and ".layers." in name and int(number[1]) >= depth
        if is_matrix and name not in routers and not NEVER_QUANTIZED.search(module) and not past_the_last_layer:
            yield module


def as_one_module(layer: Layer) -> list[str]:
    """The name of a layer's experts as a whole."""
    return [f"{layer.name}.experts"]


def every_matrix(layer: Layer) -> list[str]:
    """The name of each projection of each expert."""
    weight_names = layer.codec.naming.per_expert.weight_names
    return [
        weight_name.module(layer.name, expert) for expert in range(layer.shape.count) for weight_name in weight_names
    ]


def first_expert(layer: Layer) -> list[str]:
    """The names of expert 0's projections. A missing gate is asked for as `None`."""
    names = [weight_name.module(layer.name) for weight_name in layer.codec.naming.per_expert.weight_names]
    return names if layer.shape.gated else [*names, f"{layer.name}.experts.0.None"]


def first_expert_as_proj(layer: Layer) -> list[str]:
    """The names of expert 0's projections in the usual spelling, whichever the checkpoint has."""
    return [f"{layer.name}.experts.0.{projection}_proj" for projection in ("gate", "up", "down")]


@dataclass(frozen=True)
class Loader:
    """How one engine reads one format's declaration."""

    engine: str
    rules: tuple[Rule, ...]
    """A module stays unquantized if any of these finds it in the list of such modules."""
    asks_for: Callable[[Layer], list[str]] = as_one_module
    """The names under which it looks up a layer's experts."""
    fuses: bool = True
    """It joins q, k and v, and gate and up, and looks up the joined name too."""
    needs_every_module: bool = False
    """It raises on a module that is neither targeted nor listed as unquantized."""
    needs: Mapping[str, Any] = field(default_factory=dict)
    """Keys that it cannot do without, as dotted paths, each with its value or `ANY_VALUE`."""

    def names(self, module: Module) -> list[str]:
        """The names under which it looks up `module`."""
        return self.asks_for(module.layer) if module.layer else [module.name]

    def excludes(self, listed: NameList, module: Module, name: str) -> bool:
        """Whether it finds `name`, one of `names(module)`, among the unquantized modules."""
        parent, _, last = name.rpartition(".")
        spellings = [name]
        if self.fuses and module.layer is None and last in FUSED:
            spellings.append(f"{parent}.{FUSED[last]}")
        return any(rule(listed, spelling) for spelling in spellings for rule in self.rules)

    def unmet_needs(self, config: Json) -> Iterator[str]:
        """A phrase for each of `needs` that `config` does not meet."""
        for path, wanted in self.needs.items():
            found: Any = config
            for key in path.split("."):
                found = (found or {}).get(key)
            if wanted is ANY_VALUE and found is None:
                yield f"`{path}` is missing"
            elif wanted is not ANY_VALUE and found != wanted:
                yield f"`{path}` is not {wanted!r}"
