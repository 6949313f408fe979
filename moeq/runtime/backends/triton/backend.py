"""The Triton kernels behind the `Backend` interface: `supports`, `pack`, `unpack` and `fused_experts`."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cache, lru_cache
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moeq.errors import MoeqError
from moeq.formats.tensor import Expert, QuantizedTensor
from moeq.runtime.backends.base import Backend, PackedWeights
from moeq.runtime.backends.triton.arch.interpreter import INTERPRETED
from moeq.runtime.backends.triton.kernel_config import choose_config, local_share
from moeq.runtime.backends.triton.kernels.topk_routing import route_in_triton
from moeq.runtime.backends.triton.launch import MODEL_DTYPES, FusedExpertsCall, InputScales, LayerTensors
from moeq.runtime.backends.triton.layer_info import ActivationQuant, LayerInfo, MatmulInfo, operand_type
from moeq.runtime.backends.triton.pack_layer import INPUT_OF, pack_layer, projections_by_matmul
from moeq.runtime.backends.triton.quantized_input import as_operand
from moeq.runtime.backends.triton.replay import Launch, Queue, Recording, Replay, as_recorded, compile_in_parallel
from moeq.runtime.backends.triton.support import kernel_caps, portable_is_asked_for, self_check_tokens, supports
from moeq.runtime.backends.triton.tiles import KernelConfig
from moeq.runtime.backends.triton.unpack_weights import unpack_weights
from moeq.runtime.backends.triton.weight_format import MatmulWeights, padded
from moeq.runtime.device_caps import DeviceCaps
from moeq.runtime.expert_stack import ExpertStack
from moeq.runtime.lazy_stack import LazyStack
from moeq.runtime.tokens import QuantizedTokens, Tokens, as_fnuz

KERNEL_BUFFERS = [
    f"{matmul}.{part}" for matmul in ("w13", "w2") for part in MatmulWeights._fields + InputScales._fields
]
"""The names of the packed tensors that the kernels read, where a layer has them. The others are only for `unpack`."""
REPLAYS_KEPT = 1024
"""The number of recorded calls that are kept. Layers of one shape share one for each number of tokens."""
ShapeTypeDevice = tuple[torch.Size, torch.dtype, torch.device]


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
    as_bytes = {name: as_recorded(torch.atleast_1d(part)).view(torch.uint8) for name, part in typed.items()}
    dtypes = {name: str(part.dtype).removeprefix("torch.") for name, part in typed.items()}
    metadata = json.dumps({"info": asdict(info), "dtypes": dtypes})
    return PackedWeights(experts.on_meta(), layer.remainders | as_bytes, metadata)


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
    smooth_scales = {
        name: getattr(tensors, f"{matmul}_input").smooth_scale[:, : like.shape[1]].contiguous()
        for matmul, name in INPUT_OF.items()
        if (like := packed.template.smooth_scales.get(name)) is not None
    }
    return replace(packed.template, weights=Expert.of(matrices), smooth_scales=smooth_scales)


def _with_prefix(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors whose names start with `prefix`, under the rest of their names."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def fused_experts(
    x: Tokens,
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
    run = _run_experts_op if torch.compiler.is_compiling() else _run_experts
    layer = expert_map, _kernel_buffers(packed), packed.metadata, weight_on_input
    if not isinstance(x, QuantizedTokens):
        return run(_checked(x), None, topk_ids, topk_weights, *layer, None)
    static = packed.tensors.get("w13.input_scale")
    input_scale = None if static is None else static.view(torch.float32)
    operand, x_scale = as_operand(x, input_scale, topk_ids, expert_map)
    return run(operand, x_scale, topk_ids, topk_weights, *layer, x.dtype)[:, : x.shape[1]].contiguous()


def precompile(
    x: Tensor,
    packed: PackedWeights,
    topk_ids: Tensor,
    topk_weights: Tensor,
    expert_map: Tensor | None,
    weight_on_input: bool,
) -> None:
    """Compile the kernels of the calls of `fused_experts` on any number of these rows. Nothing is launched."""
    if INTERPRETED:
        return
    info, _ = parse_metadata(packed.metadata)
    caps, layer = _caps(info, x.device), [expert_map, *_kernel_buffers(packed)]
    rows = [_on_meta(tensor.shape, tensor.dtype) for tensor in (_checked(x), topk_ids, topk_weights)]

    def launches_for(num_tokens: int) -> list[Launch]:
        config, recording = _config(info, caps, rows[1][:num_tokens], expert_map), Recording()
        settings = _Settings(packed.metadata, config, caps, weight_on_input)
        _launch(settings, [None, *(tensor[:num_tokens] for tensor in rows), *layer], recording)
        return recording.launches

    compile_in_parallel(chain.from_iterable(map(launches_for, range(len(x), 0, -1))), x.device)


def _run_experts(
    x: Tensor,
    x_scale: Tensor | None,
    topk_ids: Tensor,
    topk_weights: Tensor,
    expert_map: Tensor | None,
    buffers: list[Tensor | None],
    metadata: str,
    weight_on_input: bool,
    out_dtype: torch.dtype | None,
) -> Tensor:
    """Do the work of `fused_experts` on tensors and plain values, which are all that a custom op can take.

    With an `out_dtype`, x and `x_scale` are what `as_operand` made of quantized tokens.
    """
    info, _ = parse_metadata(metadata)
    caps = _caps(info, x.device)
    if not topk_ids.numel():
        return x.new_zeros(len(topk_ids), x.shape[1], dtype=out_dtype)
    if caps.fp8_is_fnuz and x.dtype == torch.float8_e4m3fn:
        x = as_fnuz(x)  # the matmul makes up for the halving
    settings = _Settings(metadata, _config(info, caps, topk_ids, expert_map), caps, weight_on_input, out_dtype)
    inputs = [None if one is None else as_recorded(one) for one in (x_scale, x, topk_ids, topk_weights, expert_map)]
    arguments = inputs + buffers
    with torch.cuda.device_of(x):
        if INTERPRETED:
            return _launch(settings, arguments, Queue())
        signature = tuple([None if one is None else (one.shape, one.dtype, one.device) for one in arguments])
        return _replay_for(settings, signature)([one for one in arguments if one is not None])


_run_experts_op = torch.library.custom_op("moeq::run_experts", _run_experts, mutates_args=())
_run_experts_op.register_fake(
    lambda x, _, topk_ids, *others: x.new_empty(topk_ids.shape[0], x.shape[1], dtype=others[-1])
)


class _Settings(NamedTuple):
    """All that decides a call's launches, apart from the shapes and types of its tensors."""

    metadata: str
    config: KernelConfig
    caps: DeviceCaps
    weight_on_input: bool
    out_dtype: torch.dtype | None = None


def _launch(settings: _Settings, arguments: Sequence[Any], queue: Queue) -> Tensor:
    """Put a call on a queue. Its `arguments` are x's scales, x, the top-k, the expert map and `KERNEL_BUFFERS`."""
    metadata, config, caps, weight_on_input, out_dtype = settings
    x_scale, x, topk_ids, topk_weights, expert_map, *buffers = arguments
    info, dtypes = parse_metadata(metadata)
    tensors = _typed_views(buffers, dtypes)
    call = FusedExpertsCall(
        info, config, caps, tensors, x, topk_ids, topk_weights, expert_map, weight_on_input, queue, x_scale, out_dtype
    )
    return call.run()


@lru_cache(maxsize=REPLAYS_KEPT)
def _replay_for(settings: _Settings, signature: tuple[ShapeTypeDevice | None, ...]) -> Replay:
    """Record and compile the call whose arguments have these shapes, types and devices."""
    devices = {str(one[2]) for one in signature if one is not None}
    if len(devices) > 1:
        raise MoeqError(f"The experts and their inputs are on {' and '.join(sorted(devices))}. Move them with .to().")
    arguments, recording = [None if one is None else _on_meta(*one[:2]) for one in signature], Recording()
    out = _launch(settings, arguments, recording)
    return Replay(recording, [one for one in arguments if one is not None], out)


def _config(info: LayerInfo, caps: DeviceCaps, topk_ids: Tensor, expert_map: Tensor | None) -> KernelConfig:
    share = 1.0 if expert_map is None else local_share(topk_ids.shape[1], info.num_experts, expert_map.shape[0])
    return choose_config(info, topk_ids.numel(), caps, share)


def _on_meta(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _checked(x: Tensor) -> Tensor:
    """Return x, after checking its type."""
    if x.dtype not in MODEL_DTYPES:
        raise MoeqError(f"The triton backend takes bf16 or fp16 x, not {x.dtype}. Cast x, or use backend='torch'.")
    return x


def _caps(info: LayerInfo, device: torch.device) -> DeviceCaps:
    """Return the caps under which a layer runs on a device, after checking that it can."""
    caps = kernel_caps(device, info.portable)
    if caps is None:
        raise MoeqError("This layer was built for a GPU. Build it on the CPU, or with backend='torch'.")
    return caps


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

    def input_of(matmul: str) -> InputScales:
        return InputScales._make(views.get(f"{matmul}.{part}") for part in InputScales._fields)

    return LayerTensors(weights_of("w13"), weights_of("w2"), input_of("w13"), input_of("w2"))


BACKEND = Backend(
    "triton",
    supports,
    pack,
    unpack,
    fused_experts,
    input_dtypes=tuple(MODEL_DTYPES),
    route=route_in_triton,
    takes_codes=lambda packed: True,
    self_check_tokens=self_check_tokens,
    pack_lazily=pack,
    warm_up_tokens=lambda max_tokens: [max_tokens],
    precompile=precompile,
)
