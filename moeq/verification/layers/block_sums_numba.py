"""The compiled kernel of `block_sums`. Importing this module imports numba."""

from collections.abc import Callable
from functools import cache

import numpy as np

from moeq.jit import cpu_kernel

MAGNITUDE = 0x7FFFFFFF


@cache
def sums_of_runs(length: int) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """Return the kernel for rows of `length` values. With that a constant, each row is a few vector instructions."""

    @cpu_kernel(any_order=True)
    def kernel(found: np.ndarray, source: np.ndarray) -> np.ndarray:
        """Return the error's energy, the source's energy and its absmax [3, R], for rows of float32 [R, length]."""
        sums = np.empty((3, len(source)), np.float32)
        for row in range(len(source)):
            error_energy, source_energy, top_bits = np.float32(0), np.float32(0), np.uint32(0)
            for column in range(length):
                value = np.float32(source[row, column])
                error = found[row, column] - value
                error_energy += error * error
                source_energy += value * value
                top_bits = max(top_bits, np.uint32(value.view(np.uint32) & MAGNITUDE))  # NaN has the highest bits
            sums[0, row], sums[1, row], sums[2, row] = error_energy, source_energy, np.uint32(top_bits).view(np.float32)
        return sums

    return kernel
