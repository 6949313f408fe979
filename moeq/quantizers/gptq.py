"""GPTQ (Frantar, Ashkboos, Hoefler and Alistarh, 2022), with act-order and static groups.

Columns that are not yet rounded make up for the errors of the others. With the Hessian H = L Lᵀ, a row's error e costs
|e L|², and term j of that involves only columns j and later. So columns are rounded from the last to the first, each
aiming at what zeroes its term. That needs one Cholesky factorisation and no inverse.
"""

from collections.abc import Callable, Sequence
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor

from moeq.formats.casts import round_to
from moeq.formats.elements import ElementType
from moeq.quantizers.hessian import HessianStats
from moeq.quantizers.magic_round import magic_rounding

BLOCK_SIZE = 32
"""The number of columns that pass their errors on one by one. Between such blocks, matmuls pass them on."""


class GptqInput(NamedTuple):
    """One matrix for GPTQ to round, under scales that are already fixed."""

    columns: Tensor
    """The transposed weight, float32 [K, N]."""
    steps: Tensor
    """What multiplies each row's codes in each group of columns, [groups, N]."""
    stats: HessianStats


def solve(batch: Sequence[GptqInput], group_size: int, element: ElementType) -> list[Tensor]:
    """Run GPTQ on a batch of matrices of one shape, and return their rounded values [K, N], in units of steps."""
    errors = batch[0].columns.new_empty(len(batch), *batch[0].columns.shape)
    column_count = errors.shape[1]
    steps, L = torch.empty_like(errors), errors.new_empty(len(batch), column_count, column_count)
    # Act-order: the columns with the largest Hessian diagonal go last, and so are rounded first, while many others
    # can still make up for them.
    orders = [matrix.stats.hessian_diag.argsort(stable=True) for matrix in batch]
    for index, (matrix, order) in enumerate(zip(batch, orders, strict=True)):
        torch.index_select(matrix.columns, 0, order, out=errors[index])
        torch.index_select(matrix.steps, 0, order // group_size, out=steps[index])
        hessian = matrix.stats.hessian().index_select(0, order).index_select(1, order)
        lower = torch.linalg.cholesky(hessian.T, upper=True).T  # LAPACK's order is by columns, so this copies least
        torch.div(lower, lower.diagonal().contiguous(), out=L[index])
    targets = errors.clone()
    _quantize_columns(targets, errors, steps, L, element)
    for index, order in enumerate(orders):  # the errors are spent, so their memory takes the results
        torch.index_select(targets[index], 0, order.argsort(), out=errors[index])
    return list(errors)


def _quantize_columns(targets: Tensor, errors: Tensor, steps: Tensor, L: Tensor, element: ElementType) -> None:
    """Apply `quantize_block` to any number of columns: the later half, a matmul of its errors, the earlier half."""
    if targets.shape[1] <= BLOCK_SIZE:
        _block_kernel(targets.device)(targets, errors, steps, L, element)
        return
    middle = -(-targets.shape[1] // (2 * BLOCK_SIZE)) * BLOCK_SIZE
    early, late = slice(middle), slice(middle, None)
    _quantize_columns(targets[:, late], errors[:, late], steps[:, late], L[:, late, late], element)
    targets[:, early].baddbmm_(L[:, late, early].mT, errors[:, late])
    _quantize_columns(targets[:, early], errors[:, early], steps[:, early], L[:, early, early], element)


def quantize_block(targets: Tensor, errors: Tensor, steps: Tensor, L: Tensor, element: ElementType) -> None:
    """Round a block of B columns one by one, in place, passing each column's error on to the earlier ones.

    `targets` [E, B, N] become values of `element`, and `errors` go from the weights to their errors. L [E, B, B] is
    the Hessian's Cholesky factor with a unit diagonal: L[e, i, j] is the share of column i's error that j takes on.
    """
    for column in reversed(range(targets.shape[1])):
        target, error, step = targets[:, column], errors[:, column], steps[:, column]
        target.copy_(round_to(target / step, element))
        error.addcmul_(target, step, value=-1)
        targets[:, :column].addcmul_(L[:, column, :column, None], error[:, None])


def quantize_block_in_numba(targets: Tensor, errors: Tensor, steps: Tensor, L: Tensor, element: ElementType) -> None:
    """Do what `quantize_block` does, in a fused CPU kernel."""
    from moeq.quantizers import calibrated_numba

    L, rounding = L.contiguous(), magic_rounding(element)
    for expert in range(len(targets)):
        calibrated_numba.quantize_block(
            targets[expert].numpy(), errors[expert].numpy(), steps[expert].numpy(), L[expert].numpy(), rounding
        )


@cache
def _block_kernel(device: torch.device) -> Callable[[Tensor, Tensor, Tensor, Tensor, ElementType], None]:
    """Return the fastest form of `quantize_block` that runs on a device."""
    if device.type == "cpu":
        return quantize_block_in_numba
    if not find_spec("triton"):
        return quantize_block
    from moeq.quantizers import gptq_triton

    return gptq_triton.quantize_block
