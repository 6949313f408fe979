"""msModelSlim's export, which vllm-ascend reads. A side file declares it, and config.json says nothing."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from moeq.errors import MoeqError
from moeq.formats.checkpoints.base import CheckpointFormat
from moeq.formats.checkpoints.metadata import CheckpointMetadata
from moeq.formats.checkpoints.output_manifest import OutputManifest, WriteOptions
from moeq.formats.elements import FP32, INT8
from moeq.formats.fields import Field, Matrix, floats, scale_factor
from moeq.formats.layouts.ascend import ASCEND_INT4_PACK, ascend_scale_bias
from moeq.formats.layouts.values import Narrow
from moeq.formats.moe import ExpertShape
from moeq.formats.naming import WeightName
from moeq.formats.schemes import SCHEMES, WHOLE, Scheme
from moeq.json_types import Json

SIDE_FILE = "quant_model_description.json"
VERSION = "1.0.0"
KV_CACHE_KEYS = ("kv_cache_type", "fa_quant_type")
KV_CACHE_TENSORS = (".kv_cache_scale", ".kv_cache_offset", ".fa_q.", ".fa_k.", ".fa_v.")
W8A8, W4A8 = SCHEMES["w8a8"], SCHEMES["w4a8"].with_group(WHOLE)
TYPES = {W8A8: "W8A8_DYNAMIC", W4A8: "W4A8_DYNAMIC"}
DOWN_CHUNKS = 16
"""down's `scale_bias` has a column for each sixteenth of its inputs, so that each rank can sum its own."""


@dataclass(frozen=True)
class ScaleBias:
    chunks: int

    def __call__(self, matrix: Matrix) -> np.ndarray:
        scales = matrix.parts["scales"][:, :1]  # only rows are written; groups need the shape alone, to be read
        return ascend_scale_bias(matrix.codes, scales, self.chunks)


def _row_zeros(matrix: Matrix) -> np.ndarray:
    return np.zeros((matrix.shape[0], 1), np.float32)


def _row_ones(matrix: Matrix) -> np.ndarray:
    return _row_zeros(matrix) + 1


def _group_zeros(matrix: Matrix) -> np.ndarray:
    return np.zeros_like(matrix.parts["scales"])


def _symmetric(matrix: Matrix, offsets: np.ndarray) -> Matrix:
    if offsets.any():
        raise MoeqError(
            "A weight_offset is not zero, and moeq cannot read asymmetric weights. Start from the unquantized model."
        )
    return matrix


OFFSET = Field(".weight_offset", "F32", _row_zeros, (Narrow(FP32),), _symmetric)
PER_ROW = (floats(".weight_scale", "scales", FP32), OFFSET)
PER_GROUP = (
    floats(".weight_scale_second", "scales", FP32),
    Field(".weight_offset_second", "F32", _group_zeros, (Narrow(FP32),), _symmetric),
    scale_factor(".weight_scale", _row_ones),
    OFFSET,
)
"""Read, but not written: vllm-ascend has dropped it."""


class ModelSlim(CheckpointFormat):
    name, quant_method = "modelslim", "ascend"
    side_files = (SIDE_FILE,)
    mixes_schemes = True
    summary = "w8a8 and w4a8, with one scale per row and dynamic activations"

    def recognises(self, metadata: CheckpointMetadata) -> bool:
        return SIDE_FILE in metadata.documents and metadata.quantization.get("quant_method") in (
            None,
            self.quant_method,
        )

    def adapt(self, scheme: Scheme, shape: ExpertShape) -> Scheme:
        return scheme.with_group(WHOLE) if scheme.name in (W8A8.name, W4A8.name) else scheme

    def supports(self, scheme: Scheme) -> bool:
        return scheme in TYPES

    def size_multiple(self, scheme: Scheme) -> int:
        return DOWN_CHUNKS if scheme == W4A8 else 1

    def supports_linear(self, linear: Scheme, experts: Sequence[Scheme]) -> bool:
        return linear == W8A8

    def expert_fields(self, scheme: Scheme, weight_name: WeightName) -> tuple[Field, ...]:
        return self.fields(scheme, DOWN_CHUNKS if "down" in weight_name.projections else 1)

    def fields(self, scheme: Scheme, chunks: int = DOWN_CHUNKS) -> tuple[Field, ...]:
        if scheme.weights.element == INT8:
            return Field(".weight", "I8", "codes"), *PER_ROW
        scales = PER_ROW if scheme.weights.block[1] == WHOLE else PER_GROUP
        bias = Field(".scale_bias", "F32", ScaleBias(chunks))
        return Field(".weight", "I8", "codes", (ASCEND_INT4_PACK,)), *scales, bias

    def parse_config(self, metadata: CheckpointMetadata, module: str) -> Scheme | None:
        description = metadata.documents[SIDE_FILE]
        kind = description.get(f"{module}.weight", "FLOAT")
        if kind == "FLOAT":
            return None
        if kind == TYPES[W8A8]:
            return W8A8
        if kind == TYPES[W4A8] and description.get("version") == VERSION:
            return W4A8.with_group(
                int(description["group_size"]) if metadata.has(module, PER_GROUP[0].suffix) else WHOLE
            )
        raise MoeqError(
            f"{SIDE_FILE} gives {module} the type {kind}, version {description.get('version')}, which moeq cannot "
            "read. Start from the unquantized model."
        )

    def read_kv_cache(self, metadata: CheckpointMetadata) -> Json:
        """Returns also the types that the side file gives to the cache's scales and offsets."""
        description = metadata.documents[SIDE_FILE]
        declaration = {key: description[key] for key in KV_CACHE_KEYS if description.get(key)}
        if declaration:
            declaration |= {
                name: kind for name, kind in description.items() if any(p in name for p in KV_CACHE_TENSORS)
            }
        return declaration

    def build_config(self, manifest: OutputManifest, options: WriteOptions) -> dict[str, Json]:
        """Every tensor is listed, and so is a tied `lm_head`: the engine looks up each linear module's weight."""
        types = dict.fromkeys([*manifest.tensors, "lm_head.weight"], "FLOAT")
        for block, codec in manifest.layers.items():
            if codec.scheme.quantized:
                names = (name for name in codec.tensors(block) if not name.endswith(".bias"))
                types |= dict.fromkeys(names, TYPES[codec.scheme])
        for module, scheme in manifest.linears.items():
            types |= {module + field.suffix: TYPES[scheme] for field in self.fields(scheme)}
        header = {"version": VERSION, "model_quant_type": TYPES[manifest.schemes[0]], "group_size": 0}
        return {SIDE_FILE: header | dict(sorted(types.items())) | dict(options.kv_cache)}
