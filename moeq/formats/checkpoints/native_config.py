"""The entry in which a kernel-ready checkpoint's config records how a layer is stored, and the codec built from it."""

from collections.abc import Mapping

import numpy as np

from moeq.errors import MoeqError
from moeq.formats.codec import ExpertCodec
from moeq.formats.dtypes import DTYPE_OF, TensorType
from moeq.formats.elements import ELEMENT_TYPES, FP32, INT8, ElementType
from moeq.formats.fields import Field, check_stored, floats
from moeq.formats.layouts.base import Layout
from moeq.formats.layouts.registry import layout_named
from moeq.formats.layouts.shapes import SCALAR
from moeq.formats.moe import ExpertShape
from moeq.formats.naming import GATE_UP, NAMINGS, WeightName
from moeq.formats.schemes import WHOLE, Scheme
from moeq.formats.targets.base import MatrixInfo
from moeq.formats.targets.derived import DERIVED, with_derived
from moeq.json_types import Json

RESTORE = "Restore the config that moeq wrote."
MOST_WEIGHTS_PER_BYTE = 8


def stacked_names(gated: bool, tp: int) -> tuple[WeightName, WeightName]:
    """Return the names of w13 and w2, the two matrices in which a kernel-ready layer stacks its experts."""
    start = "experts." if tp == 1 else "experts.rank{rank}."
    return WeightName(f"{start}w13", GATE_UP if gated else ("up",)), WeightName(f"{start}w2", ("down",))


def plain_fields(scheme: Scheme, bias: ElementType | None, separator: str) -> dict[str, Field]:
    """Return the field of each part of a matrix, in its natural type and order, by the part's name."""
    spec = scheme.weights
    dtype = DTYPE_OF.get(spec.element, "I8" if spec.element == INT8 else "U8")
    fields = {"codes": Field(f"{separator}weight", dtype, "codes")}
    if spec.scale is not None:
        scales = floats(f"{separator}weight_scale", "scales", spec.scale)
        fields["scales"] = scales.then(SCALAR) if spec.per_tensor else scales
    if spec.has_global_scale:
        fields["global_scale"] = floats(f"{separator}weight_scale_2", "global_scale", FP32, SCALAR)
    if scheme.static:
        fields["input_scale"] = floats(f"{separator}input_scale", "input_scale", FP32, SCALAR)
    if bias is not None:
        fields["bias"] = floats(f"{separator}bias", "bias", bias)
    return fields


def build_entry(codec: ExpertCodec) -> Json:
    """Return the config's record of a layer's scheme, sizes and layouts."""
    shape, (hidden, intermediate) = codec.shape, codec.padded
    layouts = {}
    for weight_name, fields in codec.fields:
        for field in fields:
            layouts[_key(weight_name, field.suffix)] = [layout.name for layout in field.chain]
    return {
        "scheme": codec.scheme.to_json(),
        "shape": {
            "count": shape.count,
            "hidden": shape.hidden,
            "intermediate": shape.intermediate,
            "gated": shape.gated,
            "bias": None if shape.bias is None else shape.bias.name,
        },
        "padded_shape": {"hidden": hidden, "intermediate_per_rank": intermediate},
        "storage": codec.naming.name,
        "layouts": layouts,
    }


def parse_entry(entry: Json, tp: int, prefix: str, tensors: Mapping[str, TensorType]) -> ExpertCodec:
    """Return the codec that `build_entry` recorded for the layer `prefix`, without looking at any target's table."""
    scheme, saved = Scheme.from_json(entry["scheme"]), entry["shape"]
    bias = None if saved["bias"] is None else ELEMENT_TYPES[saved["bias"]]
    shape = ExpertShape(int(saved["count"]), int(saved["hidden"]), int(saved["intermediate"]), saved["gated"], bias)
    padded = int(entry["padded_shape"]["hidden"]), int(entry["padded_shape"]["intermediate_per_rank"])
    _check_sizes(shape, tp, prefix, tensors)

    fields = []
    for weight_name in stacked_names(shape.gated, tp):
        info = MatrixInfo(scheme, weight_name.projections, *padded)
        fields.append((weight_name, _recorded_fields(entry["layouts"], weight_name, info, bias)))
    codec = ExpertCodec(scheme, shape, NAMINGS[entry["storage"]], tuple(fields), tp, padded)
    _check_padding(codec, prefix)
    if unknown := entry["layouts"].keys() - build_entry(codec)["layouts"].keys():
        raise MoeqError(
            f"config.json gives {prefix} the tensor {min(unknown)!r}, which this moeq does not know for {scheme}. "
            "Upgrade moeq, or restore the config that it wrote."
        )
    return codec


def check_decodes(codec: ExpertCodec, prefix: str, tensors: Mapping[str, TensorType]) -> None:
    """Refuse recorded layouts that do not fit the stored tensors, or that do not lead back to codes and floats."""
    try:
        check_stored(codec.tensors(prefix), tensors)
        expert = codec.decode_rank(prefix, 0, lambda name, offset, size: np.zeros(size, np.uint8), rank=0)
        for matrix in expert.projections.values():
            for part, array in matrix.parts.items():
                if array.dtype != (np.uint8 if part == "codes" else np.float32):
                    raise ValueError(f"the {part} would be {array.dtype}")
    except (ValueError, TypeError, ArithmeticError) as error:
        raise MoeqError(f"config.json gives {prefix} layouts that cannot be undone ({error}). {RESTORE}") from None


def _key(weight_name: WeightName, suffix: str) -> str:
    """Return the key under which an entry lists a tensor's layouts, such as `w13_weight_scale`."""
    return weight_name.stem.rpartition(".")[2] + suffix


def _recorded_fields(
    layouts: Json, weight_name: WeightName, info: MatrixInfo, bias: ElementType | None
) -> tuple[Field, ...]:
    """Return the fields of w13 or w2, each with the chain that an entry's `layouts` records for it."""
    fields = {}
    for part, plain in plain_fields(info.scheme, bias, "_").items():
        fields[part] = Field(plain.suffix, plain.dtype, part).then(*_chain(layouts, _key(weight_name, plain.suffix)))
    for name in DERIVED:
        key = _key(weight_name, f"_{name}")
        if key in layouts:
            fields[name] = with_derived(name)(fields, info)[name].then(*_chain(layouts, key))
    return tuple(fields.values())


def _chain(layouts: Json, key: str) -> list[Layout]:
    if not isinstance(layouts.get(key), list):
        raise MoeqError(f"config.json has no list of layouts for {key}. {RESTORE}")
    chain = []
    for name in layouts[key]:
        layout = layout_named(str(name))
        if layout is None:
            raise MoeqError(
                f"config.json gives {key} the layout {name!r}, which this moeq does not know. "
                "Upgrade moeq, or restore the config that it wrote."
            )
        chain.append(layout)
    return chain


def _check_sizes(shape: ExpertShape, tp: int, prefix: str, tensors: Mapping[str, TensorType]) -> None:
    """Refuse sizes that the layer's tensors are too small for, before any work is done in proportion to them."""
    held = sum(tensor.nbytes for name, tensor in tensors.items() if name.startswith(f"{prefix}.experts."))
    is_positive = min(shape.count, shape.hidden, shape.intermediate, tp) > 0
    if not is_positive or tp > shape.intermediate or shape.count * shape.weights_each > MOST_WEIGHTS_PER_BYTE * held:
        raise MoeqError(f"The tensors of {prefix} cannot hold what config.json describes. Fetch the model again.")


def _check_padding(codec: ExpertCodec, prefix: str) -> None:
    """Refuse a padded shape that would cut an expert short, or that ends inside a block of scales."""
    blocks = [size for size in codec.scheme.weights.block if size != WHOLE]
    for padded, size in zip(codec.padded, (codec.shape.hidden, len(codec.channels[0])), strict=True):
        if padded < size or any(padded % block for block in blocks):
            raise MoeqError(f"config.json gives {prefix} a padded_shape that does not fit its shape. {RESTORE}")
