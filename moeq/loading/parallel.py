"""One rank's share of a checkpoint's routed experts, and the group of ranks that hold the other shares."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist

from moeq.checkpoint.layers import Layer
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.to_torch import stack_experts
from moeq.errors import MoeqError, look_up
from moeq.families import activation_of
from moeq.formats.moe import rank_share
from moeq.formats.tensor import Expert
from moeq.loading.block import Device, MoEBlockParts
from moeq.runtime.expert_stack import ExpertStack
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


def load_share(checkpoint: Checkpoint, layer: int, partition: Partition, rank: int, device: Device) -> ExpertStack:
    """Return one rank's share of a layer's routed experts. No process group is needed.

    Only the rank's experts are read, and only its channels of them if the checkpoint was cut for this `tp`.
    """
    found = checkpoint.layer(layer)
    ep_rank, tp_rank = divmod(rank, partition.tp)
    indexes, is_cut = partition.placement[ep_rank], found.codec.tp == partition.tp

    def read(index: int) -> Expert[np.ndarray]:
        if is_cut:
            return found.codec.decode_rank(found.name, index, checkpoint.read, tp_rank)
        return rank_share(checkpoint.read_expert(found, index), tp_rank, partition.channels[tp_rank])

    with checkpoint.prefetch(checkpoint.expert_ranges(found, indexes, tp_rank if is_cut else None)):
        weights = stack_experts(read, indexes, device)
    return ExpertStack(weights, found.scheme, activation_of(checkpoint.config, layer))


def with_layer_input_scales(share: ExpertStack, checkpoint: Checkpoint, layer: int) -> ExpertStack:
    """Return a rank's share with each projection's static input scales set to the largest in the whole layer.

    A layer runs on the largest of its experts' scales, and that expert may be on another rank.
    """
    found, matrices = checkpoint.layer(layer), share.weights.projections
    for name, largest in found.codec.largest_input_scales(found.name, checkpoint.read).items():
        input_scale = torch.full_like(matrices[name].parts["input_scale"], largest)
        matrices[name] = replace(matrices[name], input_scale=input_scale)
    return replace(share, weights=Expert.of(matrices))


def partial_sum_parts(parts: MoEBlockParts, context: ParallelContext) -> MoEBlockParts:
    """Return the parts that a rank runs when the caller adds up the ranks' outputs: rank 0 has the shared expert."""
    router_weight = None if parts.router is None else parts.router.weight
    if parts.after or (router_weight is not None and len(router_weight) > context.partition.num_experts):
        raise MoeqError(
            "This layer does more after it sums its experts, so the ranks' outputs would not add up to its own. "
            "Use routed_only=True, or leave reduce_results on."
        )
    return parts if context.rank == 0 else replace(parts, shared=None, shared_gate=None)
