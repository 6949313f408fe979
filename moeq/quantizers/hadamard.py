"""The block Hadamard rotation, which spreads an outlier over a run of channels."""

import torch
from torch import Tensor


def rotate(x: Tensor, size: int) -> Tensor:
    """Multiply each run of `size` columns of float32 [..., K] by the orthonormal Hadamard matrix.

    The rotation is its own inverse, and size 0 means none. Butterflies, unlike a matmul, add in
    one fixed order, so every device gives the same bits.
    """
    if not size:
        return x
    half = 1
    while half < size:
        first, second = x.unflatten(-1, (-1, 2, half)).unbind(-2)
        x = torch.stack([first + second, first - second], dim=-2).flatten(-3)
        half *= 2
    return x * size**-0.5
