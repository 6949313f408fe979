"""The inner loops of scale search and GPTQ, fused for the CPU. Their torch twins are in `scale_search` and `gptq`.

Matrices come transposed, [K inputs, N outputs], so that every innermost loop runs over independent outputs. The
kernels work on values, not on packed codes, and so take any element type.
"""

import numpy as np

from moeq.jit import cpu_kernel
from moeq.quantizers.magic_round import MagicRounding

EXPONENT_MASK = 0x7F800000


@cpu_kernel()
def _round(x: np.float32, rounding: MagicRounding) -> np.float32:
    """Round a float32 to the nearest value of an element type, saturating."""
    low, high, magic_per_binade, min_magic = rounding
    x = np.float32(min(max(x, low), high))
    binade = np.int32(x.view(np.int32) & EXPONENT_MASK).view(np.float32)
    magic = max(binade * magic_per_binade, min_magic)
    return (x + magic) - magic


@cpu_kernel()
def block_errors(
    columns: np.ndarray,
    hessian_diag: np.ndarray,
    steps: np.ndarray,
    group_size: int,
    rounding: MagicRounding,
    out: np.ndarray,
) -> None:
    """Add the weighted squared rounding errors of columns [K, N] to `out`, which is [groups, N] as `steps` is."""
    for k in range(len(columns)):
        column, step, total, importance = columns[k], steps[k // group_size], out[k // group_size], hessian_diag[k]
        for n in range(len(column)):
            scaled = column[n] / step[n]
            error = scaled - _round(scaled, rounding)
            total[n] += importance * error * error


@cpu_kernel()
def quantize_block(
    targets: np.ndarray, errors: np.ndarray, steps: np.ndarray, L: np.ndarray, rounding: MagicRounding
) -> None:
    """Do `gptq.quantize_block` for one expert: targets, errors and steps are [B, N], and L is [B, B]."""
    for k in range(len(targets) - 1, -1, -1):
        target, error, step = targets[k], errors[k], steps[k]
        for done in range(k + 1, len(targets)):
            share, passed = L[done, k], errors[done]
            for n in range(len(target)):
                target[n] += share * passed[n]
        for n in range(len(target)):
            target[n] = _round(target[n] / step[n], rounding)
        for n in range(len(target)):
            error[n] -= target[n] * step[n]
