"""A call of the grouped matmul, on torch's own threads."""

import ctypes
from collections.abc import Mapping
from functools import cache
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
    """Where the kernel reads and writes each of R rows, which are sorted by expert."""

    tiles: np.ndarray
    x_rows: np.ndarray
    out_rows: np.ndarray
    row_weights: np.ndarray


def cut_into_tiles(sorted_ids: np.ndarray, height: int) -> np.ndarray:
    """Return the expert, the first row and the last row [tiles, 3] of each run of up to `height` rows of one expert."""
    rows = np.arange(len(sorted_ids))
    first = np.flatnonzero((rows - sorted_ids.searchsorted(sorted_ids)) % height == 0)
    experts = sorted_ids[first]
    stop = np.minimum(first + height, sorted_ids.searchsorted(experts, side="right"))
    return np.stack([experts, first, stop - 1], axis=1, dtype=np.int64)


def grouped_matmul(matmul: Matmul, parts: Mapping[str, Tensor], x: Tensor, rows: Rows, num_outputs: int) -> Tensor:
    """Return the float32 sums [num_outputs, N] of each row's weighted product with its expert's matrix.

    `parts` are the contiguous parts of the stacked matrix, by name, and x is float32 [any, K].
    """
    x = x.unflatten(1, (matmul.K // matmul.step, matmul.lanes, matmul.codes_per_word)).mT.contiguous()
    out = x.new_zeros(num_outputs, matmul.N)
    arguments = Arguments(
        x=x.data_ptr(),
        out=out.data_ptr(),
        num_tiles=len(rows.tiles),
        **{name: part.data_ptr() for name, part in parts.items()},
        **{name: array.ctypes.data for name, array in rows._asdict().items()},
    )
    _parallel_for(0, -(-matmul.N // CHANNELS_PER_TASK), 1, compiled(matmul)[0], ctypes.byref(arguments))
    return out


@cache
def compiled(matmul: Matmul) -> tuple[int, object]:
    """Return the address of a kernel, and the object that keeps it in memory."""
    engine = compile_module(build_kernel(matmul), matmul.processor)
    return engine.get_function_address(NAME), engine
