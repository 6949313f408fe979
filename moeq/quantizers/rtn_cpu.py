"""Nearest rounding on numpy arrays: the same bits as `nearest`, many times faster, and without importing torch."""

import math
from collections.abc import Iterator, Mapping
from functools import cache

import numpy as np

from moeq.errors import NotFinite
from moeq.formats.elements import BF16, E4M3, FP16, FP32, ElementType
from moeq.formats.finite import absmax
from moeq.formats.layouts.values import VALUES_BY_BYTE, to_float32
from moeq.formats.schemes import SMALLEST_GLOBAL_SCALE, QuantSpec, Scheme
from moeq.formats.tensor import QuantizedTensor
from moeq.quantizers import rtn_numba as kernels

Matrix = QuantizedTensor[np.ndarray]

BAND_VALUES = 1 << 16
"""A quantized source is decoded this many values at a time, so that they are still in the cache when rounded."""


def quantize_mlp(matrices: Mapping[str, Matrix], scheme: Scheme) -> dict[str, Matrix]:
    """The twin of `nearest.quantize_mlp`."""
    spec = scheme.weights
    rotations = {name: scheme.down_rotation if name == "down" else 0 for name in matrices}
    amaxes = {}
    if spec.per_tensor or spec.has_global_scale:
        amaxes = {name: _amax(name, matrix, rotations[name]) for name, matrix in matrices.items()}
        shared = amaxes.keys() - {"down"}
        amaxes |= dict.fromkeys(shared, max((amaxes[name] for name in shared), default=0.0))
    return {name: _quantize(name, matrix, spec, rotations[name], amaxes.get(name)) for name, matrix in matrices.items()}


def _checked_amax(name: str, bits: np.ndarray) -> float:
    if not math.isfinite(amax := absmax(bits, BF16 if bits.itemsize == 2 else FP32)):
        raise NotFinite(name)
    return amax


def _amax(name: str, matrix: Matrix, rotation: int) -> float:
    return max(_checked_amax(name, bits) for _, bits in _bands(matrix, 1, rotation))


def _global_scale_for(amax: float, spec: QuantSpec) -> np.float32:
    wanted = max(float(np.float32(amax) / np.float32(spec.element.max * E4M3.max)), SMALLEST_GLOBAL_SCALE)
    fraction, exponent = math.frexp(wanted)
    return np.float32(math.ldexp(1, exponent - (fraction == 0.5)))


def _quantize(name: str, matrix: Matrix, spec: QuantSpec, rotation: int, amax: float | None) -> Matrix:
    rows, columns = matrix.shape
    codes = np.empty((rows, columns * spec.element.bits // 8), np.uint8)
    if spec.scale is None:
        _widen_to_bf16(name, matrix, rotation, codes.view(np.uint16))
        return QuantizedTensor(spec, codes, bias=matrix.bias)

    height, width = spec.block_shape(rows, columns)
    scales = np.empty(spec.scales_shape(rows, columns), np.float32)
    global_scale = _global_scale_for(amax, spec) if spec.has_global_scale and amax is not None else np.float32(1)
    fixed = np.float32(amax if spec.per_tensor else -1)
    for first, bits in _bands(matrix, 1 if spec.per_tensor else height, rotation):
        last, kernel = (
            first + len(bits),
            kernels.quantize_kernel(spec, 8 * bits.itemsize),
        )
        band_scales = scales[first // height : -(-last // height)]
        if not kernel(bits, height, width, fixed, global_scale, codes[first:last], band_scales):
            raise NotFinite(name)
    return QuantizedTensor(
        spec, codes, scales, np.full((1, 1), global_scale) if spec.has_global_scale else None, bias=matrix.bias
    )


def _widen_to_bf16(name: str, matrix: Matrix, rotation: int, out: np.ndarray) -> None:
    for first, bits in _bands(matrix, 1, rotation):
        band = out[first : first + len(bits)]
        _checked_amax(name, bits)
        if bits.itemsize == 2:
            band[:] = bits
        else:
            kernels.to_bf16(bits.reshape(-1).view(np.float32), band.reshape(-1))


def _bands(matrix: Matrix, multiple: int, rotation: int) -> Iterator[tuple[int, np.ndarray]]:
    """Each band's first row and its values, as the bits of bf16 or fp32. Bands start at multiples of `multiple`."""
    rows, columns = matrix.shape
    element = matrix.spec.element
    codes = np.ascontiguousarray(matrix.codes).view(f"u{max(element.bits // 8, 1)}")
    if element in (BF16, FP32) and not rotation:
        yield 0, codes
        return
    height = max(BAND_VALUES // columns // multiple, 1) * multiple
    buffer = np.empty((min(height, rows), columns), np.float32)
    steps = (
        matrix.scales if matrix.global_scale is None or matrix.scales is None else matrix.scales * matrix.global_scale
    )
    for first in range(0, rows, height):
        band = buffer[: rows - first]
        if element in (BF16, FP32):
            band[:] = to_float32(codes[first : first + height], element)
        else:
            table = _values_by_code(element)
            kernels.decode(codes[first : first + height].reshape(-1), table, band.reshape(-1).view(table.dtype))
        if steps is not None:
            kernels.apply_scales(band, np.ascontiguousarray(steps), first, *matrix.spec.block_shape(rows, columns))
        if rotation:
            kernels.rotate(band.reshape(-1), rotation, np.float32(rotation**-0.5))
        yield first, band.view(np.uint32)


@cache
def _values_by_code(element: ElementType) -> np.ndarray:
    """The float32 bits of each code, or of each byte's two codes."""
    if element == FP16:
        return to_float32(np.arange(1 << 16, dtype=np.uint16), FP16).view(np.uint32)
    byte = np.arange(256, dtype=np.uint8)
    if element.bits == 8:
        return (byte.view(np.int8).astype(np.float32) if element.is_integer else VALUES_BY_BYTE[element]).view(
            np.uint32
        )
    values = np.array(element.values, np.float32)
    return np.stack([values[byte & 15], values[byte >> 4]], axis=1).view(np.uint64).reshape(-1)
