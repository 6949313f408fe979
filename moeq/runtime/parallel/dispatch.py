"""Dispatch and combine: how tokens reach the ranks that hold their experts, and how the results come back."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moeq.formats.schemes import QuantSpec
from moeq.runtime.expert_stack import ExpertStack
from moeq.runtime.fused_experts import FusedExperts
from moeq.runtime.gradients import refuse_backward
from moeq.runtime.parallel.partition import Partition, ReplicaTable
from moeq.runtime.parallel.token_buffer import TokenBuffer


@dataclass(frozen=True)
class ParallelContext:
    """One rank's view of the group of ranks that share a layer."""

    partition: Partition
    rank: int
    dispatch: "type[Dispatch]"
    group: "dist.ProcessGroup | None" = None
    capacity: int = 0
    """The most tokens that one rank sends to another in a masked dispatch."""

    @property
    def has_absent_experts(self) -> bool:
        """Whether the expert map that this rank's backend gets is longer than its share, and so leaves some out."""
        placement = self.partition.placement
        whole = len(placement) == 1 and len(placement[0]) == self.partition.num_experts
        return not (whole and issubclass(self.dispatch, PartialSum))

    def wrap(self, experts: FusedExperts, share: ExpertStack) -> "Dispatch":
        """Return the dispatch around `experts`, which hold this rank's `share` packed."""
        # A weight on the input is applied before the rounding, so there tokens must travel unrounded.
        spec = None if experts.weight_on_input else share.scheme.activations
        return self.dispatch(experts, self, spec, share.weights.up.shared_input_scale).to(share.device)


class Dispatch(nn.Module):
    """A module that acts as all of a layer's routed experts, around the `FusedExperts` of one rank's share.

    Every call is collective, but for `PartialSum`'s. Tokens may travel quantized to `spec`, whose static scale, if any,
    is `input_scale`.
    """

    input_scale_bits: Tensor | None

    def __init__(
        self,
        experts: nn.Module,
        context: ParallelContext,
        spec: QuantSpec | None = None,
        input_scale: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.experts, self.context, self.spec = experts, context, spec
        self.replicas = ReplicaTable(context.partition, context.rank)
        # Held as integers, which `.half()` on a parent module cannot round.
        self.register_buffer("input_scale_bits", None if input_scale is None else input_scale.view(torch.int32))

    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, expert_map: None = None) -> Tensor:
        """Return the routed experts' output [T, H], for x [T, H] and logical top-k ids and weights [T, k]."""
        return refuse_backward(self._run(x.detach(), topk_ids, topk_weights.detach()), x, topk_weights)

    def _run(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        raise NotImplementedError

    def _run_received(self, buffer: TokenBuffer, rows: Tensor) -> Tensor:
        """Return this rank's part of the output [R, H], for rows that any ranks packed as `buffer` is packed."""
        x, physical_ids, topk_weights = buffer.unpack(rows)
        return self.experts(x, physical_ids, topk_weights, self.replicas.expert_map)

    def _all_to_all(
        self, rows: Tensor, send_counts: list[int] | None = None, recv_counts: list[int] | None = None
    ) -> Tensor:
        """Send each rank its run of `rows`, and return the rows that arrive. Without counts, all runs are equal."""
        received = rows.new_empty(len(rows) if recv_counts is None else sum(recv_counts), *rows.shape[1:])
        dist.all_to_all_single(received, rows.contiguous(), recv_counts, send_counts, group=self.context.group)
        return received


class PartialSum(Dispatch):
    """The dispatch for ranks that all have the same tokens: each runs its share, and leaves the sum to the caller."""

    def _run(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        ids, expert_map = self.replicas.local_ids(topk_ids)
        return self.experts(x, ids, topk_weights, expert_map)


class AllReduce(PartialSum):
    """The dispatch that adds up the ranks' partial sums by an all-reduce."""

    def _run(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        out = super()._run(x, topk_ids, topk_weights).contiguous()
        dist.all_reduce(out, group=self.context.group)
        return out


class AllGather(Dispatch):
    """The dispatch that gathers every rank's tokens on all ranks, and returns the sums by a reduce-scatter."""

    def _run(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        group, world_size = self.context.group, self.context.partition.world_size
        max_tokens = torch.tensor(max(len(x), 1), device=x.device)
        dist.all_reduce(max_tokens, dist.ReduceOp.MAX, group)
        buffer = TokenBuffer(x, self.replicas.physical_ids(topk_ids, self.context.rank), topk_weights)
        padded = buffer.rows[torch.arange(int(max_tokens), device=x.device).clamp(max=len(x))]
        gathered = padded.new_empty(world_size, *padded.shape)
        dist.all_gather(list(gathered), padded, group)

        partial = self._run_received(buffer, gathered.flatten(0, 1)).contiguous()
        out = x.new_empty(len(padded), x.shape[1])
        dist.reduce_scatter(out, list(partial.chunk(world_size)), group=group)
        return out[: len(x)]


class AllToAll(Dispatch):
    """The dispatch that sends each token, quantized, once to every rank that holds a part of its experts."""

    def _run(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        physical_ids = self.replicas.physical_ids(topk_ids, self.context.rank)
        destinations = self.replicas.destinations(physical_ids)
        x = x.masked_fill(~destinations.any(1, keepdim=True), 0)  # padding must not sway a per-tensor scale
        send_tokens, counts = destinations.T.nonzero()[:, 1], destinations.sum(0)
        send_counts, recv_counts = counts.tolist(), self._all_to_all(counts).tolist()

        buffer = TokenBuffer(
            x,
            physical_ids,
            topk_weights,
            spec=self.spec,
            input_scale=None if self.input_scale_bits is None else self.input_scale_bits.view(torch.float32),
            filler_value=self._global_absmax(x),
            filler_id=self.replicas.absent_id,
        )
        received = self._all_to_all(buffer.rows[send_tokens], send_counts, recv_counts)
        partial = self._run_received(buffer, torch.cat([received, buffer.rows[-1:]]))[:-1]
        returned = self._all_to_all(partial, recv_counts, send_counts)

        out = torch.zeros_like(x, dtype=torch.float32)
        for tokens, part in zip(send_tokens.split(send_counts), returned.split(send_counts), strict=True):
            out[tokens] += part  # rank by rank, since atomic adds would come in another order on each run
        return out.to(x.dtype)

    def _global_absmax(self, x: Tensor) -> Tensor | None:
        """Return the absmax of all ranks' tokens where one dynamic scale covers them all, and otherwise None.

        A filler row of this value gives every rank that same scale.
        """
        spec = self.spec
        if spec is None or spec.static or not (spec.per_tensor or spec.has_global_scale):
            return None
        absmax = x.abs().max().float() if len(x) else torch.zeros((), device=x.device)
        dist.all_reduce(absmax, dist.ReduceOp.MAX, self.context.group)
        return absmax


class MaskedAllToAll(Dispatch):
    """The all-to-all dispatch with `capacity` slots for each pair of ranks, so that the host never waits for a count.

    A token that finds no slot comes back as NaN, and is counted in `overflowed`.
    """

    overflowed: Tensor

    def __init__(
        self,
        experts: nn.Module,
        context: ParallelContext,
        spec: QuantSpec | None = None,
        input_scale: Tensor | None = None,
    ) -> None:
        super().__init__(experts, context, spec, input_scale)
        self.register_buffer("overflowed", torch.zeros((), dtype=torch.int64))

    def _run(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        world_size, capacity = self.context.partition.world_size, self.context.capacity
        physical_ids = self.replicas.physical_ids(topk_ids, self.context.rank)
        destinations = self.replicas.destinations(physical_ids)
        position = destinations.cumsum(0) - 1  # [T, ranks]: the token's place among those that go to the rank
        fits = destinations & (position < capacity)

        overflow_slot = world_size * capacity  # takes whatever is not sent, and is then dropped
        send_slots = torch.where(fits, torch.arange(world_size, device=x.device) * capacity + position, overflow_slot)
        tokens = torch.arange(len(x), device=x.device)[:, None].expand_as(send_slots)
        all_filler = send_slots.new_full((overflow_slot + 1,), len(x))
        slot_tokens = all_filler.scatter(0, send_slots.flatten(), tokens.flatten())[:-1]

        buffer = TokenBuffer(x, physical_ids, topk_weights)
        received = self._all_to_all(buffer.rows[slot_tokens])
        returned = self._all_to_all(self._run_received(buffer, received))
        out = nn.functional.pad(returned, (0, 0, 0, 1))[send_slots].sum(1, dtype=torch.float32).to(x.dtype)
        dropped = (destinations & ~fits).any(1)
        self.overflowed += dropped.sum()
        return out.masked_fill(dropped[:, None], torch.nan)


DISPATCHES: dict[str, type[Dispatch]] = {
    "all-reduce": AllReduce,
    "all-gather": AllGather,
    "all-to-all": AllToAll,
    "masked": MaskedAllToAll,
}
"""The dispatch class for each value of `from_checkpoint`'s keyword `dispatch`."""
