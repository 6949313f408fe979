"""The number formats of codes and scales."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ElementType:
    """A format's finite values run from `min` to `max`. Integers have no `mantissa_bits`."""

    name: str
    bits: int
    min: float
    max: float
    mantissa_bits: int | None = None
    min_exponent: int = 0
    """Of the smallest normal value."""

    @property
    def is_integer(self) -> bool:
        return self.mantissa_bits is None

    def __repr__(self) -> str:
        return self.name


def _float(name: str, bits: int, max: float, mantissa_bits: int, min_exponent: int) -> ElementType:
    return ElementType(name, bits, -max, max, mantissa_bits, min_exponent)


FP32 = _float("fp32", 32, (2 - 2.0**-23) * 2.0**127, 23, -126)
BF16 = _float("bf16", 16, (2 - 2.0**-7) * 2.0**127, 7, -126)
FP16 = _float("fp16", 16, 65504.0, 10, -14)
E4M3 = _float("e4m3", 8, 448.0, 3, -6)
E2M1 = _float("e2m1", 4, 6.0, 1, 0)
E8M0 = ElementType("e8m0", 8, 2.0**-127, 2.0**127, 0, -127)
INT8 = ElementType("int8", 8, -127.0, 127.0)
INT4 = ElementType("int4", 4, -8.0, 7.0)
# For kernels that store a sign and a magnitude, and so have no -8.
INT4_BALANCED = ElementType("int4-balanced", 4, -7.0, 7.0)

ELEMENT_TYPES = {element.name: element for element in (FP32, BF16, FP16, E4M3, E2M1, E8M0, INT8, INT4, INT4_BALANCED)}

E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
