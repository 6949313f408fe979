"""GPTQ's inner loop as one Triton kernel, for any element type.

With the torch twin, `gptq.quantize_block`, a GPU would spend nearly all its time waiting for hundreds of launches.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeq.formats.elements import ElementType
from moeq.quantizers.magic_round import magic_rounding

BLOCK_N = 64
"""The number of a matrix's outputs that one program rounds."""


@triton.jit
def _quantize_block_kernel(
    targets, errors, steps, L, N, expert_stride, L_expert_stride, L_row_stride,
    low, high, magic_per_binade, min_magic, COLUMNS: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Round COLUMNS columns of BLOCK_N outputs of one expert, held in registers, from the last column to the first."""
    expert = tl.program_id(1).to(tl.int64)
    k, n = tl.arange(0, BLOCK_K)[:, None], tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    base = expert * expert_stride + n
    n_mask, tile_mask = n < N, (k < COLUMNS) & (n < N)
    tile = tl.load(targets + base + k * N, tile_mask, 0.0)
    for done in range(COLUMNS):
        column = COLUMNS - 1 - done
        step = tl.load(steps + base + column * N, n_mask, 1.0)
        target = tl.sum(tl.where(k == column, tile, 0.0), 0, keep_dims=True)
        value = tl.minimum(tl.maximum(tl.div_rn(target, step), low), high)
        binade = (value.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        magic = tl.maximum(binade * magic_per_binade, min_magic)
        value = (value + magic) - magic
        error = tl.load(errors + base + column * N, n_mask, 0.0) - value * step
        shares = L + expert * L_expert_stride + column * L_row_stride + k
        tile = tl.where(k == column, value, tile + tl.load(shares, k < column, 0.0) * error)
    tl.debug_barrier()  # other threads may still be reading the weights that are overwritten below
    offs = base + k * N
    tl.store(errors + offs, tl.load(errors + offs, tile_mask) - tile * tl.load(steps + offs, tile_mask), tile_mask)
    tl.store(targets + offs, tile, tile_mask)


def quantize_block(targets: Tensor, errors: Tensor, steps: Tensor, L: Tensor, element: ElementType) -> None:
    """Do what `gptq.quantize_block` does, in one launch.

    `targets`, `errors` and `steps` are the same slice of the columns of three contiguous [E, K, N] tensors.
    """
    experts, columns, outputs = targets.shape
    rounding = magic_rounding(element)
    with torch.cuda.device_of(targets):  # Triton launches on the current GPU, whichever holds the tensors
        _quantize_block_kernel[triton.cdiv(outputs, BLOCK_N), experts](
            targets,
            errors,
            steps,
            L,
            N=outputs,
            expert_stride=targets.stride(0),
            L_expert_stride=L.stride(0),
            L_row_stride=L.stride(1),
            low=float(rounding.low),
            high=float(rounding.high),
            magic_per_binade=float(rounding.magic_per_binade),
            min_magic=float(rounding.min_magic),
            COLUMNS=columns,
            BLOCK_K=triton.next_power_of_2(columns),
            BLOCK_N=BLOCK_N,
            num_warps=2,
        )
