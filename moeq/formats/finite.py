"""Finding NaN and infinity in raw bits, at the speed of memory."""

import math

import numpy as np

from moeq.formats.elements import E2M1, ElementType
from moeq.formats.layouts.values import widen
from moeq.formats.tensor import QuantizedTensor


def absmax(data: np.ndarray, element: ElementType) -> float:
    """Of the floats whose bytes are `data`. It is NaN or infinite if any of them is."""
    size, sign = element.bits // 8, 1 << element.bits - 1
    # Read as signed integers the largest bits are the highest value; read as unsigned, the lowest.
    above, below = int(data.view(f"i{size}").max(initial=0)), int(data.view(f"u{size}").max(initial=sign))
    return float(widen(np.array([max(above, below - sign)], f"u{size}"), element)[0])


def is_finite(matrix: QuantizedTensor[np.ndarray]) -> bool:
    element = matrix.spec.element
    if not (element.is_integer or element == E2M1 or math.isfinite(absmax(matrix.codes, element))):
        return False
    return all(np.isfinite(part).all() for name, part in matrix.parts.items() if name != "codes")
