"""The values of a stored matrix, for the comparison of weights: `casts.dequantize`, by compiled kernels on a CPU."""

import numpy as np
import torch
from torch import Tensor

from moeq.formats.casts import dequantize, values_by_byte
from moeq.formats.tensor import QuantizedTensor
from moeq.verification.layers.block_sums import WORTH_COMPILING


def matrix_values(matrix: QuantizedTensor[Tensor]) -> Tensor:
    """Return one matrix as float32 [N, K], with the bits that `dequantize` gives."""
    element, (rows, columns) = matrix.spec.element, matrix.shape
    if not matrix.codes.is_cpu or matrix.scales is None or element.bits not in (4, 8):
        return dequantize(matrix)
    if rows * columns < WORTH_COMPILING:
        return dequantize(matrix)
    from moeq.quantizers import rtn_numba

    table = values_by_byte(element).view(f"u{4 * element.codes_per_pack}").ravel()
    steps = matrix.scales if matrix.global_scale is None else matrix.scales * matrix.global_scale
    values = np.empty((rows, columns), np.float32)
    rtn_numba.decode(matrix.codes.numpy().ravel(), table, values.ravel().view(table.dtype))
    rtn_numba.apply_scales(values, steps.contiguous().numpy(), 0, *matrix.spec.block_shape(rows, columns))
    return torch.from_numpy(values)
