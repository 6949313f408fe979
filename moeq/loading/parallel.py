"""The group of ranks that share a layer, and the parts of it that one rank runs."""

from collections.abc import Sequence
from dataclasses import replace

import torch.distributed as dist

from moeq.checkpoint.layers import Layer
from moeq.errors import MoeqError, look_up
from moeq.loading.block import MoEBlockParts
from moeq.runtime.parallel.dispatch import DISPATCHES, MaskedAllToAll, ParallelContext, PartialSum
from moeq.runtime.parallel.partition import Partition


def parallel_context(
    layer: Layer,
    *,
    tp: int,
    ep: int,
    dispatch: str | None,
    capacity: int | None,
    placement: Sequence[Sequence[int]] | None,
    group: "dist.ProcessGroup | None",
    reduce_results: bool,
    rank: int | None,
) -> ParallelContext:
    """Check the parallel keywords of `FusedMoE.from_checkpoint`, and return this rank's context for a layer."""
    partition = Partition.of(layer.shape, layer.scheme, tp, ep, placement)
    dispatch_class = look_up("dispatch", dispatch or "all-reduce", DISPATCHES)
    is_masked = dispatch_class is MaskedAllToAll
    is_positive = type(capacity) is int and capacity > 0
    if (is_masked and not is_positive) or (not is_masked and capacity is not None):
        raise MoeqError("dispatch='masked', and no other, takes capacity=N: the most tokens for one rank from another.")
    if not reduce_results:
        if dispatch is not None:
            raise MoeqError("With reduce_results=False the caller moves tokens and sums. Leave out dispatch=.")
        dispatch_class = PartialSum
    if rank is not None:
        if reduce_results or group is not None or type(rank) is not int or not 0 <= rank < partition.world_size:
            last = partition.world_size - 1
            raise MoeqError(f"rank= is from 0 to {last}, and stands in for group= where reduce_results=False.")
        return ParallelContext(partition, rank, dispatch_class)
    if not dist.is_initialized():
        raise MoeqError("A parallel layer needs torch.distributed. Call init_process_group on every rank first.")
    size = dist.get_world_size(group)
    if size != partition.world_size:
        raise MoeqError(
            f"tp x ep is {partition.world_size}, but the group has {size} ranks. Change them, or pass group=."
        )
    return ParallelContext(partition, dist.get_rank(group), dispatch_class, group, capacity or 0)


def partial_sum_parts(parts: MoEBlockParts, context: ParallelContext) -> MoEBlockParts:
    """Return the parts that a rank runs when the caller adds up the ranks' outputs: rank 0 has the shared expert."""
    router_weight = None if parts.router is None else parts.router.weight
    if parts.after or (router_weight is not None and len(router_weight) > context.partition.num_experts):
        raise MoeqError(
            "This layer does more after it sums its experts, so the ranks' outputs would not add up to its own. "
            "Use routed_only=True, or leave reduce_results on."
        )
    return parts if context.rank == 0 else replace(parts, shared=None, shared_gate=None)
