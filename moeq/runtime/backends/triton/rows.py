"""The work on rows of activations around the matmuls: activate, rotate, quantize, and combine."""

from dataclasses import dataclass

import triton
import triton.language as tl

from moeq.formats.schemes import QuantSpec
from moeq.runtime.backends.triton.primitives import (
    divide,
    narrow,
    round_mantissa,
    round_through,
    sigmoid,
    start_next,
    wait_for_previous,
    widen,
)
from moeq.runtime.backends.triton.slots import expert_of, is_routed

FUNCTIONS = ("silu", "gelu", "gelu_tanh", "relu2", "relu", "situ")
"""Those that `activate` knows."""
KEEP_NAN = tl.constexpr(tl.PropagateNan.ALL)


@dataclass(frozen=True)
class Rounding:
    """A grid of activations, in the plain numbers that a kernel is specialised on."""

    max: float
    largest_scale: float
    emulated: bool
    """FP4: the values are stored times their scales, as bf16."""
    scale: str
    """static, tensor, or the type in which each group's is rounded."""
    group: int
    """0 for a whole row."""

    @classmethod
    def of(cls, spec: QuantSpec) -> "Rounding":
        assert spec.scale is not None
        scale = spec.scale.name if not spec.per_tensor else "static" if spec.static else "tensor"
        return cls(spec.element.max, spec.largest_scale, spec.element.bits == 4, scale, spec.block[1])


@triton.jit
def _function(x, RULE: tl.constexpr):
    if RULE.function == "silu":
        y = x * sigmoid(x, RULE.alpha)
    elif RULE.function == "gelu":
        y = 0.5 * x * (1 + tl.erf(x * 0.5**0.5))
    elif RULE.function == "gelu_tanh":  # (1 + tanh(z)) / 2 is sigmoid(2 z), and the factor is sqrt(8 / pi)
        y = x * sigmoid(x + 0.044715 * x * x * x, 1.5957691216057308)
    elif RULE.function == "situ":
        y = _softcap(x, RULE.alpha) * sigmoid(x, 1.0)
    else:
        y = tl.where(x < 0, 0.0, x * x if RULE.function == "relu2" else x)
    return y


@triton.jit
def _softcap(x, CAP: tl.constexpr):
    """CAP tanh(x / CAP). Near zero the sigmoid would lose x's digits, so there the series stands in."""
    z = x * (1.0 / CAP)
    return tl.where(tl.abs(z) < 0.06, x * (1 - z * z * (1 / 3)), CAP * (2 * sigmoid(z, 2.0) - 1))


@triton.jit
def activate(sums, RULE: tl.constexpr, GATED: tl.constexpr):
    """float32 [R, C] to [R, C]; or, where eight columns of gate and eight of up take turns, to [R, C / 2]."""
    if GATED:
        rows: tl.constexpr = sums.shape[0]
        width: tl.constexpr = sums.shape[1] // 2
        gate, up = sums.reshape(rows, width // 8, 2, 8).permute(0, 1, 3, 2).reshape(rows, width, 2).split()
        if RULE.up_softcap is not None:
            up = _softcap(up, RULE.up_softcap)
        if RULE.limit is None:
            gate = _function(gate, RULE)
        else:
            up = tl.clamp(up, -1.0 * RULE.limit, 1.0 * RULE.limit, KEEP_NAN)
            if RULE.limit_after:
                gate = tl.minimum(_function(gate, RULE), 1.0 * RULE.limit, KEEP_NAN)
            else:
                gate = _function(tl.minimum(gate, 1.0 * RULE.limit, KEEP_NAN), RULE)
        if RULE.up_offset != 0:
            up += RULE.up_offset
        hidden = gate * up
    else:
        hidden = _function(sums, RULE)
    return hidden


@triton.jit
def _rotate(x, SIZE: tl.constexpr):
    rows: tl.constexpr = x.shape[0]
    width: tl.constexpr = x.shape[1]
    for level in tl.static_range(16):
        if 2 << level <= SIZE:
            first, second = x.reshape(rows, width // (2 << level), 2, 1 << level).permute(0, 1, 3, 2).split()
            x = tl.join(first + second, first - second).permute(0, 1, 3, 2).reshape(rows, width)
    return x * SIZE**-0.5


@triton.jit
def _peak(x, AXIS: tl.constexpr):
    """Compared as integers, so that NaN wins: int8 has no code for it, and only its scale can pass it on."""
    return tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, AXIS).to(tl.float32, bitcast=True)


@triton.jit
def _scale_for(peak, global_scale, ROUNDING: tl.constexpr):
    """As `nearest.scales_for`."""
    if ROUNDING.scale == "e8m0":
        exponent = ((peak.to(tl.int32, bitcast=True) + (1 << 21)) >> 23) - (2 if ROUNDING.emulated else 8)
        scale = tl.minimum((tl.maximum(exponent, 1) << 23).to(tl.float32, bitcast=True), ROUNDING.largest_scale)
    else:
        scale = tl.div_rn(peak, tl.full(peak.shape, ROUNDING.max, tl.float32))
        scale = tl.clamp(scale, 2.0**-126, ROUNDING.largest_scale, KEEP_NAN)
        if ROUNDING.scale == "e4m3":
            scale = tl.maximum(round_mantissa(tl.minimum(tl.div_rn(scale, global_scale), 448.0), 3, 2.0**-6), 2.0**-9)
    return scale


@triton.jit
def store_rows(x, out, row, present, first_column, ROUNDING: tl.constexpr):
    """Round float32 [R, C] and write it, with its scales, to the `present` ones of `row` [R] in `out`, a `Rows`."""
    rows: tl.constexpr = x.shape[0]
    width: tl.constexpr = x.shape[1]
    if ROUNDING is not None:
        groups: tl.constexpr = width // (ROUNDING.group or width)
        x = x.reshape(rows, groups, width // groups)
        whole = tl.full([rows, groups], 1.0, tl.float32)
        if out.whole is not None:
            whole *= tl.load(out.whole)
        if ROUNDING.scale == "static":
            scale = whole
        elif ROUNDING.scale == "tensor":
            scale = _scale_for(whole, None, ROUNDING)
        else:
            scale = _scale_for(_peak(x, 2), whole, ROUNDING)
        x = divide(x, (scale * whole if ROUNDING.scale == "e4m3" else scale)[:, :, None])
        if ROUNDING.emulated:
            x = round_mantissa(tl.clamp(x, -6.0, 6.0, KEEP_NAN), 1, 1.0) * scale[:, :, None]
        x = x.reshape(rows, width)
        if out.scales is not None:
            count = tl.cdiv(out.width, ROUNDING.group) if ROUNDING.group else 1
            group = first_column // (width // groups) + tl.arange(0, groups)
            tl.store(out.scales + row[:, None] * count + group, scale, present[:, None] & (group < count))
    column = first_column + tl.arange(0, width)
    pointers = out.data + row[:, None].to(tl.int64) * out.width + column
    tl.store(pointers, narrow(x, out.data.dtype.element_ty), present[:, None] & (column < out.width))


@triton.jit(do_not_specialize=["rows", "top_k", "known"])
def prepare_rows(
    source,
    out,
    choice,
    weights,
    topk_ids,
    rows,
    source_width,
    top_k,
    known,
    DTYPE: tl.constexpr,
    SPLIT: tl.constexpr,
    RULE: tl.constexpr,
    GATED: tl.constexpr,
    ROTATION: tl.constexpr,
    ROUNDING: tl.constexpr,
    PEAK_ONLY: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    EARLY: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """Make a matmul's input from tokens, from hidden rows, or from the SPLIT partial sums [SPLIT, rows, N] of those.

    With `weights`, row r is token r // top_k times slot r's weight. PEAK_ONLY just raises `out.whole` to the peak.
    With `topk_ids`, rows of padding are left out.
    """
    start_next(OVERLAP and EARLY)
    wait_for_previous(OVERLAP)
    start_next(OVERLAP and not EARLY)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    present = row < rows
    read: tl.constexpr = 2 * WIDTH if SPLIT > 1 and GATED else WIDTH
    column = tl.program_id(1) * read + tl.arange(0, read)
    if weights is None:
        if topk_ids is not None:
            present = is_routed(topk_ids, row, present, top_k, known)
        pointers = source + row[:, None].to(tl.int64) * source_width + column
        mask = present[:, None] & (column < source_width)
    else:
        pointers = source + (row // top_k)[:, None].to(tl.int64) * source_width + column
        local = expert_of(choice, row, present, known) >= 0
        mask = local[:, None] & (column < source_width)
    x = widen(tl.load(pointers, mask, 0.0))
    if weights is not None:
        x = round_through(x * widen(tl.load(weights + row, local, 0.0))[:, None], DTYPE)
    if SPLIT > 1:
        for _ in tl.static_range(1, SPLIT):
            pointers += rows.to(tl.int64) * source_width
            x += tl.load(pointers, mask, 0.0)
        x = round_through(activate(x, RULE, GATED), DTYPE)
    if ROTATION:
        x = _rotate(x, ROTATION)
    if PEAK_ONLY:
        tl.atomic_max(out.whole, tl.max(tl.abs(x)), sem="relaxed")
    else:
        store_rows(x, out, row, present, tl.program_id(1) * WIDTH, ROUNDING)


@triton.jit(do_not_specialize=["known"])
def combine(
    source,
    out,
    choice,
    weights,
    known,
    source_width,
    width,
    TOP_K: tl.constexpr,
    SPLIT: tl.constexpr,
    WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """source [SPLIT, tokens x TOP_K, source_width] to out [tokens, width], summed in one fixed order."""
    start_next(OVERLAP)
    chunks = tl.cdiv(width, WIDTH)
    token = (tl.program_id(0) // chunks).to(tl.int64)
    column = tl.program_id(0) % chunks * WIDTH + tl.arange(0, WIDTH)
    rank = tl.arange(0, triton.next_power_of_2(TOP_K))
    slot = token * TOP_K + rank
    present = expert_of(choice, slot, rank < TOP_K, known) >= 0
    weight = tl.full(rank.shape, 1.0, tl.float32)
    if weights is not None:
        weight = tl.where(present, widen(tl.load(weights + slot, rank < TOP_K, 0.0)), 0.0)
    wait_for_previous(OVERLAP)
    pointers, mask = source + slot[:, None] * source_width + column, present[:, None] & (column < source_width)
    rows = widen(tl.load(pointers, mask, 0.0))
    for _ in tl.static_range(1, SPLIT):
        pointers += (tl.num_programs(0) // chunks).to(tl.int64) * TOP_K * source_width
        rows += tl.load(pointers, mask, 0.0)
    total = tl.sum(rows * weight[:, None], 0)
    tl.store(out + token * width + column, narrow(total, out.dtype.element_ty), column < width)
