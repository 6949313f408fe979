"""A checkpoint's modules as an engine sees them, each with the scheme in which it is really stored."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from moeq.checkpoint.layers import Layer
from moeq.checkpoint.reader import Checkpoint
from moeq.families import language_config
from moeq.families.family import tensor_name
from moeq.formats.schemes import QuantSpec, Scheme, identify
from moeq.formats.widening import WIDENED
from moeq.verification.structure.tensors import is_for_prediction

NEVER_QUANTIZED = re.compile(r"emb|norm|router|(^|\.)(wte|gate|shared_expert_gate|weights_proj)$|\.compressor\.")
"""Matches what engines build unquantized whatever a config says."""
LM_HEAD = re.compile(r"(^|\.)(lm_head|head)$")


@dataclass(frozen=True)
class StoredModule:
    """A linear, or the routed experts of one layer: the unit to which an engine gives one scheme."""

    name: str
    scheme: Scheme | None
    """The scheme of the stored tensors, or None if they are not quantized."""
    layer: Layer | None = None
    """The MoE layer whose experts the module is, or None for a linear."""
    is_widened: bool = False
    """Whether no scheme describes the module, as with zero points, so that `scheme` is only the one of its codes."""

    @classmethod
    def stored_as(cls, name: str, scheme: Scheme, spec: QuantSpec, layer: Layer | None = None) -> "StoredModule":
        """Return the module that is read in `scheme`, and whose codes are of `spec`."""
        if spec.scale is None:
            return cls(name, None, layer)
        return cls(name, identify(spec, None), layer, True) if scheme == WIDENED else cls(name, scheme, layer)

    @property
    def matrix(self) -> str:
        """The name of one of the module's stored matrices: the linear itself, or expert 0's down projection."""
        if self.layer is None:
            return self.name
        return self.layer.codec.weight_names[-1].module(self.layer.name)


def stored_modules(checkpoint: Checkpoint, with_head: bool) -> list[StoredModule]:
    """Return every module that is quantized, or that an engine would build quantized if the config let it."""
    modules = []
    for layer in checkpoint.layers:
        down = layer.codec.matrices[layer.codec.weight_names[-1]]
        modules.append(StoredModule.stored_as(f"{layer.name}.experts", layer.scheme, down.spec, layer))
    for name, linear in checkpoint.linears.items():
        if ".experts." not in name:
            modules.append(StoredModule.stored_as(name, linear.scheme, linear.codec.spec))
    for name in _unquantized_linears(checkpoint):
        if with_head or not LM_HEAD.search(name):
            modules.append(StoredModule(name, None))
    return modules


def _unquantized_linears(checkpoint: Checkpoint) -> Iterator[str]:
    """Yield the name of each unquantized linear that an engine could be told to quantize.

    Engines load prediction layers only on request.
    """
    family = checkpoint.family
    routers = {tensor_name(layer.name, family.router) for layer in checkpoint.layers} if family else set()
    num_layers = language_config(checkpoint.config).get("num_hidden_layers")
    for name in checkpoint.others:
        is_matrix = name.endswith(".weight") and len(checkpoint.tensors[name].shape) == 2
        if not is_matrix or name in routers or is_for_prediction(name, num_layers):
            continue
        module = name.removesuffix(".weight")
        if not NEVER_QUANTIZED.search(module):
            yield module
