"""The element types of codes and scales, each with its packing and its table of values."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

Array = TypeVar("Array", bound=Any)
"""A numpy array or a torch tensor."""


@dataclass(frozen=True)
class ElementType:
    """A number format, such as FP8 E4M3 or int4, whose finite values run from `min` to `max`.

    A row of codes is packed as one little-endian stream of bits: the first of two 4-bit codes is the low nibble,
    and a wide float is its little-endian bytes.
    """

    name: str
    bits: int
    min: float
    max: float
    mantissa_bits: int | None = None
    """The number of stored mantissa bits of a float type, or None for an integer type."""
    min_exponent: int = 0
    """The base-2 exponent of a float type's smallest normal value."""
    values: tuple[float, ...] = field(default=(), compare=False)
    """The value of each code, with NaN for a code that is not finite. A type wider than a byte has no table."""
    writes_negative_zero: bool = True
    """Whether a negative float that rounds to zero keeps its sign bit."""

    def __repr__(self) -> str:
        return self.name

    @property
    def is_integer(self) -> bool:
        return self.mantissa_bits is None

    @property
    def is_always_finite(self) -> bool:
        """Whether no code of this type stands for NaN or infinity."""
        return bool(self.values) and all(map(math.isfinite, self.values))

    @property
    def is_packed(self) -> bool:
        """Whether several codes of this type share a byte."""
        return self.codes_per_pack > 1

    @property
    def codes_per_pack(self) -> int:
        """The fewest codes that fill whole bytes. A row's length, and every cut in it, is a multiple of this."""
        return 8 // math.gcd(self.bits, 8)

    @property
    def bytes_per_pack(self) -> int:
        """The number of bytes that `codes_per_pack` codes fill."""
        return self.packed_bytes(self.codes_per_pack)

    def packed_bytes(self, codes: int) -> int:
        """Return the number of bytes that a row of so many codes takes."""
        return codes * self.bits // 8

    def code_count(self, packed_bytes: int) -> int:
        """Return the number of codes that a row of so many bytes holds."""
        return packed_bytes * 8 // self.bits

    def unpackable_reason(self, *lengths: int) -> str | None:
        """Return why rows of these lengths do not fill whole bytes, or None if they all do."""
        for length in lengths:
            if length % self.codes_per_pack:
                return f"{self.bits}-bit codes need sizes that divide evenly by {self.codes_per_pack}, not {length}"
        return None

    def pack(self, codes: Array, stack: Callable[..., Array]) -> Array:
        """Pack uint8 [..., K], one code in the low bits of each, into bytes. `stack` is numpy's or torch's."""
        return _regroup_bits(codes, self.bits, 8, stack)

    def unpack(self, packed: Array, stack: Callable[..., Array]) -> Array:
        """Unpack bytes into uint8 [..., K], one code in the low bits of each. `stack` is numpy's or torch's."""
        return _regroup_bits(packed, 8, self.bits, stack)


def _regroup_bits(pieces: Array, old_bits: int, new_bits: int, stack: Callable[..., Array]) -> Array:
    """Cut a little-endian stream of bits, given in uint8 pieces of `old_bits`, into pieces of `new_bits`."""
    period = math.lcm(old_bits, new_bits)
    lanes = []
    for start in range(0, period, new_bits):
        first, last = start // old_bits, (start + new_bits - 1) // old_bits
        lane = pieces[..., first :: period // old_bits] >> (start - first * old_bits)
        for index in range(first + 1, last + 1):
            lane |= pieces[..., index :: period // old_bits] << (index * old_bits - start)
        lanes.append(lane & (2**new_bits - 1))
    return stack(lanes, -1).reshape(*pieces.shape[:-1], pieces.shape[-1] * old_bits // new_bits)


def integer(name: str, bits: int, min: float, max: float) -> ElementType:
    """Return a two's complement integer type."""
    half = 2 ** (bits - 1)
    return ElementType(name, bits, min, max, values=tuple(map(float, [*range(half), *range(-half, 0)])))


def minifloat(
    name: str, exponent_bits: int, mantissa_bits: int, max: float, writes_negative_zero: bool = True
) -> ElementType:
    """Return a float type of up to 8 bits with a sign, subnormals and the usual bias. Codes past `max` are NaN."""
    min_exponent, steps = 2 - 2 ** (exponent_bits - 1), 2**mantissa_bits
    magnitudes = [math.ldexp(step / steps, min_exponent) for step in range(steps)]
    for exponent in range(min_exponent, min_exponent + 2**exponent_bits - 1):
        magnitudes += [math.ldexp(1 + step / steps, exponent) for step in range(steps)]
    positive = [magnitude if magnitude <= max else math.nan for magnitude in magnitudes]
    values = (*positive, *(-value for value in positive))
    bits = 1 + exponent_bits + mantissa_bits
    return ElementType(name, bits, -max, max, mantissa_bits, min_exponent, values, writes_negative_zero)


def ieee_float(name: str, exponent_bits: int, mantissa_bits: int) -> ElementType:
    """Return a float type of 16 or 32 bits, whose top exponent is kept for infinity and NaN."""
    bias = 2 ** (exponent_bits - 1) - 1
    largest = math.ldexp(2 - 2.0**-mantissa_bits, bias)
    return ElementType(name, 1 + exponent_bits + mantissa_bits, -largest, largest, mantissa_bits, 1 - bias)


FP32 = ieee_float("fp32", exponent_bits=8, mantissa_bits=23)
BF16 = ieee_float("bf16", exponent_bits=8, mantissa_bits=7)
FP16 = ieee_float("fp16", exponent_bits=5, mantissa_bits=10)
# Negative zero's code is NaN in gfx942's FNUZ type. Without it, the two FP8 types convert byte for byte.
E4M3 = minifloat("e4m3", exponent_bits=4, mantissa_bits=3, max=448.0, writes_negative_zero=False)
E2M1 = minifloat("e2m1", exponent_bits=2, mantissa_bits=1, max=6.0)
E8M0 = ElementType(
    "e8m0",
    bits=8,
    min=2.0**-127,
    max=2.0**127,
    mantissa_bits=0,
    min_exponent=-127,
    values=(*(2.0**exponent for exponent in range(-127, 128)), math.nan),
)
# These two are only read. FNUZ's bias is one more than E4M3's, its top codes are finite, and negative zero's is NaN.
E5M2 = minifloat("e5m2", exponent_bits=5, mantissa_bits=2, max=57344.0)
_HALVES = [value / 2 for value in minifloat("", exponent_bits=4, mantissa_bits=3, max=480.0).values]
E4M3_FNUZ = ElementType("e4m3fnuz", 8, -240.0, 240.0, 3, -7, (*_HALVES[:128], math.nan, *_HALVES[129:]))
INT8 = integer("int8", bits=8, min=-127.0, max=127.0)
INT4 = integer("int4", bits=4, min=-8.0, max=7.0)
INT2 = integer("int2", bits=2, min=-2.0, max=1.0)  # only read
# For kernels that store a sign and a magnitude, and so have no -8.
INT4_BALANCED = integer("int4-balanced", bits=4, min=-7.0, max=7.0)

ELEMENT_TYPES = {element.name: element for element in (FP32, BF16, FP16, E4M3, E2M1, E8M0, INT8, INT4, INT4_BALANCED)}
"""Every element type, by the name that configs record."""
