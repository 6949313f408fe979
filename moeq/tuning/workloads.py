"""The different stacks of experts that serving a checkpoint puts on one GPU."""

from typing import NamedTuple

from moeq.checkpoint.reader import Checkpoint
from moeq.families import activation_of
from moeq.loading.fused_moe import FusedMoE
from moeq.runtime.expert_stack import ExpertStack
from moeq.runtime.fused_experts import FusedExperts
from moeq.runtime.layer import USUAL_TOP_K
from moeq.runtime.parallel.partition import Partition
from moeq.tuning.sample import Traffic


class Share(NamedTuple):
    """One rank's share of one layer."""

    layer: int
    tp: int
    ep: int
    rank: int


class Workload(NamedTuple):
    """A stack of experts, and how tokens reach it."""

    experts: ExpertStack
    traffic: Traffic


def distinct_shares(checkpoint: Checkpoint, tp: int | None, ep: int) -> list[Share]:
    """Return the first share of each shape, scheme and activation, from the headers alone."""
    shares: dict[tuple, Share] = {}
    for layer in checkpoint.layers:
        partition = Partition.of(layer.shape, layer.scheme, layer.codec.tp if tp is None else tp, ep)
        kind = layer.scheme, layer.shape, activation_of(checkpoint.config, layer.index)
        for rank in range(partition.world_size):
            ep_rank, tp_rank = divmod(rank, partition.tp)
            size = len(partition.placement[ep_rank]), len(partition.channels[tp_rank])
            shares.setdefault((kind, size), Share(layer.index, partition.tp, ep, rank))
    return list(shares.values())


def load_workloads(checkpoint: Checkpoint, share: Share, device: str) -> list[Workload]:
    """Return a share as an engine runs it, and as `FusedMoE` does if that puts the shared expert among the routed."""
    layer, tp, ep, rank = share
    if tp == ep == 1:
        moe = FusedMoE.from_checkpoint(checkpoint, layer, device, "torch")
    else:
        moe = FusedMoE.from_checkpoint(
            checkpoint, layer, device, "torch", routed_only=True, tp=tp, ep=ep, rank=rank, reduce_results=False
        )
    local = next(module for module in moe.routed.modules() if isinstance(module, FusedExperts))
    experts, num_shared = local.unpack(), moe.num_fused_shared
    top_k = min(USUAL_TOP_K if moe.router is None else moe.router.routing.top_k, moe.num_experts)
    routed = Traffic(top_k, moe.num_experts, local.weight_on_input)
    if not num_shared:
        return [Workload(experts, routed)]
    with_shared = Traffic(top_k + num_shared, experts.num_experts, num_shared=num_shared)
    return [Workload(experts.select(range(moe.num_experts)), routed), Workload(experts, with_shared)]
