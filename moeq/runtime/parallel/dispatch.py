"""Dispatch and combine: how tokens reach the ranks that hold their experts, and how the results come back."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moeq.errors import MoeqError, look_up
from moeq.runtime.fused_experts import FusedExperts
from moeq.runtime.gradients import refuse_backward
from moeq.runtime.parallel.partition import Partition, ReplicaTable
from moeq.runtime.parallel.token_buffer import TokenBuffer
from moeq.runtime.tokens import QuantizedTokens, Tokens


@dataclass(frozen=True)
class ParallelContext:
    """One rank's view of the group of ranks that share a layer."""

    partition: Partition
    rank: int
    dispatch: "type[Dispatch]"
    """The dispatch of a call that names none."""
    group: "dist.ProcessGroup | None" = None
    capacity: int = 0
    """The most tokens that one rank sends to another in a masked dispatch, or 0 if the layer has none."""
    cut_shared: bool = False
    """Whether each rank holds only some channels of the shared expert."""

    @property
    def has_absent_experts(self) -> bool:
        """Whether the expert map that this rank's backend gets is longer than its share, and so leaves some out."""
        placement = self.partition.placement
        whole = len(placement) == 1 and len(placement[0]) == self.partition.num_experts
        return not (whole and issubclass(self.dispatch, PartialSum))

    @property
    def sends_quantized_tokens(self) -> bool:
        """Whether the layer is built for a dispatch that quantizes tokens before it sends them."""
        return self.dispatch is AllToAll or self.capacity > 0

    def dispatch_named(self, name: str | None) -> "type[Dispatch]":
        """Return the dispatch that a call names, after checking that the layer was built for it."""
        if name is None:
            return self.dispatch
        if self.dispatch is PartialSum:
            raise MoeqError("With reduce_results=False the caller moves tokens and sums. Leave out dispatch=.")
        dispatch = look_up("dispatch", name, DISPATCHES)
        if dispatch is MaskedAllToAll and not self.capacity:
            raise MoeqError("dispatch='masked' needs a layer with capacity=N: the most tokens for a rank from another.")
        if self.cut_shared and dispatch is not AllReduce:
            raise MoeqError(f"cut_shared=True needs the same tokens on every rank, which {name} has not. Drop either.")
        return dispatch


class ParallelExperts(nn.Module):
    """A module that acts as all of a layer's routed experts, around the `FusedExperts` of one rank's share."""

    overflowed: Tensor | None
    """The number of this rank's tokens that found no slot in a masked dispatch."""

    def __init__(self, experts: FusedExperts, context: ParallelContext) -> None:
        super().__init__()
        self.experts, self.context = experts, context
        self.replicas = ReplicaTable(context.partition, context.rank)
        self.register_buffer("overflowed", torch.zeros((), dtype=torch.int64) if context.capacity else None)
        self.to(experts.device)

    def forward(self, x: Tokens, topk_ids: Tensor, topk_weights: Tensor, dispatch: "type[Dispatch]") -> Tensor:
        """Return the routed experts' output [T, H], for x [T, H] and logical top-k ids and weights [T, k]."""
        out = dispatch(self).run(x.detach(), topk_ids, topk_weights.detach())
        return refuse_backward(out, x if isinstance(x, Tensor) else None, topk_weights)

    def all_reduce(self, partial_sum: Tensor) -> Tensor:
        """Return the sum of every rank's `partial_sum`, which it may overwrite."""
        out = partial_sum.detach().contiguous()
        dist.all_reduce(out, group=self.context.group)
        return refuse_backward(out, partial_sum)


class Dispatch:
    """One call of a rank's `ParallelExperts`. It is collective, but for `PartialSum`'s."""

    def __init__(self, module: ParallelExperts) -> None:
        self.module, self.context, self.experts, self.replicas = module, module.context, module.experts, module.replicas

    def run(self, x: Tokens, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        raise NotImplementedError

    def _run_received(self, buffer: TokenBuffer, rows: Tensor) -> Tensor:
        """Return this rank's part of the output [R, H], for rows that any ranks packed as `buffer` is packed."""
        x, physical_ids, topk_weights = buffer.unpack(rows)
        return self.experts(x, physical_ids, topk_weights, self.replicas.expert_map)

    def _for_the_wire(self, x: Tokens, destinations: Tensor, share_absmax: bool) -> Tokens:
        """Return the tokens quantized, unless they are already, or the experts must round them for themselves.

        With `share_absmax`, a dynamic per-tensor scale covers every rank's tokens.
        """
        spec = self.experts.token_spec
        if spec is None or isinstance(x, QuantizedTokens):
            return x
        absmax = None
        if spec.per_tensor and not spec.static:
            x = x.masked_fill(~destinations.any(1, keepdim=True), 0)  # padding must not sway the scale
            if share_absmax:
                absmax = x.abs().max().float() if len(x) else torch.zeros((), device=x.device)
                dist.all_reduce(absmax, dist.ReduceOp.MAX, self.context.group)
        return self.experts.quantize(x, absmax)

    def _all_to_all(
        self, rows: Tensor, send_counts: list[int] | None = None, recv_counts: list[int] | None = None
    ) -> Tensor:
        """Send each rank its run of `rows`, and return the rows that arrive. Without counts, all runs are equal."""
        received = rows.new_empty(len(rows) if recv_counts is None else sum(recv_counts), *rows.shape[1:])
        dist.all_to_all_single(received, rows.contiguous(), recv_counts, send_counts, group=self.context.group)
        return received


class PartialSum(Dispatch):
    """The dispatch for ranks that all have the same tokens: each runs its share, and leaves the sum to the caller."""

    def run(self, x: Tokens, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        ids, expert_map = self.replicas.local_ids(topk_ids)
        return self.experts(x, ids, topk_weights, expert_map)


class AllReduce(PartialSum):
    """The dispatch that adds up the ranks' partial sums by an all-reduce."""

    def run(self, x: Tokens, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        return self.module.all_reduce(super().run(x, topk_ids, topk_weights))


class AllGather(Dispatch):
    """The dispatch that gathers every rank's tokens on all ranks, and returns the sums by a reduce-scatter."""

    def run(self, x: Tokens, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        group, world_size = self.context.group, self.context.partition.world_size
        max_tokens = torch.tensor(max(len(x), 1), device=x.device)
        dist.all_reduce(max_tokens, dist.ReduceOp.MAX, group)
        buffer = TokenBuffer(x, self.replicas.physical_ids(topk_ids, self.context.rank), topk_weights)
        padded = buffer.rows[torch.arange(int(max_tokens), device=x.device).clamp(max=len(x))]
        gathered = padded.new_empty(world_size, *padded.shape)
        dist.all_gather(list(gathered), padded, group)

        partial = self._run_received(buffer, gathered.flatten(0, 1)).contiguous()
        out = partial.new_empty(len(padded), x.shape[1])
        dist.reduce_scatter(out, list(partial.chunk(world_size)), group=group)
        return out[: len(x)]


class AllToAll(Dispatch):
    """The dispatch that sends each token, quantized, once to every rank that holds a part of its experts."""

    def run(self, x: Tokens, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        physical_ids = self.replicas.physical_ids(topk_ids, self.context.rank)
        destinations = self.replicas.destinations(physical_ids)
        send_tokens, counts = destinations.T.nonzero()[:, 1], destinations.sum(0)
        send_counts, recv_counts = counts.tolist(), self._all_to_all(counts).tolist()

        buffer = TokenBuffer(self._for_the_wire(x, destinations, share_absmax=True), physical_ids, topk_weights)
        received = self._all_to_all(buffer.rows[send_tokens], send_counts, recv_counts)
        returned = self._all_to_all(self._run_received(buffer, received), recv_counts, send_counts)

        out = returned.new_zeros(x.shape, dtype=torch.float32)
        for tokens, part in zip(send_tokens.split(send_counts), returned.split(send_counts), strict=True):
            out[tokens] += part  # rank by rank, since atomic adds would come in another order on each run
        return out.to(x.dtype)


class MaskedAllToAll(Dispatch):
    """The all-to-all dispatch with `capacity` slots for each pair of ranks, so that the host never waits for a count.

    A token that finds no slot comes back as NaN, and is counted in the module's `overflowed`.
    """

    def run(self, x: Tokens, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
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

        buffer = TokenBuffer(self._for_the_wire(x, destinations, share_absmax=False), physical_ids, topk_weights)
        received = self._all_to_all(buffer.rows[slot_tokens])
        returned = self._all_to_all(self._run_received(buffer, received))
        out = nn.functional.pad(returned, (0, 0, 0, 1))[send_slots].sum(1, dtype=torch.float32).to(x.dtype)
        dropped = (destinations & ~fits).any(1)
        assert self.module.overflowed is not None
        self.module.overflowed += dropped.sum()
        return out.masked_fill(dropped[:, None], torch.nan)


DISPATCHES: dict[str, type[Dispatch]] = {
    "all-reduce": AllReduce,
    "all-gather": AllGather,
    "all-to-all": AllToAll,
    "masked": MaskedAllToAll,
}
"""The dispatch class for each value of the keyword `dispatch`."""
