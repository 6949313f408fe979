"""Tokens and their routing as rows of bytes, so that one collective carries them all."""

from dataclasses import replace

import torch
from torch import Tensor

from moeq.formats.casts import decode, dequantize, encode, to_blocks
from moeq.formats.elements import E8M0, ElementType
from moeq.formats.schemes import QuantSpec
from moeq.formats.tensor import QuantizedTensor
from moeq.quantizers.rtn import choose_scales, quantize_with, scales_for

FP32_MANTISSA_BITS = 23


class TokenBuffer:
    """`rows` is uint8 [T + 1, bytes]. The last row is a filler, whose values are all `fill` and ids all `filler_id`.

    With a grid, x travels as codes and scales. They arrive as values on that grid, which the experts' own rounding
    of their input leaves as they are.
    """

    def __init__(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        spec: QuantSpec | None = None,
        input_scale: Tensor | None = None,
        filler_value: Tensor | None = None,
        filler_id: int = -1,
    ) -> None:
        self.spec, self.dtype, self.global_scale = spec, x.dtype, None
        filler = x.new_zeros(1, x.shape[1])
        x = torch.cat([x, filler if filler_value is None else filler + filler_value.to(x.dtype)])
        parts = [_with_row(ids.int(), filler_id), _with_row(weights.float(), 0)]
        if spec is None:
            parts.append(x)
        else:
            assert spec.scale is not None
            matrix = _quantized(x.float(), spec, input_scale)
            assert matrix.scales is not None
            parts += [matrix.codes, _narrowed(matrix.scales.expand(len(x), -1), spec.scale)]
            self.global_scale = matrix.global_scale  # the same on every rank
        parts = [part.contiguous().view(torch.uint8) for part in parts]
        self.widths, self.rows = [part.shape[1] for part in parts], torch.cat(parts, 1)

    def unpack(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Rows of this or any other rank's buffer, to x, ids and weights."""
        ids, weights, values, *scales = (_aligned(part) for part in rows.split(self.widths, 1))
        if self.spec is None:
            x = values.view(self.dtype)
        else:
            assert self.spec.scale is not None
            by_row = replace(self.spec, block=(1, self.spec.block[1]))
            matrix = QuantizedTensor(by_row, values, _widened(scales[0], self.spec.scale), self.global_scale)
            x = dequantize(matrix).to(self.dtype).contiguous()
        return x, ids.view(torch.int32), weights.view(torch.float32)


def _with_row(tensor: Tensor, value: int) -> Tensor:
    return torch.nn.functional.pad(tensor, (0, 0, 0, 1), value=value)


def _aligned(part: Tensor) -> Tensor:
    """`contiguous` would leave a single row at its odd offset, where no wider type can view it."""
    return part.new_empty(part.shape).copy_(part)


def _quantized(x: Tensor, spec: QuantSpec, input_scale: Tensor | None) -> QuantizedTensor[Tensor]:
    if not spec.static:
        return quantize_with(x, spec, *choose_scales(x, spec))
    assert input_scale is not None
    stored = input_scale.reshape(1, 1)
    if not spec.has_global_scale:
        return quantize_with(x, spec, stored, None)
    blocks = to_blocks(x, spec)
    return quantize_with(x, spec, scales_for(blocks.amin((-3, -1)), blocks.amax((-3, -1)), spec, stored), stored)


def _narrowed(scales: Tensor, element: ElementType) -> Tensor:
    if element == E8M0:
        return (scales.view(torch.int32) >> FP32_MANTISSA_BITS).to(torch.uint8)
    return encode(scales, element)


def _widened(codes: Tensor, element: ElementType) -> Tensor:
    return (codes.int() << FP32_MANTISSA_BITS).view(torch.float32) if element == E8M0 else decode(codes, element)
