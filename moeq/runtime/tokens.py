"""Tokens that are quantized before they reach the experts, by a dispatch or by the caller."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moeq.formats.casts import TORCH_DTYPES, decode, encode, to_blocks
from moeq.formats.elements import E2M1, E4M3, E8M0
from moeq.formats.schemes import QuantSpec
from moeq.quantizers.rtn import quantize_with, scales_for

FP32_MANTISSA_BITS = 23
FP8_NEGATIVE_ZERO = 0x80
FNUZ_FACTOR = 2
"""The value of an E4M3 byte, over the value of the same byte in the fnuz kind of FP8, which gfx942 has."""
CODE_DTYPES = {
    element.name: dtype
    for element, dtype in (TORCH_DTYPES | {E2M1: torch.float4_e2m1fn_x2, E8M0: torch.float8_e8m0fnu}).items()
}
"""The torch dtype of each element type that has one. The keys are names, since torch.compile misses E4M3 as a key."""


@dataclass(frozen=True)
class QuantizedTokens:
    """Tokens [T, H] as codes, each with its own scales. A global scale is the layer's static one, and is not held."""

    spec: QuantSpec
    codes: Tensor
    """uint8 [T, bytes of H codes]."""
    scales: Tensor
    """[T, groups]: float32, or as uint8 the bytes of E8M0 or E4M3 scales."""
    dtype: torch.dtype
    """The model's type, which the experts' output has."""

    requires_grad = False

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.spec.element.code_count(self.codes.shape[1])

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def typed_codes(self) -> Tensor:
        """The codes in their own dtype, or as bytes if they are packed."""
        return self.codes if self.spec.element.is_packed else self.codes.view(CODE_DTYPES[self.spec.element.name])

    @property
    def float_scales(self) -> Tensor:
        """The scales as float32 [T, groups]."""
        if self.scales.dtype != torch.uint8:
            return self.scales
        if self.spec.scale == E8M0:
            return (self.scales.int() << FP32_MANTISSA_BITS).view(torch.float32)
        return decode(self.scales, E4M3)

    def by_column(self, scales: Tensor) -> Tensor:
        """Return scales [T, groups] in a shape that multiplies values [T, H]."""
        group_size = self.spec.block[1]
        return scales.repeat_interleave(group_size, dim=1)[:, : self.shape[1]] if group_size else scales

    def values(self, input_scale: Tensor | None) -> Tensor:
        """Return the float32 values [T, H], for a layer with this static scale."""
        steps = self.float_scales
        if self.spec.has_global_scale:
            assert input_scale is not None
            steps = steps * input_scale.max()
        return decode(self.codes, self.spec.element) * self.by_column(steps)

    def map(self, function: Callable[[Tensor], Tensor]) -> "QuantizedTokens":
        """Return the tokens with a function of rows applied to the codes and to the scales."""
        return replace(self, codes=function(self.codes), scales=function(self.scales))

    def detach(self) -> "QuantizedTokens":
        return self


Tokens = Tensor | QuantizedTokens
"""The input [T, H] of a layer's experts."""


def as_fnuz(codes: Tensor) -> Tensor:
    """Return the bytes of E4M3 codes as the fnuz kind of FP8. Negative zero would be NaN there, so it becomes zero."""
    stored = codes.view(torch.uint8)
    return stored.masked_fill(stored == FP8_NEGATIVE_ZERO, 0).view(torch.float8_e4m3fnuz)


def quantize_tokens(
    x: Tensor, spec: QuantSpec, input_scale: Tensor | None = None, absmax: Tensor | None = None
) -> QuantizedTokens:
    """Round x [T, H] as `round_activations` does, with no copy from the host, so that a CUDA graph can capture it.

    `input_scale` is a static spec's scale. `absmax` stands in for that of x where one dynamic scale covers all of it.
    """
    values = torch.nn.functional.pad(x.float(), (0, 0, 0, 1))  # a reduction needs a row
    global_scale = input_scale if spec.has_global_scale else None
    if not spec.per_tensor:
        blocks = to_blocks(values, spec)
        scales = scales_for(blocks.amin((-3, -1)), blocks.amax((-3, -1)), spec, global_scale)
    elif input_scale is None:
        absmax = values.abs().max() if absmax is None else absmax
        scales = scales_for(-absmax, absmax, spec).view(1, 1)
    else:
        scales = input_scale.view(1, 1)
    codes = quantize_with(values, spec, scales, global_scale).codes
    if spec.scale == E8M0:
        scales = (scales.view(torch.int32) >> FP32_MANTISSA_BITS).to(torch.uint8)
    elif spec.scale == E4M3:
        scales = encode(scales, E4M3)
    return QuantizedTokens(spec, codes[:-1], scales.expand(len(codes), -1)[:-1].contiguous(), x.dtype)
