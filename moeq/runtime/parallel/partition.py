"""Which rank holds which experts, and which of their channels."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from moeq.errors import MoeqError
from moeq.formats.moe import ExpertShape, rank_channels
from moeq.formats.schemes import Scheme


@dataclass(frozen=True)
class Partition:
    """The share of a layer's routed experts that each of tp x ep ranks holds.

    Rank r has the experts `placement[r // tp]`, and of each of them the intermediate channels `channels[r % tp]`.
    """

    placement: list[list[int]]
    channels: list[range]

    @classmethod
    def of(
        cls, shape: ExpertShape, scheme: Scheme, tp: int, ep: int, placement: Sequence[Sequence[int]] | None = None
    ) -> "Partition":
        """Return the partition of a layer among tp x ep ranks. Without a `placement`, experts are dealt out in runs."""
        num_experts = shape.count
        if not all(type(size) is int and size >= 1 for size in (tp, ep)):
            raise MoeqError(f"tp and ep are numbers of ranks, so 1 or more; not {tp!r} and {ep!r}.")
        if placement is None:
            if ep > num_experts:
                raise MoeqError(
                    f"{num_experts} experts leave a rank empty at expert-parallel size {ep}. Use at most {num_experts}."
                )
            placement = [run.tolist() for run in torch.arange(num_experts).tensor_split(ep)]
        return cls(_checked_placement(placement, num_experts, ep), rank_channels(shape.intermediate, scheme, tp))

    @property
    def tp(self) -> int:
        return len(self.channels)

    @property
    def world_size(self) -> int:
        return self.tp * len(self.placement)

    @property
    def num_experts(self) -> int:
        """The number of logical experts, in which a redundant expert counts once."""
        return 1 + max(max(experts) for experts in self.placement)


def _checked_placement(placement: Sequence[Sequence[int]], num_experts: int, ep: int) -> list[list[int]]:
    """Return a caller's placement as lists of ints, after checking that `ep` ranks hold every expert."""
    try:
        checked = [list(map(operator.index, experts)) for experts in placement]
    except TypeError:
        checked = []
    if len(checked) != ep or not all(checked):
        raise MoeqError(f"placement must hold {ep} lists of expert ids, one for each expert-parallel rank, none empty.")
    missing_or_unknown = set().union(*checked) ^ set(range(num_experts))
    if missing_or_unknown:
        expert = min(missing_or_unknown)
        cause = "leaves out" if 0 <= expert < num_experts else "names"
        raise MoeqError(f"placement {cause} expert {expert}. It must cover the experts 0 to {num_experts - 1} exactly.")
    return checked


class ReplicaTable(nn.Module):
    """The tables that take logical expert ids, as a router gives them, to physical ids and to ranks.

    A physical id names one replica of an expert: it is a place in the placement's lists, laid end to end.
    """

    num_replicas: Tensor
    """The number of replicas [E] of each logical expert."""
    logical_to_physical: Tensor
    """The physical ids [E, most replicas] of each logical expert."""
    on_rank: Tensor
    """A mask [physical experts, ranks] of the ranks that hold a part of each replica."""
    expert_map: Tensor
    """Each physical id's place [physical experts + 1] among this rank's experts, or -1."""
    logical_expert_map: Tensor
    """The same [E] for the first replica of each logical expert."""

    def __init__(self, partition: Partition, rank: int) -> None:
        super().__init__()
        logical_ids = torch.tensor([expert for experts in partition.placement for expert in experts])
        ep_ranks = torch.repeat_interleave(torch.tensor([len(experts) for experts in partition.placement]))
        num_replicas = logical_ids.bincount()
        replicas = logical_ids.argsort(stable=True).split(num_replicas.tolist())
        on_rank = ep_ranks[:, None] == torch.arange(partition.world_size) // partition.tp
        is_local = nn.functional.pad(on_rank[:, rank], (0, 1))
        self.absent_id = len(logical_ids)
        """A physical id that no rank holds. A token that has it is not padding, though no expert runs on it."""
        self.register_buffer("num_replicas", num_replicas)
        self.register_buffer("logical_to_physical", nn.utils.rnn.pad_sequence(list(replicas), batch_first=True).int())
        self.register_buffer("on_rank", on_rank)
        self.register_buffer("expert_map", torch.where(is_local, is_local.cumsum(0) - 1, -1).int())
        self.register_buffer("logical_expert_map", self.expert_map[self.logical_to_physical[:, 0]])

    def physical_ids(self, topk_ids: Tensor, first_turn: int) -> Tensor:
        """Return the physical ids, int32 [T, k], for logical ones. Tokens take replicas in turn, and -1 stays -1."""
        num_experts = len(self.num_replicas)
        if topk_ids.is_cpu and ((topk_ids < -1) | (topk_ids >= num_experts)).any():  # on a GPU, looking would wait
            raise MoeqError(f"Expert ids must be from 0 to {num_experts - 1}, or -1 for none.")
        turn = torch.arange(first_turn, first_turn + len(topk_ids), device=topk_ids.device)[:, None]
        return self.logical_to_physical[topk_ids, turn % self.num_replicas[topk_ids]].masked_fill(topk_ids < 0, -1)

    def local_ids(self, topk_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return ids [T, k] and the expert map for them, where every rank has the same tokens.

        Unless an expert is redundant, these are the logical ids themselves, which takes no work on the device.
        """
        if self.absent_id == len(self.num_replicas):
            return topk_ids, self.logical_expert_map
        return self.physical_ids(topk_ids, 0), self.expert_map

    def destinations(self, physical_ids: Tensor) -> Tensor:
        """Return a mask [T, ranks] of the ranks that hold any part of a token's experts, for physical ids [T, k]."""
        return (self.on_rank[physical_ids] & (physical_ids >= 0)[..., None]).any(1)
