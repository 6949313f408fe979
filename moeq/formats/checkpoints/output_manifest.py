"""What a format is told about the checkpoint whose config it builds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from moeq.formats.checkpoints.kv_cache import KVCache
from moeq.formats.codec import ExpertCodec
from moeq.formats.dtypes import TensorType
from moeq.formats.schemes import Scheme


@dataclass(frozen=True)
class WriteOptions:
    """What the chosen engine asks of the config that is written."""

    names_in_full: bool = False
    """Whether to list every unquantized module, for an engine that misreads a catch-all pattern."""
    modelopt_file: bool = False
    """Whether to declare w4afp8 in ModelOpt's file as well, for an engine that does not know its `quant_method`."""


@dataclass(frozen=True)
class OutputManifest:
    """The MoE layers, linear modules and tensors of a checkpoint that is being written."""

    layers: Mapping[str, ExpertCodec]
    """The codec of each MoE layer, quantized or not, by the name of its module."""
    linears: Mapping[str, Scheme] = field(default_factory=dict)
    """The scheme of each quantized module outside the routed experts."""
    plain: Sequence[str] = ()
    """The unquantized modules that have a matrix, with `lm_head` even when it is tied."""
    tensors: Mapping[str, TensorType] = field(default_factory=dict)
    engine: str | None = None
    kv_cache: KVCache | None = None

    @property
    def kv_cache_keys(self) -> Mapping[str, Any]:
        """The declaration of the quantized KV cache; empty if there is none."""
        return self.kv_cache.keys if self.kv_cache else {}

    @property
    def quantized_layers(self) -> dict[str, Scheme]:
        """The scheme of each quantized MoE layer, by the name of its module."""
        return {name: codec.scheme for name, codec in self.layers.items() if codec.scheme.quantized}

    @property
    def layers_by_scheme(self) -> dict[Scheme, list[str]]:
        """The names of the quantized MoE layers, grouped by scheme."""
        return names_by_scheme(self.quantized_layers)

    @property
    def linears_by_scheme(self) -> dict[Scheme, list[str]]:
        """The sorted names of the quantized linear modules, grouped by scheme."""
        return names_by_scheme(dict(sorted(self.linears.items())))

    @property
    def schemes(self) -> list[Scheme]:
        """Every quantized scheme in the checkpoint, with those of the experts first."""
        return list(self.layers_by_scheme | self.linears_by_scheme)


def names_by_scheme(schemes: Mapping[str, Scheme]) -> dict[Scheme, list[str]]:
    """Group the names of modules by their scheme, keeping their order."""
    names: dict[Scheme, list[str]] = {}
    for name, scheme in schemes.items():
        names.setdefault(scheme, []).append(name)
    return names
