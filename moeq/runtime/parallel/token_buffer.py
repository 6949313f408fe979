"""Tokens and their routing as rows of bytes, so that one collective carries them all."""

from dataclasses import replace

import torch
from torch import Tensor

from moeq.formats.casts import decode, dequantize, encode
from moeq.formats.elements import E8M0, ElementType
from moeq.formats.schemes import QuantSpec
from moeq.formats.tensor import QuantizedTensor
from moeq.quantizers.rtn import activation_scales, quantize_with

FP32_MANTISSA_BITS = 23


class TokenBuffer:
    """One rank's tokens, each packed with its top-k ids and weights into a row of bytes.

    `rows` is uint8 [T + 1, bytes]. The last row is a filler, whose values are all `filler_value` (or 0) and whose ids
    are all `filler_id`. With a `spec`, x travels as codes and scales. It arrives as values that the spec holds exactly,
    which the experts' own rounding of their input leaves as they are.
    """

    def __init__(
        self,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        spec: QuantSpec | None = None,
        input_scale: Tensor | None = None,
        filler_value: Tensor | None = None,
        filler_id: int = -1,
    ) -> None:
        self.spec, self.dtype, self.global_scale = spec, x.dtype, None
        filler = x.new_zeros(1, x.shape[1])
        if filler_value is not None:
            filler = filler + filler_value.to(x.dtype)
        x = torch.cat([x, filler])
        columns = [_append_row(topk_ids.int(), filler_id), _append_row(topk_weights.float(), 0)]
        if spec is None:
            columns.append(x)
        else:
            x = x.float()
            scales, global_scale = activation_scales(x, spec, input_scale)
            quantized = quantize_with(x, spec, scales, global_scale)
            assert spec.scale is not None and quantized.scales is not None
            columns += [quantized.codes, _encode_scales(quantized.scales.expand(len(x), -1), spec.scale)]
            self.global_scale = quantized.global_scale  # the same on every rank
        columns = [column.contiguous().view(torch.uint8) for column in columns]
        self.widths = [column.shape[1] for column in columns]
        self.rows = torch.cat(columns, 1)

    def unpack(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the x, top-k ids and top-k weights in rows of this buffer, or of any other rank's."""
        topk_ids, topk_weights, *payload = map(_aligned_copy, rows.split(self.widths, 1))
        if self.spec is None:
            x = payload[0].view(self.dtype)
        else:
            assert self.spec.scale is not None
            codes, scale_codes = payload
            per_token = replace(self.spec, block=(1, self.spec.block[1]))  # each row carries its own scales
            scales = _decode_scales(scale_codes, self.spec.scale)
            x = dequantize(QuantizedTensor(per_token, codes, scales, self.global_scale)).to(self.dtype).contiguous()
        return x, topk_ids.view(torch.int32), topk_weights.view(torch.float32)


def _append_row(tensor: Tensor, value: int) -> Tensor:
    return torch.nn.functional.pad(tensor, (0, 0, 0, 1), value=value)


def _aligned_copy(column: Tensor) -> Tensor:
    """Return a copy of some bytes that any wider type can view.

    `contiguous` would leave a single row at its odd offset.
    """
    return column.new_empty(column.shape).copy_(column)


def _encode_scales(scales: Tensor, element: ElementType) -> Tensor:
    """Return the codes of float32 scales that are exact in `element`."""
    if element == E8M0:
        return (scales.view(torch.int32) >> FP32_MANTISSA_BITS).to(torch.uint8)
    return encode(scales, element)


def _decode_scales(codes: Tensor, element: ElementType) -> Tensor:
    """Return the float32 scales that `_encode_scales` encoded."""
    if element == E8M0:
        return (codes.int() << FP32_MANTISSA_BITS).view(torch.float32)
    return decode(codes, element)
