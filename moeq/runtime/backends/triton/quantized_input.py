"""Tokens that are already quantized, as the operand that `prepare_input` would have made of them.

For FP8 and int8 with dynamic scales, that is the caller's own memory, and nothing is launched.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from moeq.formats.elements import E2M1
from moeq.runtime.backends.triton.weight_format import padded
from moeq.runtime.tokens import QuantizedTokens

E2M1_OVER_FP16 = 2.0**14
"""The value of an E2M1 code, over that of the fp16 whose lowest exponent bits and first mantissa bit are the code's."""


def as_operand(
    x: QuantizedTokens, input_scale: Tensor | None, topk_ids: Tensor, expert_map: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Return w13's input [rows, padded H] and its float32 scales, if the matmul applies any.

    `input_scale` is the static scale that is folded into the weights' scales. If each expert has its own, the input has
    a row for each slot.
    """
    extra_columns, group_size = padded(x.shape[1]) - x.shape[1], x.spec.block[1]
    if x.spec.element == E2M1:
        return _widened((_e2m1_values(x.codes) * x.by_column(x.float_scales)).bfloat16(), extra_columns), None

    codes, scales = _widened(x.codes, extra_columns), x.float_scales
    if group_size:
        scales = _widened(scales, -(-codes.shape[1] // group_size) - scales.shape[1])
    if input_scale is not None and len(input_scale) > 1:
        experts = topk_ids if expert_map is None else expert_map[topk_ids.clamp(0, len(expert_map) - 1)]
        scales = (scales / input_scale[experts.clamp(0, len(input_scale) - 1)]).reshape(-1, 1)
        codes = codes.repeat_interleave(topk_ids.shape[1], dim=0)
    elif input_scale is not None:
        scales = scales / input_scale
    return codes.view(x.typed_codes.dtype), scales


def _widened(rows: Tensor, extra_columns: int) -> Tensor:
    return pad(rows, (0, extra_columns)) if extra_columns else rows


def _e2m1_values(packed: Tensor) -> Tensor:
    """Return the float32 values of packed E2M1 codes, by arithmetic, since a CUDA graph cannot copy a table over."""
    codes = torch.stack([packed & 15, packed >> 4], dim=-1).flatten(1).short()
    return ((codes & 7) << 9 | (codes & 8) << 12).view(torch.float16).float() * E2M1_OVER_FP16
