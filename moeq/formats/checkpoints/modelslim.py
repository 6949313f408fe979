"""The format that Huawei's msModelSlim exports, and that vllm-ascend reads."""

from collections.abc import Sequence

import numpy as np

from moeq.errors import MoeqError
from moeq.formats.checkpoints.base import CheckpointFormat
from moeq.formats.checkpoints.kv_cache import VENDOR_TENSOR, CacheSpec, KVCache
from moeq.formats.checkpoints.metadata import CheckpointMetadata
from moeq.formats.checkpoints.modelslim_static import STATIC_W8A8, read_static, static_fields
from moeq.formats.checkpoints.output_manifest import OutputManifest, WriteOptions
from moeq.formats.checkpoints.stored_matrix import Reading, StoredMatrix
from moeq.formats.elements import BF16, FP32, INT8, ElementType
from moeq.formats.fields import Constant, Field, Matrix, floats, scale_factor
from moeq.formats.layouts.ascend import ASCEND_INT4_PACK
from moeq.formats.layouts.values import Narrow
from moeq.formats.moe import ExpertShape
from moeq.formats.naming import WeightName
from moeq.formats.schemes import SCHEMES, WHOLE, Scheme
from moeq.formats.targets.derived import ScaleBias
from moeq.json_types import Json

QUANT_CONFIG_FILE = "quant_model_description.json"
VERSION = "1.0.0"
KV_CACHE_KEYS = ("kv_cache_type", "fa_quant_type")
W8A8, W4A8 = SCHEMES["w8a8"], SCHEMES["w4a8"].with_group(WHOLE)
TYPES = {W8A8: "W8A8_DYNAMIC", W4A8: "W4A8_DYNAMIC", STATIC_W8A8: "W8A8"}
"""The name that the description gives to each scheme that the format holds."""
STATIC_TYPES = ("W8A8", "W8A8_MIX")
"""The types with static activations. The second is read but not written."""
INPUT_CHUNKS = 16
"""The number of columns of `scale_bias` where ranks split a matrix by its inputs, so that each can sum its own."""


def _symmetric(matrix: Matrix, offsets: np.ndarray) -> Matrix:
    """Return `matrix` as it is, after refusing any offset that is not zero."""
    if offsets.any():
        raise MoeqError(
            "A weight_offset is not zero, and moeq cannot read asymmetric weights. Start from the unquantized model."
        )
    return matrix


OFFSET = Field(".weight_offset", "F32", Constant(0, shaped_like="bias"), (Narrow(FP32),), fold=_symmetric)
PER_ROW = (floats(".weight_scale", "scales", FP32), OFFSET)
PER_GROUP = (
    floats(".weight_scale_second", "scales", FP32),
    Field(".weight_offset_second", "F32", Constant(0, shaped_like="scales"), (Narrow(FP32),), fold=_symmetric),
    scale_factor(".weight_scale", shaped_like="bias"),
    OFFSET,
)
"""The scales of int4 in groups, which are read but not written, since vllm-ascend has dropped them."""


def _fields(scheme: Scheme, bias_chunks: int) -> tuple[Field, ...]:
    """Return the tensors of one matrix. In int4, its `scale_bias` has `bias_chunks` columns."""
    if scheme.weights.element == INT8:
        return Field(".weight", "I8", "codes"), *PER_ROW
    scales = PER_ROW if scheme.weights.block[1] == WHOLE else PER_GROUP
    scale_bias = Field(".scale_bias", "F32", ScaleBias(bias_chunks))
    return Field(".weight", "I8", "codes", (ASCEND_INT4_PACK,)), *scales, scale_bias


class ModelSlim(CheckpointFormat):
    """The format in which a description file gives the type of every tensor, and config.json says nothing."""

    name = "modelslim"
    quant_method = "ascend"
    quant_config_files = (QUANT_CONFIG_FILE,)
    mixes_schemes = True
    summary = "w8a8 and w4a8, with one scale per row, and with dynamic activations in the experts"

    def recognises(self, metadata: CheckpointMetadata) -> bool:
        method = metadata.quantization.get("quant_method")
        return QUANT_CONFIG_FILE in metadata.documents and method in (None, self.quant_method)

    def adapt(self, scheme: Scheme, shape: ExpertShape) -> Scheme:
        if scheme.weights.element.is_integer and self.supports(scheme.with_group(WHOLE)):
            return scheme.with_group(WHOLE)
        return scheme

    def supports(self, scheme: Scheme) -> bool:
        return scheme in (W8A8, W4A8)

    def size_multiple(self, scheme: Scheme) -> int:
        return INPUT_CHUNKS if scheme == W4A8 else 1

    def supports_linear(self, linear: Scheme, experts: Sequence[Scheme]) -> bool:
        return linear in (W8A8, STATIC_W8A8)

    def fields(self, scheme: Scheme) -> tuple[Field, ...]:
        """Return a linear module's tensors. In int4, which is only read, it is taken to be split by its inputs."""
        return self.linear_fields(scheme, BF16)

    def linear_fields(self, scheme: Scheme, model_element: ElementType) -> tuple[Field, ...]:
        fields = _fields(scheme, INPUT_CHUNKS)
        return (*fields, *static_fields(model_element)) if scheme.static else fields

    def expert_fields(self, scheme: Scheme, weight_name: WeightName) -> tuple[Field, ...]:
        return _fields(scheme, INPUT_CHUNKS if "down" in weight_name.projections else 1)

    def read_declared(self, matrix: StoredMatrix) -> Reading | None:
        if matrix.checkpoint.documents[QUANT_CONFIG_FILE].get(f"{matrix.module}.weight") in STATIC_TYPES:
            return read_static(matrix, _fields(W8A8, INPUT_CHUNKS))
        return super().read_declared(matrix)

    def parse_config(self, metadata: CheckpointMetadata, module: str) -> Scheme | None:
        description = metadata.documents[QUANT_CONFIG_FILE]
        kind = description.get(f"{module}.weight", "FLOAT")
        if kind == "FLOAT":
            return None
        if kind == TYPES[W8A8]:
            return W8A8
        if kind == TYPES[W4A8] and description.get("version") == VERSION:
            if metadata.has(module, PER_GROUP[0].suffix):
                return W4A8.with_group(int(description["group_size"]))
            return W4A8
        raise MoeqError(
            f"{QUANT_CONFIG_FILE} gives {module} the type {kind}, version {description.get('version')}, "
            "which moeq cannot read. Start from the unquantized model."
        )

    def parse_kv_cache(self, metadata: CheckpointMetadata) -> KVCache | None:
        """Return the int8 cache that the description declares. Its keys include the types of the cache's tensors."""
        description = metadata.documents[QUANT_CONFIG_FILE]
        keys = {key: description[key] for key in KV_CACHE_KEYS if description.get(key)}
        if not keys:
            return None
        types = {name: kind for name, kind in description.items() if VENDOR_TENSOR.search(name)}
        return KVCache(CacheSpec("int8"), self.name, keys | types)

    def build_config(self, manifest: OutputManifest, options: WriteOptions) -> dict[str, Json]:
        """Return the description, which lists even a tied `lm_head`: the engine looks up every linear module."""
        types = dict.fromkeys([*manifest.tensors, "lm_head.weight"], "FLOAT")
        for prefix, codec in manifest.layers.items():
            if codec.scheme.quantized:
                names = (name for name in codec.tensors(prefix) if not name.endswith(".bias"))
                types |= dict.fromkeys(names, TYPES[codec.scheme])
        for module, scheme in manifest.linears.items():
            types |= {module + field.suffix: TYPES[scheme] for field in self.fields(scheme)}
        header = {"version": VERSION, "model_quant_type": TYPES[manifest.schemes[0]], "group_size": 0}
        return {QUANT_CONFIG_FILE: header | dict(sorted(types.items())) | dict(manifest.kv_cache_keys)}
