"""GPTQ (Frantar, Ashkboos, Hoefler and Alistarh, 2022): columns not yet rounded make up for the errors of the others.

With the Hessian H = L Lᵀ, a row's error e costs |e L|², and term j of that involves only columns j and later. So
columns are rounded from the last to the first, each aiming at what zeroes its term. That needs one Cholesky
factorisation and no inverse.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from moeq.formats.codecs import round_to
from moeq.formats.numbers import Number
from moeq.quantizers.statistics import Inputs

RUN = 32
"""This many columns pass errors on one by one. Between runs, matmuls do it."""


class Problem(NamedTuple):
    columns: Tensor
    """float32 [K, N], the transposed weight."""
    steps: Tensor
    """[column blocks, N], the fixed scales."""
    inputs: Inputs


def solve(problems: Sequence[Problem], width: int, element: Number) -> list[Tensor]:
    """For each problem, all of one shape, the values of `element` [K, N] that its steps multiply.

    Only elementwise work is batched, so a result does not depend on the other problems.
    """
    errors = problems[0].columns.new_empty(len(problems), *problems[0].columns.shape)
    size = errors.shape[1]
    steps, feedback = torch.empty_like(errors), errors.new_empty(len(problems), size, size)
    # The columns with the most energy go last, and so are rounded first, while many others can still make up for them.
    orders = [problem.inputs.energy().argsort(stable=True) for problem in problems]
    for at, (problem, order) in enumerate(zip(problems, orders, strict=True)):
        torch.index_select(problem.columns, 0, order, out=errors[at])
        torch.index_select(problem.steps, 0, order // width, out=steps[at])
        lower = torch.linalg.cholesky(problem.inputs.hessian(order))
        torch.div(lower, lower.diagonal(), out=feedback[at])
    targets, round_columns = errors.clone(), _fused_run if errors.is_cpu else round_run

    def sweep(start: int, stop: int) -> None:
        if stop - start <= RUN:
            run = slice(start, stop)
            round_columns(targets[:, run], errors[:, run], steps[:, run], feedback[:, run, run], element)
            return
        middle = start + -(-(stop - start) // (2 * RUN)) * RUN
        sweep(middle, stop)
        for target, error, shares in zip(targets, errors, feedback, strict=True):
            target[start:middle].addmm_(shares[middle:stop, start:middle].T, error[middle:stop])
        sweep(start, middle)

    sweep(0, size)
    return [torch.index_select(targets[at], 0, order.argsort(), out=errors[at]) for at, order in enumerate(orders)]


def round_run(targets: Tensor, errors: Tensor, steps: Tensor, feedback: Tensor, element: Number) -> None:
    """In place, `targets` [E, B, N] become values of `element`, and `errors` go from the weights to their errors.

    feedback[e, i, j] is the share of column i's error that column j takes on.
    """
    for column in reversed(range(targets.shape[1])):
        target, error, step = targets[:, column], errors[:, column], steps[:, column]
        target.copy_(round_to(target / step, element))
        error.addcmul_(target, step, value=-1)
        targets[:, :column].addcmul_(feedback[:, column, :column, None], error[:, None])


def _fused_run(targets: Tensor, errors: Tensor, steps: Tensor, feedback: Tensor, element: Number) -> None:
    from moeq.quantizers import column_kernels as kernels

    for arrays in zip(targets.numpy(), errors.numpy(), steps.numpy(), feedback.contiguous().numpy(), strict=True):
        kernels.round_run(*arrays, kernels.rounding_of(element))
