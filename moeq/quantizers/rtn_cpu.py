"""RTN on numpy arrays, by numba kernels: the same bits as `rtn`, many times faster, and without importing torch.

Types that the kernels do not take are handed to `rtn`.
"""

import math
from collections.abc import Iterator, Mapping
from functools import cache

import numpy as np

from moeq.errors import NotFinite
from moeq.formats.elements import BF16, E4M3, FP16, FP32, ElementType
from moeq.formats.fields import Matrix
from moeq.formats.finite import absmax_of_bits, is_finite
from moeq.formats.layouts.values import to_float32
from moeq.formats.schemes import SMALLEST_GLOBAL_SCALE, QuantSpec, Scheme
from moeq.formats.tensor import QuantizedTensor
from moeq.quantizers import rtn_numba as kernels

BAND_VALUES = 1 << 16
"""The number of a quantized source's values that are decoded at a time, so that they stay in the cache for rounding."""


def quantize_mlp(matrices: Mapping[str, Matrix], scheme: Scheme) -> dict[str, Matrix]:
    """Quantize the matrices of one MLP as `rtn.quantize_mlp` does, and raise `NotFinite` for NaN or infinity."""
    spec = scheme.weights
    if not kernels.can_write(spec) or not all(kernels.can_read(matrix.spec) for matrix in matrices.values()):
        return _quantize_in_torch(matrices, scheme)
    rotations = {name: scheme.down_rotation if name == "down" else 0 for name in matrices}
    if spec.scale is None:
        return {name: _cast_to_bf16(name, matrix, rotations[name]) for name, matrix in matrices.items()}
    absmaxes = {}
    if spec.per_tensor or spec.has_global_scale:
        absmaxes = {name: _matrix_absmax(name, matrix, rotations[name]) for name, matrix in matrices.items()}
        sharing = absmaxes.keys() - {"down"}
        absmaxes |= dict.fromkeys(sharing, max((absmaxes[name] for name in sharing), default=0.0))
    return {
        name: _quantize(name, matrix, spec, rotations[name], absmaxes.get(name)) for name, matrix in matrices.items()
    }


def _quantize_in_torch(matrices: Mapping[str, Matrix], scheme: Scheme) -> dict[str, Matrix]:
    import torch

    from moeq.quantizers import rtn

    for name, matrix in matrices.items():
        if not is_finite(matrix):
            raise NotFinite(name)
    quantized = rtn.quantize_mlp({name: matrix.map(torch.tensor) for name, matrix in matrices.items()}, scheme)
    return {name: matrix.map(lambda part: part.contiguous().numpy()) for name, matrix in quantized.items()}


def _finite_absmax(name: str, bits: np.ndarray) -> float:
    """Return the absmax of a band of the matrix called `name`, or raise `NotFinite`."""
    absmax = absmax_of_bits(bits, BF16 if bits.dtype == np.uint16 else FP32)
    if not math.isfinite(absmax):
        raise NotFinite(name)
    return absmax


def _matrix_absmax(name: str, matrix: Matrix, rotation: int) -> float:
    return max(_finite_absmax(name, bits) for _, bits in _bands(matrix, 1, rotation))


def _global_scale_for(absmax: float, spec: QuantSpec) -> np.float32:
    """Return the power of two that `rtn.global_scale_for` returns."""
    wanted = max(float(np.float32(absmax) / np.float32(spec.element.max * E4M3.max)), SMALLEST_GLOBAL_SCALE)
    return np.float32(2.0 ** math.ceil(math.log2(wanted)))


def _quantize(name: str, matrix: Matrix, spec: QuantSpec, rotation: int, absmax: float | None) -> Matrix:
    """Quantize one matrix to a spec with scales. `absmax` is given if a scale covers the whole matrix."""
    rows, columns = matrix.shape
    block_rows, block_columns = spec.block_shape(rows, columns)
    codes = np.empty((rows, spec.element.packed_bytes(columns)), np.uint8)
    scales = np.empty(spec.scales_shape(rows, columns), np.float32)
    global_scale = _global_scale_for(absmax, spec) if spec.has_global_scale and absmax is not None else np.float32(1)
    fixed_absmax = np.float32(absmax if spec.per_tensor else -1)
    for first, bits in _bands(matrix, 1 if spec.per_tensor else block_rows, rotation):
        last = first + len(bits)
        kernel = kernels.quantize_kernel(spec, input_bits=8 * bits.itemsize)
        band_scales = scales[first // block_rows : -(-last // block_rows)]
        if not kernel(bits, block_rows, block_columns, fixed_absmax, global_scale, codes[first:last], band_scales):
            raise NotFinite(name)
    stored_global_scale = np.full((1, 1), global_scale) if spec.has_global_scale else None
    return QuantizedTensor(spec, codes, scales, stored_global_scale, bias=matrix.bias)


def _cast_to_bf16(name: str, matrix: Matrix, rotation: int) -> Matrix:
    out = np.empty(matrix.shape, np.uint16)
    for first, bits in _bands(matrix, 1, rotation):
        band = out[first : first + len(bits)]
        _finite_absmax(name, bits)
        if bits.dtype == np.uint16:
            band[:] = bits
        else:
            kernels.to_bf16(bits.reshape(-1).view(np.float32), band.reshape(-1))
    return QuantizedTensor(QuantSpec(BF16), out.view(np.uint8), bias=matrix.bias)


def _bands(matrix: Matrix, multiple: int, rotation: int) -> Iterator[tuple[int, np.ndarray]]:
    """Dequantize and rotate a matrix in bands of rows, which start at multiples of `multiple`.

    Yield each band's first row and its values, as the bits of bf16 (uint16) or fp32 (uint32).
    """
    rows, columns = matrix.shape
    element = matrix.spec.element
    packs = np.ascontiguousarray(matrix.codes).view(f"u{element.bytes_per_pack}")
    if element in (BF16, FP32) and not rotation:
        yield 0, packs
        return
    height = max(BAND_VALUES // columns // multiple, 1) * multiple
    buffer = np.empty((min(height, rows), columns), np.float32)
    steps = matrix.scales
    if steps is not None and matrix.global_scale is not None:
        steps = steps * matrix.global_scale
    block_rows, block_columns = matrix.spec.block_shape(rows, columns)
    for first in range(0, rows, height):
        band = buffer[: rows - first]
        if element in (BF16, FP32):
            band[:] = to_float32(packs[first : first + height], element)
        else:
            table = _decoding_table(element)
            kernels.decode(packs[first : first + height].reshape(-1), table, band.reshape(-1).view(table.dtype))
        if steps is not None:
            kernels.apply_scales(band, np.ascontiguousarray(steps), first, block_rows, block_columns)
        if rotation:
            kernels.rotate(band.reshape(-1), rotation, np.float32(rotation**-0.5))
        yield first, band.view(np.uint32)


@cache
def _decoding_table(element: ElementType) -> np.ndarray:
    """Return the float32 bits of each fp16 code, or of the one or two codes in each byte, as one integer."""
    if element == FP16:
        return to_float32(np.arange(1 << 16, dtype=np.uint16), FP16).view(np.uint32)
    codes = element.unpack(np.arange(256, dtype=np.uint8), np.stack)
    return np.array(element.values, np.float32)[codes].view(f"u{4 * element.codes_per_pack}")
