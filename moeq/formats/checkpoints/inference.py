"""Telling a matrix's scheme from its tensors alone, for a declaration that is stale, missing or of another name.

Only float codes are told in this way. Integers do not show their width, their packing or their zero.
"""

import math
from dataclasses import replace

from moeq.formats.checkpoints.fp8_blocks import with_scale_fmt
from moeq.formats.checkpoints.stored_matrix import Reading, StoredMatrix
from moeq.formats.dtypes import ELEMENT_OF
from moeq.formats.elements import E2M1, E4M3, E4M3_FNUZ, E5M2, E8M0, FP32
from moeq.formats.fields import Field, floats
from moeq.formats.layouts.shapes import SCALAR
from moeq.formats.layouts.values import Reciprocal
from moeq.formats.schemes import MXFP4, NVFP4, SCHEMES, WHOLE, QuantSpec, Scheme, identify

FP8_ELEMENTS = {"F8_E4M3": E4M3, "F8_E4M3FNUZ": E4M3_FNUZ, "F8_E5M2": E5M2}
SCALES = (".weight_scale_inv", ".weight_scale", ".scale")
"""The names of the scales. Each of them multiplies."""
SCALARS = (
    floats(".weight_scale_2", "global_scale", FP32, SCALAR),
    floats(".weight_global_scale", "global_scale", FP32, Reciprocal(), SCALAR),
    floats(".input_scale", "input_scale", FP32, SCALAR),
    floats(".activation_scale", "input_scale", FP32, SCALAR),
    floats(".input_global_scale", "input_scale", FP32, Reciprocal(), SCALAR),
)
"""The scales for a whole matrix, under each name that a format gives them."""
SQUARE_BLOCKS = (128, 64, 32)
"""The sides of the blocks that writers let run past a matrix's edge."""
KERNEL_NAMES = (".w13_weight", ".w2_weight")
"""The names that engines give experts in memory. Under them the bytes may be shuffled, which no shape shows."""


def infer(matrix: StoredMatrix) -> Reading | None:
    """Return the one reading that accounts for all of a matrix's tensors, or None if they leave any doubt."""
    tensors = matrix.tensors
    codes = next((suffix for suffix in (".weight", ".weight_packed") if suffix in tensors), None)
    scales = next((suffix for suffix in SCALES if suffix in tensors), None)
    if codes is None or scales is None or matrix.module.endswith(KERNEL_NAMES):
        return None
    scalars = {field.part: field for field in SCALARS if field.suffix in tensors}
    spec = _weights(matrix, codes, scales)
    if spec is None or spec.scale is None or spec.has_global_scale != ("global_scale" in scalars):
        return None
    fields = Field(codes, tensors[codes].dtype, "codes"), floats(scales, "scales", spec.scale), *scalars.values()
    scheme = with_scale_fmt(_scheme(spec, static="input_scale" in scalars), matrix.checkpoint.quantization)
    reading = replace(Reading.of(matrix, scheme, fields), widens=spec.element not in (E4M3, E2M1))
    return reading if reading.is_complete else None


def _weights(matrix: StoredMatrix, codes_suffix: str, scales_suffix: str) -> QuantSpec | None:
    """Return the spec that the types and shapes of the codes and the scales show, if they show one."""
    codes, scales = matrix.tensors[codes_suffix], matrix.tensors[scales_suffix]
    scale = ELEMENT_OF.get(scales.dtype)
    if len(codes.shape) != 2 or scale is None or not (codes.nbytes and scales.nbytes):
        return None
    if codes.dtype in ("U8", "I8"):
        return next((spec for spec in (MXFP4, NVFP4) if spec.scale == scale), None)
    grid = scales.shape if len(scales.shape) == 2 else (math.prod(scales.shape), 1)
    block = _block(codes.shape, grid, matrix.checkpoint.quantization.get("weight_block_size"))
    if codes.dtype not in FP8_ELEMENTS or scale == E4M3 or block is None:
        return None
    return QuantSpec(FP8_ELEMENTS[codes.dtype], block, E8M0 if scale == E8M0 else FP32)


def _block(shape: tuple[int, ...], grid: tuple[int, ...], declared: list[int] | None) -> tuple[int, int] | None:
    """Return the block that cuts a matrix of `shape` into `grid` scales, or None unless just one does."""
    rows, columns = shape

    def gives_the_grid(height: int, width: int) -> bool:
        return (-(-rows // height), -(-columns // width)) == grid

    if declared and gives_the_grid(*declared):
        return declared[0], declared[1]
    if grid in ((1, 1), (rows, 1)):
        return (WHOLE, WHOLE) if grid == (1, 1) else (1, WHOLE)
    even = None if rows % grid[0] or columns % grid[1] else (rows // grid[0], columns // grid[1])
    side = next((side for side in SQUARE_BLOCKS if gives_the_grid(side, side)), None)
    if side is None:
        return even
    return None if even and even[0] == even[1] != side else (side, side)


def _scheme(weights: QuantSpec, static: bool) -> Scheme:
    """Return the scheme of these weights, with the activations that engines run them with."""
    if weights == NVFP4:
        return SCHEMES["nvfp4" if static else "nvfp4-a16"]
    if weights == MXFP4:
        return SCHEMES["mxfp4-a8"].with_static_activations() if static else SCHEMES["mxfp4"]
    activations = weights if weights.per_tensor else replace(weights, block=(1, weights.block[1]))
    scheme = identify(weights, activations)
    return scheme.with_static_activations() if static else scheme
