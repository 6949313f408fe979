"""RTN of numpy arrays on a GPU, by the plain torch of `rtn`, which takes every element type."""

import threading
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from moeq.errors import NotFinite
from moeq.formats.fields import Matrix
from moeq.formats.finite import is_finite
from moeq.formats.schemes import Scheme
from moeq.quantizers import rtn

_thread = threading.local()


def pinned_bytes(count: int) -> np.ndarray:
    """Allocate pinned host memory, which a GPU reads directly. torch keeps it for reuse, since pinning is slow."""
    return torch.empty(count, dtype=torch.uint8, pin_memory=True).numpy()


def quantize_mlp(matrices: Mapping[str, Matrix], scheme: Scheme, device: str) -> dict[str, Matrix]:
    """Quantize the matrices of one MLP as `rtn.quantize_mlp` does, and raise `NotFinite` for NaN or infinity.

    Each thread has a CUDA stream of its own, so that one's copies overlap another's arithmetic, reads and writes.
    """
    for name, matrix in matrices.items():
        if not is_finite(matrix):
            raise NotFinite(name)
    if not hasattr(_thread, "stream"):
        _thread.stream = torch.cuda.Stream(device)

    def upload(part: np.ndarray) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(part)).to(device, non_blocking=True)

    def download(part: Tensor) -> np.ndarray:
        return torch.empty(part.shape, dtype=part.dtype, pin_memory=True).copy_(part, non_blocking=True).numpy()

    with torch.cuda.stream(_thread.stream):
        rounded = rtn.quantize_mlp({name: matrix.map(upload) for name, matrix in matrices.items()}, scheme)
        results = {name: matrix.map(download) for name, matrix in rounded.items()}
    _thread.stream.synchronize()
    return results
