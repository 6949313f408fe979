"""`numpy.transpose` for items of any width from a nibble up, by the fastest of three routes.

Runs that stay together are copied as one item. Runs shorter than 64 bits are exchanged between words by a compiled
kernel or, in a small array such as scales, gathered through a cached index.
"""

import math
from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np

Sizes = tuple[int, ...]
Move = Callable[[np.ndarray], np.ndarray]

LONG_RUN = 16
"""The length in bytes of a run from which numpy's strided copy beats its gather."""
WORTH_COMPILING = 128 << 10
"""The size in bytes of an array from which the compiled kernel repays the import of numba."""


def transpose(array: np.ndarray, bits: int, sizes: Sizes, order: Sizes) -> np.ndarray:
    """View `array` as items of `bits` in the shape `sizes`, put the axes in `order`, and return flat uint8."""
    return _route(bits, sizes, order)(np.ascontiguousarray(array).reshape(-1).view(np.uint8))


def transpose_plainly(data: np.ndarray, bits: int, sizes: Sizes, order: Sizes) -> np.ndarray:
    """Transpose flat uint8 data in plain numpy. The faster routes are tested against this one."""
    if bits == 4:
        nibbles = transpose_plainly(np.stack([data & 15, data >> 4], axis=-1), 8, sizes, order)
        return nibbles[0::2] | nibbles[1::2] << 4
    return data.view(f"V{bits // 8}").reshape(sizes).transpose(order).ravel().view(np.uint8)


@lru_cache(maxsize=64)
def _route(bits: int, sizes: Sizes, order: Sizes) -> Move:
    """Return the fastest function for one transposition."""
    # Last axes that keep their place become part of the item.
    while order and order[-1] == len(order) - 1:
        bits, sizes, order = bits * sizes[-1], sizes[:-1], order[:-1]
    large = math.prod(sizes) * bits >= 8 * WORTH_COMPILING
    if large and bits < 64:
        from moeq.formats.layouts.transpose_numba import plan_transpose

        if move := plan_transpose(bits, sizes, order):
            return move
    if large or bits == 4 or bits >= 8 * LONG_RUN or not order:
        return partial(transpose_plainly, bits=bits, sizes=sizes, order=order)
    kept = next(place for place, axis in enumerate(order) if axis != place)
    index = np.arange(math.prod(sizes[kept:])).reshape(sizes[kept:])
    index = index.transpose([axis - kept for axis in order[kept:]]).ravel()
    return lambda data: data.reshape(-1, len(index), bits // 8).take(index, axis=1).reshape(-1)
