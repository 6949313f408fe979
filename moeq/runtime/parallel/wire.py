"""Tokens and their routing as rows of bytes, so that one collective carries them all."""

from dataclasses import replace

import torch
from torch import Tensor

from moeq.formats.casts import decode, dequantize, encode, to_blocks
from moeq.formats.elements import E8M0, Number
from moeq.formats.schemes import Grid
from moeq.formats.tensor import QuantizedTensor
from moeq.quantizers.rtn import choose_scales, quantize_with, scales_for

FP32_MANTISSA_BITS = 23


class Parcel:
    """`rows` is uint8 [T + 1, bytes]. The last row is a filler, whose values are all `fill` and ids all `fill_id`.

    With a grid, x travels as codes and scales. They arrive as values on that grid, which the experts' own rounding
    of their input leaves as they are.
    """

    def __init__(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        grid: Grid | None = None,
        input_scale: Tensor | None = None,
        fill: Tensor | None = None,
        fill_id: int = -1,
    ) -> None:
        self.grid, self.dtype, self.outer = grid, x.dtype, None
        filler = x.new_zeros(1, x.shape[1])
        x = torch.cat([x, filler if fill is None else filler + fill.to(x.dtype)])
        parts = [_with_row(ids.int(), fill_id), _with_row(weights.float(), 0)]
        if grid is None:
            parts.append(x)
        else:
            assert grid.scale is not None
            matrix = _quantized(x.float(), grid, input_scale)
            assert matrix.scales is not None
            parts += [matrix.codes, _narrowed(matrix.scales.expand(len(x), -1), grid.scale)]
            self.outer = matrix.outer  # the same on every rank
        parts = [part.contiguous().view(torch.uint8) for part in parts]
        self.widths, self.rows = [part.shape[1] for part in parts], torch.cat(parts, 1)

    def opened(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Rows of this or any other rank's parcel, to x, ids and weights."""
        ids, weights, values, *scales = (_aligned(part) for part in rows.split(self.widths, 1))
        if self.grid is None:
            x = values.view(self.dtype)
        else:
            assert self.grid.scale is not None
            by_row = replace(self.grid, block=(1, self.grid.block[1]))
            matrix = QuantizedTensor(by_row, values, _widened(scales[0], self.grid.scale), self.outer)
            x = dequantize(matrix).to(self.dtype).contiguous()
        return x, ids.view(torch.int32), weights.view(torch.float32)


def _with_row(tensor: Tensor, value: int) -> Tensor:
    return torch.nn.functional.pad(tensor, (0, 0, 0, 1), value=value)


def _aligned(part: Tensor) -> Tensor:
    """`contiguous` would leave a single row at its odd offset, where no wider type can view it."""
    return part.new_empty(part.shape).copy_(part)


def _quantized(x: Tensor, grid: Grid, input_scale: Tensor | None) -> QuantizedTensor[Tensor]:
    if not grid.static:
        return quantize_with(x, grid, *choose_scales(x, grid))
    assert input_scale is not None
    stored = input_scale.reshape(1, 1)
    if not grid.outer:
        return quantize_with(x, grid, stored, None)
    blocks = to_blocks(x, grid)
    return quantize_with(x, grid, scales_for(blocks.amin((-3, -1)), blocks.amax((-3, -1)), grid, stored), stored)


def _narrowed(scales: Tensor, number: Number) -> Tensor:
    if number == E8M0:
        return (scales.view(torch.int32) >> FP32_MANTISSA_BITS).to(torch.uint8)
    return encode(scales, number)


def _widened(codes: Tensor, number: Number) -> Tensor:
    return (codes.int() << FP32_MANTISSA_BITS).view(torch.float32) if number == E8M0 else decode(codes, number)
