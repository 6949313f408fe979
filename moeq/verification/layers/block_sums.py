"""What one pass over a dequantized matrix and the source's gives for each block: all that their comparison needs."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from moeq.formats.casts import to_blocks
from moeq.formats.schemes import QuantSpec

WORTH_COMPILING = 1 << 18
"""The number of weights from which the compiled kernel repays the import of numba."""
SHORTEST_RUN, LONGEST_RUN = 16, 128
"""The limits on the number of a row's weights that the kernel sums at a time. It is compiled for each such number."""


class BlockSums(NamedTuple):
    """Three figures for each block, as tensors [row blocks, column blocks]. An energy is a sum of squares."""

    error_energy: Tensor
    source_energy: Tensor
    source_absmax: Tensor


def block_sums(found: Tensor, source: Tensor, spec: QuantSpec) -> BlockSums:
    """Return the sums of two float matrices [N, K]. On a CPU, a compiled kernel reads large ones only once."""
    run = math.gcd(spec.block_shape(*source.shape)[1], LONGEST_RUN)
    if not source.is_cpu or source.dtype != torch.float32 or source.numel() < WORTH_COMPILING or run < SHORTEST_RUN:
        return plain_block_sums(found, source, spec)
    from moeq.verification.layers.block_sums_numba import sums_of_runs

    found, source = (to_blocks(matrix, spec).contiguous() for matrix in (found, source))
    sums = sums_of_runs(run)(found.numpy().reshape(-1, run), source.numpy().reshape(-1, run))
    errors, energies, absmaxes = sums.reshape(3, *source.shape[:-1], -1)
    return BlockSums(*map(torch.from_numpy, (errors.sum((1, 3)), energies.sum((1, 3)), absmaxes.max((1, 3)))))


def plain_block_sums(found: Tensor, source: Tensor, spec: QuantSpec) -> BlockSums:
    """Return the sums in plain torch, on any device and in any float type."""
    errors, blocks = to_blocks(found - source, spec), to_blocks(source, spec)
    return BlockSums(errors.square().sum(-1).sum(-2), blocks.square().sum(-1).sum(-2), blocks.abs().amax(-1).amax(-2))
