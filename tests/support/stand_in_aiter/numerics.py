"""What the bytes that AITER is given mean, and how it rounds activations. Each order is a kernel's address formula."""

import torch

FP4_GRID = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float32)


def coordinates(rows, columns):
    return torch.arange(rows)[:, None], torch.arange(columns)[None, :]


def tiled(row, column, columns, run=16):
    """The address of a unit in tiles of 16 rows by `run` units, with a band's tiles one after another."""
    return (row // 16) * 16 * columns + (column // run) * 16 * run + (row % 16) * run + column % run


def untile_bytes(stored, gate_and_up_in_turn=False):
    """One expert's bytes [N, B] in plain order. Interleaved, a band of gate is followed by the same band of up."""
    rows, columns = stored.shape
    row, column = coordinates(rows, columns)
    if gate_and_up_in_turn:
        half, within = row // (rows // 2), row % (rows // 2)
        row = (within // 16) * 32 + half * 16 + within % 16
    return stored.flatten()[tiled(row, column, columns)]


def nibbles(stored):
    return torch.stack([stored & 15, stored >> 4], -1).flatten(-2).long()


def untile_int4(stored, run, order):
    """One expert's signed codes [N, K]. Nibble i of each word holds element `order[i]` of its eight."""
    codes = nibbles(stored)
    address = tiled(*coordinates(*codes.shape), codes.shape[1], run)
    codes = codes.flatten()[address // 8 * 8 + torch.tensor(order).argsort()[address % 8]]
    return torch.where(codes < 8, codes, codes - 16).float()


def unshuffle_e8m0(stored, gate_and_up_in_turn=False):
    """One expert's scales [N, K / 32]. A lane loads a dword: two bands of 16 rows, in two runs of four groups."""
    rows, groups = stored.shape
    row, group = coordinates(rows, groups)
    if gate_and_up_in_turn:
        pair, band = row % (rows // 2) // 16, row // (rows // 2)
    else:
        pair, band = row // 32, row // 16 % 2
    dword = (pair * (groups // 8) + group // 8) * 64 + group % 4 * 16 + row % 16
    return e8m0_values(stored.flatten()[4 * dword + 2 * (group // 4 % 2) + band])


def e8m0_values(stored):
    return torch.exp2(stored.float() - 127)


def fp4_values(stored):
    return torch.cat([FP4_GRID, -FP4_GRID])[nibbles(stored)]


def fp4_codes(x):
    nearest = torch.bucketize(x.abs(), (FP4_GRID[1:] + FP4_GRID[:-1]) / 2)
    return (nearest + 8 * (x < 0)).to(torch.uint8)


def largest(dtype):
    return {torch.float4_e2m1fn_x2: 6, torch.int8: 127}.get(dtype) or torch.finfo(dtype).max


def round_to(x, dtype):
    x = x.clamp(-largest(dtype), largest(dtype))
    if dtype == torch.float4_e2m1fn_x2:
        return torch.cat([FP4_GRID, -FP4_GRID])[fp4_codes(x).long()]
    return x.round() if dtype == torch.int8 else x.to(dtype).float()


def fake_quantize(x, dtype, group, scale=None, power_of_two=False):
    """x rounded in runs of `group` values. AITER's HIP kernels round an MX scale up, where moeq's goes to nearest."""
    runs = x.float().reshape(-1, group)
    if scale is None:
        scale = (runs.abs().amax(1, keepdim=True) / largest(dtype)).clamp(min=2.0**-126)
    if power_of_two:
        scale = scale.log2().ceil().exp2()
    return (round_to(runs / scale, dtype) * scale).view(x.shape)
