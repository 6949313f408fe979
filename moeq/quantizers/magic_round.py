"""How the fused kernels round to any narrow format: by adding and taking away a shift.

The shift's last bit is worth one step of the format, so float32's own rounding does the work.
"""

from typing import NamedTuple

import numpy as np

from moeq.formats.elements import ElementType


class Rounding(NamedTuple):
    low: np.float32
    high: np.float32
    growth: np.float32
    """The shift for each unit of a value's power of two."""
    least: np.float32
    """The smallest shift: that of subnormals, or of all integers."""


def rounding_of(element: ElementType) -> Rounding:
    shift = 1.5 * 2.0 ** (23 - (element.mantissa_bits or 0))
    values = element.min, element.max, 0 if element.is_integer else shift, shift * 2.0**element.min_exponent
    return Rounding(*map(np.float32, values))
