"""compressed-tensors, as vLLM, SGLang and transformers read it."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from moeq.errors import MoeqError
from moeq.formats.dialects.base import Contents, Dialect, Json, Stored
from moeq.formats.dialects.codec import ExpertShape
from moeq.formats.dialects.fields import Field, Matrix, floats
from moeq.formats.dialects.storage import Slot
from moeq.formats.layouts.values import FLAT, FlipBits, OnePerByte, Reciprocal
from moeq.formats.numbers import E2M1, E4M3, E8M0, FP32, INT4, INT8
from moeq.formats.schemes import WHOLE, Grid, Scheme, identify

# Engines probe a layer under both spellings, whichever the checkpoint uses.
PROJECTION = r"\.experts\.\d+\.(gate_proj|up_proj|down_proj|w1|w2|w3)$"
NOT_EXPERTS = r"re:(?!.*\.experts(\.|$)).*"
SCALE_DTYPES = {E8M0: "torch.uint8", E4M3: "torch.float8_e4m3fn"}


def _format(scheme: Scheme) -> str:
    grid, inputs = scheme.weights, scheme.activations
    if grid.element == E2M1:
        return "nvfp4-pack-quantized" if grid.outer else "mxfp4-pack-quantized"
    if grid.element == E4M3:
        return "mxfp8-quantized" if _is_mx(grid) else "float-quantized"
    return "int-quantized" if inputs and inputs.element == INT8 else "pack-quantized"


def _is_mx(grid: Grid) -> bool:
    return grid.scale == E8M0 and grid.block == (1, 32)


def _shape(matrix: Matrix) -> np.ndarray:
    return np.array(matrix.shape, np.int64)


def _arguments(grid: Grid, dynamic: bool | str, row: str) -> Json:
    """`row` is what one scale per row is called: "channel" in weights, "token" in activations."""
    kind = "int" if grid.element.is_integer else "float"
    arguments: Json = {"num_bits": grid.element.bits, "type": kind, "symmetric": True, "dynamic": dynamic}
    rows, columns = grid.block
    if rows > 1:
        return arguments | {"strategy": "block", "block_structure": [rows, columns]}
    if columns == WHOLE:
        return arguments | {"strategy": "tensor" if grid.per_tensor else row}
    arguments |= {"strategy": "tensor_group" if grid.outer else "group", "group_size": columns}
    return arguments | (
        {"scale_dtype": SCALE_DTYPES[grid.scale]} if grid.scale and (grid.outer or _is_mx(grid)) else {}
    )


def _grid(arguments: Json) -> Grid:
    element = {(8, "float"): E4M3, (4, "float"): E2M1, (8, "int"): INT8, (4, "int"): INT4}.get(
        (arguments["num_bits"], arguments.get("type", "int"))
    )
    if element is None or not arguments.get("symmetric", True) or arguments.get("actorder") in ("group", True):
        raise MoeqError(
            "config.json declares weights that are asymmetric, reordered, or neither 4 nor 8 bits wide, which moeq "
            "cannot read. Start from the unquantized model."
        )
    strategy = arguments["strategy"]
    block = {"tensor": (WHOLE, WHOLE), "channel": (1, WHOLE), "token": (1, WHOLE)}.get(strategy)
    rows, columns = block or (arguments["block_structure"] if strategy == "block" else (1, arguments["group_size"]))
    outer = strategy == "tensor_group"
    mx = arguments.get("scale_dtype") == SCALE_DTYPES[E8M0] or element == E2M1
    return Grid(element, (int(rows), int(columns)), E4M3 if outer else E8M0 if mx else FP32, outer)


def _matches(target: str, module: str) -> bool:
    return bool(re.match(target[3:], module)) if target.startswith("re:") else target == module


class CompressedTensors(Dialect):
    name = quant_method = "compressed-tensors"
    mixes_schemes = True

    def refusal(self, scheme: Scheme, shape: ExpertShape) -> str | None:
        if scheme.down_rotation:
            return "it cannot declare the rotation of down_proj"
        rows, group = scheme.weights.block
        unit = group if rows == 1 and group else 32 // scheme.weights.element.bits if scheme.quantized else 1
        if shape.hidden % unit or shape.intermediate % unit:
            return f"it needs sizes that {unit} divides, and these experts are {shape.hidden} by {shape.intermediate}"
        return None

    def fields(self, scheme: Scheme, slot: Slot) -> tuple[Field, ...]:
        grid, form = scheme.weights, _format(scheme)
        assert grid.scale is not None
        narrow = grid.outer or _is_mx(grid) or form == "pack-quantized" or (grid.element == INT4 and grid.block[1])
        fields = [floats(".weight_scale", "scales", grid.scale if narrow else FP32, *[FLAT] * grid.per_tensor)]
        if form == "pack-quantized":
            codes = Field(".weight_packed", "I32", "codes", (FlipBits(0x88 if grid.element.bits == 4 else 0x80),))
            fields.append(Field(".weight_shape", "I64", _shape))
        elif form == "int-quantized":
            codes = Field(".weight", "I8", "codes", (OnePerByte(),) if grid.element.bits == 4 else ())
        else:
            codes = (
                Field(".weight_packed", "U8", "codes") if grid.element == E2M1 else Field(".weight", "F8_E4M3", "codes")
            )
        if grid.outer:
            fields.append(floats(".weight_global_scale", "outer", FP32, Reciprocal(), FLAT))
        if scheme.static and grid.outer:
            fields.append(floats(".input_global_scale", "input_scale", FP32, Reciprocal(), FLAT))
        elif scheme.static:
            fields.append(floats(".input_scale", "input_scale", FP32, FLAT))
        return (codes, *fields)

    def declared(self, stored: Stored, module: str) -> Scheme | None:
        if f"{module}.weight_scale" not in stored.tensors:
            return None
        groups = list(stored.quantization["config_groups"].values())
        named = [group for group in groups if any(_matches(target, module) for target in group["targets"])]
        group = (named or [group for group in groups if "Linear" in group["targets"]] or groups)[0]
        inputs = group.get("input_activations")
        activations = inputs and replace(_grid(inputs), static=inputs.get("dynamic") is not True)
        return identify(_grid(group["weights"]), activations or None)

    def describe(self, contents: Contents) -> dict[str, Json]:
        blocks: dict[Scheme, list[str]] = {}
        for block, codec in contents.layers.items():
            blocks.setdefault(codec.scheme, []).append(block)
        kept = [block for scheme in blocks if not scheme.quantized for block in blocks[scheme]]
        kept += dict.fromkeys(module.partition(".experts.")[0] for module in contents.plain if ".experts." in module)
        schemes = [scheme for scheme in blocks if scheme.quantized]
        groups = [_group(scheme, blocks[scheme] if len(schemes) > 1 else None) for scheme in schemes]
        formats = {group["format"] for group in groups}
        config = {
            "quant_method": self.quant_method,
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
            "ignore": [NOT_EXPERTS, *(rf"re:{_pattern(block)}\.experts(\..*)?$" for block in kept)],
        }
        return {"quantization_config": config}


def _pattern(block: str) -> str:
    """Engines rename what comes before `layers`, so that part is left open."""
    _, found, rest = block.partition("layers.")
    return r"(.*\.)?" + re.escape(found + rest) if found and not block.startswith("mtp") else re.escape(block)


def _group(scheme: Scheme, blocks: Sequence[str] | None) -> Json:
    inputs = scheme.activations
    dynamic = inputs is not None and ("local" if inputs.outer else not inputs.static)
    return {
        "targets": [f"re:.*{PROJECTION}"] if blocks is None else [f"re:{_pattern(one)}{PROJECTION}" for one in blocks],
        "format": _format(scheme),
        "weights": _arguments(scheme.weights, False, "channel"),
        "input_activations": inputs and _arguments(inputs, dynamic, "token"),
    }
