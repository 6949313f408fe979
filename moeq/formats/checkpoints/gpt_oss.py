"""The format `quant_method: mxfp4`, in which gpt-oss is published."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from moeq.formats.checkpoints.base import CheckpointFormat
from moeq.formats.checkpoints.ignore_lists import ignored_names
from moeq.formats.checkpoints.metadata import CheckpointMetadata
from moeq.formats.checkpoints.output_manifest import OutputManifest, WriteOptions
from moeq.formats.checkpoints.stored_layer import StoredLayer
from moeq.formats.codec import ExpertCodec
from moeq.formats.elements import E8M0
from moeq.formats.fields import Field, floats
from moeq.formats.layouts.base import ArrayType, Layout
from moeq.formats.moe import ExpertShape
from moeq.formats.naming import NAMINGS, ExpertNaming, WeightName
from moeq.formats.schemes import SCHEMES, Scheme
from moeq.json_types import Json

SCHEME, NAMING = SCHEMES["mxfp4"], NAMINGS["gpt-oss"]
BLOCK_NAMES = tuple(replace(weight_name, transposed=False) for weight_name in NAMING.weight_names)
"""The names of the quantized experts, which unlike the unquantized ones have their outputs first."""
BLOCK_BYTES = 16


@dataclass(frozen=True)
class Blocks(Layout):
    """A layout that gives each MX block of codes a row of its own: [N, K / 2] becomes [N, K / 32, 16]."""

    name = "blocks"

    def output_type(self, original: ArrayType) -> ArrayType:
        rows, row_bytes = original.shape
        return ArrayType((rows, row_bytes // BLOCK_BYTES, BLOCK_BYTES), original.dtype)

    def apply(self, array: np.ndarray) -> np.ndarray:
        return array.reshape(len(array), -1, BLOCK_BYTES)

    def undo(self, array: np.ndarray, original: ArrayType) -> np.ndarray:
        return array.reshape(original.shape)


class GptOss(CheckpointFormat):
    """The format of stacked MXFP4 experts, for which each engine chooses the activations' type itself."""

    name = quant_method = "mxfp4"
    model_types = ("gpt_oss",)
    summary = "mxfp4, whose activations each engine chooses"

    def supports(self, scheme: Scheme) -> bool:
        return scheme == SCHEME

    def unsupported_reason(self, scheme: Scheme, shape: ExpertShape) -> str | None:
        if not scheme.quantized:
            return "engines take all of its layers for MXFP4, so none can stay unquantized"
        if reason := super().unsupported_reason(scheme, shape):
            return reason
        if not shape.gated or shape.bias is None:
            return "it needs gates and biases"
        return None

    def supports_linear(self, linear: Scheme, experts: Sequence[Scheme]) -> bool:
        return False

    def weight_names(self, naming: ExpertNaming) -> tuple[WeightName, ...]:
        return BLOCK_NAMES

    def fields(self, scheme: Scheme) -> tuple[Field, ...]:
        return Field("_blocks", "U8", "codes", (Blocks(),)), floats("_scales", "scales", E8M0)

    def parse_config(self, metadata: CheckpointMetadata, module: str) -> Scheme | None:
        return SCHEME if metadata.has(module, "_blocks") else None

    def build_config(self, manifest: OutputManifest, options: WriteOptions) -> dict[str, Json]:
        config = {"quant_method": "mxfp4", "modules_to_not_convert": ignored_names(manifest)}
        return {"quantization_config": {**config, **manifest.kv_cache_keys}}

    def read_layer(
        self, metadata: CheckpointMetadata, prefix: str, naming: ExpertNaming, count: int | None
    ) -> ExpertCodec | None:
        if metadata.has(BLOCK_NAMES[-1].module(prefix), "_blocks"):
            return StoredLayer(metadata, prefix, NAMING, BLOCK_NAMES, self.read_matrix).codec(count)
        return super().read_layer(metadata, prefix, naming, count)
