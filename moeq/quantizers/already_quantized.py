"""Matrices that already lie on the wanted grid are never rounded a second time."""

from collections.abc import Mapping

import numpy as np

from moeq.errors import MoeqError
from moeq.formats.layouts.values import Narrow
from moeq.formats.schemes import Scheme
from moeq.formats.tensor import QuantizedTensor


def already_quantized(matrices: Mapping[str, QuantizedTensor[np.ndarray]], old: Scheme, new: Scheme) -> bool:
    """Other writers use wider scales than engines keep, and give gate and up one each where kernels take one."""
    if (old.weights, old.down_rotation) != (new.weights, new.down_rotation):
        return False
    for matrix in matrices.values():
        if matrix.scales is not None and matrix.spec.scale is not None:
            try:
                Narrow(matrix.spec.scale).apply(matrix.scales)
            except MoeqError:
                return False
    inputs = [matrix for name, matrix in matrices.items() if name != "down"]
    whole = [matrix.scales if matrix.spec.per_tensor else matrix.global_scale for matrix in inputs]
    return len({None if scale is None else scale.item() for scale in whole}) <= 1
