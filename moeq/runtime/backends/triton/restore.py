"""The inverse of `packing.pack`, in torch: from the kernels' order back to the matrices, bit for bit.

Codes and the scales of groups, which are nearly all of the bytes, are read back from the packed tensors. Packing
multiplies the other parts together, and raises scales that are far under their neighbours. What it loses so is kept
beside the packed tensors, as each matrix's remainder.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from moeq.formats.tensor import QuantizedTensor
from moeq.runtime.backends.triton.packing import (
    CODECS,
    E5M2_BINADES,
    E5M3_OFFSET,
    Codec,
    Form,
    Packed,
    bit_places,
    padded,
    top_binade,
)

Remainder = dict[str, Tensor]
"""A matrix's small parts by name, as int32 bits. For the scales of groups it has their `top` binade [E, 1, 1], and
those that do not read back: their flat indexes `lost_at`, and their bits `lost`."""


def remainders(matrices: Sequence[QuantizedTensor[Tensor]], form: Form, packed: Packed) -> list[Remainder]:
    """What `restore` needs beside `packed`, for each of the matrices that were packed together."""
    kept = [{name: _bits(part) for name, part in matrix.parts.items() if name != "codes"} for matrix in matrices]
    if _has_row_groups(form):
        tops = [top_binade(matrix.parts["scales"]) for matrix in matrices]
        for remainder, top, read in zip(kept, tops, _scales(matrices, form, packed, tops), strict=True):
            true = remainder.pop("scales").flatten()
            lost_at = (_bits(read).flatten() != true).nonzero().flatten()
            remainder |= {"top": _bits(top), "lost_at": lost_at, "lost": true[lost_at]}
    return kept


def restore(
    templates: Sequence[QuantizedTensor[Tensor]], form: Form, packed: Packed, kept: Sequence[Remainder]
) -> list[QuantizedTensor[Tensor]]:
    """The matrices that were packed together. `templates` give their shapes, and may be on the meta device."""
    matrices = []
    for template, codes, remainder in zip(templates, _codes(templates, form, packed), kept, strict=True):
        floats = {name: remainder[name].view(torch.float32) for name in template.parts if name in remainder}
        matrices.append(QuantizedTensor(template.spec, codes, **floats))
    if _has_row_groups(form):
        tops = [remainder["top"].view(torch.float32) for remainder in kept]
        for index, read in enumerate(_scales(templates, form, packed, tops)):
            mended = _bits(read).flatten().scatter(0, kept[index]["lost_at"], kept[index]["lost"])
            matrices[index] = replace(matrices[index], scales=mended.view(torch.float32).view(read.shape))
    return matrices


def _has_row_groups(form: Form) -> bool:
    """Whether every row has packed scales of its own for each group, which are too many to keep twice."""
    return form.group > 0 and form.scales != "block"


def _bits(values: Tensor) -> Tensor:
    return values.contiguous().view(torch.int32)


def _from_slabs(slabs: Tensor, templates: Sequence[QuantizedTensor[Tensor]]) -> list[Tensor]:
    """[slabs, 16, columns] to each matrix's [E, N, columns], without the rows of padding."""
    count, rows, _ = templates[0].codes.shape
    runs = slabs.reshape(count, padded(rows) // 8, len(templates), 8, -1)
    return [part.flatten(1, 2)[:, :rows] for part in runs.unbind(2)]


def _scales(
    templates: Sequence[QuantizedTensor[Tensor]], form: Form, packed: Packed, tops: Sequence[Tensor]
) -> list[Tensor]:
    """Each matrix's scales in their own shape, as far as the packed ones tell."""
    assert packed.scales is not None
    by_row = _from_slabs(_stored_values(packed.scales, form).permute(0, 3, 2, 1), templates)
    height, width = templates[0].spec.block_shape(*templates[0].shape)
    scales = [
        part[:, ::height, :: width // form.group][..., : templates[0].parts["scales"].shape[-1]] for part in by_row
    ]
    if not form.folded or form.codec == "int4-bf16":
        return scales
    unit = 1.0 if form.codec == "e2m1-e5m2" else 2.0**-127
    return [part * unit * top for part, top in zip(scales, tops, strict=True)]


def _stored_values(words: Tensor, form: Form) -> Tensor:
    """int32 [slabs, words] to float32 [slab, group, row of 8, half of the slab]."""
    if form.scales == "fp32":
        return words.view(torch.float32).unflatten(1, (-1, 2, 8)).transpose(2, 3)
    if form.scales == "bf16":
        return words.view(torch.bfloat16).unflatten(1, (-1, 8, 2)).float()
    codes = words.view(torch.uint8).unflatten(1, (-1, 8, 2, 2)).transpose(2, 3).flatten(1, 2).int()
    if form.codec == "e2m1-e5m2":
        bits = (codes + 127 - E5M2_BINADES) << 23
    elif form.scales == "e8m0":
        bits = codes << 23
    else:
        bits = (codes + E5M3_OFFSET) << 20
    return bits.view(torch.float32)


def _codes(templates: Sequence[QuantizedTensor[Tensor]], form: Form, packed: Packed) -> list[Tensor]:
    """Each matrix's codes, uint8 [E, N, bytes]."""
    if form.codec == "plain":
        slabs = packed.codes.view(torch.uint8)
    else:
        chunk = math.ceil(2**22 / packed.codes.shape[1])
        slabs = torch.cat([_bytes(words, CODECS[form.codec]) for words in packed.codes.split(chunk)])
    return [part[..., : templates[0].codes.shape[-1]].contiguous() for part in _from_slabs(slabs, templates)]


def _bytes(words: Tensor, codec: Codec) -> Tensor:
    """int32 [slabs, 2 K] to uint8 [slabs, 16, K / 2]."""
    original = torch.tensor(list(codec.recode), device=words.device).argsort().to(torch.uint8)
    nibbles = []
    for places in bit_places(codec):
        stored = torch.zeros_like(words)
        for bit, place in enumerate(places):
            stored |= (words >> place & 1) << bit
        nibbles.append(original[stored])
    quads = torch.stack([low | high << 4 for low, high in zip(nibbles[::2], nibbles[1::2], strict=True)])
    # register, byte of the register, slab, run of 32 columns, row, thread, half
    split = quads.reshape(8 // codec.lanes, codec.lanes // 2, len(words), -1, 8, 4, 2)
    return split.permute(2, 6, 4, 3, 0, 5, 1).reshape(len(words), 16, -1)
