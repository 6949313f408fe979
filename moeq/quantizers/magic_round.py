"""The constants with which fused kernels round to any narrow type, by adding and subtracting a magic number.

The magic number's last bit is worth one step of the type, so float32's own rounding, ties to even, does the work.
"""

from typing import NamedTuple

import numpy as np

from moeq.formats.elements import ElementType


class MagicRounding(NamedTuple):
    """An element type as a kernel sees it: clamp to `low` and `high`, then add and subtract the magic number."""

    low: np.float32
    high: np.float32
    magic_per_binade: np.float32
    """The factor that turns a value's power of two into its magic number. Integers, evenly spaced, have 0."""
    min_magic: np.float32
    """The smallest magic number, which is that of a float type's subnormals, or of all integers."""


def magic_rounding(element: ElementType) -> MagicRounding:
    """Return the constants that round a float32 to `element`."""
    magic = 1.5 * 2.0 ** (23 - (element.mantissa_bits or 0))
    return MagicRounding(
        low=np.float32(element.min),
        high=np.float32(element.max),
        magic_per_binade=np.float32(0 if element.is_integer else magic),
        min_magic=np.float32(magic * 2.0**element.min_exponent),
    )
