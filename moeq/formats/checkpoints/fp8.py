"""The format `quant_method: fp8`, in which DeepSeek and Qwen publish, and DeepSeek-V4's variant of it."""

from collections.abc import Sequence
from dataclasses import replace

from moeq.formats.checkpoints.base import CheckpointFormat
from moeq.formats.checkpoints.fp8_blocks import block_fp8, is_block_fp8, is_blocked, scale_fmt, with_scale_fmt
from moeq.formats.checkpoints.ignore_lists import ignored_names
from moeq.formats.checkpoints.kv_cache import ALGORITHM_KEY, FUSED, CacheSpec, CacheStorage, KVCache
from moeq.formats.checkpoints.metadata import CheckpointMetadata
from moeq.formats.checkpoints.output_manifest import OutputManifest, WriteOptions
from moeq.formats.elements import E8M0, FP32
from moeq.formats.fields import Field, floats
from moeq.formats.layouts.shapes import SCALAR
from moeq.formats.layouts.values import Narrow
from moeq.formats.moe import ExpertShape
from moeq.formats.naming import WeightName
from moeq.formats.schemes import FP8_PER_TENSOR, MXFP4, MXFP8, SCHEMES, Scheme, identify
from moeq.json_types import Json

PER_TENSOR = SCHEMES["fp8-tensor"]
FP4_EXPERTS = replace(SCHEMES["mxfp4-a8"], activations=MXFP8)
"""The scheme of DeepSeek-V4's FP4 experts."""
CODES = Field(".weight", "F8_E4M3", "codes")


class Fp8(CheckpointFormat):
    """The format with one FP8 scheme for the whole model, with scales per tensor or per block."""

    name = quant_method = "fp8"
    summary = "fp8-tensor, and FP8 blocks with dynamic activations"
    cache_storage = CacheStorage(
        {"k": ".k_scale", "v": ".v_scale", "q": ".q_scale", "prob": ".prob_output_scale"}, holds=(FUSED,)
    )

    def supports(self, scheme: Scheme) -> bool:
        return scheme in (PER_TENSOR, PER_TENSOR.with_static_activations()) or is_block_fp8(scheme)

    def fields(self, scheme: Scheme) -> tuple[Field, ...]:
        if scheme.weights == MXFP4:
            return Field(".weight", "U8", "codes"), floats(".weight_scale", "scales", E8M0).or_named(".scale")
        if not scheme.weights.per_tensor:  # FP32 even for powers of two: engines would take exponents for numbers
            return CODES, floats(".weight_scale_inv", "scales", FP32).or_named(".scale")
        # The second names are transformers'.
        scales = floats(".weight_scale", "scales", FP32, SCALAR).or_named(".weight_scale_inv")
        inputs = floats(".input_scale", "input_scale", FP32, SCALAR).or_named(".activation_scale")
        return (CODES, scales, inputs) if scheme.static else (CODES, scales)

    def parse_config(self, metadata: CheckpointMetadata, module: str) -> Scheme | None:
        config, codes = metadata.quantization, metadata.tensors.get(f"{module}.weight")
        if codes is None or not metadata.has(module, ".weight_scale_inv", ".weight_scale", ".scale"):
            return None
        if codes.dtype in ("I8", "U8"):
            return FP4_EXPERTS
        block = config.get("weight_block_size", (128, 128))
        if block and not metadata.has(module, ".weight_scale"):
            return with_scale_fmt(block_fp8(*block), config)
        return identify(FP8_PER_TENSOR, replace(FP8_PER_TENSOR, static=config.get("activation_scheme") == "static"))

    def build_config(self, manifest: OutputManifest, options: WriteOptions) -> dict[str, Json]:
        schemes = manifest.schemes
        config: Json = {"quant_method": "fp8", "activation_scheme": "static" if schemes[0].static else "dynamic"}
        if not schemes[0].weights.per_tensor:
            blocked = next(filter(is_blocked, schemes), SCHEMES["fp8-block-ue8m0"])
            config |= {"weight_block_size": list(blocked.weights.block), **scale_fmt([blocked])}
        config |= {"modules_to_not_convert": ignored_names(manifest), **manifest.kv_cache_keys}
        return {"quantization_config": config}

    def build_kv_cache(self, cache: KVCache) -> Json:
        return {ALGORITHM_KEY: "FP8"}

    def read_kv_cache(self, metadata: CheckpointMetadata, names: Sequence[str]) -> KVCache | None:
        """Take scales alone for a cache too: only SGLang reads a key for it, and most writers set none."""
        if declared := super().read_kv_cache(metadata, names):
            return declared
        cache = KVCache(CacheSpec(), self.name, fully_declared=False).with_tensors(metadata.tensors, names)
        return cache if "k" in cache.operands else None


class DeepSeekV4(Fp8):
    """DeepSeek-V4's format, whose scales are named `.scale`, and whose experts may be FP4 under an FP8 config."""

    name = "deepseek-v4"
    model_types = ("deepseek_v4", "deepseek_v41")
    summary = "mxfp4-a8, and FP8 blocks with dynamic activations"

    def recognises(self, metadata: CheckpointMetadata) -> bool:
        return super().recognises(metadata) and any(name.endswith(".experts.0.w2.scale") for name in metadata.tensors)

    def adapt(self, scheme: Scheme, shape: ExpertShape) -> Scheme:
        return FP4_EXPERTS if scheme == SCHEMES[FP4_EXPERTS.name] else scheme

    def supports(self, scheme: Scheme) -> bool:
        return scheme == FP4_EXPERTS or is_block_fp8(scheme)

    def supports_linear(self, linear: Scheme, experts: Sequence[Scheme]) -> bool:
        if FP4_EXPERTS in experts and is_block_fp8(linear) and linear.weights.scale == E8M0:
            return True
        return linear in experts

    def fields(self, scheme: Scheme) -> tuple[Field, ...]:
        codes = Field(".weight", "I8", "codes") if scheme.weights == MXFP4 else CODES
        if scheme.weights.scale == E8M0:
            return codes, Field(".scale", "F8_E8M0", "scales", (Narrow(E8M0),))
        return codes, floats(".scale", "scales", FP32)

    def expert_fields(self, scheme: Scheme, weight_name: WeightName) -> tuple[Field, ...]:
        if is_blocked(scheme):  # as in format fp8, the experts' block scales are FP32 even if powers of two
            return CODES, floats(".scale", "scales", FP32)
        return self.fields(scheme)

    def model_keys(self, manifest: OutputManifest) -> Json:
        bits = {scheme.weights.element.bits for scheme in manifest.layers_by_scheme}
        return {"expert_dtype": f"fp{min(bits)}"} if bits else {}
