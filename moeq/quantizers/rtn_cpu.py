"""Nearest rounding on numpy arrays: the same bits as `nearest`, many times faster, and without importing torch."""

import math
from collections.abc import Iterator, Mapping
from functools import cache

import numpy as np

from moeq.errors import NotFinite
from moeq.formats.elements import BF16, E2M1_VALUES, E4M3, FP16, FP32, Number
from moeq.formats.finite import largest_magnitude
from moeq.formats.layouts.values import VALUES_BY_BYTE, widen
from moeq.formats.schemes import SMALLEST_OUTER_SCALE, Grid, Scheme
from moeq.formats.tensor import QuantizedTensor
from moeq.quantizers import rtn_numba as kernels

Matrix = QuantizedTensor[np.ndarray]

BAND_VALUES = 1 << 16
"""A quantized source is decoded this many values at a time, so that they are still in the cache when rounded."""


def quantize_together(matrices: Mapping[str, Matrix], scheme: Scheme) -> dict[str, Matrix]:
    """The twin of `nearest.quantize_together`."""
    grid = scheme.weights
    rotations = {name: scheme.down_rotation if name == "down" else 0 for name in matrices}
    peaks = {}
    if grid.per_tensor or grid.outer:
        peaks = {name: _peak(name, matrix, rotations[name]) for name, matrix in matrices.items()}
        shared = peaks.keys() - {"down"}
        peaks |= dict.fromkeys(shared, max((peaks[name] for name in shared), default=0.0))
    return {name: _quantize(name, matrix, grid, rotations[name], peaks.get(name)) for name, matrix in matrices.items()}


def _checked_peak(name: str, bits: np.ndarray) -> float:
    if not math.isfinite(peak := largest_magnitude(bits, BF16 if bits.itemsize == 2 else FP32)):
        raise NotFinite(name)
    return peak


def _peak(name: str, matrix: Matrix, rotation: int) -> float:
    return max(_checked_peak(name, bits) for _, bits in _bands(matrix, 1, rotation))


def _outer_scale(peak: float, grid: Grid) -> np.float32:
    wanted = max(float(np.float32(peak) / np.float32(grid.element.high * E4M3.high)), SMALLEST_OUTER_SCALE)
    fraction, exponent = math.frexp(wanted)
    return np.float32(math.ldexp(1, exponent - (fraction == 0.5)))


def _quantize(name: str, matrix: Matrix, grid: Grid, rotation: int, peak: float | None) -> Matrix:
    rows, columns = matrix.shape
    codes = np.empty((rows, columns * grid.element.bits // 8), np.uint8)
    if grid.scale is None:
        _widen_to_bf16(name, matrix, rotation, codes.view(np.uint16))
        return QuantizedTensor(grid, codes, bias=matrix.bias)

    height, width = grid.block_shape(rows, columns)
    scales = np.empty(grid.scales_shape(rows, columns), np.float32)
    outer = _outer_scale(peak, grid) if grid.outer and peak is not None else np.float32(1)
    fixed = np.float32(peak if grid.per_tensor else -1)
    for first, bits in _bands(matrix, 1 if grid.per_tensor else height, rotation):
        last, kernel = (
            first + len(bits),
            kernels.quantize_kernel(Grid(grid.element, scale=grid.scale), 8 * bits.itemsize),
        )
        band_scales = scales[first // height : -(-last // height)]
        if not kernel(bits, height, width, fixed, outer, codes[first:last], band_scales):
            raise NotFinite(name)
    return QuantizedTensor(grid, codes, scales, np.full((1, 1), outer) if grid.outer else None, bias=matrix.bias)


def _widen_to_bf16(name: str, matrix: Matrix, rotation: int, out: np.ndarray) -> None:
    for first, bits in _bands(matrix, 1, rotation):
        band = out[first : first + len(bits)]
        _checked_peak(name, bits)
        if bits.itemsize == 2:
            band[:] = bits
        else:
            kernels.to_bf16(bits.reshape(-1).view(np.float32), band.reshape(-1))


def _bands(matrix: Matrix, multiple: int, rotation: int) -> Iterator[tuple[int, np.ndarray]]:
    """Each band's first row and its values, as the bits of bf16 or fp32. Bands start at multiples of `multiple`."""
    rows, columns = matrix.shape
    element = matrix.grid.element
    codes = np.ascontiguousarray(matrix.codes).view(f"u{max(element.bits // 8, 1)}")
    if element in (BF16, FP32) and not rotation:
        yield 0, codes
        return
    height = max(BAND_VALUES // columns // multiple, 1) * multiple
    buffer = np.empty((min(height, rows), columns), np.float32)
    steps = matrix.scales if matrix.outer is None or matrix.scales is None else matrix.scales * matrix.outer
    for first in range(0, rows, height):
        band = buffer[: rows - first]
        if element in (BF16, FP32):
            band[:] = widen(codes[first : first + height], element)
        else:
            table = _values_by_code(element)
            kernels.decode(codes[first : first + height].reshape(-1), table, band.reshape(-1).view(table.dtype))
        if steps is not None:
            kernels.apply_scales(band, np.ascontiguousarray(steps), first, *matrix.grid.block_shape(rows, columns))
        if rotation:
            kernels.rotate(band.reshape(-1), rotation, np.float32(rotation**-0.5))
        yield first, band.view(np.uint32)


@cache
def _values_by_code(number: Number) -> np.ndarray:
    """The float32 bits of each code, or of each byte's two codes."""
    if number == FP16:
        return widen(np.arange(1 << 16, dtype=np.uint16), FP16).view(np.uint32)
    byte = np.arange(256, dtype=np.uint8)
    if number.bits == 8:
        return (byte.view(np.int8).astype(np.float32) if number.is_integer else VALUES_BY_BYTE[number]).view(np.uint32)
    values = np.array([*range(8), *range(-8, 0)] if number.is_integer else E2M1_VALUES, np.float32)
    return np.stack([values[byte & 15], values[byte >> 4]], axis=1).view(np.uint64).reshape(-1)
