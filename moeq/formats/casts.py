"""Floats to codes and back, in plain torch. Every fused kernel that does so is tested against these functions."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from moeq.formats.elements import BF16, E4M3, FP16, FP32, INT8, ElementType
from moeq.formats.schemes import PLAIN_FLOATS, QuantSpec
from moeq.formats.tensor import QuantizedTensor

TORCH_DTYPES = {
    FP32: torch.float32,
    BF16: torch.bfloat16,
    FP16: torch.float16,
    E4M3: torch.float8_e4m3fn,
    INT8: torch.int8,
}
"""The element types that torch has a dtype for. All others are cast by their own description and table of values."""
EXPONENT_MASK = 0x7F800000
"""The mask of a float32's exponent."""


def round_to(x: Tensor, element: ElementType) -> Tensor:
    """Round float32 to the nearest value of `element`, as float32. Ties go to the even code, and the ends saturate."""
    x = x.clamp(element.min, element.max)
    if element.mantissa_bits is None:
        return x.round()
    if element in TORCH_DTYPES:
        return x.to(TORCH_DTYPES[element]).float()
    binade = (x.view(torch.int32) & EXPONENT_MASK).view(torch.float32).clamp(min=2.0**element.min_exponent)
    step = binade * 2.0**-element.mantissa_bits
    return (x / step).round() * step


def encode(x: Tensor, element: ElementType) -> Tensor:
    """Round float32 [..., K] as `round_to` does, and return its packed codes, uint8 [..., bytes of K codes]."""
    values = round_to(x, element)
    if element in TORCH_DTYPES:
        codes = values.to(TORCH_DTYPES[element]).contiguous().view(torch.uint8)
    elif element.is_integer:
        codes = values.to(torch.int8).view(torch.uint8) & (2**element.bits - 1)
    else:
        codes = _minifloat_codes(values, element)
    if not element.writes_negative_zero:
        codes = codes.masked_fill(codes == 1 << (element.bits - 1), 0)
    return element.pack(codes, torch.stack) if element.is_packed else codes


def _minifloat_codes(values: Tensor, element: ElementType) -> Tensor:
    """Return one uint8 code for each float32 that is exactly a value of `element`."""
    assert element.mantissa_bits is not None
    mantissa_bits, min_exponent, magnitude = element.mantissa_bits, element.min_exponent, values.abs()
    # Doubling normal values, and adding the smallest of them to subnormals, lines up float32's bits with the codes.
    aligned = magnitude + magnitude.clamp(min=2.0**min_exponent)
    exponent_and_mantissa = aligned.view(torch.int32) >> (23 - mantissa_bits)
    codes = (exponent_and_mantissa - ((127 + min_exponent) << mantissa_bits)).to(torch.uint8)
    return codes | values.signbit().to(torch.uint8) << (element.bits - 1)


def decode(codes: Tensor, element: ElementType) -> Tensor:
    """Return the values, float32 [..., K], of packed codes, uint8 [..., bytes of K codes]."""
    if not element.values:
        return codes.contiguous().view(TORCH_DTYPES[element]).float()
    if element.bytes_per_pack > 1 or element.codes_per_pack > 2:
        return _look_up(codes, element)
    # One look-up per byte is several times faster on a CPU than torch's FP8 cast, or than unpacking the codes.
    if element in TORCH_DTYPES:
        by_byte = torch.arange(256, dtype=torch.uint8, device=codes.device).view(TORCH_DTYPES[element]).float()
    else:
        by_byte = torch.as_tensor(values_by_byte(element), device=codes.device)
    table = by_byte.view(torch.int64 if element.is_packed else torch.int32).flatten()  # one entry for a byte
    values = table.index_select(0, codes.int().flatten()).view(torch.float32)
    return values.view(*codes.shape[:-1], element.code_count(codes.shape[-1]))


@cache
def values_by_byte(element: ElementType) -> np.ndarray:
    """Return the values, float32 [256, codes in a byte], that each byte stands for."""
    every_byte = np.arange(256, dtype=np.uint8)[:, None]
    return np.array(element.values, np.float32)[element.unpack(every_byte, np.stack)]


def _look_up(codes: Tensor, element: ElementType) -> Tensor:
    """Unpack codes, and return each one's entry in the element type's table of values."""
    table = torch.tensor(element.values, dtype=torch.float32, device=codes.device)
    return table[element.unpack(codes, torch.stack).int()]


def to_blocks(x: Tensor, spec: QuantSpec) -> Tensor:
    """Reshape [..., N, K] to [..., row blocks, block rows, column blocks, block columns], with zeros past the edges."""
    rows, columns = x.shape[-2:]
    height, width = spec.block_shape(rows, columns)
    if rows % height or columns % width:
        x = torch.nn.functional.pad(x, (0, -columns % width, 0, -rows % height))
    return x.unflatten(-1, (-1, width)).unflatten(-3, (-1, height))


def from_blocks(blocks: Tensor, rows: int, columns: int) -> Tensor:
    """Reshape the result of `to_blocks` back to [..., rows, columns], without the padding."""
    return blocks.flatten(-2).flatten(-3, -2)[..., :rows, :columns]


def block_steps(scales: Tensor, global_scale: Tensor | None) -> Tensor:
    """Return each block's step (its scale times the global scale), shaped to broadcast over `to_blocks`."""
    steps = scales if global_scale is None else scales * global_scale
    return steps[..., :, None, :, None]


def dequantize(matrix: QuantizedTensor[Tensor]) -> Tensor:
    """Return the values of a quantized matrix, as float32 [..., N, K]."""
    values = decode(matrix.codes, matrix.spec.element)
    if matrix.scales is None:
        return values
    blocks = to_blocks(values, matrix.spec) * block_steps(matrix.scales, matrix.global_scale)
    return from_blocks(blocks, *matrix.shape)


def unquantized(weight: Tensor, bias: Tensor | None = None) -> QuantizedTensor[Tensor]:
    """Wrap a bf16, fp16 or fp32 weight [..., N, K], and its bias [..., N], in a `QuantizedTensor` with no scales."""
    element = next(element for element in PLAIN_FLOATS if TORCH_DTYPES[element] == weight.dtype)
    bias = None if bias is None else bias.float()[..., None]
    return QuantizedTensor(QuantSpec(element), weight.contiguous().view(torch.uint8), bias=bias)
