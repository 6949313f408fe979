"""The Triton backend: the kernels of `runtime/kernels` behind the interface of `base.py`."""

import json
from dataclasses import asdict, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from moeq.errors import MoeqError
from moeq.formats.elements import E2M1, E4M3, E8M0, FP32, INT8
from moeq.formats.moe import Activation
from moeq.formats.schemes import WHOLE, QuantSpec
from moeq.formats.tensor import Expert, QuantizedTensor
from moeq.runtime.backends.base import Backend, PackedWeights
from moeq.runtime.backends.triton import packing
from moeq.runtime.backends.triton.launch import MODEL_TYPES, Call, LayerInfo
from moeq.runtime.backends.triton.packing import Form, Packed, group_of, operand_of, padded, static_scale
from moeq.runtime.backends.triton.primitives import INTERPRETED
from moeq.runtime.backends.triton.restore import remainders, restore
from moeq.runtime.backends.triton.route import route_in_triton
from moeq.runtime.backends.triton.rows import FUNCTIONS, Rounding
from moeq.runtime.backends.triton.slots import Choice
from moeq.runtime.backends.triton.tiles import Matmul, plan_for
from moeq.runtime.device_caps import H100, DeviceCaps, device_caps
from moeq.runtime.expert_stack import ExpertStack

OPERANDS = [f"{matmul}.{part}" for matmul in ("first", "second") for part in (*Packed._fields, "input_scale")]
"""The packed tensors that the kernels read, where a layer has them. The rest are there for `unpack`."""


def supports(experts: ExpertStack) -> tuple[bool, str]:
    """Whether the kernels can run these experts on their device, and if not, why."""
    weights, activations = experts.weights.up.spec, experts.scheme.activations
    operand, caps = operand_of(activations), _caps(experts.device)
    if caps is None:
        return False, "it needs the weights on an NVIDIA GPU"
    if not caps.has_bf16 or (E4M3.name in (operand, weights.element.name) and not caps.has_fp8):
        return False, "it needs compute capability 8.0, or 8.9 for FP8"
    if experts.activation.function not in FUNCTIONS:
        return False, f"it has no {experts.activation.function} activation"
    if weights.element == FP32 or len({matrix.spec for matrix in experts.weights.projections.values()}) > 1:
        return False, "it takes no float32 weights, and no mix of types"
    if activations is not None and not _has_arithmetic(weights, activations):
        return False, f"it has no arithmetic for this variant of {experts.scheme.name}"
    smallest = 16 if operand == "bf16" and (weights.element.bits > 4 or weights.scale != FP32) else 32
    if 0 < group_of(weights, max(experts.hidden_size, experts.intermediate_size)) < smallest:
        return False, f"it needs groups of a multiple of {smallest} weights"
    return True, ""


def _caps(device: torch.device) -> DeviceCaps | None:
    """The caps of the device. Triton's interpreter takes the paths that an H100 would."""
    return H100 if INTERPRETED else device_caps(device)


def _has_arithmetic(weights: QuantSpec, activations: QuantSpec) -> bool:
    element, (rows, group) = activations.element, activations.block
    if element == E2M1:
        scales = (E4M3, True, True) if activations.has_global_scale else (E8M0, False, False)
        return (
            group in (16, 32)
            and rows == 1
            and scales == (activations.scale, activations.has_global_scale, activations.static)
        )
    blocks = activations.per_tensor or (rows == 1 and (group == WHOLE or (group >= 32 and group.bit_count() == 1)))
    scales_known = activations.scale == FP32 or (activations.scale, element) == (E8M0, E4M3)
    pair = weights.element == element or (weights.element.bits == 4 and (weights.element, element) != (E2M1, INT8))
    return element in (E4M3, INT8) and blocks and scales_known and pair and not activations.has_global_scale


def pack(experts: ExpertStack) -> PackedWeights:
    """The experts in the order of `packing.py`. The layout is the kernels' `LayerInfo` and the operands' types."""
    spec = experts.scheme.activations
    rounding = None if spec is None else Rounding.of(spec)
    x_group = rounding.group if rounding and not rounding.emulated else 0
    operands: list[Tensor | None] = []
    tensors: dict[str, Tensor] = {}
    matmuls = []
    for named in _by_matmul(experts):
        matrices = list(named.values())
        form, packed = packing.pack(matrices, spec)
        operands += [*packed, static_scale(matrices[-1], spec)]
        (rows, columns), bits = matrices[0].shape, matrices[0].spec.element.bits
        matmuls.append(Matmul(form, operand_of(spec), x_group, bits, padded(rows) * len(matrices), padded(columns)))
        for name, remainder in zip(named, remainders(matrices, form, packed), strict=True):
            tensors |= {f"{name}.{key}": part for key, part in remainder.items()}

    for name, operand in zip(OPERANDS, operands, strict=True):
        if operand is not None:
            tensors[name] = torch.atleast_1d(operand).contiguous().view(torch.uint8)
    info = LayerInfo(
        first=matmuls[0],
        second=matmuls[1],
        experts=experts.num_experts,
        activation=experts.activation,
        gated=experts.weights.gate is not None,
        rounding=rounding,
        rotation=experts.scheme.down_rotation,
    )
    dtypes = [None if operand is None else str(operand.dtype).removeprefix("torch.") for operand in operands]
    return PackedWeights(experts.on_meta(), tensors, json.dumps([asdict(info), dtypes]))


def unpack(packed: PackedWeights) -> ExpertStack:
    """The experts as they were before `pack`, in new memory wherever packing moved them."""
    info, dtypes = read_layout(packed.layout)
    first, second, _ = typed(operands_of(packed), dtypes)
    matrices: dict[str, QuantizedTensor[Tensor]] = {}
    for named, matmul, weights in zip(
        _by_matmul(packed.template), (info.first, info.second), (first, second), strict=True
    ):
        kept = [_under(f"{name}.", packed.tensors) for name in named]
        matrices.update(zip(named, restore(list(named.values()), matmul.form, weights, kept), strict=True))
    return replace(packed.template, weights=Expert.of(matrices))


def _by_matmul(experts: ExpertStack) -> list[dict[str, QuantizedTensor[Tensor]]]:
    """The matrices of the first matmul, which are gate and up, and that of the second."""
    first = experts.weights.projections
    down = first.pop("down")
    return [first, {"down": down}]


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def fused_experts(
    x: Tensor,
    packed: PackedWeights,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    expert_map: Tensor | None = None,
    weight_on_input: bool = False,
) -> Tensor:
    """The weighted sum [T, H] of the chosen experts' outputs. An id out of range counts as -1.

    The host never waits for the device. Under torch.compile, the call is one custom op.
    """
    if x.dtype not in MODEL_TYPES:
        raise MoeqError(f"The triton backend takes bf16 or fp16 x, not {x.dtype}. Cast x, or use backend='torch'.")
    run = _launch_as_op if torch.compiler.is_compiling() else _launch
    return run(x, topk_ids, topk_weights, expert_map, operands_of(packed), packed.layout, weight_on_input)


def _launch(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    expert_map: Tensor | None,
    operands: list[Tensor | None],
    layout: str,
    weight_on_input: bool,
) -> Tensor:
    """`fused_experts` on tensors and plain values, which are all that a custom op can take."""
    if (caps := _caps(x.device)) is None:
        raise MoeqError("This layer was built for a GPU. Build it on the CPU, or with backend='torch'.")
    if not ids.numel():
        return x.new_zeros(x.shape)
    info, dtypes = read_layout(layout)
    plan = plan_for(info.first, info.second, info.experts, ids.numel(), caps)
    call = Call(info, plan, x.contiguous(), Choice(ids.contiguous(), expert_map), weights.contiguous(), weight_on_input)
    with torch.cuda.device_of(x):
        return call.run(*typed(operands, dtypes))


_launch_as_op = torch.library.custom_op("moeq::run_experts", _launch, mutates_args=())
_launch_as_op.register_fake(lambda x, *_: x.new_empty(x.shape))


@cache
def read_layout(layout: str) -> tuple[LayerInfo, list[torch.dtype | None]]:
    """The spec, and the type of each of `OPERANDS`, from the layout that `pack` wrote."""
    fields, dtypes = json.loads(layout)
    for name in ("first", "second"):
        fields[name] = Matmul(**fields[name] | {"form": Form(**fields[name]["form"])})
    fields["activation"] = Activation(**fields["activation"])
    if fields["rounding"] is not None:
        fields["rounding"] = Rounding(**fields["rounding"])
    return LayerInfo(**fields), [None if name is None else getattr(torch, name) for name in dtypes]


def operands_of(packed: PackedWeights) -> list[Tensor | None]:
    """The bytes of each of `OPERANDS`."""
    return [packed.tensors.get(name) for name in OPERANDS]


def typed(
    operands: list[Tensor | None], dtypes: list[Any]
) -> tuple[Packed, Packed, tuple[Tensor | None, Tensor | None]]:
    """The operands' bytes as the weights of both matmuls, and their static input scales."""
    views: list = [None if part is None else part.view(dtype) for part, dtype in zip(operands, dtypes, strict=True)]
    return Packed(*views[:4]), Packed(*views[5:9]), (views[4], views[9])


BACKEND = Backend("triton", supports, pack, unpack, fused_experts, tuple(MODEL_TYPES), route=route_in_triton)
