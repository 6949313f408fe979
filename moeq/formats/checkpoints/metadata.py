"""The configs and tensor headers from which a format reads what a checkpoint holds."""

from collections.abc import Mapping
from dataclasses import dataclass

from moeq.formats.dtypes import WEIGHT_ELEMENTS, TensorType
from moeq.formats.schemes import PLAIN, Scheme
from moeq.json_types import Json


@dataclass(frozen=True)
class CheckpointMetadata:
    """A checkpoint's JSON files and the type of each of its tensors, without their data."""

    documents: Mapping[str, Json]
    """The contents of config.json and of the formats' `quant_config_files`, by file name."""
    tensors: Mapping[str, TensorType]

    @property
    def quantization(self) -> Json:
        """The `quantization_config` of the model or of its text model; empty if there is none."""
        config = self.documents["config.json"]
        text_config = config.get("text_config") or {}
        return config.get("quantization_config") or text_config.get("quantization_config") or {}

    def has(self, module: str, *suffixes: str) -> bool:
        """Return whether `module` has a tensor with any of the suffixes."""
        return any(module + suffix in self.tensors for suffix in suffixes)

    def plain_scheme(self, weight: str) -> Scheme | None:
        """Return the scheme of the tensor named `weight` if it holds unquantized floats, and otherwise None."""
        stored = self.tensors.get(weight)
        if stored is None or stored.dtype not in WEIGHT_ELEMENTS:
            return None
        return PLAIN[WEIGHT_ELEMENTS[stored.dtype]]
