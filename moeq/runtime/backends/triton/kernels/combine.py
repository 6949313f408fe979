"""The kernel that adds up each token's expert outputs, weighted by the router."""

import triton
import triton.language as tl

from moeq.runtime.backends.triton.arch.hopper import gdc_launch_dependents, gdc_wait
from moeq.runtime.backends.triton.arch.numerics import from_float32, to_float32
from moeq.runtime.backends.triton.kernels.topk_ids import load_local_expert


@triton.jit(do_not_specialize=["num_global_experts"])
def combine(
    expert_out,
    out,
    topk_ids,
    expert_map,
    topk_weights,
    num_global_experts,
    padded_hidden_size,
    hidden_size,
    TOP_K: tl.constexpr,
    SPLIT_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Sum `expert_out` [SPLIT_K, slots, padded_hidden_size] into `out` [tokens, hidden_size], in one fixed order.

    Each program takes BLOCK_N columns of one token. Without `topk_weights`, every weight is 1.
    """
    gdc_launch_dependents(USE_PDL)
    programs_per_token = tl.cdiv(hidden_size, BLOCK_N)
    token = (tl.program_id(0) // programs_per_token).to(tl.int64)
    column = tl.program_id(0) % programs_per_token * BLOCK_N + tl.arange(0, BLOCK_N)
    rank = tl.arange(0, triton.next_power_of_2(TOP_K))
    slot = token * TOP_K + rank
    is_local = load_local_expert(topk_ids, expert_map, slot, rank < TOP_K, num_global_experts) >= 0
    weight = tl.full(rank.shape, 1.0, tl.float32)
    if topk_weights is not None:
        weight = tl.where(is_local, to_float32(tl.load(topk_weights + slot, rank < TOP_K, 0.0)), 0.0)
    gdc_wait(USE_PDL)
    pointers = expert_out + slot[:, None] * padded_hidden_size + column
    mask = is_local[:, None] & (column < padded_hidden_size)
    rows = to_float32(tl.load(pointers, mask, 0.0))
    for _ in tl.static_range(1, SPLIT_K):
        num_tokens = (tl.num_programs(0) // programs_per_token).to(tl.int64)
        pointers += num_tokens * TOP_K * padded_hidden_size
        rows += tl.load(pointers, mask, 0.0)
    total = tl.sum(rows * weight[:, None], 0)
    tl.store(out + token * hidden_size + column, from_float32(total, out.dtype.element_ty), column < hidden_size)
