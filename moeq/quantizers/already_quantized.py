"""The test for matrices that already have the wanted scheme, and so are never rounded a second time."""

from collections.abc import Mapping

from moeq.errors import MoeqError
from moeq.formats.fields import Matrix
from moeq.formats.layouts.values import Narrow
from moeq.formats.schemes import Scheme


def already_quantized(matrices: Mapping[str, Matrix], old: Scheme, new: Scheme) -> bool:
    """Return whether the matrices of one MLP, stored under `old`, can be written under `new` as they are.

    Equal specs are not enough. Other writers use wider scales than engines keep, and give gate and up a whole-matrix
    scale each where kernels take one for both.
    """
    if (old.weights, old.down_rotation) != (new.weights, new.down_rotation):
        return False
    if not all(matrix.spec == new.weights and _scales_fit_their_type(matrix) for matrix in matrices.values()):
        return False
    shared_scales = {_whole_matrix_scale(matrix) for name, matrix in matrices.items() if name != "down"}
    return len(shared_scales) <= 1


def _scales_fit_their_type(matrix: Matrix) -> bool:
    if matrix.scales is None or matrix.spec.scale is None:
        return True
    try:
        Narrow(matrix.spec.scale).apply(matrix.scales)
    except MoeqError:
        return False
    return True


def _whole_matrix_scale(matrix: Matrix) -> float | None:
    scale = matrix.scales if matrix.spec.per_tensor else matrix.global_scale
    return None if scale is None else scale.item()
