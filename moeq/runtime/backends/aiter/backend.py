"""The aiter backend's functions. Its packed form is a kernel-ready checkpoint's own bytes, for the chip's target."""

import json
from dataclasses import replace
from importlib.util import find_spec

import torch
from torch import Tensor
from torch.nn.functional import pad

from moeq.errors import MoeqError
from moeq.formats.checkpoints.native import Native
from moeq.formats.codec import ExpertCodec
from moeq.formats.elements import E4M3, FP32
from moeq.formats.moe import ExpertShape
from moeq.formats.naming import NAMINGS
from moeq.formats.schemes import Scheme
from moeq.formats.targets import TARGETS
from moeq.formats.tensor import ROWS
from moeq.runtime import device_caps
from moeq.runtime.backends.aiter import kernels
from moeq.runtime.backends.aiter.fused_moe import activation_name, run_fused_moe
from moeq.runtime.backends.aiter.kernels import TARGET_OF_ARCH, FusedMoeKernel, Kernel, kernel_for
from moeq.runtime.backends.aiter.moe_gemm import run_moe_gemms
from moeq.runtime.backends.aiter.operands import Operands
from moeq.runtime.backends.base import Backend, PackedWeights
from moeq.runtime.expert_stack import ExpertStack
from moeq.runtime.stored_stack import StoredStack
from moeq.runtime.tokens import FNUZ_FACTOR, QuantizedTokens, Tokens, as_fnuz

INPUT_DTYPES = (torch.bfloat16, torch.float16)
SELF_CHECK_TOKENS = tuple(2**power for power in range(12))
"""AITER rounds the number of tokens up to a power of two, and may pick other kernels for each. These go up to 2048."""
SMOOTH_SCALES = {"up": "w13_smooth_scale", "down": "w2_smooth_scale"}
"""The packed name of each projection's smoothing scales. A layer has both or neither."""


def target_of(device: torch.device) -> str | None:
    """Return the target whose layouts AITER reads on a device, or None if it is not one of the chips in the table."""
    return TARGET_OF_ARCH.get(device_caps.amd_arch(device) or "")


def supports(experts: ExpertStack) -> tuple[bool, str]:
    """Return whether AITER has a kernel that computes all of these experts on their device, and if not, why."""
    reason = _unsupported_reason(experts)
    return reason is None, reason or ""


def _unsupported_reason(experts: ExpertStack) -> str | None:
    target, scheme, weights = target_of(experts.device), experts.scheme, experts.weights
    if target is None:
        return f"it needs an AMD GPU of {' or '.join(TARGET_OF_ARCH)}"
    kernel, adapted = kernel_for(target, scheme), TARGETS[target].adapt(scheme, _shape(experts), 1)
    if kernel is None or scheme.down_rotation or scheme.weights != adapted.weights or scheme.weights.element == FP32:
        return f"AITER has no kernel for {scheme} on {TARGETS[target].chips}"
    if any(matrix.spec != scheme.weights for matrix in weights.projections.values()):
        return "its matrices differ in type"
    biased = {matrix.bias is not None for matrix in weights.projections.values()}
    if True in biased and not kernel.takes_bias:
        return f"AITER's kernel for {scheme} takes no biases"
    if experts.has_own_input_scales and kernel.takes_static_scales:
        return "AITER takes one static input scale for all experts, and here each has its own"
    if experts.smooth_scales and not kernel.takes_smoothing:
        return f"AITER's kernel for {scheme} takes no smoothing scales"
    if len(biased) > 1:
        return "AITER takes a bias for every projection or for none"
    if weights.gate is not None:
        gate, up = weights.gate.parts, weights.up.parts
        for part in sorted(up.keys() - weights.up.parts_along(ROWS)):
            if not torch.equal(gate[part], up[part]):
                return f"gate and up differ in their {part.replace('_', ' ')}, and AITER takes one for both"
    return _missing_from(kernel, experts, _codec(target, experts).padded)


def _missing_from(kernel: Kernel, experts: ExpertStack, padded: tuple[int, int]) -> str | None:
    """Return what a fused kernel lacks in order to run these experts, or None."""
    if not isinstance(kernel, FusedMoeKernel):
        return None
    if experts.weights.gate is None:
        return f"AITER's kernel for {experts.scheme} needs a gate"
    if activation_name(experts.activation) not in kernel.functions:
        return f"AITER's kernel for {experts.scheme} lacks {experts.activation}"
    if any(size % kernel.tile for size in padded):
        return f"AITER's kernel for {experts.scheme} needs sizes in multiples of {kernel.tile}, not {list(padded)}"
    if kernel.needs_flydsl and not find_spec("flydsl"):
        return f"AITER's kernel for {experts.scheme} needs the flydsl package"
    return None


def served_scheme(experts: ExpertStack) -> Scheme:
    """Return the scheme that AITER computes supported experts in."""
    return kernels.served_scheme(target_of(experts.device) or "", experts.scheme) or experts.scheme


def adopt(stored: StoredStack) -> PackedWeights:
    """Return a checkpoint's tensors as they are. The `metadata` is JSON of their target and their padded sizes."""
    metadata = json.dumps([stored.target, *stored.codec.padded])
    return PackedWeights(stored.outline.on_meta(), dict(stored.tensors), metadata)


def pack(experts: ExpertStack) -> PackedWeights:
    """Lay experts out as `moeq quantize --target` would for their device."""
    target = target_of(experts.device)
    if target is None:
        raise MoeqError(f"The aiter backend packs experts on its GPU, and these are on {experts.device}. Move them.")
    stored = StoredStack.encode(experts, target, _codec(target, experts))
    packed = adopt(stored)
    if not experts.smooth_scales:
        return packed
    for (projection, name), width in zip(SMOOTH_SCALES.items(), stored.codec.padded, strict=True):
        scales = experts.smooth_scales.get(projection, torch.empty(experts.num_experts, 0, device=experts.device))
        packed.tensors[name] = pad(scales.float(), (0, width - scales.shape[1]), value=1).view(torch.uint8)
    return replace(packed, template=replace(packed.template, smooth_scales=experts.on_meta().smooth_scales))


def unpack(packed: PackedWeights) -> ExpertStack:
    """Return the experts in plain order. gfx942's FP8 has no negative zero, so that code comes back as zero."""
    target, *padded = json.loads(packed.metadata)
    codec = replace(_codec(target, packed.template), padded_to=tuple(padded))
    smooth_scales = {
        projection: packed.tensors[SMOOTH_SCALES[projection]].view(torch.float32)[:, : like.shape[1]].contiguous()
        for projection, like in packed.template.smooth_scales.items()
    }
    experts = StoredStack(target, codec, packed.tensors, packed.template.activation).decode()
    return replace(experts, smooth_scales=smooth_scales)


def takes_codes(packed: PackedWeights) -> bool:
    """Return whether AITER's kernel takes tokens that are quantized in the scheme's own groups."""
    kernel, spec = Operands.of(packed).kernel, packed.template.scheme.activations
    if spec is None or kernel.activations is None or packed.template.smooth_scales:
        return False
    return kernel.takes_codes and spec.block == kernel.activations.block


def _shape(experts: ExpertStack) -> ExpertShape:
    gated, bias = experts.weights.gate is not None, None if experts.weights.up.bias is None else FP32
    return ExpertShape(experts.num_experts, experts.hidden_size, experts.intermediate_size, gated, bias)


def _codec(target: str, experts: ExpertStack) -> ExpertCodec:
    return Native(TARGETS[target]).codec(experts.scheme, _shape(experts), NAMINGS["per-expert"])


@torch.compiler.disable  # AITER reads the environment, and an attribute of the weights, as it is called
def fused_experts(
    x: Tokens,
    packed: PackedWeights,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    expert_map: Tensor | None = None,
    weight_on_input: bool = False,
) -> Tensor:
    """Return the weighted sum [T, H] of the chosen experts' outputs. Nothing here waits for the GPU.

    An id out of range adds nothing, since refusing it would mean waiting.
    """
    if x.dtype not in INPUT_DTYPES:
        raise MoeqError(f"The aiter backend takes bf16 or fp16, not {x.dtype}. Cast x, or use backend='torch'.")
    operands = Operands.of(packed)
    if target_of(x.device) != operands.target:
        raise MoeqError(f"This layer was packed for {TARGETS[operands.target].chips}. Build it again on {x.device}.")
    if not topk_ids.numel():
        return torch.zeros(x.shape, dtype=x.dtype, device=x.device)

    num_tokens, top_k = topk_ids.shape
    is_padding = (topk_ids < 0).all(1, keepdim=True)  # padding may hold NaN, and must not sway a scale
    local_ids, weights = _local_ids(topk_ids, expert_map, operands.num_experts), topk_weights.float()
    if isinstance(x, QuantizedTokens):
        rows, x_scale = _codes_and_scales(x, is_padding, operands)
    else:
        rows, x_scale = x.masked_fill(is_padding, 0), None
        if weight_on_input:  # AITER's own switch weights the first matmul's output, and some kernels ignore it
            rows = (rows[:, None] * weights[..., None]).flatten(0, 1)
            local_ids, weights = local_ids.reshape(-1, 1), weights.new_ones(len(rows), 1)
        rows = rows.to(operands.dtype)
        if padding := operands.padded_hidden - x.shape[1]:
            rows = pad(rows, (0, padding))

    if isinstance(operands.kernel, FusedMoeKernel):
        expert_parallel = expert_map is not None and len(expert_map) > operands.num_experts
        out = run_fused_moe(rows.contiguous(), x_scale, operands, local_ids, weights, expert_parallel)
    else:
        out = run_moe_gemms(rows.contiguous(), operands, local_ids, weights)
    out = out[:, : x.shape[1]]
    if weight_on_input:
        out = out.unflatten(0, (num_tokens, top_k)).sum(1)
    return out.to(x.dtype).contiguous()


def _codes_and_scales(x: QuantizedTokens, is_padding: Tensor, operands: Operands) -> tuple[Tensor, Tensor]:
    """Return quantized tokens as AITER takes them: padded, in the chip's own FP8, and with float32 scales."""
    codes = pad(x.codes.masked_fill(is_padding, 0), (0, operands.padded_hidden - x.shape[1]))
    extra_groups = x.spec.scales_shape(1, operands.padded_hidden)[1] - x.scales.shape[1]
    scales = pad(x.float_scales.masked_fill(is_padding, 1), (0, extra_groups), value=1).contiguous()
    if x.spec.element == E4M3 and operands.target == TARGET_OF_ARCH["gfx942"]:
        return as_fnuz(codes), scales * FNUZ_FACTOR
    return codes.view(x.typed_codes.dtype), scales


def _local_ids(topk_ids: Tensor, expert_map: Tensor | None, num_experts: int) -> Tensor:
    """Return each slot's place among this rank's experts as int32 [T, k], with `num_experts` where it has none.

    AITER would take global ids, but only with the local experts in ascending order, which a placement need not keep.
    """
    if expert_map is not None:
        known = topk_ids.clamp(0, len(expert_map) - 1)
        topk_ids = expert_map[known].masked_fill(known != topk_ids, -1)
    return topk_ids.masked_fill(topk_ids < 0, num_experts).clamp(max=num_experts).int()


def warm_up_tokens(max_tokens: int) -> list[int]:
    """Return the powers of two and `max_tokens`, since AITER chooses a kernel by the next power of two."""
    return [max_tokens, *(2**power for power in reversed(range((max_tokens - 1).bit_length())))]


BACKEND = Backend(
    "aiter",
    supports,
    pack,
    unpack,
    fused_experts,
    input_dtypes=INPUT_DTYPES,
    served_scheme=served_scheme,
    takes_codes=takes_codes,
    target=target_of,
    adopt=adopt,
    self_check_tokens=lambda device: SELF_CHECK_TOKENS if target_of(device) else (),
    warm_up_tokens=warm_up_tokens,
)
