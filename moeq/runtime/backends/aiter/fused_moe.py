"""The call of AITER's `fused_moe`, or of `asm_moe` for smoothing scales, on weights that are shuffled already."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from moeq.formats.elements import E8M0
from moeq.formats.moe import Activation
from moeq.formats.schemes import QuantSpec
from moeq.runtime.backends.aiter.kernels import FusedMoeKernel
from moeq.runtime.backends.aiter.operands import Matmul, Operands

SWIGLU = Activation("silu", alpha=1.702, limit=7.0, up_offset=1.0)
"""gpt-oss's activation, whose constants are built into some of AITER's kernels."""
ACTIVATION_TYPES = {"silu": "Silu", "clamped silu": "Silu", "gelu": "Gelu", "swiglu": "Swiglu", "situ": "Situv2"}
"""The member of `aiter.ActivationType` for each name that `activation_name` gives."""


def activation_name(activation: Activation) -> str | None:
    """Return the name under which the table of kernels lists an activation, or None if AITER has none like it."""
    named = {Activation("silu"): "silu", Activation("gelu"): "gelu", SWIGLU: "swiglu"}
    if activation.limit is not None and activation.limit > 0:
        named[Activation("silu", limit=activation.limit)] = "clamped silu"
    if activation.up_softcap is not None:
        named[Activation("situ", activation.alpha, up_softcap=activation.up_softcap)] = "situ"
    return named.get(activation)


def run_fused_moe(
    x: Tensor, x_scale: Tensor | None, operands: Operands, local_ids: Tensor, weights: Tensor, expert_parallel: bool
) -> Tensor:
    """Return the experts' weighted sum [T, Hp], for padded tokens or their codes. A slot whose id is E adds nothing."""
    import aiter
    from aiter.fused_moe import fused_moe

    kernel, num_experts, activation = operands.kernel, operands.num_experts, operands.activation
    assert isinstance(kernel, FusedMoeKernel)
    local_ids, weights = _merge_repeats(local_ids, weights, num_experts)
    expert_mask = None
    if expert_parallel or local_ids.shape[1] > num_experts:
        expert_mask = (torch.arange(num_experts + 1, device=x.device) < num_experts).int()
    else:  # some of AITER's fastest kernels refuse a mask, or ignore it
        local_ids, weights = _fill_empty_slots(local_ids, weights, num_experts)

    quant_type, spec = kernel.quant_type, operands.scheme.weights
    scales = [_scales(matmul, spec, kernel) for matmul in (operands.w13, operands.w2)]
    if expert_mask is not None and spec.per_tensor and operands.w2.input_scale is None:
        # AITER leaves a masked slot's row unwritten, and one dynamic scale over all rows would take in what lies there.
        quant_type, scales = "per_Token", [_scale_per_row(matmul) for matmul in (operands.w13, operands.w2)]

    dtype = operands.dtype if kernel.codes is None else getattr(aiter.dtypes, kernel.codes)
    w13, w2 = (_shuffled(matmul.codes.view(dtype)) for matmul in (operands.w13, operands.w2))
    arguments = x, w13, w2, weights.contiguous(), local_ids.contiguous()
    activation_type = getattr(aiter.ActivationType, ACTIVATION_TYPES[activation_name(activation) or ""])
    if operands.w13.smooth_scale is not None:
        from aiter.fused_moe_bf16_asm import asm_moe

        return asm_moe(
            *arguments,
            fc1_scale=scales[0],
            fc2_scale=scales[1],
            fc1_smooth_scale=operands.w13.smooth_scale,
            fc2_smooth_scale=operands.w2.smooth_scale,
            expert_mask=expert_mask,
            activation=activation_type,
        )
    with _environment(kernel.environment):
        return fused_moe(
            *arguments,
            expert_mask=expert_mask,
            activation=activation_type,
            quant_type=getattr(aiter.QuantType, quant_type),
            w1_scale=scales[0],
            w2_scale=scales[1],
            a1_scale=operands.w13.input_scale if x_scale is None else x_scale,
            dtype=operands.dtype,
            a2_scale=operands.w2.input_scale,
            bias1=operands.w13.bias,
            bias2=operands.w2.bias,
            gate_mode=kernel.gate_mode,
            **_activation_constants(activation),
        )


def _activation_constants(activation: Activation) -> dict[str, float]:
    """Return the keywords that an activation needs. The others are left out, since an older AITER lacks them."""
    if activation.up_softcap is not None:
        return {"beta": activation.alpha, "linear_beta": activation.up_softcap}
    return {} if activation.limit is None else {"swiglu_limit": float(activation.limit)}


def _shuffled(codes: Any) -> Tensor:
    """Mark a tensor as AITER's own shuffles do. The mark does not survive a view or a move, so each call sets it."""
    codes.is_shuffled = True
    return codes


def _scales(matmul: Matmul, spec: QuantSpec, kernel: FusedMoeKernel) -> Tensor | None:
    """Return a matrix's stored scales, viewed in the type and shape that AITER takes."""
    if matmul.scales is None:
        return None
    num_experts, rows, _ = matmul.codes.shape
    if kernel.quant_type == "per_1x32":
        is_mx = spec.scale == E8M0
        return matmul.scales.view(num_experts * rows, -1) if is_mx else matmul.scales.view(torch.bfloat16).view(-1)
    scales = matmul.scales.view(torch.float32)
    return scales.view(num_experts) if spec.per_tensor else scales.view(num_experts, rows // spec.block[0], -1)


def _scale_per_row(matmul: Matmul) -> Tensor:
    """Return each expert's one scale, repeated as [E, N, 1]."""
    assert matmul.scales is not None
    return matmul.scales.view(torch.float32)[:, None].repeat(1, matmul.codes.shape[1], 1)


def _merge_repeats(ids: Tensor, weights: Tensor, empty: int) -> tuple[Tensor, Tensor]:
    """Give the first slot of an expert that a token names twice both weights. AITER's sort keeps one slot of each."""
    same = ids[:, :, None] == ids[:, None, :]
    return ids.masked_fill(same.tril(-1).any(-1), empty), torch.where(same, weights[:, None, :], 0).sum(-1)


def _fill_empty_slots(ids: Tensor, weights: Tensor, empty: int) -> tuple[Tensor, Tensor]:
    """Give each empty slot a weight of zero, and one of the first k experts that its token does not use."""
    is_empty = ids == empty
    is_used = (ids[:, :, None] == torch.arange(ids.shape[1], device=ids.device)).any(1)
    unused_first = is_used.to(torch.uint8).argsort(dim=1, stable=True)
    spare = unused_first.gather(1, (is_empty.cumsum(1) - 1).clamp(min=0))
    return torch.where(is_empty, spare.int(), ids), weights.masked_fill(is_empty, 0)


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set variables for one call, so that whatever else calls AITER in this process keeps its own."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)
