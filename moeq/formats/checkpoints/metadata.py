"""The configs and tensor headers from which a format reads what a checkpoint holds."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from moeq.formats.dtypes import WEIGHT_ELEMENTS, TensorType
from moeq.formats.elements import FP16
from moeq.formats.schemes import PLAIN, Scheme
from moeq.json_types import Json

DECLARATION_KEYS = ("quantization_config", "compression_config")


@dataclass(frozen=True)
class CheckpointMetadata:
    """A checkpoint's JSON files and the type of each of its tensors, without their data."""

    documents: Mapping[str, Json]
    """The contents of config.json and of the formats' `quant_config_files`, by file name."""
    tensors: Mapping[str, TensorType]

    @property
    def quantization(self) -> Json:
        """The `quantization_config` of the model or of its text model, or what older writers had for it, or nothing."""
        config = self.documents["config.json"]
        parts = config, config.get("text_config") or {}
        return next((part[key] for key in DECLARATION_KEYS for part in parts if part.get(key)), {})

    @property
    def quant_method(self) -> str | None:
        """The declared `quant_method` in its usual spelling, which has small letters and hyphens."""
        method = self.quantization.get("quant_method")
        return None if method is None else str(method).lower().replace("_", "-")

    @cached_property
    def _modules(self) -> dict[str, dict[str, TensorType]]:
        modules: dict[str, dict[str, TensorType]] = {}
        for name, tensor in self.tensors.items():
            module, _, last = name.rpartition(".")
            modules.setdefault(module, {})[last] = tensor
        return modules

    def tensors_of(self, module: str, is_parameter: bool = False) -> dict[str, TensorType]:
        """Return a module's tensors by suffix. Those of a bare parameter lie beside it, as `down_proj_scale` does."""
        tensors = {f".{last}": tensor for last, tensor in self._modules.get(module, {}).items()}
        if is_parameter:
            parent, _, stem = module.rpartition(".")
            beside = self._modules.get(parent, {}).items()
            tensors |= {last.removeprefix(stem): one for last, one in beside if f"{last}_".startswith(f"{stem}_")}
        return tensors

    def has(self, module: str, *suffixes: str) -> bool:
        """Return whether `module` has a tensor with any of the suffixes."""
        return any(module + suffix in self.tensors for suffix in suffixes)

    def with_scale_type(self, scheme: Scheme, scales: str) -> Scheme:
        """Return `scheme` with fp16 scales if it is for integer weights alone, and the tensor `scales` has that type.

        No config says which 16-bit type such scales have, and neither type holds the other's values.
        """
        stored = self.tensors.get(scales)
        if scheme.weights.element.is_integer and scheme.activations is None and stored and stored.dtype == "F16":
            return replace(scheme, weights=replace(scheme.weights, scale=FP16))
        return scheme

    def plain_scheme(self, weight: str) -> Scheme | None:
        """Return the scheme of the tensor named `weight` if it holds unquantized floats, and otherwise None."""
        stored = self.tensors.get(weight)
        if stored is None or stored.dtype not in WEIGHT_ELEMENTS:
            return None
        return PLAIN[WEIGHT_ELEMENTS[stored.dtype]]
