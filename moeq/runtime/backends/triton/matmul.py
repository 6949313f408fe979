"""The one grouped matmul kernel, for both projections and every scheme.

By default the weights are the left operand. That is the one which Hopper's tensor cores take from registers, so codes
are unpacked where they are used; and a few tokens then cost a tile of 16 columns rather than one of 64 rows.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from moeq.formats.moe import Activation
from moeq.runtime.backends.triton import packing
from moeq.runtime.backends.triton.primitives import (
    convert,
    dot,
    prefetch,
    round_through,
    start_next,
    wait_for_dots,
    wait_for_previous,
)
from moeq.runtime.backends.triton.rows import Rounding, activate, store_rows
from moeq.runtime.backends.triton.slots import expert_of
from moeq.runtime.backends.triton.unpack import for_each_row, scale_values, unpack

SCALE_RANGE = tl.constexpr(packing.SCALE_RANGE)


class Rows(NamedTuple):
    """Activations [rows, width]; their scales [rows, groups]; and the static scale, or the peak, of the whole."""

    data: Any
    scales: Tensor | None
    whole: Tensor | None
    width: int


@dataclass(frozen=True)
class Job:
    """What one launch does besides multiplying."""

    first: bool
    """Gather tokens and write sorted rows; otherwise read sorted rows and scatter them to their slots."""
    x_group: int
    """Columns of the input that share a scale; 0 for all."""
    ragged: bool
    """The last step reaches past the end of a row."""
    early: bool
    """The choice of experts is older than the previous kernel."""
    overlap: bool
    activation: Activation | None = None
    gated: bool = False
    rounding: Rounding | None = None
    dtype: Any = None
    """The model's type, which hidden values pass through before `rounding`."""


@triton.jit(do_not_specialize=["slots", "slots_per_row", "known", "span", "ahead"])
def grouped_matmul(
    x,
    x_tma,
    w,
    w_tma,
    out,
    choice,
    order,
    tiles,
    ahead,
    slots,
    slots_per_row,
    known,
    span,
    N,
    K,
    factor_count,
    FORM: tl.constexpr,
    TILE: tl.constexpr,
    JOB: tl.constexpr,
):
    """Program (p, s) takes one tile of rows through `span` tiles of channels, over share s of the columns.

    Without `tiles` nothing was sorted, and each slot is a tile of its own. The first `ahead` columns of
    the weights are asked of L2 while the previous kernel still runs.
    """
    wait_for_previous(JOB.overlap and not JOB.early)
    span = span if TILE.span > 1 else 1
    runs = tl.cdiv(N, TILE.channels * span)
    tile = tl.program_id(0) // runs
    if tiles is None:
        expert, start, rows, run = expert_of(choice, tile, True, known), tile, 1, tl.program_id(0) % runs
    else:
        entry = tiles + tile * 4
        expert, start, rows, first_tile = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)
        band, place = tl.maximum(tl.cdiv(rows, TILE.tokens), 1), tl.program_id(0) - first_tile * runs
        skipped = place % band * TILE.tokens
        start, rows, run = start + skipped, rows - skipped, place // band
    share = tl.cdiv(tl.cdiv(K, TILE.depth), tl.num_programs(1)) * TILE.depth
    k0 = tl.program_id(1) * share if TILE.split > 1 else 0
    k1 = tl.minimum(k0 + share, K) if TILE.split > 1 else K
    steps = tl.cdiv(k1 - k0, TILE.depth)
    tl.assume(steps > 0)
    n0 = run * TILE.channels * span
    if ahead is not None and expert >= 0:
        _prefetch(w, expert, n0, k0, tl.minimum(k0 + ahead, k1), N, K, FORM, TILE)
    wait_for_previous(JOB.overlap and JOB.early)
    start_next(JOB.overlap)

    if expert >= 0:
        work = (expert, start, rows, n0, span, k0, steps)
        sizes = (slots, slots_per_row, N, K, factor_count)
        if TILE.short == 0 or rows > TILE.short:
            _tiles(x, x_tma, w, w_tma, out, order, work, sizes, TILE.tokens, FORM, TILE, JOB)
        else:
            _tiles(x, None, w, w_tma, out, order, work, sizes, TILE.short, FORM, TILE, JOB)


@triton.jit
def _prefetch(w, expert, n0, k0, k1, N, K, FORM: tl.constexpr, TILE: tl.constexpr):
    rows: tl.constexpr = TILE.channels
    first = expert.to(tl.int64) * N + n0
    if FORM.codec == "plain":
        prefetch(w.codes + first * K + k0, K, k1 - k0, N - n0, rows, 32 * TILE.warps)
    else:
        prefetch(
            w.codes + (first // 16 * K + k0) * 2, K * 2, (k1 - k0) * 2, (N - n0) // 16, rows // 16, 32 * TILE.warps
        )


@triton.jit
def _tiles(
    x,
    x_tma,
    w,
    w_tma,
    out,
    order,
    work,
    sizes,
    HEIGHT: tl.constexpr,
    FORM: tl.constexpr,
    TILE: tl.constexpr,
    JOB: tl.constexpr,
):
    expert, start, rows, n0, span, k0, steps = work
    slots, slots_per_row, N, K, factor_count = sizes
    row, present = start + tl.arange(0, HEIGHT), tl.arange(0, HEIGHT) < rows
    slot = row if order is None else tl.load(order + row, present, 0)
    source, target = (
        ((slot.to(tl.uint32) // slots_per_row.to(tl.uint32)).to(tl.int32), row) if JOB.first else (row, slot)
    )
    if TILE.split > 1:
        target += tl.program_id(1) * slots
    x_scale = None
    if x.scales is not None and JOB.x_group == 0:
        x_scale = _load_vector(x.scales + source, present, not TILE.tokens_left, TILE)
    if TILE.span == 1:
        if not TILE.tokens_left:  # they take few registers, and their latency is hidden
            factors, bias = _channel_terms(w, expert, n0, N, factor_count, TILE)
        sums = _sums(x, x_tma, w, w_tma, source, present, start, expert, n0, k0, steps, N, K, FORM, TILE, JOB)
        if TILE.tokens_left:
            factors, bias = _channel_terms(w, expert, n0, N, factor_count, TILE)
        _finish(sums, factors, bias, x_scale, out, target, present, n0, w, JOB)
    else:
        for i in tl.range(0, tl.minimum(tl.cdiv(N - n0, TILE.channels), span), flatten=True):
            n = n0 + i * TILE.channels
            sums = _sums(x, x_tma, w, w_tma, source, present, start, expert, n, k0, steps, N, K, FORM, TILE, JOB)
            factors, bias = _channel_terms(w, expert, n, N, factor_count, TILE)
            _finish(sums, factors, bias, x_scale, out, target, present, n, w, JOB)


@triton.jit
def _sums(
    x,
    x_tma,
    w,
    w_tma,
    source,
    present,
    start,
    expert,
    n,
    k0,
    steps,
    N,
    K,
    FORM: tl.constexpr,
    TILE: tl.constexpr,
    JOB: tl.constexpr,
):
    """float32 [tokens, channels], with the scales of groups applied."""
    height: tl.constexpr = source.shape[0]
    w_grouped: tl.constexpr = FORM.group > 0 and not FORM.folded
    grouped: tl.constexpr = w_grouped or JOB.x_group > 0
    exact: tl.constexpr = tl.int32 if x.data.dtype.element_ty == tl.int8 else tl.float32
    shape: tl.constexpr = (height, TILE.channels) if TILE.tokens_left else (TILE.channels, height)
    total = tl.zeros(shape, tl.float32 if grouped else exact)
    x_rows = x.data + source[:, None].to(tl.int64) * x.width
    if grouped and TILE.rescale:  # `total` is then in units of the current scales, and the tensor cores add to it
        x_unit, w_unit = _group_scales(x, w, source, present, expert, n, k0, N, K, FORM, TILE, JOB)
        x_peak = tl.maximum(x_unit, 2.0**-102)
        x_unit = tl.maximum(x_unit, x_peak / SCALE_RANGE)

    for step in tl.range(0, steps, num_stages=TILE.stages if grouped else None):
        k = k0 + step * TILE.depth
        if x_tma is None:
            column = k + tl.arange(0, TILE.depth)
            mask = present[:, None] & (column < x.width) if JOB.ragged else present[:, None]
            tokens = tl.load(x_rows + column, mask, 0.0)
        else:
            tokens = x_tma.load([start, k])
        weights = _load_weights(w, w_tma, expert, n, k, N, K, tokens.dtype, FORM, TILE, JOB.ragged)
        converted: tl.constexpr = weights.dtype != tokens.dtype and tokens.dtype.primitive_bitwidth == 16
        if converted:
            weights = convert(weights, tokens.dtype)
        left, right = (tokens, weights.T) if TILE.tokens_left else (weights, tokens.T)

        if not grouped:
            total = dot(left, right, total)
            if converted or FORM.codec != "plain":
                wait_for_dots()
        elif not TILE.rescale:
            x_scale, w_scale = _group_scales(x, w, source, present, expert, n, k, N, K, FORM, TILE, JOB)
            total += dot(left, right, tl.zeros(shape, exact)).to(tl.float32) * _global_scale(
                x_scale, w_scale, FORM, TILE, JOB
            )
        else:
            total = dot(left, right, total)
            k = k0 + tl.minimum(step + 1, steps - 1) * TILE.depth
            x_scale, w_scale = _group_scales(x, w, source, present, expert, n, k, N, K, FORM, TILE, JOB)
            x_peak = tl.maximum(x_peak, x_scale)
            x_scale = tl.maximum(x_scale, x_peak / SCALE_RANGE)
            x_ratio, w_ratio, x_unit, w_unit = x_unit / x_scale, w_unit / w_scale, x_scale, w_scale
            # Under an `if`, the wait for the tensor cores comes last, and the rest of the step runs beside them.
            if FORM.codec != "plain" or TILE.span > 1 or step + 1 < steps:
                total *= _global_scale(x_ratio, w_ratio, FORM, TILE, JOB)

    if grouped and TILE.rescale:
        total *= _global_scale(x_unit, w_unit, FORM, TILE, JOB)
    return (total if TILE.tokens_left else total.T).to(tl.float32)


@triton.jit
def _group_scales(x, w, source, present, expert, n, k, N, K, FORM: tl.constexpr, TILE: tl.constexpr, JOB: tl.constexpr):
    """Of the tokens and of the weights, for the step at column k. Those that do not change within a row are 1."""
    x_scale, w_scale = 1.0, 1.0
    if JOB.x_group > 0:
        x_scale = tl.load(x.scales + source * tl.cdiv(x.width, JOB.x_group) + k // JOB.x_group, present, 0.0)
    if FORM.group > 0 and not FORM.folded:
        w_scale = scale_values(_load_scales(w, expert, n, k, N, K, FORM, TILE, False), FORM)
    return x_scale, w_scale


@triton.jit
def _global_scale(x_scale, w_scale, FORM: tl.constexpr, TILE: tl.constexpr, JOB: tl.constexpr):
    """The product of what `_group_scales` gives, shaped like the sums."""
    token_axis: tl.constexpr = 0 if TILE.tokens_left else 1
    if JOB.x_group > 0:
        x_scale = x_scale.expand_dims(1 - token_axis)
    if FORM.group > 0 and not FORM.folded:
        w_scale = for_each_row(w_scale, TILE.channels).expand_dims(token_axis)
    return x_scale * w_scale


@triton.jit
def _load_tile(matrix, first, rows, stride, start, ROWS: tl.constexpr, COLUMNS: tl.constexpr, RAGGED: tl.constexpr):
    """[ROWS, COLUMNS] from row `first` and column `start`. Past `rows` rows it repeats the last; past a row, zeros."""
    column = start + tl.arange(0, COLUMNS)
    pointers = matrix + first * stride + (tl.minimum(tl.arange(0, ROWS), rows - 1)[:, None] * stride + column)
    return tl.load(pointers, (column < stride)[None, :], 0.0) if RAGGED else tl.load(pointers)


@triton.jit
def _load_weights(
    w, w_tma, expert, n, k, N, K, DTYPE: tl.constexpr, FORM: tl.constexpr, TILE: tl.constexpr, RAGGED: tl.constexpr
):
    """[channels, depth]."""
    first = expert.to(tl.int64) * N + n
    if FORM.codec != "plain":
        words = _load_tile(
            w.codes, first // 16, (N - n) // 16, 2 * K, 2 * k, TILE.channels // 16, 2 * TILE.depth, RAGGED
        )
        scales = _load_scales(w, expert, n, k, N, K, FORM, TILE, RAGGED) if FORM.folded else None
        weights = unpack(words, scales, DTYPE, FORM)
    elif w_tma is None:
        weights = _load_tile(w.codes, first, N - n, K, k, TILE.channels, TILE.depth, RAGGED)
    else:
        weights = w_tma.load([expert * N + n, k])
    return weights


@triton.jit
def _load_scales(w, expert, n, k, N, K, FORM: tl.constexpr, TILE: tl.constexpr, RAGGED: tl.constexpr):
    """The words that hold one step's scales: [slabs or blocks, words]."""
    rows: tl.constexpr = FORM.block_rows or 16
    words: tl.constexpr = 2 if FORM.scales == "block" else 16 if FORM.scales == "fp32" else 8
    columns: tl.constexpr = 2 * FORM.group if FORM.scales == "e8m0" or FORM.scales == "e5m3" else FORM.group
    count = tl.cdiv(N, rows)
    return _load_tile(
        w.scales,
        expert.to(tl.int64) * count + n // rows,
        count - n // rows,
        tl.cdiv(K, columns) * words,
        k // columns * words,
        max(TILE.channels // rows, 1),
        max(TILE.depth // columns, 1) * words,
        RAGGED,
    )


@triton.jit
def _load_vector(pointers, mask, SPREAD: tl.constexpr, TILE: tl.constexpr):
    """A vector for the epilogue. One that is SPREAD over each thread's registers is best loaded once and shared.

    Left alone, the compiler would have every thread work out and load each of the values that it needs.
    """
    if SPREAD and pointers.shape[0] > 32:
        copies = tl.zeros([1, max(32 * TILE.warps // pointers.shape[0], 2)], tl.int32)
        vector = tl.max(tl.load(pointers[:, None] + copies, mask[:, None], 0.0), 1)
    else:
        vector = tl.load(pointers, mask, 0.0)
    return vector


@triton.jit
def _channel_terms(w, expert, n, N, factor_count, TILE: tl.constexpr):
    """The factors and the bias [1, channels], where the weights have them."""
    channel = n + tl.arange(0, TILE.channels)
    factors, bias = 1.0, 0.0
    if w.factors is not None:
        place = expert * factor_count + (channel & tl.where(factor_count == N, -1, 15))
        factors = _load_vector(w.factors + place, channel < N, TILE.tokens_left, TILE)[None, :]
    if w.bias is not None:
        once = channel < tl.where(tl.program_id(1) == 0, N, 0)
        bias = _load_vector(w.bias + expert * N + channel, once, TILE.tokens_left, TILE)[None, :]
    return factors, bias


@triton.jit
def _finish(sums, factors, bias, x_scale, out, target, present, n, w, JOB: tl.constexpr):
    rule: tl.constexpr = JOB.activation
    rounding: tl.constexpr = JOB.rounding
    if w.factors is not None:
        sums *= factors
    if x_scale is not None:
        sums *= x_scale[:, None]
    if w.bias is not None:
        sums += bias
    if rule is not None:
        sums = activate(sums, rule, JOB.gated)
        if rounding is not None:
            sums = round_through(sums, JOB.dtype)
    store_rows(sums, out, target, present, n // 2 if JOB.gated else n, rounding)
