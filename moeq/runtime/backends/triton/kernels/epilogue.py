"""The grouped matmul's epilogue, which scales, biases, activates, quantizes and stores a tile of sums."""

from dataclasses import dataclass

import triton
import triton.language as tl

from moeq.formats.moe import Activation
from moeq.runtime.backends.triton.arch.intrinsics import round_through
from moeq.runtime.backends.triton.kernels.activation import activate
from moeq.runtime.backends.triton.kernels.decode_weights import SLAB_ROWS
from moeq.runtime.backends.triton.kernels.quantize import quantize_and_store
from moeq.runtime.backends.triton.layer_info import ActivationQuant


@dataclass(frozen=True)
class Epilogue:
    """What one launch of the grouped matmul does to its sums after the scales and the bias. By default, nothing."""

    activation: Activation | None = None
    gated: bool = False
    quant: ActivationQuant | None = None
    dtype: tl.dtype | None = None
    """The model's type, to which activated values are rounded before they are quantized."""


@triton.jit
def finish_tile(
    acc, w, channel_scales, row_scales, bias, out, out_row, row_mask, n, EPILOGUE: tl.constexpr, CAPS: tl.constexpr
):
    """Apply the scales, the bias and the `Epilogue` to the sums [M, BLOCK_N] of the channels from n on, and store."""
    ACTIVATION: tl.constexpr = EPILOGUE.activation
    QUANT: tl.constexpr = EPILOGUE.quant
    if w.channel_scales is not None:
        acc *= channel_scales
    if row_scales is not None:
        acc *= row_scales[:, None]
    if w.bias is not None:
        acc += bias
    if ACTIVATION is not None:
        acc = activate(acc, ACTIVATION, EPILOGUE.gated, CAPS)
        if QUANT is not None:
            acc = round_through(acc, EPILOGUE.dtype, CAPS)
    first_column = n // 2 if EPILOGUE.gated else n
    quantize_and_store(acc, out, out_row, row_mask, first_column, None, QUANT, CAPS)


@triton.jit
def load_channel_terms(w, expert, n, size, TILE: tl.constexpr, CAPS: tl.constexpr):
    """Return the channel scales and the bias [1, BLOCK_N] from channel n on, or 1 and 0 where the weights have none."""
    channel = n + tl.arange(0, TILE.BLOCK_N)
    scales, bias = 1.0, 0.0
    if w.channel_scales is not None:
        first = expert * size.num_channel_scales
        index = first + (channel & tl.where(size.num_channel_scales == size.N, -1, SLAB_ROWS - 1))
        scales = load_vector(w.channel_scales + index, channel < size.N, not TILE.SWAP_AB, TILE, CAPS)[None, :]
    if w.bias is not None:
        in_first_split = channel < tl.where(tl.program_id(1) == 0, size.N, 0)  # split-K must add the bias only once
        bias = load_vector(w.bias + expert * size.N + channel, in_first_split, not TILE.SWAP_AB, TILE, CAPS)[None, :]
    return scales, bias


@triton.jit
def load_vector(pointers, mask, SPREAD: tl.constexpr, TILE: tl.constexpr, CAPS: tl.constexpr):
    """Load a vector that the epilogue broadcasts over a tile.

    SPREAD says that each thread needs many of its values. The vector is then loaded once and shared through a
    reduction; left alone, the compiler would have every thread work out and load each value that it needs.
    """
    if SPREAD and pointers.shape[0] > CAPS.warp_size:
        copies = tl.zeros([1, max(CAPS.warp_size * TILE.num_warps // pointers.shape[0], 2)], tl.int32)
        vector = tl.max(tl.load(pointers[:, None] + copies, mask[:, None], 0.0), 1)
    else:
        vector = tl.load(pointers, mask, 0.0)
    return vector
