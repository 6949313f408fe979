"""GPTQ (Frantar, Ashkboos, Hoefler and Alistarh, 2022): columns not yet rounded make up for the errors of the others.

With the Hessian H = L Lᵀ, a row's error e costs |e L|², and term j of that involves only columns j and later. So
columns are rounded from the last to the first, each aiming at what zeroes its term. That needs one Cholesky
factorisation and no inverse.
"""

from collections.abc import Callable, Sequence
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor

from moeq.formats.casts import round_to
from moeq.formats.elements import ElementType
from moeq.quantizers.hessian import Inputs
from moeq.quantizers.magic_round import rounding_of

RUN = 32
"""This many columns pass errors on one by one. Between runs, matmuls do it."""


class Problem(NamedTuple):
    columns: Tensor
    """float32 [K, N], the transposed weight."""
    steps: Tensor
    """[column blocks, N], the fixed scales."""
    inputs: Inputs


def solve(problems: Sequence[Problem], width: int, element: ElementType) -> list[Tensor]:
    """For each problem, all of one shape, the values of `element` [K, N] that its steps multiply."""
    errors = problems[0].columns.new_empty(len(problems), *problems[0].columns.shape)
    size = errors.shape[1]
    steps, feedback = torch.empty_like(errors), errors.new_empty(len(problems), size, size)
    # The columns with the most energy go last, and so are rounded first, while many others can still make up for them.
    orders = [problem.inputs.energy.argsort(stable=True) for problem in problems]
    for at, (problem, order) in enumerate(zip(problems, orders, strict=True)):
        torch.index_select(problem.columns, 0, order, out=errors[at])
        torch.index_select(problem.steps, 0, order // width, out=steps[at])
        hessian = problem.inputs.hessian().index_select(0, order).index_select(1, order)
        lower = torch.linalg.cholesky(hessian.T, upper=True).T  # LAPACK's order is by columns, so this copies least
        torch.div(lower, lower.diagonal().contiguous(), out=feedback[at])
    targets = errors.clone()
    _sweep(targets, errors, steps, feedback, element)
    return [torch.index_select(targets[at], 0, order.argsort(), out=errors[at]) for at, order in enumerate(orders)]


def _sweep(targets: Tensor, errors: Tensor, steps: Tensor, feedback: Tensor, element: ElementType) -> None:
    """`round_run` for any number of columns: the later half, then its errors in one matmul, then the earlier half."""
    if targets.shape[1] <= RUN:
        _fastest_run(targets.device)(targets, errors, steps, feedback, element)
        return
    middle = -(-targets.shape[1] // (2 * RUN)) * RUN
    early, late = slice(middle), slice(middle, None)
    _sweep(targets[:, late], errors[:, late], steps[:, late], feedback[:, late, late], element)
    targets[:, early].baddbmm_(feedback[:, late, early].mT, errors[:, late])
    _sweep(targets[:, early], errors[:, early], steps[:, early], feedback[:, early, early], element)


def round_run(targets: Tensor, errors: Tensor, steps: Tensor, feedback: Tensor, element: ElementType) -> None:
    """In place, `targets` [E, B, N] become values of `element`, and `errors` go from the weights to their errors.

    feedback[e, i, j] is the share of column i's error that column j takes on.
    """
    for column in reversed(range(targets.shape[1])):
        target, error, step = targets[:, column], errors[:, column], steps[:, column]
        target.copy_(round_to(target / step, element))
        error.addcmul_(target, step, value=-1)
        targets[:, :column].addcmul_(feedback[:, column, :column, None], error[:, None])


def round_run_in_numba(targets: Tensor, errors: Tensor, steps: Tensor, feedback: Tensor, element: ElementType) -> None:
    from moeq.quantizers import gptq_numba as kernels

    for arrays in zip(targets.numpy(), errors.numpy(), steps.numpy(), feedback.contiguous().numpy(), strict=True):
        kernels.round_run(*arrays, rounding_of(element))


@cache
def _fastest_run(device: torch.device) -> Callable[[Tensor, Tensor, Tensor, Tensor, ElementType], None]:
    if device.type == "cpu":
        return round_run_in_numba
    if not find_spec("triton"):
        return round_run
    from moeq.quantizers import gptq_triton

    return gptq_triton.round_run
