"""The entry to the calibrated methods, scale search and GPTQ, for batches of matrices whose inputs are known."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from moeq.formats.casts import encode
from moeq.formats.schemes import QuantSpec
from moeq.formats.tensor import QuantizedTensor
from moeq.quantizers import gptq
from moeq.quantizers.hessian import HessianStats
from moeq.quantizers.rtn import absmax_of, global_scale_for, quantize, quantize_with
from moeq.quantizers.scale_search import row_steps, search_scales

GPU_BATCH_BYTES = 1 << 33
"""The GPU memory that one batch of experts may take during GPTQ.

It is fixed, and not a share of the free memory, since a batch's size can change the last bits of its matmuls.
"""


class MatrixGroup(NamedTuple):
    """Matrices that read the same input and run as one matmul: q, k and v, gate and up, or down alone."""

    weights: Mapping[str, Tensor]
    """The matrices by name, each float32 [N, K]."""
    stats: HessianStats


def batch_size(hidden_size: int, intermediate_size: int, device: torch.device) -> int:
    """Return how many experts GPTQ should solve at once on a device.

    A GPU rounds a column of many experts in the time of one. A CPU gives each expert a thread instead.
    """
    if device.type == "cpu":
        return 1
    bytes_per_expert = 4 * (15 * hidden_size * intermediate_size + max(hidden_size, intermediate_size) ** 2)
    return max(GPU_BATCH_BYTES // bytes_per_expert, 1)


def quantize_groups(
    groups: Sequence[MatrixGroup], spec: QuantSpec, method: str
) -> list[dict[str, QuantizedTensor[Tensor]]]:
    """Quantize groups of one shape by the method "search" or "gptq". A group that saw no token gets RTN.

    The matrices of a group are joined, so that they share any whole-matrix scale, and padded, so that they share no
    block.
    """
    rows = {name: len(weight) for name, weight in groups[0].weights.items()}
    padding = {name: -count % (spec.block[0] or 1) for name, count in rows.items()}
    joined, batch = [], {}
    for index, (weights, stats) in enumerate(groups):
        weight = torch.cat([torch.nn.functional.pad(one, (0, 0, 0, padding[name])) for name, one in weights.items()])
        if not stats.tokens:
            joined.append(quantize(weight, spec))
            continue
        global_scale = global_scale_for(absmax_of(weight), spec) if spec.has_global_scale else None
        scales = search_scales(weight, spec, global_scale, stats.hessian_diag, stats.shrinkage)
        if method == "search":
            joined.append(quantize_with(weight, spec, scales, global_scale))
            continue
        joined.append(QuantizedTensor(spec, weight[:0], scales, global_scale))  # the codes are filled in below
        block_rows, group_size = spec.block_shape(*weight.shape)
        steps = row_steps(scales, global_scale, block_rows, len(weight))
        batch[index] = gptq.GptqInput(weight.T.contiguous(), steps, stats)
    if batch:
        solutions = gptq.solve(list(batch.values()), group_size, spec.element)
        for index, values in zip(batch, solutions, strict=True):
            joined[index] = replace(joined[index], codes=encode(values.T.contiguous(), spec.element))
    starts = dict(zip(rows, accumulate((rows[name] + padding[name] for name in rows), initial=0), strict=False))
    return [{name: matrix.rows(start, start + rows[name]) for name, start in starts.items()} for matrix in joined]
