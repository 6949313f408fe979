"""The Triton kernels behind the `Backend` interface: `supports`, `pack`, `unpack` and `fused_experts`."""

import json
from dataclasses import asdict, replace
from functools import cache

import torch
from torch import Tensor

from moeq.errors import MoeqError
from moeq.formats.elements import E2M1, E4M3, E8M0, FP32
from moeq.formats.schemes import WHOLE, QuantSpec
from moeq.formats.tensor import Expert, QuantizedTensor
from moeq.runtime.backends.base import Backend, PackedWeights
from moeq.runtime.backends.triton.arch.interpreter import INTERPRETED
from moeq.runtime.backends.triton.kernel_config import choose_config
from moeq.runtime.backends.triton.kernels.activation import SUPPORTED_ACTIVATIONS
from moeq.runtime.backends.triton.kernels.topk_routing import route_in_triton
from moeq.runtime.backends.triton.launch import MODEL_DTYPES, FusedExpertsCall, LayerTensors
from moeq.runtime.backends.triton.layer_info import OPERAND_FOR, ActivationQuant, LayerInfo, MatmulInfo, operand_type
from moeq.runtime.backends.triton.pack_weights import pack_weights, packed_group_size, static_input_scale
from moeq.runtime.backends.triton.unpack_weights import find_remainders, unpack_weights
from moeq.runtime.backends.triton.weight_format import WORD_LAYOUT_FOR, MatmulWeights, padded
from moeq.runtime.device_caps import H100, DeviceCaps, device_caps
from moeq.runtime.expert_stack import ExpertStack

KERNEL_BUFFERS = [f"{matmul}.{part}" for matmul in ("w13", "w2") for part in (*MatmulWeights._fields, "input_scale")]
"""The names of the packed tensors that the kernels read, where a layer has them. The others are only for `unpack`."""


def supports(experts: ExpertStack) -> tuple[bool, str]:
    """Return whether the kernels can run these experts on their device, and if not, why."""
    weights, activations = experts.weights.up.spec, experts.scheme.activations
    caps = _caps(experts.device)
    if caps is None:
        return False, "it needs the weights on an NVIDIA GPU"
    if weights.element == FP32 or len({matrix.spec for matrix in experts.weights.projections.values()}) > 1:
        return False, "it takes no float32 weights, and no mix of types"
    if weights.element not in WORD_LAYOUT_FOR:
        return False, f"it has no kernel for {weights.element.name} weights"
    if activations is not None and activations.element not in OPERAND_FOR:
        return False, f"it has no kernel for {activations.element.name} activations"
    operand = operand_type(activations)
    if not caps.has_bf16 or (E4M3.name in (operand, weights.element.name) and not caps.has_fp8):
        return False, "it needs compute capability 8.0, or 8.9 for FP8"
    if experts.activation.function not in SUPPORTED_ACTIVATIONS:
        return False, f"it has no {experts.activation.function} activation"
    if operand not in WORD_LAYOUT_FOR[weights.element] or (activations is not None and not _can_quantize(activations)):
        return False, f"it has no arithmetic for this variant of {experts.scheme.name}"
    smallest = _smallest_group_size(weights, operand)
    if 0 < packed_group_size(weights, max(experts.hidden_size, experts.intermediate_size)) < smallest:
        return False, f"it needs groups of a multiple of {smallest} weights"
    return True, ""


def _caps(device: torch.device) -> DeviceCaps | None:
    """Return the caps of a device. Triton's interpreter takes the paths that an H100 would."""
    return H100 if INTERPRETED else device_caps(device)


def _can_quantize(activations: QuantSpec) -> bool:
    """Return whether the kernels have this granularity and scale type for activations of its element type."""
    rows, group_size = activations.block
    if activations.element == E2M1:
        is_nvfp4 = activations.scale == E4M3 and activations.has_global_scale and activations.static
        is_mxfp4 = activations.scale == E8M0 and not activations.has_global_scale and not activations.static
        return rows == 1 and group_size in (16, 32) and (is_nvfp4 or is_mxfp4)
    per_token = rows == 1 and group_size == WHOLE
    per_group = rows == 1 and group_size >= 32 and group_size.bit_count() == 1
    known_scale = activations.scale == FP32 or (activations.scale == E8M0 and activations.element == E4M3)
    return (activations.per_tensor or per_token or per_group) and known_scale and not activations.has_global_scale


def _smallest_group_size(weights: QuantSpec, operand: str) -> int:
    """Return the fewest weights that may share a scale.

    The tensor cores take 16 columns of 16 bits, or 32 of 8 bits, at once. A word of 4-bit codes spans 32 columns, which
    can have two scales only if these are narrow enough to fold into the weights.
    """
    is_plain = WORD_LAYOUT_FOR[weights.element][operand] == "plain"
    return 16 if operand == "bf16" and (is_plain or weights.scale != FP32) else 32


def pack(experts: ExpertStack) -> PackedWeights:
    """Pack the experts for the kernels. The `metadata` is JSON of their `LayerInfo` and the buffers' dtypes."""
    activations = experts.scheme.activations
    quant = None if activations is None else ActivationQuant.from_spec(activations)
    matmuls: dict[str, MatmulInfo] = {}
    typed: dict[str, Tensor] = {}
    tensors: dict[str, Tensor] = {}
    for matmul, projections in _projections_by_matmul(experts).items():
        matrices = list(projections.values())
        format, weights = pack_weights(matrices, activations)
        rows, columns = matrices[0].shape
        matmuls[matmul] = MatmulInfo(
            format=format,
            operand=operand_type(activations),
            x_group_size=0 if quant is None or quant.emulated_fp4 else quant.group_size,
            weight_bits=matrices[0].spec.element.bits,
            N=padded(rows) * len(matrices),
            K=padded(columns),
        )
        parts = weights._asdict() | {"input_scale": static_input_scale(matrices[-1], activations)}
        typed |= {f"{matmul}.{name}": part for name, part in parts.items() if part is not None}
        for projection, remainder in zip(projections, find_remainders(matrices, format, weights), strict=True):
            tensors |= {f"{projection}.{name}": part for name, part in remainder.items()}

    info = LayerInfo(
        w13=matmuls["w13"],
        w2=matmuls["w2"],
        num_experts=experts.num_experts,
        activation=experts.activation,
        gated=experts.weights.gate is not None,
        quant=quant,
        hadamard_size=experts.scheme.down_rotation,
    )
    tensors |= {name: torch.atleast_1d(part).contiguous().view(torch.uint8) for name, part in typed.items()}
    dtypes = {name: str(part.dtype).removeprefix("torch.") for name, part in typed.items()}
    return PackedWeights(experts.on_meta(), tensors, json.dumps({"info": asdict(info), "dtypes": dtypes}))


def unpack(packed: PackedWeights) -> ExpertStack:
    """Return the experts as they were before `pack`, in new memory wherever packing moved them."""
    info, tensors = read_packed(packed)
    matrices: dict[str, QuantizedTensor[Tensor]] = {}
    for matmul, templates in _projections_by_matmul(packed.template).items():
        remainders = [_with_prefix(f"{projection}.", packed.tensors) for projection in templates]
        format, weights = getattr(info, matmul).format, getattr(tensors, matmul)
        matrices.update(
            zip(templates, unpack_weights(list(templates.values()), format, weights, remainders), strict=True)
        )
    return replace(packed.template, weights=Expert.of(matrices))


def _projections_by_matmul(experts: ExpertStack) -> dict[str, dict[str, QuantizedTensor[Tensor]]]:
    """Return the matrices of w13, which are gate and up, and that of w2, which is down."""
    gate_and_up = experts.weights.projections
    down = gate_and_up.pop("down")
    return {"w13": gate_and_up, "w2": {"down": down}}


def _with_prefix(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors whose names start with `prefix`, under the rest of their names."""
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
    """Return the weighted sum [T, H] of the chosen experts' outputs. An id out of range counts as -1.

    The host never waits for the device. Under torch.compile, the call is one custom op.
    """
    if x.dtype not in MODEL_DTYPES:
        raise MoeqError(f"The triton backend takes bf16 or fp16 x, not {x.dtype}. Cast x, or use backend='torch'.")
    run = _run_experts_op if torch.compiler.is_compiling() else _run_experts
    return run(x, topk_ids, topk_weights, expert_map, _kernel_buffers(packed), packed.metadata, weight_on_input)


def _run_experts(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    expert_map: Tensor | None,
    buffers: list[Tensor | None],
    metadata: str,
    weight_on_input: bool,
) -> Tensor:
    """Do the work of `fused_experts` on tensors and plain values, which are all that a custom op can take."""
    caps = _caps(x.device)
    if caps is None:
        raise MoeqError("This layer was built for a GPU. Build it on the CPU, or with backend='torch'.")
    if not topk_ids.numel():
        return x.new_zeros(x.shape)
    info, dtypes = parse_metadata(metadata)
    call = FusedExpertsCall(
        info=info,
        config=choose_config(info, topk_ids.numel(), caps),
        tensors=_typed_views(buffers, dtypes),
        x=x.contiguous(),
        topk_ids=topk_ids.contiguous(),
        topk_weights=topk_weights.contiguous(),
        expert_map=expert_map,
        weight_on_input=weight_on_input,
    )
    with torch.cuda.device_of(x):
        return call.run()


_run_experts_op = torch.library.custom_op("moeq::run_experts", _run_experts, mutates_args=())
_run_experts_op.register_fake(lambda x, *_: x.new_empty(x.shape))


def read_packed(packed: PackedWeights) -> tuple[LayerInfo, LayerTensors]:
    """Return the description of a layer that `pack` packed, and the tensors that the kernels read."""
    info, dtypes = parse_metadata(packed.metadata)
    return info, _typed_views(_kernel_buffers(packed), dtypes)


@cache
def parse_metadata(metadata: str) -> tuple[LayerInfo, dict[str, torch.dtype]]:
    """Return the `LayerInfo` and each kernel buffer's dtype, from the JSON in `PackedWeights.metadata`."""
    saved = json.loads(metadata)
    return LayerInfo.from_dict(saved["info"]), {name: getattr(torch, dtype) for name, dtype in saved["dtypes"].items()}


def _kernel_buffers(packed: PackedWeights) -> list[Tensor | None]:
    """Return the bytes of each of `KERNEL_BUFFERS`, or None for one that the layer lacks."""
    return [packed.tensors.get(name) for name in KERNEL_BUFFERS]


def _typed_views(buffers: list[Tensor | None], dtypes: dict[str, torch.dtype]) -> LayerTensors:
    """View the bytes of each of `KERNEL_BUFFERS` in its own dtype."""
    views = {}
    for name, buffer in zip(KERNEL_BUFFERS, buffers, strict=True):
        if buffer is not None:
            views[name] = buffer.view(dtypes[name])

    def weights_of(matmul: str) -> MatmulWeights:
        return MatmulWeights._make(views.get(f"{matmul}.{part}") for part in MatmulWeights._fields)

    return LayerTensors(weights_of("w13"), weights_of("w2"), views.get("w13.input_scale"), views.get("w2.input_scale"))


def warm_up_tokens(max_tokens: int) -> range:
    """Return every number of tokens, since tiles change at many. Largest first, so that its buffers serve the rest."""
    return range(max_tokens, 0, -1)


BACKEND = Backend(
    "triton",
    supports,
    pack,
    unpack,
    fused_experts,
    input_dtypes=tuple(MODEL_DTYPES),
    route=route_in_triton,
    warm_up_tokens=warm_up_tokens,
)
