"""The grouped matmul's loop over K, which multiplies tiles and applies the scales of groups."""

from dataclasses import dataclass

import triton
import triton.language as tl

from moeq.formats.schemes import SMALLEST_SCALE
from moeq.runtime.backends.triton import weight_format
from moeq.runtime.backends.triton.arch.float_bits import FNUZ_FACTOR
from moeq.runtime.backends.triton.arch.hopper import wait_for_dots
from moeq.runtime.backends.triton.arch.intrinsics import scale_ratio
from moeq.runtime.backends.triton.arch.numerics import as_fnuz, dot, to_16_bits
from moeq.runtime.backends.triton.kernels.decode_weights import decode_scales, expand_to_channels
from moeq.runtime.backends.triton.kernels.load_weights import load_scale_words, load_weight_tile

SCALE_RANGE = tl.constexpr(weight_format.SCALE_RANGE)
SMALLEST_TOP_SCALE = tl.constexpr(SMALLEST_SCALE * weight_format.SCALE_RANGE)
"""The smallest number that is still a normal float32 after division by `SCALE_RANGE`."""


@dataclass(frozen=True)
class Mainloop:
    """How one launch of the grouped matmul reads its input."""

    gather_tokens: bool
    """Whether the launch gathers tokens into sorted rows (w13), or scatters sorted rows to their slots (w2)."""
    x_group_size: int
    """The number of input columns that share a scale, or 0 if a whole row does."""
    ragged_k: bool
    """Whether the last step reaches past the end of a row, so that loads need a mask."""


@triton.constexpr_function
def _has_unfolded_scales(format):
    """Return whether the weights have group scales that multiply each step's product."""
    return format.group_size > 0 and not format.folded


@triton.jit
def accumulate(
    x,
    x_tma,
    w,
    w_tma,
    x_row,
    row_mask,
    n,
    work,
    size,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
    MAINLOOP: tl.constexpr,
    CAPS: tl.constexpr,
):
    """Return float32 [M, BLOCK_N]: these rows of x times the channels from n on, with the scales of groups applied.

    Scales that change along K multiply each step's product. With `TILE.RESCALE_ACC`, the accumulator is instead kept
    in units of the current step's scales, so that the tensor cores can add to it, and is rescaled between steps.
    """
    BLOCK_M: tl.constexpr = x_row.shape[0]
    SCALES_IN_LOOP: tl.constexpr = _has_unfolded_scales(FORMAT) or MAINLOOP.x_group_size > 0
    DOT_TYPE: tl.constexpr = tl.int32 if x.data.dtype.element_ty == tl.int8 else tl.float32
    FNUZ: tl.constexpr = CAPS.fp8_is_fnuz and x.data.dtype.element_ty.is_fp8()
    DECODES: tl.constexpr = FORMAT.word_layout != "plain"
    # The wait for one step's products can come after the next loads are issued, unless the loop touches the sums.
    WAITS_LATE: tl.constexpr = DECODES and not SCALES_IN_LOOP and TILE.N_TILES_PER_CTA == 1
    ACC_SHAPE: tl.constexpr = (TILE.BLOCK_N, BLOCK_M) if TILE.SWAP_AB else (BLOCK_M, TILE.BLOCK_N)
    acc = tl.zeros(ACC_SHAPE, tl.float32 if SCALES_IN_LOOP else DOT_TYPE)
    x_pointers = x.data + x_row[:, None].to(tl.int64) * x.width
    if SCALES_IN_LOOP and TILE.RESCALE_ACC:
        x_unit = _x_group_scale(x, x_row, row_mask, work.k_start, MAINLOOP)
        w_unit = _w_group_scale(w, work.expert, n, work.k_start, size, FORMAT, TILE)
        x_top_scale = tl.maximum(x_unit, SMALLEST_TOP_SCALE)
        x_unit = tl.maximum(x_unit, x_top_scale / SCALE_RANGE)

    for step in tl.range(0, work.k_steps, num_stages=TILE.num_stages if SCALES_IN_LOOP else None):
        k = work.k_start + step * TILE.BLOCK_K
        if x_tma is None:
            column = k + tl.arange(0, TILE.BLOCK_K)
            mask = row_mask[:, None] & (column < x.width) if MAINLOOP.ragged_k else row_mask[:, None]
            x_tile = tl.load(x_pointers + column, mask, 0.0)
        else:
            x_tile = x_tma.load([work.first_row, k])
        if WAITS_LATE:
            wait_for_dots(CAPS)
        w_tile = load_weight_tile(
            w, w_tma, work.expert, n, k, size, x_tile.dtype, FORMAT, TILE, MAINLOOP.ragged_k, CAPS
        )
        CONVERT_WEIGHTS: tl.constexpr = w_tile.dtype != x_tile.dtype and x_tile.dtype.primitive_bitwidth == 16
        if CONVERT_WEIGHTS:
            w_tile = to_16_bits(w_tile, x_tile.dtype)
        if FNUZ:
            w_tile = as_fnuz(w_tile)
        a, b = (w_tile, x_tile.T) if TILE.SWAP_AB else (x_tile, w_tile.T)

        if not SCALES_IN_LOOP:
            acc = dot(a, b, acc)
            if (CONVERT_WEIGHTS or DECODES) and not WAITS_LATE:
                wait_for_dots(CAPS)
        elif not TILE.RESCALE_ACC:
            x_scale = _x_group_scale(x, x_row, row_mask, k, MAINLOOP)
            w_scale = _w_group_scale(w, work.expert, n, k, size, FORMAT, TILE)
            product = dot(a, b, tl.zeros(ACC_SHAPE, DOT_TYPE)).to(tl.float32)
            acc += product * _scale_tile(x_scale, w_scale, FORMAT, TILE, MAINLOOP)
        else:
            acc = dot(a, b, acc)
            next_k = work.k_start + tl.minimum(step + 1, work.k_steps - 1) * TILE.BLOCK_K
            x_scale = _x_group_scale(x, x_row, row_mask, next_k, MAINLOOP)
            w_scale = _w_group_scale(w, work.expert, n, next_k, size, FORMAT, TILE)
            x_top_scale = tl.maximum(x_top_scale, x_scale)
            x_scale = tl.maximum(x_scale, x_top_scale / SCALE_RANGE)
            x_ratio, w_ratio = scale_ratio(x_unit, x_scale, CAPS), scale_ratio(w_unit, w_scale, CAPS)
            x_unit, w_unit = x_scale, w_scale
            # Under an `if`, the wait for the tensor cores comes last, and the rest of the step runs beside them.
            if DECODES or TILE.N_TILES_PER_CTA > 1 or step + 1 < work.k_steps:
                acc *= _scale_tile(x_ratio, w_ratio, FORMAT, TILE, MAINLOOP)

    if SCALES_IN_LOOP and TILE.RESCALE_ACC:
        acc *= _scale_tile(x_unit, w_unit, FORMAT, TILE, MAINLOOP)
    if FNUZ:  # both operands were read at half their values
        acc *= FNUZ_FACTOR * FNUZ_FACTOR
    return (acc.T if TILE.SWAP_AB else acc).to(tl.float32)


@triton.jit
def _x_group_scale(x, x_row, row_mask, k, MAINLOOP: tl.constexpr):
    """Return the scale of each row of x at column k, or 1 if x's scales do not change along K."""
    GROUP_SIZE: tl.constexpr = MAINLOOP.x_group_size
    scale = 1.0
    if GROUP_SIZE > 0:
        scale = tl.load(x.scales + x_row * tl.cdiv(x.width, GROUP_SIZE) + k // GROUP_SIZE, row_mask, 0.0)
    return scale


@triton.jit
def _w_group_scale(w, expert, n, k, size, FORMAT: tl.constexpr, TILE: tl.constexpr):
    """Return the scales of the weights' tile at (n, k), or 1 if none multiply the step's product."""
    scale = 1.0
    if _has_unfolded_scales(FORMAT):
        scale = decode_scales(load_scale_words(w, expert, n, k, size, FORMAT, TILE, RAGGED_K=False), FORMAT)
    return scale


@triton.jit
def _scale_tile(x_scale, w_scale, FORMAT: tl.constexpr, TILE: tl.constexpr, MAINLOOP: tl.constexpr):
    """Return the outer product of x's and the weights' group scales, shaped to multiply the accumulator."""
    M_AXIS: tl.constexpr = 1 if TILE.SWAP_AB else 0
    if MAINLOOP.x_group_size > 0:
        x_scale = x_scale.expand_dims(1 - M_AXIS)
    if _has_unfolded_scales(FORMAT):
        w_scale = expand_to_channels(w_scale, TILE.BLOCK_N).expand_dims(M_AXIS)
    return x_scale * w_scale
