"""`quant_method: mxfp4`, the form in which gpt-oss is published. Each engine chooses the activations' type itself."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from moeq.formats.checkpoints.base import CheckpointFormat
from moeq.formats.checkpoints.ignore_lists import ignored_names
from moeq.formats.checkpoints.metadata import CheckpointMetadata
from moeq.formats.checkpoints.output_manifest import OutputManifest, WriteOptions
from moeq.formats.codec import ExpertCodec
from moeq.formats.elements import E8M0
from moeq.formats.fields import Field, floats
from moeq.formats.layouts.base import Like
from moeq.formats.moe import ExpertShape
from moeq.formats.naming import NAMINGS, ExpertNaming, WeightName
from moeq.formats.schemes import SCHEMES, Scheme
from moeq.json_types import Json

SCHEME, NAMING = SCHEMES["mxfp4"], NAMINGS["gpt-oss"]


@dataclass(frozen=True)
class Blocks:
    """[N, K/2] to [N, K/32, 16]."""

    name = "blocks"

    def apply(self, array: np.ndarray) -> np.ndarray:
        return array.reshape(len(array), -1, 16)

    def undo(self, array: np.ndarray, like: Like) -> np.ndarray:
        return array.reshape(like.shape)


class GptOss(CheckpointFormat):
    name = quant_method = "mxfp4"
    model_types = ("gpt_oss",)
    summary = "mxfp4, whose activations each engine chooses"

    def supports(self, scheme: Scheme) -> bool:
        return scheme == SCHEME

    def unsupported_reason(self, scheme: Scheme, shape: ExpertShape) -> str | None:
        if not scheme.quantized:
            return "engines take all of its layers for MXFP4, so none can stay unquantized"
        return super().unsupported_reason(scheme, shape) or (
            None if shape.gated and shape.bias else "it needs gates and biases"
        )

    def supports_linear(self, linear: Scheme, experts: Sequence[Scheme]) -> bool:
        return False

    def weight_names(self, naming: ExpertNaming) -> tuple[WeightName, ...]:
        return NAMING.weight_names

    def fields(self, scheme: Scheme) -> tuple[Field, ...]:
        return Field("_blocks", "U8", "codes", (Blocks(),)), floats("_scales", "scales", E8M0)

    def parse_config(self, metadata: CheckpointMetadata, module: str) -> Scheme | None:
        return SCHEME if metadata.has(module, "_blocks") else None

    def build_config(self, manifest: OutputManifest, options: WriteOptions) -> dict[str, Json]:
        config = {"quant_method": "mxfp4", "modules_to_not_convert": ignored_names(manifest), **options.kv_cache}
        return {"quantization_config": config}

    def read_layer(
        self, metadata: CheckpointMetadata, block: str, naming: ExpertNaming, count: int | None
    ) -> ExpertCodec | None:
        return super().read_layer(metadata, block, NAMING, count)
