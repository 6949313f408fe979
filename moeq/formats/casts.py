"""Numbers to codes and back, in plain torch. Every faster codec is tested against these."""

import torch
from torch import Tensor

from moeq.formats.elements import BF16, E2M1, E2M1_VALUES, E4M3, FP16, FP32, ElementType
from moeq.formats.schemes import PLAIN, QuantSpec
from moeq.formats.tensor import QuantizedTensor

DTYPES = {FP32: torch.float32, BF16: torch.bfloat16, FP16: torch.float16, E4M3: torch.float8_e4m3fn}
NEGATIVE_ZERO_FP8 = 0x80
EXPONENT_BITS = 0x7F800000


def round_to(x: Tensor, element: ElementType) -> Tensor:
    """float32 to the nearest value of `element`, as float32: ties go to the even code, and the ends saturate."""
    x = x.clamp(element.min, element.max)
    if element.is_integer:
        return x.round()
    if element == E2M1:
        step = (x.view(torch.int32) & EXPONENT_BITS).view(torch.float32).clamp(min=1) / 2  # half of x's binade
        return (x / step).round() * step
    return x.to(DTYPES[element]).float()


def encode(x: Tensor, element: ElementType) -> Tensor:
    """float32 [..., K] to packed codes, uint8 [..., K * bits / 8], rounding as `round_to` does."""
    values = round_to(x, element)
    if element.is_integer:
        codes = values.to(torch.int8).view(torch.uint8)
    elif element == E2M1:
        size = values.abs()
        codes = torch.minimum(size * 2, size + 2).clamp(max=6).to(torch.uint8) + (size == 6)
        codes |= values.signbit().to(torch.uint8) << 3
    else:
        codes = values.to(DTYPES[element]).contiguous().view(torch.uint8)
    if element == E4M3:  # this code is NaN on gfx942; without it, the two FP8 types convert byte for byte
        return codes.masked_fill(codes == NEGATIVE_ZERO_FP8, 0)
    return codes[..., 0::2] & 15 | codes[..., 1::2] << 4 if element.bits == 4 else codes


def decode(codes: Tensor, element: ElementType) -> Tensor:
    """Packed codes, uint8 [..., K * bits / 8], to float32 [..., K]."""
    if element.bits > 8:
        return codes.contiguous().view(DTYPES[element]).float()
    # One look-up per byte is several times faster on a CPU than torch's FP8 cast or a nibble split.
    return torch.nn.functional.embedding(codes.int(), _values_by_byte(element, codes.device)).flatten(-2)


def _values_by_byte(element: ElementType, device: torch.device) -> Tensor:
    """float32 [256, values in a byte]."""
    byte = torch.arange(256, dtype=torch.uint8, device=device)[:, None]
    if element.bits == 8:
        return byte.view(torch.int8 if element.is_integer else DTYPES[element]).float()
    nibbles = torch.cat([byte & 15, byte >> 4], dim=1).long()
    return ((nibbles ^ 8) - 8).float() if element.is_integer else torch.tensor(E2M1_VALUES, device=device)[nibbles]


def to_blocks(x: Tensor, spec: QuantSpec) -> Tensor:
    """[..., N, K] to [..., row blocks, block rows, column blocks, block columns], with zeros past the edges."""
    rows, columns = x.shape[-2:]
    height, width = spec.block_shape(rows, columns)
    if rows % height or columns % width:
        x = torch.nn.functional.pad(x, (0, -columns % width, 0, -rows % height))
    return x.unflatten(-1, (-1, width)).unflatten(-3, (-1, height))


def from_blocks(blocks: Tensor, rows: int, columns: int) -> Tensor:
    return blocks.flatten(-2).flatten(-3, -2)[..., :rows, :columns]


def block_steps(scales: Tensor, global_scale: Tensor | None) -> Tensor:
    """What multiplies each block's codes, shaped to broadcast over `to_blocks`."""
    return (scales if global_scale is None else scales * global_scale)[..., :, None, :, None]


def dequantize(matrix: QuantizedTensor[Tensor]) -> Tensor:
    """float32 [..., N, K]."""
    values = decode(matrix.codes, matrix.spec.element)
    if matrix.scales is None:
        return values
    return from_blocks(to_blocks(values, matrix.spec) * block_steps(matrix.scales, matrix.global_scale), *matrix.shape)


def unquantized(weight: Tensor, bias: Tensor | None = None) -> QuantizedTensor[Tensor]:
    """A bf16, fp16 or fp32 weight [..., N, K], and its bias [..., N], in the logical form."""
    element = next(element for element in PLAIN if DTYPES[element] == weight.dtype)
    bias = None if bias is None else bias.float()[..., None]
    return QuantizedTensor(QuantSpec(element), weight.contiguous().view(torch.uint8), bias=bias)
