"""The group of ranks that share a layer, and the parts of it that one rank runs."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.distributed as dist

from moeq.errors import MoeqError
from moeq.formats.moe import ExpertShape, channel_blocks, rank_channels
from moeq.formats.schemes import Scheme
from moeq.loading.block import MoEBlockParts
from moeq.runtime.expert_stack import ExpertStack, channel_share
from moeq.runtime.parallel.dispatch import AllReduce, ParallelContext, PartialSum
from moeq.runtime.parallel.partition import Partition


def parallel_context(
    shape: ExpertShape,
    scheme: Scheme,
    *,
    tp: int,
    ep: int,
    dispatch: str | None,
    capacity: int | None,
    placement: Sequence[Sequence[int]] | None,
    group: "dist.ProcessGroup | None",
    reduce_results: bool,
    rank: int | None,
    cut_shared: bool,
) -> ParallelContext:
    """Check the parallel keywords of `FusedMoE.from_checkpoint`, and return this rank's context for a layer."""
    partition = Partition.of(shape, scheme, tp, ep, placement)
    if capacity is not None and (type(capacity) is not int or capacity < 1 or not reduce_results):
        raise MoeqError("capacity=N is for dispatch='masked': the most tokens for one rank from another, 1 or more.")
    default = AllReduce if reduce_results else PartialSum
    context = ParallelContext(partition, 0, default, group, capacity or 0, cut_shared)
    context = replace(context, dispatch=context.dispatch_named(dispatch))
    if rank is not None:
        if reduce_results or group is not None or type(rank) is not int or not 0 <= rank < partition.world_size:
            last = partition.world_size - 1
            raise MoeqError(f"rank= is from 0 to {last}, and stands in for group= where reduce_results=False.")
        return replace(context, rank=rank)
    if not dist.is_initialized():
        raise MoeqError("A parallel layer needs torch.distributed. Call init_process_group on every rank first.")
    size = dist.get_world_size(group)
    if size != partition.world_size:
        raise MoeqError(
            f"tp x ep is {partition.world_size}, but the group has {size} ranks. Change them, or pass group=."
        )
    return replace(context, rank=dist.get_rank(group))


def parts_of_rank(parts: MoEBlockParts, context: ParallelContext) -> MoEBlockParts:
    """Return the parts that a rank runs. Where the ranks' outputs are added up, the shared expert must count once."""
    if context.dispatch is not PartialSum and not context.cut_shared:
        return parts
    router_weight = None if parts.router is None else parts.router.weight
    if parts.after or (router_weight is not None and len(router_weight) > context.partition.num_experts):
        advice = "Leave out cut_shared." if context.cut_shared else "Use routed_only=True, or leave reduce_results on."
        raise MoeqError(
            "This layer does more after it sums its experts, so the ranks' outputs would not add up to its own. "
            + advice
        )
    holders = context.partition.world_size if context.cut_shared else 1
    shared = None if parts.shared is None else _share_of(parts.shared, context.rank, holders)
    return replace(parts, shared=shared, shared_gate=None if shared is None else parts.shared_gate)


def _share_of(shared: ExpertStack, rank: int, ranks: int) -> ExpertStack | None:
    """Return a rank's channels of a shared expert that is cut among the first `ranks`, or None if it gets none."""
    ranks = min(ranks, channel_blocks(shared.intermediate_size, shared.scheme))
    if rank >= ranks:
        return None
    channels = rank_channels(shared.intermediate_size, shared.scheme, ranks)[rank]
    share = replace(shared, weights=channel_share(shared.weights, channels))
    return share.map(lambda part: part.clone(memory_format=torch.contiguous_format))  # a view would keep the whole
