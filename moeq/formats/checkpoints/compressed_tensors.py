"""The format compressed-tensors, as llm-compressor writes it and as vLLM, SGLang and transformers read it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from moeq.errors import MoeqError
from moeq.formats.checkpoints.base import CheckpointFormat
from moeq.formats.checkpoints.fp8_blocks import is_blocked, scale_fmt, with_scale_fmt
from moeq.formats.checkpoints.ignore_lists import (
    EXPERTS_MODULE,
    fused_modules,
    ignored_experts,
    ignored_modules,
    modules_among_experts,
)
from moeq.formats.checkpoints.kv_cache import DYNAMIC, FUSED, LATENT, LATENT_PROJECTIONS, PER_HEAD, CacheStorage
from moeq.formats.checkpoints.metadata import CheckpointMetadata
from moeq.formats.checkpoints.output_manifest import OutputManifest, WriteOptions
from moeq.formats.checkpoints.stored_matrix import Reading, StoredMatrix
from moeq.formats.checkpoints.zero_points import G_IDX, ZERO_POINT, zero_point_field
from moeq.formats.elements import E2M1, E4M3, E8M0, FP32, INT4, INT8
from moeq.formats.fields import Derived, Field, Matrix, Unread, floats
from moeq.formats.layouts.base import ArrayType
from moeq.formats.layouts.shapes import FLAT
from moeq.formats.layouts.values import FlipBits, OnePerByte, Reciprocal
from moeq.formats.schemes import WHOLE, QuantSpec, Scheme, identify
from moeq.json_types import Json

PROJECTION_PATTERN = "gate_proj|up_proj|down_proj|w1|w2|w3"
"""The names by which engines probe a layer's experts. They try both spellings, whichever the checkpoint uses."""
GATELESS_PROJECTION_PATTERN = f"{PROJECTION_PATTERN}|None"
"""The names by which engines probe experts without a gate, where vLLM asks for a third projection called None."""
NOT_LINEAR = r"(.*\.)?(embed_tokens|attn|attn_mha|attn_mqa)$"
"""The modules that `ignore` leaves out. No group targets them, and SGLang's int8 loader raises if they are listed."""
NOT_EXPERTS = rf"re:^(?!.*\.experts(\.|$)|{NOT_LINEAR}).*"
"""The pattern of all other modules. It is anchored since ATOM searches for it, and would find it in any name's end."""
ELEMENTS = {(8, "float"): E4M3, (4, "float"): E2M1, (8, "int"): INT8, (4, "int"): INT4}
"""The element type that each pair of `num_bits` and `type` stands for."""
SCALE_DTYPES = {E8M0: "torch.uint8", E4M3: "torch.float8_e4m3fn"}
PACKED = "pack-quantized"


@dataclass(frozen=True)
class WeightShape(Derived):
    """The two sizes of a matrix, which compressed-tensors stores beside integers that are packed into words."""

    def compute(self, matrix: Matrix) -> np.ndarray:
        return np.array(matrix.shape, np.int64)

    def array_type(self, spec: QuantSpec, rows: int, columns: int) -> ArrayType:
        return ArrayType((2,), np.dtype(np.int64))


WEIGHT_SHAPE = Field(".weight_shape", "I64", WeightShape())


class CompressedTensors(CheckpointFormat):
    """The format that gives each group of modules a scheme, by patterns of their names."""

    name = quant_method = "compressed-tensors"
    summary = "every scheme in its usual codes"
    mixes_schemes = True
    one_scale_fmt = True
    unquantized_roles = ()
    cache_storage = CacheStorage(
        {"k": ".k_scale", "v": ".v_scale", "q": ".q_scale"}, holds=(PER_HEAD, DYNAMIC, LATENT, FUSED), shape=(1,)
    )

    def supports(self, scheme: Scheme) -> bool:
        return all(spec.element in ELEMENTS.values() for spec in (scheme.weights, scheme.activations) if spec)

    def size_multiple(self, scheme: Scheme) -> int:
        multiple = super().size_multiple(scheme)
        return max(multiple, 4) if _compressor(scheme) == PACKED else multiple

    def fields(self, scheme: Scheme) -> tuple[Field, ...]:
        spec, scales = scheme.weights, _scale_fields(scheme)
        if spec.element == E2M1:
            return Field(".weight_packed", "U8", "codes"), *scales
        if spec.element == E4M3:
            return Field(".weight", "F8_E4M3", "codes"), *scales
        in_words, in_bytes = Field(".weight_packed", "I32", "codes"), Field(".weight", "I8", "codes")
        if spec.element == INT4:
            in_words, in_bytes = in_words.then(FlipBits(0x88)), in_bytes.then(OnePerByte())
        else:
            in_words = in_words.then(FlipBits(0x80))
        # Other writers choose freely between the two ways to store integers, so each is read in place of the other.
        if _compressor(scheme) == PACKED:
            return replace(in_words, alternatives=((in_bytes,),)), *scales, WEIGHT_SHAPE
        return replace(in_bytes, alternatives=((in_words, WEIGHT_SHAPE),)), *scales

    def parse_config(self, metadata: CheckpointMetadata, module: str) -> Scheme | None:
        if not metadata.has(module, ".weight_scale"):
            return None
        config = metadata.quantization
        if _has_online_transforms(config):
            raise MoeqError(
                "config.json declares transforms of the activations, which moeq can neither undo nor declare. "
                "Start from the unquantized model."
            )
        group = _group_of(module, config)
        inputs, activations = group.get("input_activations"), None
        if inputs:
            activations = replace(_parse_spec(inputs), static=inputs.get("dynamic") is not True)
        scheme = with_scale_fmt(identify(_parse_spec(group["weights"]), activations), config)
        return metadata.with_scale_type(scheme, f"{module}.weight_scale")

    def read_declared(self, matrix: StoredMatrix) -> Reading | None:
        """Widen a matrix whose weights or inputs are asymmetric or whose groups are reordered, as no scheme's are."""
        config = matrix.checkpoint.quantization
        if _has_online_transforms(config) or ".weight_scale" not in matrix.tensors:
            return super().read_declared(matrix)
        group = _group_of(matrix.module, config)
        weights, inputs = group["weights"], group.get("input_activations") or {}
        beyond_schemes = []
        if not weights.get("symmetric", True) and ZERO_POINT in matrix.tensors:
            weights = weights | {"symmetric": True}
            beyond_schemes.append(zero_point_field(matrix, weights["num_bits"]))
        if G_IDX.suffix in matrix.tensors:
            weights = weights | {"actorder": None}
            beyond_schemes.append(G_IDX)
        if not beyond_schemes and inputs.get("symmetric", True):
            return super().read_declared(matrix)
        scheme = identify(_parse_spec(weights), None)
        skipped = [Field(name, one.dtype, Unread(one)) for name, one in matrix.tensors.items() if ".input_" in name]
        return replace(Reading.of(matrix, scheme, [*self.fields(scheme), *beyond_schemes, *skipped]), widens=True)

    def build_config(self, manifest: OutputManifest, options: WriteOptions) -> dict[str, Json]:
        # transformers gives all experts the first group that names any, so those of the layers come first.
        linears = manifest.linears_by_scheme
        groups = [*_expert_groups(manifest), *_linear_groups(linears)]
        ignore = [NOT_EXPERTS]
        if linears or options.names_in_full:
            ignore = [name for name in ignored_modules(manifest) if not re.match(NOT_LINEAR, name)]
        ignore += modules_among_experts(manifest)
        ignore += [rf"re:{_pattern(name)}(\..*)?$" for name in ignored_experts(manifest)]
        config = {
            "quant_method": self.quant_method,
            "format": _overall_format(groups),
            "quantization_status": "compressed",
            "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
            "ignore": ignore,
            **manifest.kv_cache_keys,
        }
        return {"quantization_config": config | scale_fmt(manifest.schemes)}


def _has_online_transforms(config: Json) -> bool:
    """Return whether a config declares any transform but those folded into the weights, like SpinQuant's R1."""
    groups = (config.get("transform_config") or {}).get("config_groups", {}).values()
    locations = {arguments.get("location") for group in groups for arguments in group.get("apply", [{}])}
    return not locations <= {"weight_input", "weight_output"}


def _compressor(scheme: Scheme) -> str:
    """Return the name of the compressor that stores a scheme's codes, which the config calls their `format`."""
    spec, inputs = scheme.weights, scheme.activations
    if spec.element == E2M1:
        return "nvfp4-pack-quantized" if spec.has_global_scale else "mxfp4-pack-quantized"
    if spec.element == E4M3:
        return "mxfp8-quantized" if _is_mx(spec) else "float-quantized"
    return "int-quantized" if inputs and inputs.element == INT8 else PACKED


def _is_mx(spec: QuantSpec) -> bool:
    return spec.scale == E8M0 and spec.block == (1, 32)


def _scale_fields(scheme: Scheme) -> list[Field]:
    """Return the fields of a matrix's scales, and of the global and input scales if it has them."""
    spec = scheme.weights
    assert spec.scale is not None
    in_own_type = _compressor(scheme) == PACKED or spec.granularity == "group"
    scales = floats(".weight_scale", "scales", spec.scale if in_own_type else FP32)
    fields = [scales.then(FLAT) if spec.per_tensor else scales]
    if spec.has_global_scale:
        fields.append(floats(".weight_global_scale", "global_scale", FP32, Reciprocal(), FLAT))
    if scheme.static and spec.has_global_scale:
        fields.append(floats(".input_global_scale", "input_scale", FP32, Reciprocal(), FLAT))
    elif scheme.static:
        fields.append(floats(".input_scale", "input_scale", FP32, FLAT))
    return fields


def _expert_groups(manifest: OutputManifest) -> list[Json]:
    """Return a config group for each scheme of the routed experts. If all experts are alike, one pattern has them."""
    layers = manifest.layers_by_scheme
    alike = len(layers) == 1 and not any(EXPERTS_MODULE.match(module) for module in manifest.linears)
    gated = all(codec.shape.gated for codec in manifest.layers.values())
    ending = rf"\.experts\.\d+\.({PROJECTION_PATTERN if gated else GATELESS_PROJECTION_PATTERN})$"
    groups = []
    for scheme, prefixes in layers.items():
        patterns = [".*"] if alike else [_pattern(prefix) for prefix in prefixes]
        groups.append(build_group(scheme, [f"re:{pattern}{ending}" for pattern in patterns]))
    return groups


def _pattern(name: str) -> str:
    """Return a regex that matches a module under the names that engines give it.

    Engines rename what comes before the decoder's `layers`, so that part is left open, but for prediction layers.
    """
    _, layers, rest = name.partition("layers.")
    if layers and "mtp." not in name:
        return r"(?!.*mtp\.)(.*\.)?" + re.escape(layers + rest)
    return ".*" + re.escape(name)


def _overall_format(groups: Sequence[Json]) -> str:
    """Return the config's own `format`. Readers go by each group's, but SGLang's packed integer experts by this one."""
    compressors = {group["format"] for group in groups}
    if "pack-quantized" in compressors:
        return "pack-quantized"
    return compressors.pop() if len(compressors) == 1 else "mixed-precision"


def _linear_groups(linears: Mapping[Scheme, Sequence[str]]) -> Iterator[Json]:
    """Yield a config group for each scheme of the modules outside the routed experts.

    SGLang finds the size of MLA's FP8 blocks only in a group for the class `Linear`. It tries that class before the
    parts of a joined module, so beside such a group the others name their joined modules too.
    """
    absorbed = (
        scheme
        for scheme, modules in linears.items()
        if is_blocked(scheme) and any(module.endswith(LATENT_PROJECTIONS) for module in modules)
    )
    by_class = next(iter(linears)) if len(linears) == 1 else next(absorbed, None)
    for scheme, modules in linears.items():
        if scheme == by_class:
            heads = [module for module in modules if module.endswith("lm_head")]  # of another class in engines
            yield build_group(scheme, ["Linear", *heads])
        else:
            joined = [f"re:{_pattern(name)}" for name in fused_modules(modules)] if by_class else []
            yield build_group(scheme, [*modules, *joined])


def build_group(scheme: Scheme, targets: list[str]) -> Json:
    """Return the config group that gives `scheme` to the modules that `targets` match."""
    spec, inputs = scheme.activations, None
    if spec is not None:
        inputs = _build_spec(spec, dynamic="local" if spec.has_global_scale else not spec.static, per_row="token")
    return {
        "targets": targets,
        "format": _compressor(scheme),
        "weights": _build_spec(scheme.weights, dynamic=False, per_row="channel"),
        "input_activations": inputs,
    }


def _build_spec(spec: QuantSpec, dynamic: bool | str, per_row: str) -> Json:
    """Return a spec as compressed-tensors' `QuantizationArgs`. `per_row` is the strategy with a scale for each row."""
    kind = "int" if spec.element.is_integer else "float"
    arguments: Json = {"num_bits": spec.element.bits, "type": kind, "symmetric": True, "dynamic": dynamic}
    rows, columns = spec.block
    if rows > 1:
        return arguments | {"strategy": "block", "block_structure": [rows, columns]}
    if columns == WHOLE:
        return arguments | {"strategy": "tensor" if spec.per_tensor else per_row}
    if spec.scale and (spec.has_global_scale or _is_mx(spec)):
        arguments["scale_dtype"] = SCALE_DTYPES[spec.scale]
    return arguments | {"strategy": "tensor_group" if spec.has_global_scale else "group", "group_size": columns}


def _group_of(module: str, config: Json) -> Json:
    """Return the first config group that names `module`, or else the first for all linears, or else the first."""
    groups = [group for group in config["config_groups"].values() if group.get("weights")]
    by_name = [group for group in groups if any(_matches(target, module) for target in group["targets"])]
    by_class = [group for group in groups if "Linear" in group["targets"]]
    return [*by_name, *by_class, *groups][0]


def _matches(target: str, module: str) -> bool:
    if not target.startswith("re:"):
        return target == module
    try:
        return bool(re.match(target.removeprefix("re:"), module))
    except re.error as error:
        raise MoeqError(f"config.json has the target {target!r}: {error}. Restore the original config.") from None


def _parse_spec(arguments: Json) -> QuantSpec:
    """Return the spec that compressed-tensors' `QuantizationArgs` declare."""
    element = ELEMENTS.get((arguments["num_bits"], arguments.get("type", "int")))
    if element is None or not arguments.get("symmetric", True) or arguments.get("actorder") in ("group", True):
        raise MoeqError(
            "config.json declares numbers that are asymmetric with no zero points, reordered with no g_idx, or "
            "neither 4 nor 8 bits wide, which moeq cannot read. Start from the unquantized model."
        )
    match arguments["strategy"]:
        case "tensor":
            rows, columns = WHOLE, WHOLE
        case "channel" | "token":
            rows, columns = 1, WHOLE
        case "block":
            rows, columns = arguments["block_structure"]
        case _:
            rows, columns = 1, arguments["group_size"]
    block = int(rows), int(columns)
    if arguments["strategy"] == "tensor_group":
        return QuantSpec(element, block, E4M3, has_global_scale=True)
    is_mx = arguments.get("scale_dtype") == SCALE_DTYPES[E8M0] or element == E2M1
    return QuantSpec(element, block, E8M0 if is_mx else FP32)
