"""AMD Quark's export, which vLLM, SGLang and ATOM read."""

from dataclasses import replace
from fnmatch import fnmatchcase

import numpy as np

from moeq.errors import MoeqError
from moeq.formats.checkpoints.base import CheckpointFormat
from moeq.formats.checkpoints.fp8_blocks import is_blocked, scale_fmt, with_scale_fmt
from moeq.formats.checkpoints.ignore_lists import EXPERTS, ignored_experts, ignored_modules
from moeq.formats.checkpoints.metadata import CheckpointMetadata
from moeq.formats.checkpoints.output_manifest import OutputManifest, WriteOptions
from moeq.formats.elements import E2M1, E4M3, E8M0, FP32, INT4, INT8
from moeq.formats.fields import Field, Matrix, floats, scale_factor
from moeq.formats.layouts.rocm import QUARK_INT4_PACK
from moeq.formats.layouts.values import FLAT, SCALAR
from moeq.formats.moe import ExpertShape
from moeq.formats.schemes import FP8_PER_ROW, FP8_PER_TENSOR, SCHEMES, WHOLE, QuantSpec, Scheme, identify
from moeq.json_types import Json

ELEMENTS = {"fp8_e4m3": E4M3, "fp4": E2M1, "int8": INT8, "int4": INT4}
NAMES = {element: name for name, element in ELEMENTS.items()}
DTYPES = {E4M3: "F8_E4M3", E2M1: "U8", INT8: "I8"}
W4A8 = SCHEMES["w4a8-fp8"].with_group(WHOLE)
"""Quark rounds in two stages, to FP8 per tensor and then to int4 per row. Their scales multiply."""


class Quark(CheckpointFormat):
    name = quant_method = "quark"
    mixes_schemes = one_scale_fmt = True
    kv_cache_keys = ("kv_cache_quant_config", "softmax_quant_spec")
    summary = "the FP8 and MX schemes, w8a8, and w4a8-fp8 with one scale per row"

    def adapt(self, scheme: Scheme, shape: ExpertShape) -> Scheme:
        return scheme.with_group(WHOLE) if scheme.name == W4A8.name else scheme

    def supports(self, scheme: Scheme) -> bool:
        spec = scheme.weights
        if spec.element.is_integer:
            per_row = spec.block == (1, WHOLE) and scheme.activations is not None
            return per_row and (spec.element == INT8 or scheme in (W4A8, W4A8.with_static_activations()))
        return spec.element in NAMES and not spec.has_global_scale

    def fields(self, scheme: Scheme) -> tuple[Field, ...]:
        spec = scheme.weights
        inputs = [floats(".input_scale", "input_scale", FP32, SCALAR)] * scheme.static
        if spec.element == INT4:
            codes = Field(".weight", "I32", "codes", (QUARK_INT4_PACK,))
            first = scale_factor(".weight_scale", _one, SCALAR)
            return codes, first, floats(".weight_scale_2", "scales", FP32, FLAT), *inputs
        if spec.block[1] == WHOLE:
            scales = floats(".weight_scale", "scales", FP32, SCALAR if spec.per_tensor else FLAT)
        else:
            scales = floats(".weight_scale", "scales", FP32 if is_blocked(scheme) else E8M0)
        zeros = []
        if spec.element == INT8:
            zeros = [Field(".weight_zero_point", "I8", _zero_per_row)]
            zeros += [Field(".input_zero_point", "I8", _zero)] * scheme.static
        return Field(".weight", DTYPES[spec.element], "codes"), scales.or_named(".weight_scale_inv"), *inputs, *zeros

    def parse_config(self, metadata: CheckpointMetadata, module: str) -> Scheme | None:
        if not metadata.has(module, ".weight_scale", ".weight_scale_inv"):
            return None
        config = metadata.quantization
        special = (config.get("layer_quant_config") or {}).items()
        layer = next((layer for glob, layer in special if fnmatchcase(module, glob)), config["global_quant_config"])
        weights = [replace(spec, static=False) for spec in _stages(layer["weight"])]
        inputs = _stages(layer.get("input_tensors"))
        if weights[0] == FP8_PER_TENSOR and weights[1:] == [QuantSpec(INT4, (1, WHOLE), FP32)] and len(inputs) == 1:
            if config["export"].get("pack_method") == "reorder":
                return identify(weights[1], inputs[0] if inputs[0].static else FP8_PER_ROW)
        elif len(weights) == 1 and len(inputs) <= 1 and weights[0].element != INT4:
            return with_scale_fmt(identify(weights[0], inputs[0] if inputs else None), config)
        raise _unreadable(f"{module} in a packing or in stages")

    def read_kv_cache(self, metadata: CheckpointMetadata) -> Json:
        """Returns also the entries of the projections whose outputs are quantized, which is how Quark says it."""
        config, declaration = metadata.quantization, super().read_kv_cache(metadata)
        if group := (config.get("export") or {}).get("kv_cache_group"):
            layers = (config.get("layer_quant_config") or {}).items()
            declaration["kv_cache_group"] = group
            declaration["layer_quant_config"] = {glob: layer for glob, layer in layers if layer.get("output_tensors")}
        return declaration

    def build_config(self, manifest: OutputManifest, options: WriteOptions) -> dict[str, Json]:
        first = manifest.schemes[0]
        special = {
            f"{block}.experts*": scheme for scheme, blocks in manifest.layers_by_scheme.items() for block in blocks
        }
        for module, scheme in sorted(manifest.linears.items()):
            special[f"{match[0]}*" if (match := EXPERTS.match(module)) else module] = scheme
        # vLLM and ATOM ask for the layer's experts by name, and Quark for each of their matrices.
        experts = [name + end for name in ignored_experts(manifest) for end in ("", ".*")]
        kv_cache = dict(options.kv_cache)
        kv_group, kv_layers = kv_cache.pop("kv_cache_group", []), kv_cache.pop("layer_quant_config", {})
        layers = {glob: _layer(scheme) for glob, scheme in special.items() if scheme != first}
        # A projection whose outputs are quantized keeps the source's entry, and gets no second one.
        layers = {name: layer for name, layer in layers.items() if not any(fnmatchcase(name, kv) for kv in kv_layers)}
        config = {
            "quant_method": self.quant_method,
            "global_quant_config": _layer(first),
            "layer_quant_config": kv_layers | layers,
            "layer_type_quant_config": {},
            "exclude": [*ignored_modules(manifest), *experts],
            "export": {"kv_cache_group": kv_group, "pack_method": "reorder", "weight_format": "real_quantized"},
            **kv_cache,
        }
        return {"quantization_config": config | scale_fmt(manifest.schemes)}


def _one(matrix: Matrix) -> np.ndarray:
    return np.ones((1, 1), np.float32)


def _zero(matrix: Matrix) -> np.ndarray:
    return np.zeros((), np.int8)


def _zero_per_row(matrix: Matrix) -> np.ndarray:
    return np.zeros(matrix.shape[0], np.int8)


def _layer(scheme: Scheme) -> Json:
    weights: Json | list[Json] = _specification(scheme.weights, dynamic=False, row_axis=0)
    inputs = scheme.activations
    if scheme.weights.element == INT4:
        weights = [_specification(spec, dynamic=False, row_axis=0) for spec in (FP8_PER_TENSOR, scheme.weights)]
        inputs = inputs if scheme.static else FP8_PER_TENSOR  # Quark's own spelling; its kernel scales per token
    return {
        "weight": weights,
        "input_tensors": inputs and _specification(inputs, dynamic=not inputs.static, row_axis=1),
        "output_tensors": None,
        "bias": None,
    }


def _specification(spec: QuantSpec, dynamic: bool, row_axis: int) -> Json:
    rows, columns = spec.block
    kind = "per_block" if rows > 1 else "per_group" if columns else "per_channel" if rows else "per_tensor"
    mx = spec.scale == E8M0 and spec.block == (1, 32)
    observers = {"per_block": "PerBlock2D", "per_group": "PerGroup", "per_channel": "PerChannel"}
    return {
        "dtype": NAMES[spec.element],
        "is_dynamic": dynamic,
        "qscheme": kind,
        "ch_axis": {"per_group": -1, "per_channel": row_axis}.get(kind),
        "group_size": columns if kind == "per_group" else None,
        "block_size": [rows, columns] if kind == "per_block" else None,
        "symmetric": None if mx else True,
        "round_method": "half_even",
        "scale_type": "float",
        "scale_format": "e8m0" if mx else None,
        "scale_calculation_mode": "even" if mx else None,
        "observer_cls": "PerBlockMXObserver" if mx else f"{observers.get(kind, 'PerTensor')}MinMaxObserver",
    }


def _stages(specifications: Json | list[Json] | None) -> list[QuantSpec]:
    return [_spec(one) for one in ([specifications] if isinstance(specifications, dict) else specifications or [])]


def _spec(specification: Json) -> QuantSpec:
    element, kind = ELEMENTS.get(specification["dtype"]), specification["qscheme"]
    if element is None or (element.is_integer and not specification.get("symmetric")):
        raise _unreadable(f"{specification['dtype']} numbers of a kind")
    block = {"per_tensor": (WHOLE, WHOLE), "per_channel": (1, WHOLE)}.get(kind)
    rows, columns = block or (specification["block_size"] if kind == "per_block" else (1, specification["group_size"]))
    mx = specification.get("scale_format") == "e8m0" or specification.get("scale_type") == "float8_e8m0fnu"
    return QuantSpec(element, (int(rows), int(columns)), E8M0 if mx else FP32, static=not specification["is_dynamic"])


def _unreadable(what: str) -> MoeqError:
    return MoeqError(f"config.json declares {what} that moeq cannot read. Start from the unquantized model.")
