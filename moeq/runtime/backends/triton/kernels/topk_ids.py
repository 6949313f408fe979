"""Device functions that read `topk_ids`, in which an id that is out of range counts as -1."""

import triton
import triton.language as tl


@triton.jit
def load_local_expert(topk_ids, expert_map, slot, mask, num_global_experts):
    """Return each slot's expert as an index into this rank's weights, or -1 if it has none here."""
    expert = tl.load(topk_ids + slot, mask, -1)
    in_range = (expert >= 0) & (expert < num_global_experts)
    if expert_map is not None:
        expert = tl.load(expert_map + expert, in_range, -1)
    return tl.where(in_range, expert, -1).to(tl.int32)


@triton.jit
def is_routed(topk_ids, token, mask, top_k, num_global_experts):
    """Return whether each token chose any expert, local or not. A token that chose none is padding."""
    num_chosen = tl.zeros(token.shape, tl.int32)
    for rank in range(top_k):
        expert = tl.load(topk_ids + token * top_k + rank, mask, -1)
        num_chosen += ((expert >= 0) & (expert < num_global_experts)).to(tl.int32)
    return num_chosen > 0
