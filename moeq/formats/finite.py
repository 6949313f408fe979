"""Checks for NaN and infinity that read raw bits, at the speed of memory."""

import math

import numpy as np

from moeq.formats.elements import ElementType
from moeq.formats.layouts.values import to_float32
from moeq.formats.tensor import QuantizedTensor


def absmax_of_bits(data: np.ndarray, element: ElementType) -> float:
    """Return the largest magnitude among the floats whose bytes are `data`: NaN or infinite if any of them is."""
    size, sign = element.packed_bytes(1), 1 << (element.bits - 1)
    # Read as signed integers the largest bits are the highest value; read as unsigned, the lowest.
    above, below = int(data.view(f"i{size}").max(initial=0)), int(data.view(f"u{size}").max(initial=sign))
    return float(to_float32(np.array([max(above, below - sign)], f"u{size}"), element)[0])


def is_finite(matrix: QuantizedTensor[np.ndarray]) -> bool:
    """Return whether a matrix is free of NaN and infinity, in its codes and in all its other parts."""
    element = matrix.spec.element
    if not element.is_always_finite and not math.isfinite(absmax_of_bits(matrix.codes, element)):
        return False
    return all(np.isfinite(part).all() for name, part in matrix.parts.items() if name != "codes")
