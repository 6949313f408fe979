"""Packing a stack of quantized matrices, once at load, into the order that `weight_format.py` describes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from moeq.formats.casts import EXPONENT_MASK, TORCH_DTYPES
from moeq.formats.elements import E4M3
from moeq.formats.schemes import SMALLEST_SCALE, WHOLE, QuantSpec
from moeq.formats.tensor import QuantizedTensor
from moeq.runtime.backends.triton.layer_info import operand_type
from moeq.runtime.backends.triton.weight_format import (
    CODES_PER_WORD,
    E2M1_AS_BF16_SCALE,
    E5M2_BINADES,
    E5M2_MIDDLE_BINADE,
    E5M3_OFFSET,
    HALF_SLAB,
    PAD_MULTIPLE,
    RUN_COLUMNS,
    SCALE_RANGE,
    SLAB_ROWS,
    THREADS_PER_ROW,
    WORD_LAYOUT_FOR,
    WORD_LAYOUTS,
    MatmulWeights,
    WeightFormat,
    WordLayout,
    padded,
)

FP32_MANTISSA_BITS = 23
FP32_EXPONENT_BIAS = 127
FP32_SIGN_BIT = -(2**31)
BF16_MANTISSA_BITS = 7
E5M3_MANTISSA_BITS = 3
E2M1_MAGNITUDES = 0x77
"""The mask of the magnitudes of the two E2M1 codes in a byte."""
BYTES_AT_ONCE = 2**24
"""The most bytes of codes that are rearranged together, which bounds the temporaries."""


def pack_weights(
    matrices: Sequence[QuantizedTensor[Tensor]], format: WeightFormat, input_scale: Tensor | None
) -> MatmulWeights:
    """Pack one stack of matrices [E, N, K], or gate's and up's. `input_scale` is their input's static one, if any."""
    channel_scales, group_scales = zip(*(_split_scales(matrix, format) for matrix in matrices), strict=True)
    packed_channel_scales = None
    if matrices[0].spec.scale is not None:
        unit: float | Tensor = 1.0 if format.word_layout == "plain" else WORD_LAYOUTS[format.word_layout].unit
        if input_scale is not None:
            unit = unit * input_scale
        packed_channel_scales = _pack_channel_scales([scales * unit for scales in channel_scales])
    return MatmulWeights(
        codes=_pack_codes(matrices, format),
        scales=_pack_group_scales(group_scales, format) if format.group_size else None,
        channel_scales=packed_channel_scales,
        bias=_pack_biases([matrix.bias for matrix in matrices]),
    )


def packed_group_size(spec: QuantSpec, columns: int) -> int:
    """Return the largest power of two of columns that never straddles two scales, or 0 if a row has just one."""
    group_size = spec.block[1]
    if spec.scale is None or group_size == WHOLE or group_size >= columns:
        return 0
    return group_size & -group_size


def top_binade(scales: Tensor) -> Tensor:
    """Return the power of two [E, 1, 1] at or under each matrix's largest scale."""
    top = (scales.abs().amax((1, 2), keepdim=True).view(torch.int32) & EXPONENT_MASK).view(torch.float32)
    return top.clamp(min=SMALLEST_SCALE)


def choose_format(matrices: Sequence[QuantizedTensor[Tensor]], activations: QuantSpec | None) -> WeightFormat:
    """Return the most compact format that holds the matrices' scales exactly.

    A checkpoint may hold finer scales than its scheme names, so their values decide how narrow they can be.
    """
    spec = matrices[0].spec
    layout = WORD_LAYOUT_FOR[spec.element][operand_type(activations)]
    group_size = packed_group_size(spec, matrices[0].shape[1])
    if not group_size:
        return WeightFormat(layout)

    fits_bf16 = _scale_bits_are_zero(matrices, _mantissa_past(BF16_MANTISSA_BITS))
    fits_e8m0 = _scale_bits_are_zero(matrices, _mantissa_past(0) | FP32_SIGN_BIT)
    if layout == "e2m1-bf16" and fits_bf16:
        if group_size > RUN_COLUMNS:
            scale_type = "bf16"
        elif fits_e8m0:
            scale_type = "e8m0"
        elif spec.scale == E4M3 and _scale_bits_are_zero(matrices, _mantissa_past(E5M3_MANTISSA_BITS) | FP32_SIGN_BIT):
            scale_type = "e5m3"
        else:
            scale_type = "bf16"
        return WeightFormat(layout, scale_type, group_size, folded=True)
    if layout == "e2m1-e5m2" and fits_e8m0 and spec.block == (1, RUN_COLUMNS):
        assert activations is not None
        if activations.block[1] != RUN_COLUMNS and all(map(_fits_e5m2, matrices)):
            return WeightFormat(layout, "e8m0", group_size, folded=True)
    block_rows = spec.block[0]
    if layout == "plain" and block_rows >= SLAB_ROWS and block_rows.bit_count() == 1:
        return WeightFormat(layout, "block", group_size, block_rows=block_rows * len(matrices))
    if fits_bf16:
        return WeightFormat(layout, "bf16", group_size, folded=layout == "int4-bf16")
    return WeightFormat(layout, "fp32", group_size)


def _mantissa_past(bits: int) -> int:
    """Return the mask of a float32's mantissa without its first `bits` bits."""
    return (1 << (FP32_MANTISSA_BITS - bits)) - 1


def _scale_bits_are_zero(matrices: Sequence[QuantizedTensor[Tensor]], mask: int) -> bool:
    """Return whether no float32 scale of these matrices has any of the bits of `mask`."""
    return not any((matrix.parts["scales"].view(torch.int32) & mask).any() for matrix in matrices)


def _fits_e5m2(matrix: QuantizedTensor[Tensor]) -> bool:
    """Return whether every group of E2M1 codes is all zeros, or has a scale within `E5M2_BINADES` of the largest."""
    assert matrix.scales is not None
    too_small = matrix.scales < matrix.scales.amax((1, 2), keepdim=True) * 2.0**-E5M2_BINADES
    if not too_small.any():
        return True
    group_bytes = matrix.spec.element.packed_bytes(RUN_COLUMNS)
    groups = pad(matrix.codes, (0, -matrix.codes.shape[-1] % group_bytes)).unflatten(-1, (-1, group_bytes))
    return not (groups[too_small] & E2M1_MAGNITUDES).any()


def _split_scales(matrix: QuantizedTensor[Tensor], format: WeightFormat) -> tuple[Tensor, Tensor]:
    """Split a matrix's scales into those of channels [E, 1 or N, 1] and those of groups [E, N or blocks, groups]."""
    one = torch.ones(len(matrix.codes), 1, 1, device=matrix.codes.device)
    scales = matrix.scales
    if scales is None:
        return one, one
    global_scale = one if matrix.global_scale is None else matrix.global_scale
    rows, columns = matrix.shape
    block_rows, block_columns = matrix.spec.block_shape(rows, columns)
    if format.scale_type != "block" and (format.group_size or block_rows < rows):
        scales = scales.repeat_interleave(block_rows, dim=1)[:, :rows]
    if not format.group_size:
        return global_scale * scales, one

    group_starts = torch.arange(0, padded(columns), format.group_size)
    scales = scales[..., (group_starts // block_columns).clamp(max=scales.shape[-1] - 1)]
    if not format.folded:
        floor = (scales.abs().amax(-1, keepdim=True) / SCALE_RANGE).clamp(min=SMALLEST_SCALE)
        return global_scale, scales.abs().maximum(floor).copysign(scales)
    if format.word_layout == "int4-bf16":
        return global_scale, scales
    # E2M1 is decoded far from its true size, so its scales are taken relative to the matrix's largest binade.
    top = top_binade(scales)
    if format.word_layout == "e2m1-e5m2":
        return global_scale * top * 2.0 ** (E5M2_MIDDLE_BINADE - E5M2_BINADES), scales / top
    return global_scale * top / 2, scales / top * E2M1_AS_BF16_SCALE  # a scaled code then reads twice its value


def _interleave_rows(parts: Sequence[Tensor]) -> Tensor:
    """Pad one or two tensors [E, N, columns] and join them into slabs, with eight rows from each in turn."""
    extra_rows = -parts[0].shape[1] % PAD_MULTIPLE
    if extra_rows:
        parts = [pad(part, (0, 0, 0, extra_rows)) for part in parts]
    if len(parts) == 1:
        return parts[0]
    return torch.stack([part.unflatten(1, (-1, HALF_SLAB)) for part in parts], 2).flatten(1, 3)


def _pack_biases(biases: Sequence[Tensor | None]) -> Tensor | None:
    """Return the biases [E, N] in the order of slabs, with zeros for a matrix that has none; or None if none has."""
    given = [bias for bias in biases if bias is not None]
    if not given:
        return None
    return _interleave_rows([torch.zeros_like(given[0]) if bias is None else bias for bias in biases])[..., 0]


def _pack_channel_scales(parts: Sequence[Tensor]) -> Tensor:
    """Return the channel scales [E, N] in the order of slabs, or one slab's [E, 16] if each matrix has one scale."""
    if parts[0].shape[1] > 1:
        return _interleave_rows(parts)[..., 0].contiguous()
    return torch.cat([parts[0], parts[-1]], dim=1).expand(-1, -1, HALF_SLAB).flatten(1)


def _pack_group_scales(parts: Sequence[Tensor], format: WeightFormat) -> Tensor:
    """Return the group scales in the format's scale type, as int32 [slabs or blocks, words]."""
    if format.scale_type == "block":
        blocks = torch.stack([parts[0], parts[-1]], dim=-1)  # expert, block, group, half of a slab
        return blocks.flatten(0, 1).flatten(1).view(torch.int32)
    scales = _interleave_rows(parts)
    scales = scales.reshape(-1, 2, HALF_SLAB, scales.shape[-1]).permute(0, 3, 2, 1)  # slab, group, row, half
    if not format.folded:
        scales = scales.masked_fill(scales == 0, 1.0)  # rows of padding
    if format.scale_type == "fp32":
        return scales.transpose(2, 3).flatten(1).contiguous().view(torch.int32)
    if format.scale_type == "bf16":
        return scales.bfloat16().flatten(1).contiguous().view(torch.int32)
    shift, offset = scale_byte_encoding(format)
    codes = (scales.contiguous().view(torch.int32) >> shift) - offset
    codes = codes.clamp(min=0).to(torch.uint8).unflatten(1, (-1, 2))  # a word holds two groups of two rows
    return codes.transpose(2, 3).flatten(1).contiguous().view(torch.int32)


def scale_byte_encoding(format: WeightFormat) -> tuple[int, int]:
    """Return (shift, offset), such that a one-byte scale is (its float32's bits >> shift) - offset."""
    if format.word_layout == "e2m1-e5m2":
        return FP32_MANTISSA_BITS, FP32_EXPONENT_BIAS - E5M2_BINADES
    if format.scale_type == "e8m0":
        return FP32_MANTISSA_BITS, 0
    return FP32_MANTISSA_BITS - E5M3_MANTISSA_BITS, E5M3_OFFSET


def _pack_codes(matrices: Sequence[QuantizedTensor[Tensor]], format: WeightFormat) -> Tensor:
    """Return the padded codes: [E * N, K] in their own type if they are plain, and otherwise int32 [slabs, 2 K]."""
    element, columns = matrices[0].spec.element, matrices[0].shape[1]
    parts = [matrix.codes for matrix in matrices]
    extra_bytes = element.packed_bytes(-columns % PAD_MULTIPLE)
    if extra_bytes:
        parts = [pad(part, (0, extra_bytes)) for part in parts]
    codes = _interleave_rows(parts).flatten(0, 1)
    if format.word_layout == "plain":
        return codes.contiguous().view(TORCH_DTYPES[element])
    slabs = codes.unflatten(0, (-1, SLAB_ROWS))
    chunks = slabs.split(math.ceil(BYTES_AT_ONCE / slabs[0].numel()))
    return torch.cat([_bytes_to_words(chunk, WORD_LAYOUTS[format.word_layout]) for chunk in chunks])


def _bytes_to_words(slabs: Tensor, layout: WordLayout) -> Tensor:
    """Rearrange 4-bit codes, uint8 [slabs, 16, K / 2], into int32 [slabs, (run, row, thread, half of the slab)]."""
    table = _word_table(layout).to(slabs.device)
    # slab, half, row, run, register, thread, byte of the register
    split = slabs.reshape(
        len(slabs), 2, HALF_SLAB, -1, CODES_PER_WORD // layout.lanes, THREADS_PER_ROW, layout.lanes // 2
    )
    quads = split.permute(4, 6, 0, 3, 2, 5, 1).reshape(4, len(slabs), -1)
    return table[0][quads[0].int()] | table[1][quads[1].int()] | table[2][quads[2].int()] | table[3][quads[3].int()]


def _word_table(layout: WordLayout) -> Tensor:
    """Return int32 [4, 256]: the bits that each of a word's four source bytes sets in it, by the byte's value."""
    stored = torch.tensor(list(layout.recode))
    bits = stored[:, None] >> torch.arange(4) & 1  # code, bit
    placed = (bits << torch.tensor(layout.bit_positions)[:, None, :]).sum(-1)  # column, code
    low_nibbles, high_nibbles = placed[0::2], placed[1::2]
    return (high_nibbles[:, :, None] | low_nibbles[:, None, :]).flatten(1).to(torch.int32)
