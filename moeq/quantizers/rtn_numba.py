"""The numba kernels of RTN. Each step mirrors one in `rtn` or `formats.casts`, operation for operation.

Floats come in as their bits, uint16 for bf16 and uint32 for fp32. The kernels release the GIL, and
the pipeline gives each thread an expert. Inner loops index from zero over slices, so that they vectorize,
and results are cast back to 32 bits because numba widens integer arithmetic to 64.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba import njit
from numpy import float32, int32, uint8, uint16, uint32

from moeq.formats.elements import BF16, E4M3, E8M0, FP32
from moeq.formats.schemes import E8M0_CARRY, SMALLEST_SCALE, QuantSpec
from moeq.jit import cpu_kernel

inlined = njit(nogil=True, error_model="numpy", forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)

SIGN, MAGNITUDE, INFINITY = 0x80000000, 0x7FFFFFFF, 0x7F800000
BF16_MAX = BF16.max
CODE_BITS = (4, 8)
"""The widths of the codes that the kernels read and write: two to a byte, or one."""


def can_read(spec: QuantSpec) -> bool:
    """Return whether the kernels can dequantize a matrix of this spec."""
    return spec.scale is None or spec.element.bits in CODE_BITS


def can_write(spec: QuantSpec) -> bool:
    """Return whether the kernels can quantize to this spec. They check no bounds, so no other may reach them."""
    if spec.scale is None:
        return spec.element == BF16
    scale_types = (E4M3,) if spec.has_global_scale else (FP32, BF16, E8M0)
    return spec.element.bits in CODE_BITS and spec.scale in scale_types


@inlined
def _bits(value: float) -> Any:
    """Return a float32's bits as a uint32."""
    return np.float32(value).view(np.uint32)


@inlined
def _float(bits: Any) -> Any:
    """Return the float32 that has these bits."""
    return np.uint32(bits).view(np.float32)


@inlined
def _round_minifloat(magnitude: float, mantissa_bits: int, min_exponent: int) -> Any:
    """Return the code, without a sign, of the minifloat nearest to `magnitude`, with ties to even.

    Adding a power of two whose last place is the format's step makes the hardware do the rounding.
    """
    exponent = uint32(max(uint32(_bits(magnitude) & INFINITY), uint32((127 + min_exponent) << 23)))
    magic = uint32(exponent + ((23 - mantissa_bits) << 23))
    steps = uint32(_bits(magnitude + _float(magic)) - magic)
    return uint32(steps + uint32(uint32(exponent - ((127 + min_exponent) << 23)) >> (23 - mantissa_bits)))


@inlined
def _round_bf16(value: float) -> Any:
    """Return the bits of the bf16 nearest to a float32, with ties to even."""
    bits = _bits(value)
    return uint32(uint32(bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)


@cache
def quantize_kernel(spec: QuantSpec, input_bits: int) -> Callable[..., bool]:
    """Return the kernel that quantizes bf16 or fp32 (`input_bits` 16 or 32) to a spec with scales.

    The kernel reads each band of rows once for its blocks' ranges, and again, from the cache, for its codes.
    """
    if spec.scale is None or not can_write(spec):
        raise ValueError(f"No numba kernel writes {spec}.")
    element = spec.element
    low, high, largest_scale = np.float32(element.min), np.float32(element.max), np.float32(spec.largest_scale)
    is_integer, packed, writes_negative_zero = element.is_integer, element.is_packed, element.writes_negative_zero
    sign_shift, sign_bit = 32 - element.bits, 1 << (element.bits - 1)
    mantissa_bits, min_exponent, top_exponent = element.mantissa_bits or 0, element.min_exponent, int(np.log2(high))
    scale_is_e8m0, scale_is_e4m3, scale_is_bf16 = spec.scale == E8M0, spec.scale == E4M3, spec.scale == BF16

    def quantize(
        x: np.ndarray,
        height: int,
        width: int,
        absmax: float,
        global_scale: float,
        codes: np.ndarray,
        scales: np.ndarray,
    ) -> bool:
        """Quantize x [N, K] into `codes` and `scales`, and return whether it was finite.

        Blocks are `height` by `width`. An `absmax` from zero up stands in for every block's own range.
        """
        rows, columns = x.shape
        blocks, shift = scales.shape[1], 32 - input_bits
        highest, lowest = np.empty(blocks, np.int32), np.empty(blocks, np.uint32)
        steps, row_codes = np.empty(blocks * width, np.float32), np.empty(columns, np.uint8)
        for band in range(len(scales)):
            first, last = band * height, min(rows, (band + 1) * height)
            # Read as signed integers the largest bits are the highest value; read as unsigned, the lowest.
            highest[:], lowest[:] = 0, SIGN
            if absmax >= 0:
                highest[:], lowest[:] = _bits(absmax), _bits(-absmax)
            else:
                for row in range(first, last):
                    values = x[row]
                    for block in range(blocks):
                        signed, unsigned = highest[block], lowest[block]
                        start = np.uint64(block * width)
                        for k in range(np.uint64(min(width, columns - block * width))):
                            bits = uint32(values[start + k] << shift)
                            signed, unsigned = max(signed, int32(bits)), max(unsigned, bits)
                        highest[block], lowest[block] = signed, unsigned

            worst = uint32(0)
            band_scales = scales[band]
            for block in range(blocks):
                largest = max(uint32(highest[block]), uint32(lowest[block] & MAGNITUDE))
                worst = max(worst, largest)
                if scale_is_e8m0:
                    exponent = max(int32((uint32(largest + E8M0_CARRY) >> 23) - top_exponent), int32(1))
                    scale = min(_float(exponent << 23), largest_scale)
                else:
                    scale = max(_float(lowest[block]) / low, _float(highest[block]) / high)
                    scale = min(max(scale, float32(SMALLEST_SCALE)), largest_scale)
                    if scale_is_bf16:
                        scale = _float(_round_bf16(scale) << 16)
                    if scale_is_e4m3:
                        code = max(_round_minifloat(min(scale / global_scale, float32(448)), 3, -6), uint32(1))
                        scale = _float(code << 20) * float32(2.0**120)
                band_scales[block] = scale
            if worst >= INFINITY:
                return False

            for block in range(blocks):
                start, value = np.uint64(block * width), band_scales[block] * global_scale
                for k in range(np.uint64(width)):
                    steps[start + k] = value
            for row in range(first, last):
                values, out = x[row], codes[row]
                target = row_codes if packed else out
                for k in range(columns):
                    scaled = _float(values[k] << shift) / steps[k]
                    if is_integer:
                        code = _bits(min(max(scaled, low), high) + float32(1.5 * 2**23))
                    else:
                        magnitude = min(uint32(_bits(scaled) & MAGNITUDE), _bits(high))
                        code = _round_minifloat(_float(magnitude), mantissa_bits, min_exponent)
                        sign = uint32(_bits(scaled) >> sign_shift & sign_bit)
                        code = uint32(code | sign) if writes_negative_zero or code else code
                    target[k] = uint8(code)
                if packed:
                    for k in range(len(out)):
                        out[k] = row_codes[2 * k] & 15 | row_codes[2 * k + 1] << 4
        return True

    # numba names cache files and symbols after the function, and processes that compile at once could mix them up.
    quantize.__qualname__ = f"quantize_{input_bits}_to_{element}_by_{spec.scale}".replace("-", "_")
    return cpu_kernel()(quantize)


@cpu_kernel()
def decode(codes: np.ndarray, table: np.ndarray, out: np.ndarray) -> None:
    """Write each code's entry in `table` to `out`. The two floats of a packed byte travel as one uint64."""
    for k in range(len(codes)):
        out[k] = table[codes[k]]


@cpu_kernel()
def apply_scales(x: np.ndarray, steps: np.ndarray, first_row: int, height: int, width: int) -> None:
    """Multiply float32 x [n, K], which starts at `first_row` of its matrix, by the steps of its blocks."""
    for row in range(len(x)):
        values, row_steps = x[row], steps[(first_row + row) // height]
        for block in range(len(row_steps)):
            start, value = np.uint64(block * width), row_steps[block]
            for k in range(np.uint64(min(width, len(values) - block * width))):
                values[start + k] *= value


@cpu_kernel()
def to_bf16(x: np.ndarray, out: np.ndarray) -> None:
    """Round float32 [n] to bf16, saturating, and write the bits to `out`."""
    for k in range(len(x)):
        out[k] = uint16(_round_bf16(min(max(x[k], float32(-BF16_MAX)), float32(BF16_MAX))))


@cpu_kernel()
def rotate(x: np.ndarray, size: int, norm: float) -> None:
    """Apply the Hadamard rotation of `hadamard.rotate` to float32 [n], in place."""
    half = 1
    while half < size:
        for start in range(0, len(x), 2 * half):
            first, second = np.uint64(start), np.uint64(start + half)
            for k in range(np.uint64(half)):
                a, b = x[first + k], x[second + k]
                x[first + k], x[second + k] = a + b, a - b
        half *= 2
    for k in range(len(x)):
        x[k] *= norm
