"""The order in which the kernels read weights and scales, made once at load. `restore.py` undoes it.

Rows come in slabs of 16. Gate and up share each slab, eight rows each, which puts a channel's two sums in one thread.
Both axes are padded with zeros to a multiple of 64. Four-bit codes are stored as the tensor cores want them in
registers, so that they go from shared memory to the multiplier with a few bit operations and no shuffle.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from moeq.formats.casts import EXPONENT_BITS, TORCH_DTYPES
from moeq.formats.elements import E2M1, E4M3
from moeq.formats.schemes import SMALLEST_SCALE, WHOLE, QuantSpec
from moeq.formats.tensor import QuantizedTensor

PADDING = 64
SCALE_RANGE = 2.0**24
"""Where sums are kept in units of the current group's scale, a row's scales are held this close together."""
E5M2_BINADES = 26
"""So many powers of two below the largest, every E2M1 value is still a normal E5M2 number."""
E5M3_OFFSET = 224 << 3
"""An e5m3 scale is a float32's exponent and first three mantissa bits, less this."""


@dataclass(frozen=True)
class Form:
    """What a matmul is specialised on."""

    codec: str = "plain"
    """Or a key of `CODECS`."""
    scales: str = "none"
    """How the scales of groups are stored: e8m0, e5m3, bf16, fp32, or block for fp32 that many rows share."""
    group: int = 0
    folded: bool = False
    """Scales multiply the weights as they are unpacked; otherwise they multiply each group's sums."""
    block_rows: int = 0


class Packed(NamedTuple):
    """codes [rows, K], or int32 [slabs, 2 K]; scales, int32 [slabs or blocks, ...]; factors and bias, float32 [E, N].

    `factors` multiply a row's whole sum. Where they repeat in every slab, they are [E, 16].
    """

    codes: Tensor
    scales: Tensor | None
    factors: Tensor | None
    bias: Tensor | None


class Codec(NamedTuple):
    """How eight codes share a word. `unpack.py` holds the inverse of each."""

    lanes: int
    """Neighbouring columns that go to one register."""
    places: Sequence[Sequence[int]]
    """For each register, where the bits of its first lane's code lie. Each further lane is 32 / lanes higher."""
    unit: float
    """What the unpacked value must be multiplied by."""
    recode: Sequence[int] = range(16)


NIBBLES = [range(start, start + 4) for start in (0, 4, 8, 12)]
CODECS = {
    "int4-bf16": Codec(2, NIBBLES, 1.0, [code ^ 8 for code in range(16)]),
    "e2m1-bf16": Codec(2, [(6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (13, 10, 11, 14)], 1.0),
    "int4-int8": Codec(4, NIBBLES[:2], 2.0**-4),
    "int4-e4m3": Codec(4, [(1, 2, 3, 0), (5, 6, 7, 4)], 2.0**9, [*range(8), *range(15, 7, -1)]),
    "e2m1-e5m2": Codec(4, [], 1.0),
}
SELECTOR_PLACES = [(*range(4 * k, 4 * k + 3), 8 * (k % 4) + (3 if k // 4 else 7)) for k in range(8)]
"""e2m1-e5m2 looks magnitudes up by nibble, and keeps each sign at, or four bits under, the top of its byte."""


def operand_of(activations: QuantSpec | None) -> str:
    """The type that the tensor cores multiply in. FP4 activations times their scales are exact in bf16."""
    return "bf16" if activations is None or activations.element.bits == 4 else activations.element.name


def group_of(spec: QuantSpec, columns: int) -> int:
    """The largest power of two of columns that never straddles two scales; 0 if a row has just one."""
    return (
        0
        if spec.scale is None or spec.block[1] == WHOLE or spec.block[1] >= columns
        else spec.block[1] & -spec.block[1]
    )


def padded(size: int) -> int:
    return size + -size % PADDING


def pack(matrices: Sequence[QuantizedTensor[Tensor]], activations: QuantSpec | None) -> tuple[Form, Packed]:
    """One stack of matrices [E, N, K], or gate and up, for inputs that are rounded to `activations`."""
    form = _form(matrices, activations)
    first = matrices[0]
    factors, scales = zip(*(_scales(matrix, form) for matrix in matrices), strict=True)
    if first.spec.scale is not None:
        unit = CODECS[form.codec].unit if form.codec in CODECS else 1.0
        input_scale = static_scale(matrices[-1], activations)
        factors = tuple(factor * (unit if input_scale is None else unit * input_scale) for factor in factors)
    biases = [matrix.bias for matrix in matrices]
    bias = None
    if known := [bias for bias in biases if bias is not None]:
        bias = _slabs([torch.zeros_like(known[0]) if bias is None else bias for bias in biases])[..., 0]
    return form, Packed(
        _codes(matrices, form),
        _stored_scales(scales, form) if form.group else None,
        None if first.spec.scale is None else _stored_factors(factors),
        bias,
    )


def static_scale(matrix: QuantizedTensor[Tensor], activations: QuantSpec | None) -> Tensor | None:
    """Engines keep only the largest of the experts' input scales."""
    if activations is None or not activations.static:
        return None
    assert matrix.input_scale is not None
    return matrix.input_scale.max()


def _form(matrices: Sequence[QuantizedTensor[Tensor]], activations: QuantSpec | None) -> Form:
    spec, operand = matrices[0].spec, operand_of(activations)
    group = group_of(spec, matrices[0].shape[1])
    codec = "plain"
    if spec.element.bits == 4:
        codec = f"int4-{operand}" if spec.element != E2M1 else "e2m1-bf16" if operand == "bf16" else "e2m1-e5m2"
    if not group:
        return Form(codec)
    # A checkpoint may hold finer scales than its scheme names, so the values decide how narrow they can be.
    narrow, powers = _mantissas_fit(matrices, 7), _mantissas_fit(matrices, 0)
    if codec == "e2m1-bf16" and narrow:
        kind = "e8m0" if powers else "e5m3" if spec.scale == E4M3 and _mantissas_fit(matrices, 3) else "bf16"
        return Form(codec, kind if group <= 32 else "bf16", group, folded=True)
    if codec == "e2m1-e5m2" and powers and spec.block == (1, 32):
        assert activations is not None
        if activations.block[1] != 32 and all(map(_fits_e5m2, matrices)):
            return Form(codec, "e8m0", group, folded=True)
    if spec.block[0] >= 16 and spec.block[0].bit_count() == 1 and codec == "plain":
        return Form(codec, "block", group, block_rows=spec.block[0] * len(matrices))
    return Form(codec, "bf16" if narrow else "fp32", group, folded=narrow and codec == "int4-bf16")


def _mantissas_fit(matrices: Sequence[QuantizedTensor[Tensor]], bits: int) -> bool:
    """Whether all scales have at most so many mantissa bits; and, for the 8-bit types, no sign."""
    unwanted = (1 << 23 - bits) - 1 | (0 if bits == 7 else -(2**31))
    return not any((matrix.parts["scales"].view(torch.int32) & unwanted).any() for matrix in matrices)


def _fits_e5m2(matrix: QuantizedTensor[Tensor]) -> bool:
    assert matrix.scales is not None
    too_small = matrix.scales < matrix.scales.amax((1, 2), keepdim=True) * 2.0**-E5M2_BINADES
    if not too_small.any():
        return True
    blocks = pad(matrix.codes, (0, -matrix.codes.shape[-1] % 16)).unflatten(-1, (-1, 16))
    return not (blocks[too_small] & 0x77).any()


def _scales(matrix: QuantizedTensor[Tensor], form: Form) -> tuple[Tensor, Tensor]:
    """The factors [E, 1 or N, 1] of whole rows, and the scales [E, N or blocks, groups] under them."""
    one = torch.ones(len(matrix.codes), 1, 1, device=matrix.codes.device)
    factors, scales, (rows, columns) = (
        one if matrix.global_scale is None else matrix.global_scale,
        matrix.scales,
        matrix.shape,
    )
    if scales is None:
        return one, one
    height, width = matrix.spec.block_shape(rows, columns)
    if form.scales != "block" and (form.group or height < rows):
        scales = scales.repeat_interleave(height, dim=1)[:, :rows]
    if not form.group:
        return factors * scales, one
    groups = -(-padded(columns) // form.group)
    scales = scales[..., (torch.arange(groups) * form.group // width).clamp(max=scales.shape[-1] - 1)]
    if not form.folded:
        floor = (scales.abs().amax(-1, keepdim=True) / SCALE_RANGE).clamp(min=SMALLEST_SCALE)
        return factors, scales.abs().maximum(floor).copysign(scales)
    if form.codec == "int4-bf16":
        return factors, scales
    # E2M1 is unpacked far from its true size, so its scales are taken relative to the matrix's largest binade.
    top = top_binade(scales)
    if form.codec == "e2m1-e5m2":
        return factors * top * 2.0**-13, scales / top
    return factors * top * 2.0**-1, scales / top * 2.0**127


def top_binade(scales: Tensor) -> Tensor:
    """The power of two [E, 1, 1] at or under each matrix's largest scale."""
    top = (scales.abs().amax((1, 2), keepdim=True).view(torch.int32) & EXPONENT_BITS).view(torch.float32)
    return top.clamp(min=SMALLEST_SCALE)


def _slabs(parts: Sequence[Tensor]) -> Tensor:
    """One or two [E, N, ...] to [E, padded rows, ...], eight rows from each in turn."""
    rows = parts[0].shape[1]
    parts = [pad(part, (0, 0, 0, -rows % PADDING)) if rows % PADDING else part for part in parts]
    return parts[0] if len(parts) == 1 else torch.stack([p.unflatten(1, (-1, 8)) for p in parts], 2).flatten(1, 3)


def _stored_factors(factors: Sequence[Tensor]) -> Tensor:
    if factors[0].shape[1] > 1:
        return _slabs(factors)[..., 0].contiguous()
    return torch.cat([factors[0], factors[-1]], dim=1).expand(-1, -1, 8).flatten(1)


def _stored_scales(parts: Sequence[Tensor], form: Form) -> Tensor:
    if form.scales == "block":  # [block, group, half of a slab]
        blocks = torch.stack([parts[0], parts[-1]], dim=-1)
        return blocks.flatten(0, 1).flatten(1).view(torch.int32)
    scales = _slabs(parts)
    scales = scales.reshape(-1, 2, 8, scales.shape[-1]).permute(0, 3, 2, 1)  # [slab, group, row, half]
    if not form.folded:
        scales = scales.masked_fill(scales == 0, 1.0)  # rows of padding
    if form.scales == "fp32":
        return scales.transpose(2, 3).flatten(1).contiguous().view(torch.int32)
    if form.scales == "bf16":
        return scales.bfloat16().flatten(1).contiguous().view(torch.int32)
    bits = scales.contiguous().view(torch.int32)
    if form.codec == "e2m1-e5m2":
        codes = (bits >> 23) - (127 - E5M2_BINADES)
    else:
        codes = bits >> 23 if form.scales == "e8m0" else (bits >> 20) - E5M3_OFFSET
    codes = codes.clamp(min=0).to(torch.uint8).unflatten(1, (-1, 2))  # a word holds two groups of two rows
    return codes.transpose(2, 3).flatten(1).contiguous().view(torch.int32)


def _codes(matrices: Sequence[QuantizedTensor[Tensor]], form: Form) -> Tensor:
    element, columns = matrices[0].spec.element, matrices[0].shape[1]
    extra = -columns % PADDING * element.bits // 8
    codes = _slabs([pad(matrix.codes, (0, extra)) if extra else matrix.codes for matrix in matrices]).flatten(0, 1)
    if form.codec == "plain":
        return codes.contiguous().view(TORCH_DTYPES.get(element, torch.int8))
    slabs = codes.unflatten(0, (-1, 16))
    chunk = math.ceil(2**24 / slabs[0].numel())
    return torch.cat([_words(some, CODECS[form.codec]) for some in slabs.split(chunk)])


def bit_places(codec: Codec) -> Sequence[Sequence[int]]:
    """For each of a word's eight codes, where its four bits lie."""
    if not codec.places:
        return SELECTOR_PLACES
    step = 32 // codec.lanes
    return [[bit + step * lane for bit in bits] for bits in codec.places for lane in range(codec.lanes)]


def _words(slabs: Tensor, codec: Codec) -> Tensor:
    """uint8 [slabs, 16, K / 2] to int32 [slabs, (K / 32, row of 8, thread of 4, half of the slab)]."""
    lanes = codec.lanes
    spread = [
        [sum((code >> bit & 1) << place for bit, place in enumerate(bits)) for code in codec.recode]
        for bits in bit_places(codec)
    ]
    # A byte holds two neighbouring columns, so a word is the sum of four look-ups.
    tables = [[spread[2 * i][byte & 15] | spread[2 * i + 1][byte >> 4] for byte in range(256)] for i in range(4)]
    table = torch.tensor(tables, device=slabs.device).to(torch.int32)
    # slab, half, row, run of 32 columns, register, thread, byte of the register
    split = slabs.reshape(len(slabs), 2, 8, -1, 8 // lanes, 4, lanes // 2)
    quads = split.permute(4, 6, 0, 3, 2, 5, 1).reshape(4, len(slabs), -1)
    return table[0][quads[0].int()] | table[1][quads[1].int()] | table[2][quads[2].int()] | table[3][quads[3].int()]
