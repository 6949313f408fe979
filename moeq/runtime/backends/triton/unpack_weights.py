"""The inverse of `pack_weights`, in torch: from the kernels' order back to the matrices, bit for bit.

Codes and group scales, which are nearly all of the bytes, are read back from the packed tensors. Packing multiplies the
other parts together, and raises scales that are far under their neighbours. What it loses so is kept beside the packed
tensors, as each matrix's remainder.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from moeq.formats.tensor import QuantizedTensor
from moeq.runtime.backends.triton.pack_weights import scale_byte_encoding, top_binade
from moeq.runtime.backends.triton.weight_format import (
    CODES_PER_WORD,
    E2M1_AS_BF16_SCALE,
    HALF_SLAB,
    SLAB_ROWS,
    THREADS_PER_ROW,
    WORD_LAYOUTS,
    MatmulWeights,
    WeightFormat,
    WordLayout,
    padded,
)

Remainder = dict[str, Tensor]
"""The parts of a matrix that its packed weights do not give back, by name, as int32 bits.

For group scales it has their `top` binade [E, 1, 1], and those that do not read back: their flat indexes `lost_at`, and
their bits `lost`.
"""

WORDS_AT_ONCE = 2**22
"""The most words of codes that are rearranged together, which bounds the temporaries."""


def find_remainders(
    matrices: Sequence[QuantizedTensor[Tensor]], format: WeightFormat, weights: MatmulWeights
) -> list[Remainder]:
    """Return what `unpack_weights` needs beside `weights`, for each of the matrices that were packed into them."""
    remainders = []
    for matrix in matrices:
        remainders.append({name: _bits(part) for name, part in matrix.parts.items() if name != "codes"})
    if _has_row_groups(format):
        tops = [top_binade(matrix.parts["scales"]) for matrix in matrices]
        read_back = _unpack_scales(matrices, format, weights, tops)
        for remainder, top, scales in zip(remainders, tops, read_back, strict=True):
            true_bits = remainder.pop("scales").flatten()
            lost_at = (_bits(scales).flatten() != true_bits).nonzero().flatten()
            remainder |= {"top": _bits(top), "lost_at": lost_at, "lost": true_bits[lost_at]}
    return remainders


def unpack_weights(
    templates: Sequence[QuantizedTensor[Tensor]],
    format: WeightFormat,
    weights: MatmulWeights,
    remainders: Sequence[Remainder],
) -> list[QuantizedTensor[Tensor]]:
    """Return the matrices that were packed into `weights`. `templates` give their shapes, and need hold no data."""
    matrices = []
    for template, codes, remainder in zip(
        templates, _unpack_codes(templates, format, weights), remainders, strict=True
    ):
        floats = {name: remainder[name].view(torch.float32) for name in template.parts if name in remainder}
        matrices.append(QuantizedTensor(template.spec, codes, **floats))
    if _has_row_groups(format):
        tops = [remainder["top"].view(torch.float32) for remainder in remainders]
        for index, scales in enumerate(_unpack_scales(templates, format, weights, tops)):
            mended = _bits(scales).flatten().scatter(0, remainders[index]["lost_at"], remainders[index]["lost"])
            matrices[index] = replace(matrices[index], scales=mended.view(torch.float32).view(scales.shape))
    return matrices


def _has_row_groups(format: WeightFormat) -> bool:
    """Return whether every row has packed scales of its own for each group, which are too many to keep twice."""
    return format.group_size > 0 and format.scale_type != "block"


def _bits(values: Tensor) -> Tensor:
    return values.contiguous().view(torch.int32)


def _deinterleave_rows(slabs: Tensor, templates: Sequence[QuantizedTensor[Tensor]]) -> list[Tensor]:
    """Split [slabs, 16, columns] into each matrix's [E, N, columns], without the rows of padding."""
    num_experts, rows, _ = templates[0].codes.shape
    halves = slabs.reshape(num_experts, padded(rows) // HALF_SLAB, len(templates), HALF_SLAB, -1)
    return [part.flatten(1, 2)[:, :rows] for part in halves.unbind(2)]


def _unpack_scales(
    templates: Sequence[QuantizedTensor[Tensor]], format: WeightFormat, weights: MatmulWeights, tops: Sequence[Tensor]
) -> list[Tensor]:
    """Return each matrix's group scales in their own shape, as far as the packed ones tell."""
    assert weights.scales is not None
    by_row = _deinterleave_rows(_scale_values(weights.scales, format).permute(0, 3, 2, 1), templates)
    block_rows, block_columns = templates[0].spec.block_shape(*templates[0].shape)
    num_groups = templates[0].parts["scales"].shape[-1]
    scales = [part[:, ::block_rows, :: block_columns // format.group_size][..., :num_groups] for part in by_row]
    if not format.folded or format.word_layout == "int4-bf16":
        return scales
    unit = 1.0 if format.word_layout == "e2m1-e5m2" else 1 / E2M1_AS_BF16_SCALE
    return [part * unit * top for part, top in zip(scales, tops, strict=True)]


def _scale_values(words: Tensor, format: WeightFormat) -> Tensor:
    """Decode packed scales, int32 [slabs, words], to float32 [slab, group, row, half of the slab]."""
    if format.scale_type == "fp32":
        return words.view(torch.float32).unflatten(1, (-1, 2, HALF_SLAB)).transpose(2, 3)
    if format.scale_type == "bf16":
        return words.view(torch.bfloat16).unflatten(1, (-1, HALF_SLAB, 2)).float()
    codes = words.view(torch.uint8).unflatten(1, (-1, HALF_SLAB, 2, 2)).transpose(2, 3).flatten(1, 2).int()
    shift, offset = scale_byte_encoding(format)
    return ((codes + offset) << shift).view(torch.float32)


def _unpack_codes(
    templates: Sequence[QuantizedTensor[Tensor]], format: WeightFormat, weights: MatmulWeights
) -> list[Tensor]:
    """Return each matrix's codes, uint8 [E, N, bytes]."""
    if format.word_layout == "plain":
        slabs = weights.codes.view(torch.uint8)
    else:
        chunks = weights.codes.split(math.ceil(WORDS_AT_ONCE / weights.codes.shape[1]))
        slabs = torch.cat([_words_to_bytes(chunk, WORD_LAYOUTS[format.word_layout]) for chunk in chunks])
    row_bytes = templates[0].codes.shape[-1]
    return [part[..., :row_bytes].contiguous() for part in _deinterleave_rows(slabs, templates)]


def _words_to_bytes(words: Tensor, layout: WordLayout) -> Tensor:
    """Rearrange 4-bit codes, int32 [slabs, 2 K], into uint8 [slabs, 16, K / 2]."""
    code_of_stored = torch.tensor(list(layout.recode), device=words.device).argsort().to(torch.uint8)
    nibbles = []
    for positions in layout.bit_positions:
        stored = torch.zeros_like(words)
        for bit, position in enumerate(positions):
            stored |= (words >> position & 1) << bit
        nibbles.append(code_of_stored[stored])
    quads = torch.stack([low | high << 4 for low, high in zip(nibbles[::2], nibbles[1::2], strict=True)])
    # register, byte of the register, slab, run, row, thread, half
    split = quads.reshape(
        CODES_PER_WORD // layout.lanes, layout.lanes // 2, len(words), -1, HALF_SLAB, THREADS_PER_ROW, 2
    )
    return split.permute(2, 6, 4, 3, 0, 5, 1).reshape(len(words), SLAB_ROWS, -1)
