"""The format of FastDeploy's own W4A8 and W4AFP8 checkpoints, in which the whole model follows Paddle's conventions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from moeq.errors import MoeqError
from moeq.formats.checkpoints import fastdeploy_files
from moeq.formats.checkpoints.base import CheckpointFormat
from moeq.formats.checkpoints.metadata import CheckpointMetadata
from moeq.formats.checkpoints.output_manifest import OutputManifest, WriteOptions
from moeq.formats.checkpoints.placement import Placement
from moeq.formats.checkpoints.replaced_keys import model_config, with_keys
from moeq.formats.codec import ExpertCodec
from moeq.formats.dtypes import TensorType
from moeq.formats.elements import INT4
from moeq.formats.fields import Field
from moeq.formats.layouts.shapes import FLAT, Transposed
from moeq.formats.layouts.values import Times
from moeq.formats.moe import ExpertShape
from moeq.formats.naming import GATE_UP, ExpertNaming, WeightName
from moeq.formats.schemes import SCHEMES, WHOLE, Scheme
from moeq.formats.targets.paddle import ROTATION, kernel_variant, rotation_reason
from moeq.json_types import Json

MIX_QUANT = "mix_quant"
QUANT_TYPES = {"w4a8": "w4a8", "w4a8-fp8": "w4afp8"}
"""FastDeploy's `moe_quant_type` for each scheme."""
CODES = Field(".quant_weight", "I8", "codes", (Transposed(1),))
HIDDEN_MULTIPLE = 64


def fastdeploy_config(config: Json) -> Json:
    """Return a config with the keys by which FastDeploy knows its format and its model, where transformers' differ.

    Without them it would take the default for rotary embeddings, and leave out ERNIE's correction bias, in silence.
    """
    dtype = config.get("torch_dtype") or config.get("dtype") or "bfloat16"
    keys = {"dtype": None, "torch_dtype": dtype}
    if is_declared(config):
        keys = {"dtype": dtype, "torch_dtype": None, "transformers_version": None}
    if isinstance(rope := config.get("rope_parameters"), dict):
        keys |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        if rope.get("rope_type", "default") != "default":
            keys["rope_scaling"] = rope
    if config.get("model_type") in FastDeploy.model_types:
        keys["moe_use_aux_free"] = True
    return with_keys(config, keys)


def is_declared(config: Json) -> bool:
    """Return whether a config declares FastDeploy's own format."""
    return (config.get("quantization_config") or {}).get("quantization") == MIX_QUANT


@dataclass(frozen=True)
class FastDeploy(CheckpointFormat):
    """The format `fastdeploy`, for one tensor-parallel size. Codes are plain: the engine shuffles them as it loads."""

    tp: int = 1

    name = "fastdeploy"
    quant_method = MIX_QUANT
    summary = "w4a8 with --static-activations, and w4a8-fp8"
    model_types = ("ernie4_5_moe",)
    cuts_ranks = True

    def for_ranks(self, tp: int) -> CheckpointFormat:
        return FastDeploy(tp)

    def adapt(self, scheme: Scheme, shape: ExpertShape) -> Scheme:
        return kernel_variant(scheme) if scheme.name in QUANT_TYPES else scheme

    def supports(self, scheme: Scheme) -> bool:
        return scheme.name in QUANT_TYPES and _parse_scheme(_build_scheme(scheme)) == scheme

    def supports_linear(self, linear: Scheme, experts: Sequence[Scheme]) -> bool:
        return False

    def unsupported_reason(self, scheme: Scheme, shape: ExpertShape) -> str | None:
        if scheme.down_rotation and (reason := rotation_reason(scheme, shape)):
            return reason
        if not self.supports(scheme):
            return f"it holds {self.summary}, not {scheme}"
        if shape.bias or not shape.gated:
            return "its experts have a gate, and no biases"
        if shape.hidden % (multiple := scheme.weights.block[1] or HIDDEN_MULTIPLE):
            return f"the hidden size {shape.hidden} is no multiple of {multiple}"
        if shape.intermediate % (scheme.down_rotation * self.tp):
            share = f"{shape.intermediate / self.tp:g} of the {shape.intermediate} channels"
            return f"each rank would have {share}, no multiple of the Hadamard size {scheme.down_rotation}"
        return None

    def fields(self, scheme: Scheme) -> tuple[Field, ...]:
        return self.expert_fields(scheme, WeightName("", GATE_UP))

    def expert_fields(self, scheme: Scheme, weight_name: WeightName) -> tuple[Field, ...]:
        """Store each scale as an absmax. Down's inputs are larger, as the kernel's Hadamard is not normalised."""
        assert scheme.activations is not None
        gain = math.sqrt(scheme.down_rotation) if "down" in weight_name.projections else 1.0
        scales = Field(".weight_scale", "F32", "scales", (Times(INT4.max / gain),))
        if not scheme.static:
            return CODES, scales
        to_absmax = Times(scheme.activations.element.max * gain)
        return CODES, scales.then(FLAT), Field(".activation_scale", "F32", "input_scale", (to_absmax, FLAT))

    def weight_names(self, naming: ExpertNaming) -> tuple[WeightName, ...]:
        start = "experts.{e}." if self.tp == 1 else "experts.{e}.rank{rank}."
        return WeightName(f"{start}up_gate_proj", GATE_UP), WeightName(f"{start}down_proj", ("down",))

    def codec(self, scheme: Scheme, shape: ExpertShape, naming: ExpertNaming) -> ExpertCodec:
        return replace(super().codec(scheme, shape, naming.per_expert), tp=self.tp)

    def build_config(self, manifest: OutputManifest, options: WriteOptions) -> dict[str, Json]:
        config = {"quantization": MIX_QUANT, "is_quantized": True, "is_permuted": False, "tp": self.tp}
        return {"quantization_config": config | _build_scheme(manifest.schemes[0])}

    def edit_config(self, config: Json) -> Json:
        return fastdeploy_config(config)

    def place(self, tensors: Mapping[str, TensorType], config: Json) -> dict[str, Placement]:
        for key in ("num_attention_heads", "num_key_value_heads"):
            if (config.get(key) or 0) % self.tp:
                raise MoeqError(
                    f"{key} is {config[key]}, which {self.tp} ranks cannot share equally. Use another --tp."
                )
        return fastdeploy_files.place(tensors, self.tp)

    def recognises(self, metadata: CheckpointMetadata) -> bool:
        return is_declared(metadata.documents["config.json"])

    def find_placements(self, metadata: CheckpointMetadata) -> dict[str, Placement]:
        config = metadata.quantization
        others = [key for key in ("dense_quant_type", "kv_cache_quant_type", "modules_to_quant") if config.get(key)]
        if config.get("is_permuted", True) or others or _parse_scheme(config) is None:
            raise MoeqError(
                "Of FastDeploy's checkpoints, moeq reads those with plain W4A8 or W4AFP8 experts (is_permuted: false) "
                "and nothing else quantized. Start from the unquantized model, as transformers saves it."
            )
        return fastdeploy_files.find_placements(metadata.tensors, _read_tp(metadata))

    def parse_config(self, metadata: CheckpointMetadata, module: str) -> Scheme | None:
        return None

    def read_layer(
        self, metadata: CheckpointMetadata, prefix: str, naming: ExpertNaming, count: int | None
    ) -> ExpertCodec | None:
        format, scheme = FastDeploy(_read_tp(metadata)), _parse_scheme(metadata.quantization)
        down = metadata.tensors.get(format.weight_names(naming)[-1].module(prefix) + CODES.suffix)
        if scheme is None or down is None or not count or not naming.gated:
            return None
        row_bytes, hidden = down.shape
        shape = ExpertShape(count, hidden, INT4.code_count(row_bytes) * format.tp)
        if reason := format.unsupported_reason(scheme, shape):
            raise MoeqError(f"FastDeploy cannot compute the experts of {prefix} as config.json has them: {reason}.")
        return format.codec(scheme, shape, naming)

    def declaration_problems(self, metadata: CheckpointMetadata) -> list[str]:
        config = metadata.documents["config.json"]
        wanted = fastdeploy_config(model_config(config))
        return [
            f"config.json has {key} = {config.get(key)!r}, where FastDeploy needs {wanted.get(key)!r}. Restore it."
            for key in sorted(wanted.keys() | config.keys())
            if config.get(key) != wanted.get(key) and not key.startswith("moeq")
        ]


def _read_tp(metadata: CheckpointMetadata) -> int:
    tp = metadata.quantization.get("tp", 1)
    if not 1 <= tp <= len(metadata.tensors):
        raise ValueError(f"tp is {tp}")
    return tp


def _build_scheme(scheme: Scheme) -> Json:
    """Return the keys of `quantization_config` that declare the experts' scheme."""
    keys: Json = {"moe_quant_type": QUANT_TYPES[scheme.name], "hadamard_block_size": scheme.down_rotation}
    return keys if scheme.static else keys | {"moe_dynamic_quant": True}


def _parse_scheme(config: Json) -> Scheme | None:
    """Return the scheme that `quantization_config` declares, or None if FastDeploy has no such kernel."""
    name = next((name for name, theirs in QUANT_TYPES.items() if theirs == config.get("moe_quant_type")), None)
    if name is None or (name == "w4a8" and config.get("moe_dynamic_quant")):
        return None
    scheme = replace(SCHEMES[name].with_group(WHOLE), down_rotation=int(config.get("hadamard_block_size", ROTATION)))
    return kernel_variant(scheme if config.get("moe_dynamic_quant") else scheme.with_static_activations())
