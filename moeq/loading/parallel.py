"""One rank's share of an MoE block."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.to_torch import stack_experts
from moeq.errors import MoeqError, look_up
from moeq.formats.moe import rank_share
from moeq.formats.tensor import Expert
from moeq.loading.block import Device, activation_of, load_block_parts
from moeq.runtime.composed import ComposedMoE
from moeq.runtime.experts import Experts
from moeq.runtime.layer import RoutingFunction
from moeq.runtime.parallel.dispatch import DISPATCHES, Link, Masked
from moeq.runtime.parallel.placement import Split


class ParallelMoE(ComposedMoE):
    """The routed experts are shared out. The router and the shared expert are whole on every rank."""

    @property
    def overflowed(self) -> int:
        """How many of this rank's tokens have found no room in a masked dispatch so far. Reading waits for the GPU."""
        return int(self.routed.overflowed) if isinstance(self.routed, Masked) else 0


def load_share(checkpoint: Checkpoint, layer: int, split: Split, rank: int, device: Device) -> Experts:
    """Only this rank's experts are read, and only its channels of them if the checkpoint was cut for this size."""
    found, tp_rank = checkpoint.layer(layer), rank % split.tp

    def read(index: int) -> Expert[np.ndarray]:
        if found.codec.tp == split.tp:
            return found.codec.decode_rank(found.name, index, checkpoint.read, tp_rank)
        return rank_share(checkpoint.read_expert(found, index), tp_rank, split.channels[tp_rank])

    weights = stack_experts(read, split.held[rank // split.tp], device)
    return Experts(weights, found.scheme, activation_of(checkpoint, layer))


def load_parallel(
    checkpoint: Checkpoint,
    layer: int,
    device: Device,
    backend: str,
    routing_function: RoutingFunction | None,
    tp: int,
    ep: int,
    dispatch: str | None = None,
    capacity: int | None = None,
    placement: Sequence[Sequence[int]] | None = None,
    group: dist.ProcessGroup | None = None,
) -> ParallelMoE:
    """Every rank of the group calls this, with the same arguments."""
    codec = checkpoint.layer(layer).codec
    split = Split.of(codec, tp, ep, placement)
    kind = look_up("dispatch", dispatch or "all-reduce", DISPATCHES)
    if not (type(capacity) is int and capacity > 0 if kind is Masked else capacity is None):
        raise MoeqError("dispatch='masked', and no other, takes capacity=N: the most tokens for one rank from another.")
    rank = _rank_in(group, split)

    parts, share = load_block_parts(checkpoint, layer, device), load_share(checkpoint, layer, split, rank, device)
    share = _with_common_input_scales(share, group)
    moe = ParallelMoE(share, parts, backend, routing_function)
    # A weight on the input is applied before the rounding, so there tokens must travel unrounded.
    spec = None if parts.router and parts.router.rule.weight_on_input else codec.scheme.activations
    scales = share.weights.up.input_scale
    link = Link(split, rank, group, spec, capacity or 0)
    moe.routed = kind(moe.routed, link, None if scales is None else scales.max()).to(device)
    moe.num_experts = codec.shape.count
    return moe


def _rank_in(group: dist.ProcessGroup | None, split: Split) -> int:
    if not dist.is_initialized():
        raise MoeqError("A parallel layer needs torch.distributed. Call init_process_group on every rank first.")
    if (size := dist.get_world_size(group)) != split.ranks:
        raise MoeqError(f"tp x ep is {split.ranks}, but the group has {size} ranks. Change them, or pass group=.")
    return dist.get_rank(group)


def _with_common_input_scales(share: Experts, group: dist.ProcessGroup | None) -> Experts:
    """A layer runs on the largest of its experts' static scales, and that expert may be on another rank."""
    matrices = share.weights.projections
    for name, matrix in matrices.items():
        if matrix.input_scale is not None:
            largest: Tensor = matrix.input_scale.max()
            dist.all_reduce(largest, dist.ReduceOp.MAX, group)
            matrices[name] = replace(matrix, input_scale=torch.zeros_like(matrix.input_scale) + largest)
    return replace(share, weights=Expert.of(matrices))
