"""Rounding that knows the inputs: scale search, and GPTQ on top of it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from moeq.formats.casts import encode
from moeq.formats.schemes import QuantSpec
from moeq.quantizers import gptq
from moeq.quantizers.hessian import Inputs
from moeq.quantizers.rtn import Matrix, absmax, global_scale_for, quantize, quantize_with
from moeq.quantizers.scale_search import row_steps, search_scales

GPU_BATCH_BYTES = 1 << 33
"""Fixed, and not a share of the free memory, since a batch's size can change the last bits of its matmuls."""


class Group(NamedTuple):
    """Matrices that read the same input and run as one matmul: gate and up, or down alone."""

    weights: Mapping[str, Tensor]
    """float32 [N, K] each."""
    inputs: Inputs


def batch_size(hidden: int, intermediate: int, device: torch.device) -> int:
    """A GPU rounds a column of many experts in the time of one. A CPU gives each expert a thread."""
    working_set = 4 * (15 * hidden * intermediate + max(hidden, intermediate) ** 2)
    return 1 if device.type == "cpu" else max(GPU_BATCH_BYTES // working_set, 1)


def quantize_groups(groups: Sequence[Group], spec: QuantSpec, method: str) -> list[dict[str, Matrix]]:
    """By "search" or "gptq", for groups of one shape. A group that saw no token gets nearest rounding."""
    rows = max(map(len, groups[0].weights.values()))
    padded = rows + -rows % (spec.block[0] or 1)
    matrices, problems = [], {}
    for at, (weights, inputs) in enumerate(groups):
        weight = torch.cat([torch.nn.functional.pad(one, (0, 0, 0, padded - rows)) for one in weights.values()])
        if not inputs.tokens:
            matrices.append(quantize(weight, spec))
            continue
        global_scale = global_scale_for(absmax(weight), spec) if spec.has_global_scale else None
        scales = search_scales(weight, spec, global_scale, inputs.energy, inputs.trust)
        if method == "search":
            matrices.append(quantize_with(weight, spec, scales, global_scale))
            continue
        matrices.append(Matrix(spec, weight[:0], scales, global_scale))
        height, width = spec.block_shape(*weight.shape)
        problems[at] = gptq.Problem(weight.T.contiguous(), row_steps(scales, global_scale, height, len(weight)), inputs)
    if problems:
        for at, values in zip(problems, gptq.solve(list(problems.values()), width, spec.element), strict=True):
            matrices[at] = replace(matrices[at], codes=encode(values.T.contiguous(), spec.element))
    starts = {name: at * padded for at, name in enumerate(groups[0].weights)}
    return [{name: matrix.rows(start, start + rows) for name, start in starts.items()} for matrix in matrices]
