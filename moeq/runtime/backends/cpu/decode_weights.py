"""How a vector of 16-bit words of weights becomes float32, for each element type."""

from llvmlite import ir

from moeq.formats.elements import BF16, ElementType
from moeq.runtime.backends.cpu.builder import FLOAT, HALF, I32, Builder

WORD_BITS = 16
HALF_MANTISSA_BITS, HALF_MIN_EXPONENT = 10, -14


def decode(builder: Builder, words: ir.Value, element: ElementType, position: int) -> ir.Value:
    """Return the code at one position of each word as float32, divided by the element's `gain`.

    A small float becomes an fp16 by a shift and a mask. The processor widens that at full speed, subnormals too.
    """
    halves, integers, floats = (ir.VectorType(kind, words.type.count) for kind in (HALF, I32, FLOAT))
    if element == BF16:
        return builder.bitcast(builder.shl(builder.zext(words, integers), integers(16)), floats)
    at_top = builder.shl(words, words.type(WORD_BITS - element.bits * (position + 1)))
    if element.mantissa_bits is None:
        return builder.sitofp(builder.ashr(at_top, words.type(WORD_BITS - element.bits)), floats)
    lowest_bit = HALF_MANTISSA_BITS - element.mantissa_bits
    aligned = builder.ashr(at_top, words.type(WORD_BITS - element.bits - lowest_bit))  # this copies the sign
    sign, magnitude = 1 << (WORD_BITS - 1), (2 ** (element.bits - 1) - 1) << lowest_bit
    return builder.fpext(builder.bitcast(builder.and_(aligned, words.type(sign | magnitude)), halves), floats)


def gain(element: ElementType) -> float:
    """Return the factor that `decode` leaves out, since it reads a small float's exponent with fp16's bias."""
    if element.is_integer or element == BF16:
        return 1.0
    return 2.0 ** (element.min_exponent - HALF_MIN_EXPONENT)
