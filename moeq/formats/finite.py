"""Finding NaN and infinity in raw bits, at the speed of memory."""

import math

import numpy as np

from moeq.formats.elements import E2M1, Number
from moeq.formats.layouts.values import widen
from moeq.formats.tensor import QuantizedTensor


def largest_magnitude(data: np.ndarray, number: Number) -> float:
    """Of the floats whose bytes are `data`. It is NaN or infinite if any of them is."""
    size, sign = number.bits // 8, 1 << number.bits - 1
    # Read as signed integers the largest bits are the highest value; read as unsigned, the lowest.
    above, below = int(data.view(f"i{size}").max(initial=0)), int(data.view(f"u{size}").max(initial=sign))
    return float(widen(np.array([max(above, below - sign)], f"u{size}"), number)[0])


def is_finite(matrix: QuantizedTensor[np.ndarray]) -> bool:
    element = matrix.grid.element
    if not (element.is_integer or element == E2M1 or math.isfinite(largest_magnitude(matrix.codes, element))):
        return False
    return all(np.isfinite(part).all() for name, part in matrix.parts.items() if name != "codes")
