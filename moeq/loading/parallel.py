"""One rank's share of a checkpoint's routed experts, and the group of ranks that hold the other shares."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from moeq.checkpoint.layers import Layer
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.to_torch import stack_experts
from moeq.errors import MoeqError, look_up
from moeq.families import activation_of
from moeq.formats.moe import rank_share
from moeq.formats.tensor import Expert
from moeq.loading.block import Device
from moeq.runtime.expert_stack import ExpertStack
from moeq.runtime.parallel.dispatch import DISPATCHES, MaskedAllToAll, ParallelContext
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
) -> ParallelContext:
    """Check the parallel keywords of `FusedMoE.from_checkpoint`, and return this rank's context for a layer."""
    partition = Partition.of(layer.shape, layer.scheme, tp, ep, placement)
    dispatch_class = look_up("dispatch", dispatch or "all-reduce", DISPATCHES)
    is_masked = dispatch_class is MaskedAllToAll
    is_positive = type(capacity) is int and capacity > 0
    if (is_masked and not is_positive) or (not is_masked and capacity is not None):
        raise MoeqError("dispatch='masked', and no other, takes capacity=N: the most tokens for one rank from another.")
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

    def read(index: int) -> Expert[np.ndarray]:
        if found.codec.tp == partition.tp:
            return found.codec.decode_rank(found.name, index, checkpoint.read, tp_rank)
        return rank_share(checkpoint.read_expert(found, index), tp_rank, partition.channels[tp_rank])

    weights = stack_experts(read, partition.placement[ep_rank], device)
    return ExpertStack(weights, found.scheme, activation_of(checkpoint.config, layer))


def all_reduce_input_scales(share: ExpertStack, group: "dist.ProcessGroup | None") -> ExpertStack:
    """Return a rank's share with each projection's static input scales set to the largest on any rank.

    A layer runs on the largest of its experts' scales, and that expert may be on another rank.
    """
    matrices = share.weights.projections
    for name, matrix in matrices.items():
        if matrix.input_scale is not None:
            largest: Tensor = matrix.input_scale.max()
            dist.all_reduce(largest, dist.ReduceOp.MAX, group)
            matrices[name] = replace(matrix, input_scale=torch.zeros_like(matrix.input_scale) + largest)
    return replace(share, weights=Expert.of(matrices))
