"""The format `quant_method: w4afp8`, which SGLang reads, and TensorRT-LLM by way of ModelOpt's file."""

from collections.abc import Sequence
from dataclasses import replace

from moeq.formats.checkpoints import modelopt
from moeq.formats.checkpoints.base import CheckpointFormat
from moeq.formats.checkpoints.fp8 import Fp8
from moeq.formats.checkpoints.ignore_lists import ignored_names
from moeq.formats.checkpoints.metadata import CheckpointMetadata
from moeq.formats.checkpoints.output_manifest import OutputManifest, WriteOptions
from moeq.formats.codec import ExpertCodec
from moeq.formats.elements import BF16, FP32
from moeq.formats.fields import Field, fields_as_found, floats
from moeq.formats.layouts.shapes import FLAT
from moeq.formats.naming import ExpertNaming, WeightName
from moeq.formats.schemes import SCHEMES, Scheme
from moeq.json_types import Json

EXPERT_SCHEME = SCHEMES["w4a8-fp8"]
LINEAR_SCHEME = SCHEMES["fp8-block"]
INPUT_SCALE = ".input_scale"
SHORT_NAMES = {"gate": "w1", "up": "w3", "down": "w2"}
ALSO_DECLARED = {"also_declared_in": modelopt.QUANT_CONFIG_FILE}
"""The key of `quantization_config` by which config.json alone shows that ModelOpt's file was written too."""


class W4AFp8(CheckpointFormat):
    """The format with int4 experts for FP8 activations, and block FP8 for the other linear modules."""

    name = quant_method = "w4afp8"
    summary = "w4a8-fp8 in groups of 128"

    def supports(self, scheme: Scheme) -> bool:
        return scheme in (EXPERT_SCHEME, EXPERT_SCHEME.with_static_activations())

    def supports_linear(self, linear: Scheme, experts: Sequence[Scheme]) -> bool:
        return linear == LINEAR_SCHEME

    def fields(self, scheme: Scheme) -> tuple[Field, ...]:
        if not scheme.weights.element.is_integer:
            return Fp8().fields(scheme)
        fields = [Field(".weight", "I8", "codes"), floats(".weight_scale_inv", "scales", BF16)]
        if scheme.static:
            fields.append(floats(INPUT_SCALE, "input_scale", FP32, FLAT))
        return tuple(fields)

    def parse_config(self, metadata: CheckpointMetadata, module: str) -> Scheme | None:
        codes = metadata.tensors.get(f"{module}.weight")
        if codes is None or codes.dtype != "I8":
            return Fp8().parse_config(metadata, module)
        scheme = EXPERT_SCHEME.with_group(int(metadata.quantization.get("group_size", 128)))
        static = metadata.has(module, INPUT_SCALE) or metadata.has(module.rpartition(".")[0], f".w2{INPUT_SCALE}")
        return scheme.with_static_activations() if static else scheme

    def build_config(self, manifest: OutputManifest, options: WriteOptions) -> dict[str, Json]:
        config: Json = {"quant_method": "w4afp8", "modules_to_not_convert": ignored_names(manifest)}
        config |= manifest.kv_cache_keys
        if not options.modelopt_file:
            return {"quantization_config": config}
        return {"quantization_config": config | ALSO_DECLARED, modelopt.QUANT_CONFIG_FILE: _modelopt_file(manifest)}

    def read_layer(
        self, metadata: CheckpointMetadata, prefix: str, naming: ExpertNaming, count: int | None
    ) -> ExpertCodec | None:
        codec = super().read_layer(metadata, prefix, naming, count)
        if codec is None or not codec.scheme.static or metadata.has(codec.weight_names[-1].module(prefix), INPUT_SCALE):
            return codec
        renamed = [_with_short_name(metadata, prefix, weight_name, fields) for weight_name, fields in codec.fields]
        return replace(codec, fields=tuple(renamed))


def _modelopt_file(manifest: OutputManifest) -> Json:
    """Return the declaration that TensorRT-LLM's own script for DeepSeek-R1 gives these tensors."""
    layers = {f"{prefix}.experts": {"quant_algo": "W4A8_AWQ"} for prefix in manifest.quantized_layers}
    layers |= {module: {"quant_algo": "FP8_BLOCK_SCALES"} for module in manifest.linears}
    return {"quantization": {"quant_algo": modelopt.MIXED, "kv_cache_quant_algo": None, "quantized_layers": layers}}


def _with_short_name(
    metadata: CheckpointMetadata, prefix: str, weight_name: WeightName, fields: tuple[Field, ...]
) -> tuple[WeightName, tuple[Field, ...]]:
    """Return a matrix's name and fields as DeepSeek's published files have them, with the input scale set apart.

    Those files have `w1.input_scale` beside `gate_proj.weight`, and so on. So the projection's name moves from the
    stem into each suffix.
    """
    stem, _, projection = weight_name.stem.rpartition(".")
    renamed = []
    for field in fields:
        owner = SHORT_NAMES[weight_name.projections[0]] if field.suffix == INPUT_SCALE else projection
        renamed.append(replace(field, suffix=f".{owner}{field.suffix}"))
    weight_name = replace(weight_name, stem=stem)
    return weight_name, fields_as_found(renamed, weight_name.module(prefix), metadata.tensors)
