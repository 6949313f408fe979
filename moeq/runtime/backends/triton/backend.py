"""The Triton kernels behind the `Backend` interface: `supports`, `pack`, `unpack` and `fused_experts`."""

import json
from dataclasses import asdict, replace
from functools import cache

import torch
from torch import Tensor

from moeq.errors import MoeqError
from moeq.formats.tensor import Expert, QuantizedTensor
from moeq.runtime.backends.base import Backend, PackedWeights
from moeq.runtime.backends.triton.kernel_config import choose_config
from moeq.runtime.backends.triton.kernels.topk_routing import route_in_triton
from moeq.runtime.backends.triton.launch import MODEL_DTYPES, FusedExpertsCall, LayerTensors
from moeq.runtime.backends.triton.layer_info import ActivationQuant, LayerInfo, MatmulInfo, operand_type
from moeq.runtime.backends.triton.pack_layer import pack_layer, projections_by_matmul
from moeq.runtime.backends.triton.support import kernel_caps, portable_is_asked_for, self_check_tokens, supports
from moeq.runtime.backends.triton.unpack_weights import unpack_weights
from moeq.runtime.backends.triton.weight_format import MatmulWeights, padded
from moeq.runtime.expert_stack import ExpertStack
from moeq.runtime.lazy_stack import LazyStack

KERNEL_BUFFERS = [f"{matmul}.{part}" for matmul in ("w13", "w2") for part in (*MatmulWeights._fields, "input_scale")]
"""The names of the packed tensors that the kernels read, where a layer has them. The others are only for `unpack`."""


def pack(stack: ExpertStack | LazyStack) -> PackedWeights:
    """Pack the experts for the kernels. The `metadata` is JSON of their `LayerInfo` and the buffers' dtypes."""
    layer, experts = pack_layer(stack), stack.outline
    activations = experts.scheme.activations
    quant = None if activations is None else ActivationQuant.from_spec(activations)
    matmuls: dict[str, MatmulInfo] = {}
    for matmul, projections in projections_by_matmul(experts).items():
        matrices = list(projections.values())
        rows, columns = matrices[0].shape
        matmuls[matmul] = MatmulInfo(
            format=layer.formats[matmul],
            operand=operand_type(activations),
            x_group_size=0 if quant is None or quant.emulated_fp4 else quant.group_size,
            weight_bits=matrices[0].spec.element.bits,
            N=padded(rows) * len(matrices),
            K=padded(columns),
        )
    info = LayerInfo(
        w13=matmuls["w13"],
        w2=matmuls["w2"],
        num_experts=experts.num_experts,
        activation=experts.activation,
        gated=experts.weights.gate is not None,
        quant=quant,
        hadamard_size=experts.scheme.down_rotation,
        portable=portable_is_asked_for(),
    )
    typed = layer.kernel_tensors
    tensors = layer.remainders | {name: torch.atleast_1d(part).view(torch.uint8) for name, part in typed.items()}
    dtypes = {name: str(part.dtype).removeprefix("torch.") for name, part in typed.items()}
    return PackedWeights(experts.on_meta(), tensors, json.dumps({"info": asdict(info), "dtypes": dtypes}))


def unpack(packed: PackedWeights) -> ExpertStack:
    """Return the experts as they were before `pack`, in new memory wherever packing moved them."""
    info, tensors = read_packed(packed)
    matrices: dict[str, QuantizedTensor[Tensor]] = {}
    for matmul, templates in projections_by_matmul(packed.template).items():
        remainders = [_with_prefix(f"{projection}.", packed.tensors) for projection in templates]
        format, weights = getattr(info, matmul).format, getattr(tensors, matmul)
        matrices.update(
            zip(templates, unpack_weights(list(templates.values()), format, weights, remainders), strict=True)
        )
    return replace(packed.template, weights=Expert.of(matrices))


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
    info, dtypes = parse_metadata(metadata)
    caps = kernel_caps(x.device, info.portable)
    if caps is None:
        raise MoeqError("This layer was built for a GPU. Build it on the CPU, or with backend='torch'.")
    if not topk_ids.numel():
        return x.new_zeros(x.shape)
    call = FusedExpertsCall(
        info=info,
        config=choose_config(info, topk_ids.numel(), caps),
        caps=caps,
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
    self_check_tokens=self_check_tokens,
    pack_lazily=pack,
    warm_up_tokens=warm_up_tokens,
)
