"""compressed-tensors, as llm-compressor writes it and as vLLM, SGLang and transformers read it."""

import re
from dataclasses import replace

import numpy as np

from moeq.errors import MoeqError
from moeq.formats.checkpoints.base import CheckpointFormat
from moeq.formats.checkpoints.fp8_blocks import scale_fmt, with_scale_fmt
from moeq.formats.checkpoints.ignore_lists import EXPERTS, ignored_experts, ignored_modules
from moeq.formats.checkpoints.metadata import CheckpointMetadata
from moeq.formats.checkpoints.output_manifest import OutputManifest, WriteOptions
from moeq.formats.elements import E2M1, E4M3, E8M0, FP32, INT4, INT8
from moeq.formats.fields import Field, floats
from moeq.formats.layouts.values import FLAT, FlipBits, OnePerByte, Reciprocal
from moeq.formats.schemes import WHOLE, QuantSpec, Scheme, identify
from moeq.json_types import Json

# Engines probe a layer under both spellings, whichever the checkpoint uses.
PROJECTIONS = "gate_proj|up_proj|down_proj|w1|w2|w3"
# Where experts have no gate, vLLM probes a third projection by the name None.
WITHOUT_GATE = f"{PROJECTIONS}|None"
NOT_EXPERTS = r"re:(?!.*\.experts(\.|$)).*"
ELEMENTS = {(8, "float"): E4M3, (4, "float"): E2M1, (8, "int"): INT8, (4, "int"): INT4}
SCALE_DTYPES = {E8M0: "torch.uint8", E4M3: "torch.float8_e4m3fn"}
PACKED = "pack-quantized"
SHAPE = Field(".weight_shape", "I64", lambda matrix: np.array(matrix.shape, np.int64))


class CompressedTensors(CheckpointFormat):
    name = quant_method = "compressed-tensors"
    mixes_schemes = one_scale_fmt = True
    kv_cache_keys = ("kv_cache_scheme",)
    summary = "every scheme in its usual codes"

    def supports(self, scheme: Scheme) -> bool:
        return scheme.weights.element in ELEMENTS.values()

    def size_multiple(self, scheme: Scheme) -> int:
        return max(super().size_multiple(scheme), 4 if _format(scheme) == PACKED else 1)

    def fields(self, scheme: Scheme) -> tuple[Field, ...]:
        spec, packed = scheme.weights, _format(scheme) == PACKED
        assert spec.scale is not None
        narrow = packed or (spec.block[0] == 1 and spec.block[1] != WHOLE)
        fields = [floats(".weight_scale", "scales", spec.scale if narrow else FP32, *[FLAT] * spec.per_tensor)]
        if spec.has_global_scale:
            fields.append(floats(".weight_global_scale", "global_scale", FP32, Reciprocal(), FLAT))
        if scheme.static and spec.has_global_scale:
            fields.append(floats(".input_global_scale", "input_scale", FP32, Reciprocal(), FLAT))
        elif scheme.static:
            fields.append(floats(".input_scale", "input_scale", FP32, FLAT))
        if not spec.element.is_integer:
            name, dtype = (".weight_packed", "U8") if spec.element == E2M1 else (".weight", "F8_E4M3")
            return Field(name, dtype, "codes"), *fields
        # Other writers choose freely between the two ways to store integers.
        nibbles = spec.element == INT4
        words = Field(".weight_packed", "I32", "codes", (FlipBits(0x88 if nibbles else 0x80),))
        single = Field(".weight", "I8", "codes", (OnePerByte(),) * nibbles)
        if packed:
            return replace(words, alternatives=((single,),)), *fields, SHAPE
        return replace(single, alternatives=((words, SHAPE),)), *fields

    def parse_config(self, metadata: CheckpointMetadata, module: str) -> Scheme | None:
        if not metadata.has(module, ".weight_scale"):
            return None
        config = metadata.quantization
        if config.get("transform_config"):
            raise MoeqError(
                "config.json declares transforms of the weights, which moeq cannot undo. "
                "Start from the unquantized model."
            )
        groups = [group for group in config["config_groups"].values() if group.get("weights")]
        named = [group for group in groups if any(_matches(target, module) for target in group["targets"])]
        group = (named or [group for group in groups if "Linear" in group["targets"]] or groups)[0]
        inputs = group.get("input_activations")
        activations = replace(_spec(inputs), static=inputs.get("dynamic") is not True) if inputs else None
        return with_scale_fmt(identify(_spec(group["weights"]), activations), config)

    def build_config(self, manifest: OutputManifest, options: WriteOptions) -> dict[str, Json]:
        # transformers gives all experts the first group that names any, so those of the layers come first.
        blocks, modules = manifest.layers_by_scheme, manifest.linears_by_scheme
        alike = len(blocks) == 1 and not any(EXPERTS.match(module) for module in manifest.linears)
        gated = all(codec.shape.gated for codec in manifest.layers.values())
        ending = rf"\.experts\.\d+\.({PROJECTIONS if gated else WITHOUT_GATE})$"
        groups = [
            _group(scheme, [f"re:{pattern}{ending}" for pattern in ([".*"] if alike else map(_pattern, names))])
            for scheme, names in blocks.items()
        ]
        groups += [_group(scheme, ["Linear"] if len(modules) == 1 else names) for scheme, names in modules.items()]
        ignore = ignored_modules(manifest) if modules or options.names_in_full else [NOT_EXPERTS]
        ignore += [rf"re:{_pattern(name)}(\..*)?$" for name in ignored_experts(manifest)]
        formats = {group["format"] for group in groups}
        config = {
            "quant_method": self.quant_method,
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
            "ignore": ignore,
            **options.kv_cache,
        }
        return {"quantization_config": config | scale_fmt(manifest.schemes)}


def _format(scheme: Scheme) -> str:
    spec, inputs = scheme.weights, scheme.activations
    if spec.element == E2M1:
        return "nvfp4-pack-quantized" if spec.has_global_scale else "mxfp4-pack-quantized"
    if spec.element == E4M3:
        return "mxfp8-quantized" if _is_mx(spec) else "float-quantized"
    return "int-quantized" if inputs and inputs.element == INT8 else PACKED


def _is_mx(spec: QuantSpec) -> bool:
    return spec.scale == E8M0 and spec.block == (1, 32)


def _pattern(name: str) -> str:
    """Engines rename what comes before the decoder's `layers`, so that part is left open but for prediction layers."""
    _, found, rest = name.partition("layers.")
    return r"(?!.*mtp\.)(.*\.)?" + re.escape(found + rest) if found and "mtp." not in name else ".*" + re.escape(name)


def _matches(target: str, module: str) -> bool:
    try:
        return bool(re.match(target[3:], module)) if target.startswith("re:") else target == module
    except re.error as error:
        raise MoeqError(f"config.json has the target {target!r}: {error}. Restore the original config.") from None


def _group(scheme: Scheme, targets: list[str]) -> Json:
    inputs = scheme.activations
    dynamic = inputs is not None and ("local" if inputs.has_global_scale else not inputs.static)
    return {
        "targets": targets,
        "format": _format(scheme),
        "weights": _arguments(scheme.weights, False, "channel"),
        "input_activations": inputs and _arguments(inputs, dynamic, "token"),
    }


def _arguments(spec: QuantSpec, dynamic: bool | str, row: str) -> Json:
    """`row` is what one scale per row is called: "channel" in weights, "token" in activations."""
    kind = "int" if spec.element.is_integer else "float"
    arguments: Json = {"num_bits": spec.element.bits, "type": kind, "symmetric": True, "dynamic": dynamic}
    rows, columns = spec.block
    if rows > 1:
        return arguments | {"strategy": "block", "block_structure": [rows, columns]}
    if columns == WHOLE:
        return arguments | {"strategy": "tensor" if spec.per_tensor else row}
    if spec.scale and (spec.has_global_scale or _is_mx(spec)):
        arguments["scale_dtype"] = SCALE_DTYPES[spec.scale]
    return arguments | {"strategy": "tensor_group" if spec.has_global_scale else "group", "group_size": columns}


def _spec(arguments: Json) -> QuantSpec:
    element = ELEMENTS.get((arguments["num_bits"], arguments.get("type", "int")))
    if element is None or not arguments.get("symmetric", True) or arguments.get("actorder") in ("group", True):
        raise MoeqError(
            "config.json declares numbers that are asymmetric, reordered, or neither 4 nor 8 bits wide, which moeq "
            "cannot read. Start from the unquantized model."
        )
    strategy = arguments["strategy"]
    block = {"tensor": (WHOLE, WHOLE), "channel": (1, WHOLE), "token": (1, WHOLE)}.get(strategy)
    rows, columns = block or (arguments["block_structure"] if strategy == "block" else (1, arguments["group_size"]))
    global_scale = strategy == "tensor_group"
    mx = arguments.get("scale_dtype") == SCALE_DTYPES[E8M0] or element == E2M1
    return QuantSpec(element, (int(rows), int(columns)), E4M3 if global_scale else E8M0 if mx else FP32, global_scale)
