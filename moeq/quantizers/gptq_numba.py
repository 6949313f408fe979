"""The inner loops of scale search and GPTQ, fused for the CPU. Their torch twins are in `search` and `gptq`.

Matrices come transposed, [K inputs, N outputs], so that every innermost loop runs over independent outputs.
"""

import numpy as np

from moeq.jit import cpu_kernel
from moeq.quantizers.magic_round import Rounding

EXPONENT_BITS = 0x7F800000


@cpu_kernel()
def _round(x: np.float32, rounding: Rounding) -> np.float32:
    low, high, growth, least = rounding
    x = np.float32(min(max(x, low), high))
    power = np.int32(x.view(np.int32) & EXPONENT_BITS).view(np.float32)
    shift = max(power * growth, least)
    return (x + shift) - shift


@cpu_kernel()
def block_errors(
    columns: np.ndarray, energy: np.ndarray, steps: np.ndarray, width: int, rounding: Rounding, out: np.ndarray
) -> None:
    """columns [K, N], energy [K]; `steps` and the zeroed `out` are [ceil(K / width), N]."""
    for k in range(len(columns)):
        column, step, total, weight = columns[k], steps[k // width], out[k // width], energy[k]
        for n in range(len(column)):
            scaled = column[n] / step[n]
            error = scaled - _round(scaled, rounding)
            total[n] += weight * error * error


@cpu_kernel()
def round_run(
    targets: np.ndarray, errors: np.ndarray, steps: np.ndarray, feedback: np.ndarray, rounding: Rounding
) -> None:
    """targets, errors and steps [B, N]; feedback [B, B]."""
    for k in range(len(targets) - 1, -1, -1):
        target, error, step = targets[k], errors[k], steps[k]
        for done in range(k + 1, len(targets)):
            share, passed = feedback[done, k], errors[done]
            for n in range(len(target)):
                target[n] += share * passed[n]
        for n in range(len(target)):
            target[n] = _round(target[n] / step[n], rounding)
        for n in range(len(target)):
            error[n] -= target[n] * step[n]
