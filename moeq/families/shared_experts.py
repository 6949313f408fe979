"""Recognizing the modules of shared experts by their names.

The names are those of the family table, taken from all its rows, so they find an unlisted model's shared experts too.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from moeq.families.table import FAMILIES
from moeq.formats.dtypes import TensorType
from moeq.formats.schemes import Scheme

_WEIGHT_NAMES = [name for family in FAMILIES if family.shared for name in family.shared.weight_names]
EXPERT_NAMES = sorted({name.stem.removeprefix("../").partition(".")[0] for name in _WEIGHT_NAMES})
"""What the families call a shared expert, such as `shared_experts` and `shared_mlp`."""
DOWN_NAMES = {name.stem.rpartition(".")[2] for name in _WEIGHT_NAMES if name.projections == ("down",)}
"""What the families call a shared expert's down projection, such as `down_proj` and `w2`."""
SHARED_MODULE = re.compile(rf"(?P<expert>.*\.(?:{'|'.join(EXPERT_NAMES)}))\.(?P<projection>\w+)")
DECODER_LAYER = re.compile(r".*?\d+(?=\.|$)")


@dataclass(frozen=True)
class SharedExpertModule:
    """One linear module of a shared expert."""

    name: str
    """The module's full name, such as `model.layers.3.mlp.shared_experts.up_proj`."""
    expert: str
    """The full name of the shared expert that holds the module, such as `model.layers.3.mlp.shared_experts`."""
    is_down: bool


def shared_expert_module(name: str) -> SharedExpertModule | None:
    """Return the shared expert's module that a module or tensor name belongs to, or None for any other name."""
    # A large model has 90,000 tensors, and the plain search is many times quicker than the pattern.
    if not any(expert in name for expert in EXPERT_NAMES):
        return None
    match = SHARED_MODULE.match(name)
    if match is None:
        return None
    return SharedExpertModule(match[0], match["expert"], is_down=match["projection"] in DOWN_NAMES)


def shared_expert_differs(
    routed: Mapping[str, Scheme], linears: Mapping[str, Scheme], tensors: Mapping[str, TensorType]
) -> bool:
    """Return whether a shared expert among `tensors` has another scheme than the routed experts of its layer.

    `routed` has each MoE block's scheme, and `linears` each quantized module's. All unquantized types count as one.
    """
    by_layer = {_decoder_layer(block): scheme if scheme.quantized else None for block, scheme in routed.items()}
    for name, tensor in tensors.items():
        module = shared_expert_module(name)
        if module is None or len(tensor.shape) < 2:
            continue
        layer = _decoder_layer(name)
        if layer in by_layer and linears.get(module.name) != by_layer[layer]:
            return True
    return False


def _decoder_layer(name: str) -> str:
    """Return the start of a name up to its first number, such as `model.layers.3`."""
    match = DECODER_LAYER.match(name)
    return match[0] if match else name
