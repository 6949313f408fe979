"""Scale search: each block takes the scale with the least rounding error, weighted by the Hessian's diagonal."""

import torch
from torch import Tensor

from moeq.formats.casts import round_to, to_blocks
from moeq.formats.elements import E8M0, ElementType
from moeq.formats.schemes import QuantSpec
from moeq.quantizers.magic_round import magic_rounding
from moeq.quantizers.rtn import scales_for


def clip_ratios(spec: QuantSpec) -> list[float]:
    """Return the factors on a block's range that the search tries, besides RTN's own factor of 1."""
    if spec.scale == E8M0:
        return [0.5, 2.0]
    if spec.element.is_integer:
        return [1 - step / 40 for step in range(1, 13)]
    # A float's steps widen towards the top, so it can pay to leave the largest codes unused.
    return [2 ** (step / 8) for step in (-2, -1, 1, 2, 3, 4, 5, 6)]


def search_scales(
    weight: Tensor, spec: QuantSpec, global_scale: Tensor | None, hessian_diag: Tensor, strength: float = 1.0
) -> Tensor:
    """Return the best block scales of float32 [N, K], whose columns' errors are weighted by `hessian_diag` [K].

    Each clip ratio is raised to the power `strength`, so a strength of 0 gives RTN's scales.
    """
    blocks, columns = to_blocks(weight, spec), weight.T.contiguous()
    lowest, highest = blocks.amin((-3, -1)), blocks.amax((-3, -1))
    block_rows, group_size = spec.block_shape(*weight.shape)
    measure = block_errors_in_numba if weight.is_cpu else block_errors
    rtn_scales = scales_for(lowest, highest, spec, global_scale)

    def cost(scales: Tensor) -> Tensor:
        steps = row_steps(scales, global_scale, block_rows, len(weight))
        by_row = measure(columns, hessian_diag, steps, group_size, spec.element)
        by_block = torch.nn.functional.pad(by_row, (0, -len(weight) % block_rows)).unflatten(1, (-1, block_rows)).sum(2)
        return by_block.T * (scales / rtn_scales).square()  # in one unit, and far from overflow

    best_scales, best_cost = rtn_scales, cost(rtn_scales)
    for ratio in clip_ratios(spec):
        scales = scales_for(lowest * ratio**strength, highest * ratio**strength, spec, global_scale)
        new_cost = cost(scales)
        best_scales = torch.where(new_cost < best_cost, scales, best_scales)
        best_cost = new_cost.minimum(best_cost)
    return best_scales.contiguous()


def row_steps(scales: Tensor, global_scale: Tensor | None, block_rows: int, rows: int) -> Tensor:
    """Return the step (scale times global scale) of each row in each group of columns, as [groups, N]."""
    steps = scales if global_scale is None else scales * global_scale
    return steps[:, None].expand(-1, block_rows, -1).flatten(0, 1)[:rows].T.contiguous()


def block_errors(columns: Tensor, hessian_diag: Tensor, steps: Tensor, group_size: int, element: ElementType) -> Tensor:
    """Return the weighted squared rounding error [groups, N] of columns [K, N], in units of `steps` [groups, N]."""
    padding = -len(columns) % group_size
    scaled = torch.nn.functional.pad(columns, (0, 0, 0, padding)).unflatten(0, (-1, group_size)) / steps[:, None]
    importance = torch.nn.functional.pad(hessian_diag, (0, padding)).view(-1, group_size, 1)
    return ((scaled - round_to(scaled, element)).square_() * importance).sum(1)


def block_errors_in_numba(
    columns: Tensor, hessian_diag: Tensor, steps: Tensor, group_size: int, element: ElementType
) -> Tensor:
    """Return what `block_errors` does, from a fused CPU kernel."""
    from moeq.quantizers import calibrated_numba

    out = torch.zeros_like(steps)
    calibrated_numba.block_errors(
        columns.numpy(), hessian_diag.numpy(), steps.numpy(), group_size, magic_rounding(element), out.numpy()
    )
    return out
