"""A call of the grouped matmul, on torch's own threads.

Between two kernels the caches are cold, and a small torch or numpy operation takes tens of microseconds. That is why a
call's bookkeeping is in plain Python, and why as little of it as can be is done for each call.
"""

import ctypes
from array import array
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moeq.runtime.backends.cpu.kernel import CHANNELS_PER_TASK, NAME, Arguments, Matmul, build_kernel
from moeq.runtime.backends.cpu.processor import compile_module

# This is in torch's stable ABI. A pool of our own would compete with torch's threads, which spin between operations.
_parallel_for = ctypes.CDLL(torch._C.__file__).torch_parallel_for
_parallel_for.argtypes = [ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p]


class Rows(NamedTuple):
    """Where the kernel reads and writes each of R rows, which are sorted by expert. The types are `kernel.ARRAYS`'."""

    tiles: "array[int]"
    x_rows: "array[int]"
    out_rows: "array[int]"
    row_weights: "array[float]"


def cut_into_tiles(sorted_ids: Sequence[int], height: int) -> "array[int]":
    """Return the expert, the first row and the last row of each run of up to `height` rows of one expert, in a line."""
    tiles, stop = array("q"), 0
    for expert, run in groupby(sorted_ids):
        start, stop = stop, stop + len(list(run))
        for first in range(start, stop, height):
            tiles.extend((expert, first, min(first + height, stop) - 1))
    return tiles


class Kernel:
    """A grouped matmul, compiled into memory."""

    def __init__(self, matmul: Matmul) -> None:
        self._engine = compile_module(build_kernel(matmul), matmul.processor)  # the code lives as long as this does
        self._address = self._engine.get_function_address(NAME)
        self._channels, self._tasks = matmul.N, -(-matmul.N // CHANNELS_PER_TASK)
        self.steps = matmul.K // matmul.step, matmul.lanes, matmul.codes_per_word
        """The number of steps in a row of x, of words in a step, and of codes in a word."""

    def reordered(self, x: Tensor) -> np.ndarray:
        """Return float32 x [any, K] in the order in which the kernel reads it, which follows from `steps` alone."""
        return x.numpy().reshape(-1, *self.steps).swapaxes(2, 3).copy()

    def __call__(self, parts: Mapping[str, Tensor], x: np.ndarray, rows: Rows, num_outputs: int) -> Tensor:
        """Return the float32 sums [num_outputs, N] of each row's weighted product with its expert's matrix.

        `parts` are the contiguous parts of the stacked matrix, by name, and x is `reordered`.
        """
        out = torch.from_numpy(np.zeros((num_outputs, self._channels), np.float32))
        arguments = Arguments(x=x.ctypes.data, out=out.data_ptr(), num_tiles=len(rows.tiles) // 3)
        for name, part in parts.items():
            setattr(arguments, name, part.data_ptr())
        for name, values in rows._asdict().items():
            setattr(arguments, name, values.buffer_info()[0])
        _parallel_for(0, self._tasks, 1, self._address, ctypes.byref(arguments))
        return out


compiled = cache(Kernel)
"""The function that returns a matmul's kernel, which it compiles only once."""
