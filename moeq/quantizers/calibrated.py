"""The entry to the calibrated methods, scale search and GPTQ, for batches of matrices whose inputs are known."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from moeq.formats.casts import dequantize, encode
from moeq.formats.schemes import QuantSpec
from moeq.formats.tensor import QuantizedTensor
from moeq.quantizers import gptq
from moeq.quantizers.hessian import HessianStats, SplitStats
from moeq.quantizers.rtn import absmax_of, global_scale_for, quantize, quantize_with, round_activations
from moeq.quantizers.scale_search import row_steps, search_scales

GPU_BATCH_BYTES = 1 << 33
"""The GPU memory that one batch of experts may take during GPTQ.

It is fixed, and not a share of the free memory, since a batch's size can change the last bits of its matmuls.
"""


class MatrixGroup(NamedTuple):
    """Matrices that read the same input and run as one matmul: q, k and v, gate and up, or down alone."""

    weights: Mapping[str, Tensor]
    """The matrices by name, each float32 [N, K]."""
    stats: SplitStats


def batch_size(hidden_size: int, intermediate_size: int, device: torch.device) -> int:
    """Return how many experts GPTQ should solve at once on a device.

    A GPU rounds a column of many experts in the time of one. A CPU gives each expert a thread instead.
    """
    if device.type == "cpu":
        return 1
    bytes_per_expert = 4 * (17 * hidden_size * intermediate_size + max(hidden_size, intermediate_size) ** 2)
    return max(GPU_BATCH_BYTES // bytes_per_expert, 1)


def quantize_groups(
    groups: Sequence[MatrixGroup], spec: QuantSpec, method: str
) -> list[dict[str, QuantizedTensor[Tensor]]]:
    """Quantize groups of one shape by a method. A group gets RTN if it saw no token, or if RTN does better held out.

    The matrices of a group are joined, so that they share any whole-matrix scale, and padded, so that they share no
    block.
    """
    rows = {name: len(weight) for name, weight in groups[0].weights.items()}
    padding = {name: -count % (spec.block[0] or 1) for name, count in rows.items()}
    weights = [
        torch.cat([torch.nn.functional.pad(one, (0, 0, 0, padding[name])) for name, one in group.weights.items()])
        for group in groups
    ]
    seen = [index for index, group in enumerate(groups) if method != "nearest" and group.stats.fitted.tokens]
    fitted = fit([weights[index] for index in seen], [groups[index].stats.fitted for index in seen], spec, method)
    kept = {
        index: matrix
        for index, matrix in zip(seen, fitted, strict=True)
        if not _is_worse_than_rtn(matrix, weights[index], groups[index].stats.held_out)
    }
    joined = [kept[index] if index in kept else quantize(weight, spec) for index, weight in enumerate(weights)]
    starts = dict(zip(rows, accumulate((rows[name] + padding[name] for name in rows), initial=0), strict=False))
    return [{name: matrix.rows(start, start + rows[name]) for name, start in starts.items()} for matrix in joined]


def fit(
    weights: Sequence[Tensor], stats: Sequence[HessianStats], spec: QuantSpec, method: str
) -> list[QuantizedTensor[Tensor]]:
    """Quantize float32 matrices of one shape to their inputs, by the method "search" or "gptq"."""
    matrices, batch = [], []
    for weight, inputs in zip(weights, stats, strict=True):
        global_scale = global_scale_for(absmax_of(weight), spec) if spec.has_global_scale else None
        scales = search_scales(weight, spec, global_scale, inputs.hessian_diag, inputs.shrinkage)
        if method == "search":
            matrices.append(quantize_with(weight, spec, scales, global_scale))
            continue
        matrices.append(QuantizedTensor(spec, weight[:0], scales, global_scale))  # the codes are filled in below
        block_rows, group_size = spec.block_shape(*weight.shape)
        steps = row_steps(scales, global_scale, block_rows, len(weight))
        batch.append(gptq.GptqInput(weight.T.contiguous(), steps, inputs))
    if not batch:
        return matrices
    codes = (encode(values.T.contiguous(), spec.element) for values in gptq.solve(batch, group_size, spec.element))
    return [replace(matrix, codes=one) for matrix, one in zip(matrices, codes, strict=True)]


def _is_worse_than_rtn(matrix: QuantizedTensor[Tensor], weight: Tensor, held_out: HessianStats) -> bool:
    if not held_out.tokens:
        return False
    nearest = round_activations(weight, matrix.spec)
    return bool(held_out.output_error(dequantize(matrix) - weight) > held_out.output_error(nearest - weight))
