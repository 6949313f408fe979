"""Layouts that change how values are encoded, and not where they lie."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from moeq.errors import MoeqError
from moeq.formats.dtypes import DTYPE_OF
from moeq.formats.elements import BF16, E4M3, E8M0, ELEMENT_TYPES, FP16, FP32, ElementType
from moeq.formats.layouts.base import ArrayType, Layout

VALUE_TABLES = {element: np.array(element.values, np.float32) for element in ELEMENT_TYPES.values() if element.values}
"""The float32 value of each code, for each element type of up to 8 bits."""


def to_float32(bits: np.ndarray, element: ElementType) -> np.ndarray:
    """Return as float32 the floats of type `element` whose bits are given as unsigned integers.

    For bf16 and E4M3, a shift and a table are faster than ml_dtypes' casts.
    """
    if element == BF16:
        return np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)
    if element in VALUE_TABLES:
        return VALUE_TABLES[element].take(bits)
    return bits.view(np.float16 if element == FP16 else np.float32).astype(np.float32, copy=False)


@dataclass(frozen=True)
class Recode(Layout):
    """A layout made of a function that keeps an array's shape and dtype, and its inverse."""

    recorded_name: str
    forward: Callable[[np.ndarray], np.ndarray]
    backward: Callable[[np.ndarray], np.ndarray]
    label: str | None = None

    @property
    def name(self) -> str:
        return self.recorded_name

    def apply(self, array: np.ndarray) -> np.ndarray:
        return self.forward(array)

    def undo(self, array: np.ndarray, original: ArrayType) -> np.ndarray:
        return self.backward(array)


@dataclass(frozen=True)
class Narrow(Layout):
    """A layout that stores float32 values as the bits of a float type. It refuses a value that it would round."""

    element: ElementType

    @property
    def name(self) -> str:
        return f"as_{self.element.name}"

    @property
    def label(self) -> str:
        return DTYPE_OF[self.element]

    def output_type(self, original: ArrayType) -> ArrayType:
        if self.element == FP32:
            return original
        return ArrayType(original.shape, np.dtype(f"u{self.element.packed_bytes(1)}"))

    def apply(self, array: np.ndarray) -> np.ndarray:
        if self.element == FP32:
            return array
        if self.element == FP16:
            with np.errstate(over="ignore"):
                bits = array.astype(np.float16).view(np.uint16)
            exact = np.array_equal(to_float32(bits, FP16), array)
        else:
            # Rebiased like this, the narrow type's bits are the top bits of a float32, subnormals included.
            words = (array * np.float32(2.0**-120) if self.element == E4M3 else array).view(np.uint32)
            shift = {BF16: 16, E4M3: 20, E8M0: 23}[self.element]
            bits = (words >> shift).astype(f"u{self.element.packed_bytes(1)}")
            # E8M0's byte 0 is 2^-127, which float32 holds as a subnormal.
            exact = not (words & ((1 << shift) - 1)).any() or np.array_equal(to_float32(bits, self.element), array)
            exact = exact and (self.element == BF16 or 0 <= array.min() <= array.max() <= self.element.max)
        if not exact:
            raise MoeqError(
                f"its values do not fit {self.element.name} exactly, and storing them would round again. "
                "Use `moeq quantize` to make this output from the original model."
            )
        return bits

    def undo(self, array: np.ndarray, original: ArrayType) -> np.ndarray:
        return to_float32(array, self.element)


@dataclass(frozen=True)
class FlipBits(Layout):
    """A layout that XORs each byte with `mask`. Flipping codes' top bits turns two's complement into offset binary."""

    mask: int

    @property
    def name(self) -> str:
        return f"xor({self.mask:#x})"

    def apply(self, array: np.ndarray) -> np.ndarray:
        return array ^ np.uint8(self.mask)

    def undo(self, array: np.ndarray, original: ArrayType) -> np.ndarray:
        return self.apply(array)


@dataclass(frozen=True)
class Reciprocal(Layout):
    """A layout that stores one over each value.

    It is exact for powers of two, as moeq's global scales are. Another writer's can move by one float32 ulp.
    """

    name = "reciprocal"

    def apply(self, array: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore", over="ignore"):
            return np.float32(1) / array

    def undo(self, array: np.ndarray, original: ArrayType) -> np.ndarray:
        return self.apply(array)


@dataclass(frozen=True)
class Times(Layout):
    """A layout that stores float32 values times a factor.

    The product rounds, but keeps more bits than a bf16 value has. So undoing it gives such a value back exactly.
    """

    factor: float

    @property
    def name(self) -> str:
        return f"times({self.factor!r})"

    def apply(self, array: np.ndarray) -> np.ndarray:
        return (array.astype(np.float64) * self.factor).astype(np.float32)

    def undo(self, array: np.ndarray, original: ArrayType) -> np.ndarray:
        quotient = (array.astype(np.float64) / self.factor).astype(np.float32)
        as_bf16 = ((quotient.view(np.uint32) + 0x8000) & 0xFFFF0000).view(np.float32)
        return np.where(self.apply(as_bf16) == array, as_bf16, quotient)


@dataclass(frozen=True)
class OnePerByte(Layout):
    """A layout that unpacks int4 codes [N, K / 2] to int8 [N, K]."""

    name = "one_per_byte"

    def output_type(self, original: ArrayType) -> ArrayType:
        rows, row_bytes = original.shape
        return ArrayType((rows, 2 * row_bytes), np.dtype(np.int8))

    def input_shape(self, rows: int, row_bytes: int) -> tuple[int, int]:
        return rows, row_bytes // 2

    def apply(self, array: np.ndarray) -> np.ndarray:
        pairs = array.astype(np.uint16, order="C")
        pairs |= pairs << 4
        pairs &= 0x0F0F
        codes = pairs.view(np.int8)
        codes ^= 8  # with the next line, extends the sign
        codes -= 8
        return codes

    def undo(self, array: np.ndarray, original: ArrayType) -> np.ndarray:
        pairs = array.view(np.uint16) & 0x0F0F
        return (pairs | pairs >> 4).astype(np.uint8)
