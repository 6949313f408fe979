"""`gptq.round_run` in one launch. A GPU would spend nearly all its time waiting for the twin's hundreds of them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeq.formats.elements import ElementType
from moeq.quantizers.magic_round import rounding_of

OUTPUTS = 64


@triton.jit
def _round_run(
    targets, errors, steps, feedback, outputs, expert_stride, feedback_expert_stride, feedback_stride,
    low, high, growth, least, COLUMNS: tl.constexpr, RUN: tl.constexpr, OUTPUTS: tl.constexpr,
):  # fmt: skip
    expert = tl.program_id(1).to(tl.int64)
    k, n = tl.arange(0, RUN)[:, None], tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
    first = expert * expert_stride + n
    live, inside = n < outputs, (k < COLUMNS) & (n < outputs)
    tile = tl.load(targets + first + k * outputs, inside, 0.0)
    for done in range(COLUMNS):
        column = COLUMNS - 1 - done
        step = tl.load(steps + first + column * outputs, live, 1.0)
        target = tl.sum(tl.where(k == column, tile, 0.0), 0, keep_dims=True)
        value = tl.minimum(tl.maximum(tl.div_rn(target, step), low), high)
        power = (value.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        shift = tl.maximum(power * growth, least)
        value = (value + shift) - shift
        error = tl.load(errors + first + column * outputs, live, 0.0) - value * step
        shares = feedback + expert * feedback_expert_stride + column * feedback_stride + k
        tile = tl.where(k == column, value, tile + tl.load(shares, k < column, 0.0) * error)
    tl.debug_barrier()  # other threads may still be reading the weights that are overwritten below
    places = first + k * outputs
    tl.store(errors + places, tl.load(errors + places, inside) - tile * tl.load(steps + places, inside), inside)
    tl.store(targets + places, tile, inside)


def round_run(targets: Tensor, errors: Tensor, steps: Tensor, feedback: Tensor, element: ElementType) -> None:
    """The first three are like slices of contiguous [E, K, N] tensors."""
    experts, columns, outputs = targets.shape
    strides = targets.stride(0), *feedback.stride()[:2]
    with torch.cuda.device_of(targets):  # Triton launches on the current GPU, whichever holds the tensors
        _round_run[triton.cdiv(outputs, OUTPUTS), experts](
            targets, errors, steps, feedback, outputs, *strides, *map(float, rounding_of(element)),
            columns, triton.next_power_of_2(columns), OUTPUTS, num_warps=2,
        )  # fmt: skip
