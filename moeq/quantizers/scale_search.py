"""Scale search: each block takes the scale that least disturbs the outputs, judged by the energy of its inputs."""

import torch
from torch import Tensor

from moeq.formats.casts import round_to, to_blocks
from moeq.formats.elements import E8M0, ElementType
from moeq.formats.schemes import QuantSpec
from moeq.quantizers.magic_round import rounding_of
from moeq.quantizers.rtn import scales_for


def stretches(spec: QuantSpec) -> list[float]:
    """What a block's range is multiplied by for each scale to try, besides nearest rounding's own."""
    if spec.scale == E8M0:
        return [0.5, 2.0]
    if spec.element.is_integer:
        return [1 - step / 40 for step in range(1, 13)]
    # A float's steps widen towards the top, so it can pay to leave the largest codes unused.
    return [2 ** (step / 8) for step in (-2, -1, 1, 2, 3, 4, 5, 6)]


def search_scales(
    weight: Tensor, spec: QuantSpec, global_scale: Tensor | None, energy: Tensor, reach: float = 1.0
) -> Tensor:
    """The block scales of float32 [N, K] whose columns have this `energy` [K]. `reach` 0 gives nearest rounding's."""
    blocks, columns = to_blocks(weight, spec), weight.T.contiguous()
    lowest, highest = blocks.amin((-3, -1)), blocks.amax((-3, -1))
    height, width = spec.block_shape(*weight.shape)
    measure = block_errors_in_numba if weight.is_cpu else block_errors
    nearest = scales_for(lowest, highest, spec, global_scale)

    def cost(scales: Tensor) -> Tensor:
        errors = measure(columns, energy, row_steps(scales, global_scale, height, len(weight)), width, spec.element)
        errors = torch.nn.functional.pad(errors, (0, -len(weight) % height)).unflatten(1, (-1, height)).sum(2)
        return errors.T * (scales / nearest).square()  # in one unit, and far from overflow

    best, least = nearest, cost(nearest)
    for stretch in stretches(spec):
        scales = scales_for(lowest * stretch**reach, highest * stretch**reach, spec, global_scale)
        errors = cost(scales)
        best, least = torch.where(errors < least, scales, best), errors.minimum(least)
    return best.contiguous()


def row_steps(scales: Tensor, global_scale: Tensor | None, height: int, rows: int) -> Tensor:
    """[column blocks, N]: what multiplies each row's codes in each block of columns."""
    steps = scales if global_scale is None else scales * global_scale
    return steps[:, None].expand(-1, height, -1).flatten(0, 1)[:rows].T.contiguous()


def block_errors(columns: Tensor, energy: Tensor, steps: Tensor, width: int, element: ElementType) -> Tensor:
    """The weighted squared rounding error of columns [K, N], in units of `steps` and with their shape."""
    padding = -len(columns) % width
    scaled = torch.nn.functional.pad(columns, (0, 0, 0, padding)).unflatten(0, (-1, width)) / steps[:, None]
    weights = torch.nn.functional.pad(energy, (0, padding)).view(-1, width, 1)
    return ((scaled - round_to(scaled, element)).square_() * weights).sum(1)


def block_errors_in_numba(columns: Tensor, energy: Tensor, steps: Tensor, width: int, element: ElementType) -> Tensor:
    from moeq.quantizers import gptq_numba as kernels

    out = torch.zeros_like(steps)
    kernels.block_errors(columns.numpy(), energy.numpy(), steps.numpy(), width, rounding_of(element), out.numpy())
    return out
