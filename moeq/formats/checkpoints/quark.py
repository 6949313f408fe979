"""The format that AMD's Quark exports, and that vLLM, SGLang and ATOM read."""

from collections.abc import Iterable
from dataclasses import replace
from fnmatch import fnmatchcase

import numpy as np

from moeq.errors import MoeqError
from moeq.formats.checkpoints.base import CheckpointFormat
from moeq.formats.checkpoints.fp8_blocks import is_blocked, scale_fmt, with_scale_fmt
from moeq.formats.checkpoints.ignore_lists import (
    EXPERTS_MODULE,
    ignored_experts,
    ignored_modules,
    refuse_modules_among_experts,
)
from moeq.formats.checkpoints.kv_cache import DYNAMIC, CacheSpec, CacheStorage, KVCache
from moeq.formats.checkpoints.metadata import CheckpointMetadata
from moeq.formats.checkpoints.output_manifest import OutputManifest, WriteOptions
from moeq.formats.elements import E2M1, E4M3, E8M0, FP32, INT4, INT8
from moeq.formats.fields import Constant, Field, floats, scale_factor
from moeq.formats.layouts.rocm import QUARK_INT4_PACK
from moeq.formats.layouts.shapes import FLAT, SCALAR
from moeq.formats.moe import ExpertShape
from moeq.formats.schemes import FP8_PER_ROW, FP8_PER_TENSOR, SCHEMES, WHOLE, QuantSpec, Scheme, identify
from moeq.json_types import Json

ELEMENTS = {"fp8_e4m3": E4M3, "fp4": E2M1, "int8": INT8, "int4": INT4}
NAMES = {element: name for name, element in ELEMENTS.items()}
CODE_DTYPES = {E4M3: "F8_E4M3", E2M1: "U8", INT8: "I8"}
W4A8 = SCHEMES["w4a8-fp8"].with_group(WHOLE)
"""The one int4 scheme of Quark, which rounds to FP8 per tensor and then to int4 per row. The two scales multiply."""
GRANULARITIES = {
    "tensor": ("per_tensor", "PerTensorMinMaxObserver"),
    "row": ("per_channel", "PerChannelMinMaxObserver"),
    "group": ("per_group", "PerGroupMinMaxObserver"),
    "block": ("per_block", "PerBlock2DMinMaxObserver"),
}
"""The `qscheme` and the observer class by which Quark names each granularity."""
WEIGHT_ZERO_POINT = Field(".weight_zero_point", "I8", Constant(0, shaped_like="bias", dtype=np.int8), (FLAT,))
INPUT_ZERO_POINT = Field(".input_zero_point", "I8", Constant(0, shaped_like="input_scale", dtype=np.int8), (SCALAR,))
KV_GLOBS = ("*k_proj", "*v_proj")
ATTENTION_KEYS = ("softmax_quant_spec", "kv_cache_post_rope")
"""The keys of the config that speak of a KV cache, beside those that name its projections."""


class Quark(CheckpointFormat):
    """The format that declares one scheme for the whole model, and others for the modules that match a glob."""

    name = quant_method = "quark"
    mixes_schemes = True
    one_scale_fmt = True
    cache_storage = CacheStorage(
        {
            "k": ".k_proj.output_scale",
            "v": ".v_proj.output_scale",
            "q": ".q_proj.output_scale",
            "prob": ".prob_output_scale",
        },
        holds=(DYNAMIC,),
    )
    summary = "the FP8 and MX schemes, w8a8, and w4a8-fp8 with one scale per row"

    def adapt(self, scheme: Scheme, shape: ExpertShape) -> Scheme:
        if scheme.weights.element == INT4 and self.supports(scheme.with_group(WHOLE)):
            return scheme.with_group(WHOLE)
        return scheme

    def supports(self, scheme: Scheme) -> bool:
        spec = scheme.weights
        if any(one.element not in NAMES for one in (spec, scheme.activations) if one):
            return False
        if spec.element == INT4:
            return scheme in (W4A8, W4A8.with_static_activations())
        if spec.element == INT8:
            return spec.granularity == "row" and scheme.activations is not None
        return not spec.has_global_scale

    def fields(self, scheme: Scheme) -> tuple[Field, ...]:
        spec = scheme.weights
        if spec.element == INT4:
            fields = [
                Field(".weight", "I32", "codes", (QUARK_INT4_PACK,)),
                scale_factor(".weight_scale", "global_scale", SCALAR),
                floats(".weight_scale_2", "scales", FP32, FLAT),
            ]
        else:
            if spec.block[1] == WHOLE:
                scales = floats(".weight_scale", "scales", FP32, SCALAR if spec.per_tensor else FLAT)
            else:
                scales = floats(".weight_scale", "scales", FP32 if is_blocked(scheme) else E8M0)
            fields = [Field(".weight", CODE_DTYPES[spec.element], "codes"), scales.or_named(".weight_scale_inv")]
        if scheme.static:
            fields.append(floats(".input_scale", "input_scale", FP32, SCALAR))
        if spec.element == INT8:
            fields.append(WEIGHT_ZERO_POINT)
            if scheme.static:
                fields.append(INPUT_ZERO_POINT)
        return tuple(fields)

    def parse_config(self, metadata: CheckpointMetadata, module: str) -> Scheme | None:
        if not metadata.has(module, ".weight_scale", ".weight_scale_inv"):
            return None
        config = metadata.quantization
        special = (config.get("layer_quant_config") or {}).items()
        layer = next((layer for glob, layer in special if fnmatchcase(module, glob)), config["global_quant_config"])
        if not layer["weight"]:
            return None
        weights = [replace(spec, static=False) for spec in _parse_stages(layer["weight"])]
        inputs = _parse_stages(layer.get("input_tensors"))
        if weights[0] == FP8_PER_TENSOR and weights[1:] == [QuantSpec(INT4, (1, WHOLE), FP32)] and len(inputs) == 1:
            if config["export"].get("pack_method") == "reorder":
                return identify(weights[1], inputs[0] if inputs[0].static else FP8_PER_ROW)
        elif len(weights) == 1 and len(inputs) <= 1 and weights[0].element != INT4:
            return with_scale_fmt(identify(weights[0], inputs[0] if inputs else None), config)
        raise _unreadable(f"{module} in a packing or in stages")

    def parse_kv_cache(self, metadata: CheckpointMetadata) -> KVCache | None:
        """Return the cache that Quark declares as quantized outputs of projections, which its keys list by glob."""
        config = metadata.quantization
        group = (config.get("export") or {}).get("kv_cache_group") or []
        of_layers = _quantized_outputs(config.get("layer_quant_config"))
        of_cache = _quantized_outputs(config.get("kv_cache_quant_config"))
        in_group = [spec for name, spec in of_layers.items() if _first_match(name, group)]
        specs = [*in_group, *of_cache.values()]
        if not specs:
            return None
        keys = {"group": group or list(of_cache), "outputs": of_layers | of_cache}
        keys |= {key: config[key] for key in ATTENTION_KEYS if config.get(key)}
        element, strategy = specs[0]["dtype"].removesuffix("_e4m3"), specs[0]["qscheme"].removeprefix("per_")
        spec = CacheSpec(element, strategy, bool(specs[0]["is_dynamic"]))
        return KVCache(spec, self.name, keys, fully_declared=bool(in_group))

    def build_kv_cache(self, cache: KVCache) -> Json:
        spec = _build_spec(FP8_PER_TENSOR, dynamic=cache.spec.dynamic, row_axis=0)
        keys: Json = {"group": list(KV_GLOBS), "outputs": dict.fromkeys(KV_GLOBS, spec)}
        if "q" in cache.operands:
            keys["outputs"]["*q_proj"] = spec
        if "prob" in cache.operands:
            keys["softmax_quant_spec"] = spec
        return keys

    def build_config(self, manifest: OutputManifest, options: WriteOptions) -> dict[str, Json]:
        cache = manifest.kv_cache_keys
        default, group = manifest.schemes[0], cache.get("group", [])
        layers = _layer_entries(manifest, cache.get("outputs", {}))
        refuse_modules_among_experts(manifest)
        exclude = ignored_modules(manifest)
        for name in ignored_experts(manifest):
            exclude += [name, f"{name}.*"]  # vLLM and ATOM ask for the experts by name, and Quark for each matrix
        config = {
            "quant_method": self.quant_method,
            "global_quant_config": _build_layer(default),
            "layer_quant_config": layers,
            "layer_type_quant_config": {},
            "exclude": exclude,
            "export": {"kv_cache_group": group, "pack_method": "reorder", "weight_format": "real_quantized"},
        }
        if cache:
            # Quark reads this copy, in which the last match counts, for projections that are in `exclude`.
            cached = {glob: layer for glob, layer in reversed(layers.items()) if layer["output_tensors"]}
            config |= {"kv_cache_quant_config": cached} | {key: cache[key] for key in ATTENTION_KEYS if key in cache}
        return {"quantization_config": config | scale_fmt(manifest.schemes)}


def _layer_entries(manifest: OutputManifest, outputs: Json) -> Json:
    """Return the entries of the modules that differ from the first scheme, or whose `outputs` are quantized.

    `outputs` has a spec for each of some globs. The first entry that matches a module counts, so these come last.
    """
    default, schemes = manifest.schemes[0], _schemes_by_glob(manifest)
    usual = {glob: next((schemes[name] for name in schemes if fnmatchcase(name, glob)), default) for glob in outputs}
    entries = {}
    for name, scheme in schemes.items():
        glob = _first_match(name, outputs)
        if scheme != usual.get(glob, default):
            entries[name] = _build_layer(scheme, outputs.get(glob))
    return entries | {glob: _build_layer(scheme, outputs[glob]) for glob, scheme in usual.items()}


def _first_match(name: str, globs: Iterable[str]) -> str:
    """Return the first of `globs` that matches `name`, or "" if none does."""
    return next((glob for glob in globs if fnmatchcase(name, glob)), "")


def _quantized_outputs(entries: Json | None) -> Json:
    """Return the spec of the outputs in each of the entries that has one, by its glob."""
    return {glob: entry["output_tensors"] for glob, entry in (entries or {}).items() if entry.get("output_tensors")}


def _schemes_by_glob(manifest: OutputManifest) -> dict[str, Scheme]:
    """Return the scheme of each quantized module. One glob stands for all the experts of a layer."""
    schemes: dict[str, Scheme] = {}
    for scheme, prefixes in manifest.layers_by_scheme.items():
        schemes |= {f"{prefix}.experts*": scheme for prefix in prefixes}
    for module, scheme in sorted(manifest.linears.items()):
        experts = EXPERTS_MODULE.match(module)
        schemes[f"{experts[0]}*" if experts else module] = scheme
    return schemes


def _build_layer(scheme: Scheme, outputs: Json | None = None) -> Json:
    """Return the entry in which Quark declares a module's scheme, and the spec of its `outputs`."""
    weights: Json | list[Json] = _build_spec(scheme.weights, dynamic=False, row_axis=0)
    inputs = scheme.activations
    if scheme.weights.element == INT4:
        weights = [_build_spec(spec, dynamic=False, row_axis=0) for spec in (FP8_PER_TENSOR, scheme.weights)]
        if not scheme.static:
            inputs = FP8_PER_TENSOR  # Quark's own spelling; its kernel scales per token
    return {
        "weight": weights,
        "input_tensors": None if inputs is None else _build_spec(inputs, dynamic=not inputs.static, row_axis=1),
        "output_tensors": outputs,
        "bias": None,
    }


def _build_spec(spec: QuantSpec, dynamic: bool, row_axis: int) -> Json:
    """Return a spec in Quark's words. `row_axis` is the axis that it names where there is a scale for each row."""
    qscheme, observer = GRANULARITIES[spec.granularity]
    is_mx = spec.scale == E8M0 and spec.block == (1, 32)
    return {
        "dtype": NAMES[spec.element],
        "is_dynamic": dynamic,
        "qscheme": qscheme,
        "ch_axis": {"group": -1, "row": row_axis}.get(spec.granularity),
        "group_size": spec.block[1] if spec.granularity == "group" else None,
        "block_size": list(spec.block) if spec.granularity == "block" else None,
        "symmetric": None if is_mx else True,
        "round_method": "half_even",
        "scale_type": "float",
        "scale_format": "e8m0" if is_mx else None,
        "scale_calculation_mode": "even" if is_mx else None,
        "observer_cls": "PerBlockMXObserver" if is_mx else observer,
    }


def _parse_stages(declared: Json | list[Json] | None) -> list[QuantSpec]:
    """Return the spec of each stage in which an operand is rounded. Quark declares none, one, or a list."""
    if isinstance(declared, dict):
        return [_parse_spec(declared)]
    return [_parse_spec(stage) for stage in declared or []]


def _parse_spec(declared: Json) -> QuantSpec:
    element = ELEMENTS.get(declared["dtype"])
    if element is None or (element.is_integer and not declared.get("symmetric")):
        raise _unreadable(f"{declared['dtype']} numbers of a kind")
    match declared["qscheme"]:
        case "per_tensor":
            rows, columns = WHOLE, WHOLE
        case "per_channel":
            rows, columns = 1, WHOLE
        case "per_block":
            rows, columns = declared["block_size"]
        case _:
            rows, columns = 1, declared["group_size"]
    is_mx = declared.get("scale_format") == "e8m0" or declared.get("scale_type") == "float8_e8m0fnu"
    return QuantSpec(element, (int(rows), int(columns)), E8M0 if is_mx else FP32, static=not declared["is_dynamic"])


def _unreadable(what: str) -> MoeqError:
    return MoeqError(f"config.json declares {what} that moeq cannot read. Start from the unquantized model.")
