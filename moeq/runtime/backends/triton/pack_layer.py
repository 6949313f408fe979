"""Packing a whole layer, a few experts at a time, into buffers that are allocated once."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import pad

from moeq.formats.tensor import QuantizedTensor
from moeq.runtime.backends.triton.pack_weights import choose_format, pack_weights
from moeq.runtime.backends.triton.unpack_weights import find_remainders
from moeq.runtime.backends.triton.weight_format import WeightFormat, padded
from moeq.runtime.expert_stack import ExpertStack
from moeq.runtime.lazy_stack import LazyStack

NUM_BATCHES = 32
"""The number of batches in a large layer. Packing 4-bit codes takes about eight times a batch's size meanwhile."""
SMALLEST_BATCH_BYTES = 2**20
SCALE_TYPES_BY_WIDTH = ["none", "block", "e8m0", "e5m3", "bf16", "fp32"]
"""The types of packed scales. Of two that batches of one matmul need, the later holds the scales of both."""
INPUT_OF = {"w13": "up", "w2": "down"}
"""The projection under whose name a stack keeps the scales of each matmul's input."""


@dataclass
class PackedLayer:
    """A layer's packed tensors, each in its own dtype."""

    formats: dict[str, WeightFormat]
    """The format of w13 and that of w2."""
    kernel_tensors: dict[str, Tensor] = field(default_factory=dict)
    """The tensors that the kernels read, under names such as `w13.codes`."""
    remainders: dict[str, Tensor] = field(default_factory=dict)
    """The tensors that only unpacking needs, under names such as `gate.top`."""


def pack_layer(experts: ExpertStack | LazyStack) -> PackedLayer:
    """Pack the experts in the most compact formats that hold all of their scales.

    The first batch chooses the formats. If a later one needs wider scales, which is rare, packing starts again.
    """
    formats: dict[str, WeightFormat] = {}
    while True:
        if layer := _pack_or_widen(experts, formats):
            return layer


def projections_by_matmul(experts: ExpertStack) -> dict[str, dict[str, QuantizedTensor[Tensor]]]:
    """Return the matrices of w13, which are gate and up, and that of w2, which is down."""
    gate_and_up = experts.weights.projections
    down = gate_and_up.pop("down")
    return {"w13": gate_and_up, "w2": {"down": down}}


def _pack_or_widen(experts: ExpertStack | LazyStack, formats: dict[str, WeightFormat]) -> PackedLayer | None:
    """Return the experts packed in `formats`, or None after widening a format that some were already packed in."""
    outline, activations = experts.outline, experts.outline.scheme.activations
    layer = PackedLayer(formats)
    remainders: dict[str, list[Tensor]] = defaultdict(list)
    start = 0
    for batch in experts.batches(_batch_size(outline)):
        place = range(start, start + batch.num_experts)
        for matmul, projections in projections_by_matmul(batch).items():
            needed = choose_format(list(projections.values()), activations)
            if matmul not in formats or _width(needed) > _width(formats[matmul]):
                formats[matmul] = needed
                if start > 0:
                    return None
            input_scale = _static_scale(batch if outline.has_own_input_scales else outline, matmul)
            for name, part in _pack_batch(layer, matmul, projections, input_scale, place, outline).items():
                remainders[name].append(part)
        start = place.stop
    layer.remainders = {name: torch.cat(parts) for name, parts in remainders.items()}
    for matmul, projection in INPUT_OF.items():
        if outline.has_own_input_scales:
            bits = layer.remainders[f"{projection}.input_scale"]
            layer.kernel_tensors[f"{matmul}.input_scale"] = bits.view(torch.float32).flatten().clone()
        elif (largest := _static_scale(outline, matmul)) is not None:
            layer.kernel_tensors[f"{matmul}.input_scale"] = largest
        if (scales := outline.smooth_scales.get(projection)) is not None:
            width = scales.shape[1]
            layer.kernel_tensors[f"{matmul}.smooth_scale"] = pad(scales, (0, padded(width) - width)).contiguous()
    return layer


def _static_scale(experts: ExpertStack, matmul: str) -> Tensor | None:
    """Return the static scale of a matmul's input, if it has one: each expert's own [E, 1, 1], or their largest."""
    matrix = experts.weights.projections[INPUT_OF[matmul]]
    if not experts.scheme.static:
        return None
    return matrix.input_scale if experts.has_own_input_scales else matrix.shared_input_scale


def _pack_batch(
    layer: PackedLayer,
    matmul: str,
    projections: Mapping[str, QuantizedTensor[Tensor]],
    input_scale: Tensor | None,
    place: range,
    outline: ExpertStack,
) -> dict[str, Tensor]:
    """Pack one matmul of the experts at `place` into the layer's kernel tensors, and return their remainders."""
    matrices, format = list(projections.values()), layer.formats[matmul]
    weights = pack_weights(matrices, format, input_scale)
    for name, part in weights._asdict().items():
        if part is None:
            continue
        key, rows = f"{matmul}.{name}", len(part) // len(place)
        if key not in layer.kernel_tensors:
            layer.kernel_tensors[key] = part.new_empty(outline.num_experts * rows, *part.shape[1:])
        layer.kernel_tensors[key][place.start * rows : place.stop * rows] = part

    remainders: dict[str, Tensor] = {}
    found = find_remainders(matrices, format, weights)
    for (projection, matrix), remainder in zip(projections.items(), found, strict=True):
        if "lost_at" in remainder:  # these count from the batch's first scale
            remainder["lost_at"] += place.start * matrix.parts["scales"][0].numel()
        remainders |= {f"{projection}.{name}": part for name, part in remainder.items()}
    return remainders


def _batch_size(outline: ExpertStack) -> int:
    """Return the number of experts to pack together."""
    expert_bytes = sum(part[0].nbytes for part in outline.tensors.values())
    return max(outline.num_experts // NUM_BATCHES, SMALLEST_BATCH_BYTES // expert_bytes, 1)


def _width(format: WeightFormat) -> int:
    return SCALE_TYPES_BY_WIDTH.index(format.scale_type)
