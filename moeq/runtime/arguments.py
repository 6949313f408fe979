"""Checks of the tensors that a layer is called with. They read shapes and types, and so never wait for a GPU."""

import torch
from torch import Tensor

from moeq.errors import MoeqError
from moeq.formats.elements import E4M3, E8M0
from moeq.formats.schemes import QuantSpec
from moeq.runtime.checks import FLOAT_DTYPES
from moeq.runtime.fused_experts import FusedExperts
from moeq.runtime.tokens import CODE_DTYPES, QuantizedTokens, Tokens

ID_DTYPES = (torch.int32, torch.int64)


def float_tokens(x: Tensor, width: int, device: torch.device) -> Tensor:
    """Return x [..., width] as [T, width], after checking its shape, type and device."""
    if x.dim() == 0 or x.shape[-1] != width or x.dtype not in FLOAT_DTYPES:
        advice = " For codes, give run_experts their x_scale=." if x.element_size() == 1 else ""
        raise MoeqError(f"x is {x.dtype} {list(x.shape)}, but must be floats of shape [..., {width}].{advice}")
    _check_device(x, device)
    return x if x.dim() == 2 else x.reshape(-1, width)


def experts_input(x: Tensor, x_scale: Tensor | None, out_dtype: torch.dtype | None, experts: FusedExperts) -> Tokens:
    """Return a caller's x [..., H] as tokens [T, H]: floats, or with `x_scale` the codes of the experts' spec."""
    width = experts.template.hidden_size
    if x_scale is None:
        if out_dtype not in (None, x.dtype):
            raise MoeqError("out_dtype= goes with x_scale=. The output of unquantized tokens has their own type.")
        return float_tokens(x, width, experts.device)

    spec, dtypes = experts.template.scheme.activations, experts.backend.input_dtypes
    if spec is None or experts.refusal_of_codes:
        raise MoeqError(f"This layer takes no x_scale: {experts.refusal_of_codes}. Give x as floats.")
    row_bytes, own_dtype = spec.element.packed_bytes(width), CODE_DTYPES.get(spec.element.name, torch.uint8)
    if x.dim() == 0 or x.shape[-1] != row_bytes or x.dtype not in (own_dtype, torch.uint8):
        raise MoeqError(
            f"x is {x.dtype} {list(x.shape)}, but with x_scale it must be {spec.element} codes: "
            f"{own_dtype} or torch.uint8 [..., {row_bytes}]."
        )
    out_dtype = out_dtype or torch.bfloat16
    if out_dtype not in dtypes:
        raise MoeqError(f"out_dtype is {out_dtype}, but this layer's backend gives {' or '.join(map(str, dtypes))}.")
    _check_device(x, experts.device)
    codes = x.detach().view(torch.uint8).reshape(-1, row_bytes)
    return QuantizedTokens(spec, codes, _token_scales(x_scale.detach(), codes, spec, width), out_dtype)


def _token_scales(x_scale: Tensor, codes: Tensor, spec: QuantSpec, width: int) -> Tensor:
    """Return a caller's scales as [T, groups]. FP4's must be bytes, since kernels count on their few bits."""
    assert spec.scale is not None
    dtypes = [CODE_DTYPES[spec.scale.name], torch.uint8] if spec.scale in (E8M0, E4M3) else []
    if not spec.element.is_packed:
        dtypes.append(torch.float32)
    if x_scale.dtype not in dtypes:
        raise MoeqError(f"x_scale is {x_scale.dtype}, but this scheme takes {' or '.join(map(str, dtypes))}.")
    groups = spec.scales_shape(1, width)[1]
    if spec.per_tensor and x_scale.numel() == 1:
        x_scale = x_scale.reshape(1, 1).expand(len(codes), 1)
    elif groups == 1 and x_scale.numel() == len(codes):
        x_scale = x_scale.reshape(-1, 1)
    scales = row_per_token("x_scale", x_scale, codes, groups)
    return scales if scales.dtype == torch.float32 else scales.view(torch.uint8)


def _check_device(x: Tensor, device: torch.device) -> None:
    if x.device != device:
        raise MoeqError(f"x is on {x.device}, but the layer is on {device}. Move one of them with .to().")


def row_per_token(name: str, tensor: Tensor, tokens: Tokens, width: int) -> Tensor:
    """Return a tensor [..., width] as [T, width], after checking that it matches the tokens."""
    shape, num_tokens = tensor.shape, tokens.shape[0]
    if not shape or shape[-1] != width or tensor.numel() != num_tokens * width:
        raise MoeqError(f"{name} has shape {list(shape)}, but {num_tokens} tokens need {width} values each.")
    if tensor.device != tokens.device:
        raise MoeqError(f"{name} is on {tensor.device}, but x is on {tokens.device}. Move it with .to().")
    return tensor if len(shape) == 2 else tensor.reshape(num_tokens, width)


def checked_topk(topk_ids: Tensor, topk_weights: Tensor, tokens: Tokens) -> tuple[Tensor, Tensor]:
    """Return a caller's top-k ids and weights [..., k] as [T, k], after checking their types and shapes."""
    if topk_ids.dtype not in ID_DTYPES or not topk_weights.is_floating_point() or topk_ids.dim() == 0:
        raise MoeqError(
            f"Give int32 or int64 ids [..., k], then float weights; not {topk_ids.dtype}, then {topk_weights.dtype}."
        )
    k = topk_ids.shape[-1]
    return row_per_token("topk_ids", topk_ids, tokens, k), row_per_token("topk_weights", topk_weights, tokens, k)


def batched_ids(x: Tensor, counts: Tensor, num_experts: int) -> Tensor:
    """Return the one expert, int32 [E x capacity, 1], of each row of x [E, capacity, H], or -1 past its count."""
    if x.dim() != 3 or len(x) != num_experts or counts.shape != (num_experts,) or counts.dtype not in ID_DTYPES:
        raise MoeqError(
            f"This rank holds {num_experts} experts, so x is [{num_experts}, capacity, H] and counts are int32 or "
            f"int64 [{num_experts}]; not {list(x.shape)} and {counts.dtype} {list(counts.shape)}."
        )
    if counts.device != x.device:
        raise MoeqError(f"counts is on {counts.device}, but x is on {x.device}. Move it with .to().")
    if counts.is_cpu and ((counts < 0) | (counts > x.shape[1])).any():  # on a GPU, looking would wait
        raise MoeqError(f"counts must be from 0 to the capacity, {x.shape[1]}.")
    experts = torch.arange(num_experts, dtype=torch.int32, device=x.device)[:, None]
    return torch.where(torch.arange(x.shape[1], device=x.device) < counts[:, None], experts, -1).view(-1, 1)
