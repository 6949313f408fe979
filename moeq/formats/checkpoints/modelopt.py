"""The format that NVIDIA's ModelOpt exports, and that TensorRT-LLM, vLLM and SGLang read."""

from collections.abc import Sequence
from dataclasses import replace

from moeq.errors import MoeqError
from moeq.formats.checkpoints.base import CheckpointFormat
from moeq.formats.checkpoints.fp8_blocks import is_blocked, scale_fmt, with_scale_fmt
from moeq.formats.checkpoints.ignore_lists import ignored_names
from moeq.formats.checkpoints.kv_cache import ALGORITHM_KEY, FUSED, LATENT, SCHEME_KEY, CacheSpec, CacheStorage, KVCache
from moeq.formats.checkpoints.metadata import CheckpointMetadata
from moeq.formats.checkpoints.output_manifest import OutputManifest, WriteOptions
from moeq.formats.elements import E2M1, E4M3, FP32, INT8
from moeq.formats.fields import Field, floats
from moeq.formats.layouts.shapes import FLAT, SCALAR
from moeq.formats.moe import ExpertShape
from moeq.formats.schemes import MXFP8, SCHEMES, WHOLE, Scheme
from moeq.json_types import Json

QUANT_CONFIG_FILE = "hf_quant_config.json"
MIXED = "MIXED_PRECISION"
VLLM_BLOCK_NAME = (".block_sparse_moe.", ".mlp.")
"""An MoE block's name on disk, and the one under which vLLM's MiniMax looks for its experts in a mixed config."""
ALGORITHMS = {
    "FP8": SCHEMES["fp8-tensor"].with_static_activations(),
    "FP8_PER_CHANNEL_PER_TOKEN": SCHEMES["fp8-channel"],
    "FP8_BLOCK_SCALES": SCHEMES["fp8-block"],
    "FP8_PB_WO": SCHEMES["fp8-block"],
    "MXFP8": SCHEMES["mxfp8"],
    "W4A16_MXFP4": SCHEMES["mxfp4"],
    "W4A8_MXFP4_MXFP8": replace(SCHEMES["mxfp4-a8"], activations=MXFP8),
    "W4A8_MXFP4_FP8": SCHEMES["mxfp4-a8"].with_static_activations(),
    "MXFP4": SCHEMES["mxfp4-a4"],
    "W4A16_NVFP4": SCHEMES["nvfp4-a16"],
    "NVFP4": SCHEMES["nvfp4"],
    "W8A16": SCHEMES["w8a16"],
    "INT8_PB_WO": SCHEMES["w8a16"].with_group(128),
}
"""The scheme of each `quant_algo`. Where two name one scheme, the first is written."""
CODE_DTYPES = {E4M3: "F8_E4M3", E2M1: "U8", INT8: "I8"}


def _parse_entry(entry: Json, config: Json) -> Scheme:
    """Return the scheme that an entry with a `quant_algo` declares, under the `scale_fmt` of `config`."""
    algorithm = str(entry["quant_algo"]).upper()
    if algorithm not in ALGORITHMS:
        raise MoeqError(
            f"The checkpoint is in ModelOpt's {algorithm}, which moeq cannot read. Start from the unquantized model."
        )
    scheme = ALGORITHMS[algorithm]
    if scheme.weights.element.is_integer and scheme.weights.block[1] != WHOLE:
        return scheme.with_group(int(entry.get("group_size") or 128))
    return with_scale_fmt(scheme, config)


def _build_entry(scheme: Scheme) -> Json | None:
    """Return the entry that reads back as `scheme`, or None if no `quant_algo` declares it."""
    for algorithm in ALGORITHMS:
        entry = {"quant_algo": algorithm, "group_size": scheme.weights.block[1] or None}
        if _parse_entry(entry, scale_fmt([scheme])) == scheme:
            return entry
    return None


class ModelOpt(CheckpointFormat):
    """The format that names each scheme by a `quant_algo`, both in config.json and in hf_quant_config.json."""

    name = quant_method = "modelopt"
    quant_config_files = (QUANT_CONFIG_FILE,)
    mixes_schemes = True
    one_scale_fmt = True
    unquantized_roles = ()
    cache_storage = CacheStorage({"k": ".k_proj.k_scale", "v": ".v_proj.v_scale"}, holds=(LATENT, FUSED))
    summary = "the FP8, MX and NVFP4 schemes (fp8-tensor only with --static-activations) and w8a16"

    def recognises(self, metadata: CheckpointMetadata) -> bool:
        method = metadata.quantization.get("quant_method")
        if method is None:
            return QUANT_CONFIG_FILE in metadata.documents
        return str(method).startswith("modelopt")

    def adapt(self, scheme: Scheme, shape: ExpertShape) -> Scheme:
        return ALGORITHMS["W4A8_MXFP4_MXFP8"] if scheme == SCHEMES["mxfp4-a8"] else scheme

    def supports(self, scheme: Scheme) -> bool:
        return _build_entry(scheme) is not None

    def supports_linear(self, linear: Scheme, experts: Sequence[Scheme]) -> bool:
        """Refuse FP8 blocks too, since outside the experts engines disagree on the name and shape of their scales."""
        return not is_blocked(linear) and super().supports_linear(linear, experts)

    def fields(self, scheme: Scheme) -> tuple[Field, ...]:
        spec = scheme.weights
        assert spec.scale is not None
        if is_blocked(scheme):  # ModelOpt exports the second name, but the engines' MoE loaders want the first
            scales = floats(".weight_scale_inv", "scales", FP32).or_named(".weight_scale")
        elif spec.block[1] == WHOLE:
            scales = floats(".weight_scale", "scales", FP32, SCALAR if spec.per_tensor else FLAT)
        else:
            scales = floats(".weight_scale", "scales", FP32 if spec.element.is_integer else spec.scale)
        fields = [Field(".weight", CODE_DTYPES[spec.element], "codes"), scales]
        if spec.has_global_scale:
            fields.append(floats(".weight_scale_2", "global_scale", FP32, SCALAR))
        if scheme.static:
            fields.append(floats(".input_scale", "input_scale", FP32, SCALAR))
        return tuple(fields)

    def parse_config(self, metadata: CheckpointMetadata, module: str) -> Scheme | None:
        if not metadata.has(module, ".weight_scale", ".weight_scale_inv"):
            return None
        inline = metadata.quantization
        config = metadata.documents.get(QUANT_CONFIG_FILE, inline).get("quantization", inline)
        if str(config["quant_algo"]).upper() != MIXED:
            return _parse_entry(config, inline)
        entries = config["quantized_layers"]
        while module and module not in entries:  # an entry covers all modules below it
            module = module.rpartition(".")[0]
        return _parse_entry(entries[module], inline) if module else None

    def parse_kv_cache(self, metadata: CheckpointMetadata) -> KVCache | None:
        documents = (metadata.quantization, metadata.documents.get(QUANT_CONFIG_FILE))
        configs = [document.get("quantization", document) for document in documents if document]
        keys = {key: value for config in configs for key, value in config.items() if "kv_cache" in key and value}
        spec = CacheSpec.parse(keys)
        if spec is None:
            return None
        in_both = all(CacheSpec.parse(config) == spec for config in configs)
        return KVCache(spec, self.name, {ALGORITHM_KEY: spec.element.upper(), **keys}, fully_declared=in_both)

    def build_kv_cache(self, cache: KVCache) -> Json:
        return {ALGORITHM_KEY: "FP8", SCHEME_KEY: cache.spec.to_scheme()}

    def build_config(self, manifest: OutputManifest, options: WriteOptions) -> dict[str, Json]:
        schemes, excluded = manifest.schemes, ignored_names(manifest)
        shared = _build_entry(schemes[0]) or {}
        if len(schemes) > 1:
            experts = {f"{prefix}.experts": scheme for prefix, scheme in manifest.quantized_layers.items()}
            entries = {scheme: _build_entry(scheme) for scheme in schemes}
            experts |= {name.replace(*VLLM_BLOCK_NAME): scheme for name, scheme in experts.items()}
            named = sorted((experts | dict(manifest.linears)).items())
            shared = {"quant_algo": MIXED, "quantized_layers": {name: entries[scheme] for name, scheme in named}}
        producer = {"producer": {"name": "modelopt"}}  # TensorRT-LLM recognises the format by this
        inline = {"quant_method": self.quant_method, **producer, **shared, "ignore": excluded, **scale_fmt(schemes)}
        standalone = {**shared, ALGORITHM_KEY: None, "exclude_modules": excluded}
        # Engines differ in which of the two files they read, and each file has a key of its own for the KV cache.
        cache = manifest.kv_cache_keys
        inline |= {key: value for key, value in cache.items() if key != ALGORITHM_KEY or SCHEME_KEY not in cache}
        standalone |= {key: value for key, value in cache.items() if key != SCHEME_KEY}
        return {"quantization_config": inline, QUANT_CONFIG_FILE: {**producer, "quantization": standalone}}
