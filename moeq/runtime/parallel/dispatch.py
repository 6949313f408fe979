"""The ways in which tokens reach the ranks that hold their experts, and results come back."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moeq.formats.schemes import QuantSpec
from moeq.runtime.gradients import refuse_backward
from moeq.runtime.parallel.placement import ExpertMap, Split
from moeq.runtime.parallel.wire import Parcel


@dataclass(frozen=True)
class Link:
    """What a rank knows of its group. `spec` is the one on which tokens may travel."""

    split: Split
    rank: int
    group: dist.ProcessGroup | None = None
    spec: QuantSpec | None = None
    capacity: int = 0


class Dispatch(nn.Module):
    """Wraps the `FusedExperts` of this rank's share, and acts as one of all the experts. Calls are collective."""

    input_scale_bits: Tensor | None

    def __init__(self, experts: nn.Module, link: Link, input_scale: Tensor | None = None) -> None:
        super().__init__()
        self.experts, self.link, self.map = experts, link, ExpertMap(link.split, link.rank)
        # Held as integers, which `.half()` on a parent module cannot round.
        self.register_buffer("input_scale_bits", None if input_scale is None else input_scale.view(torch.int32))

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor, expert_map: None = None) -> Tensor:
        """x [T, H], logical ids and weights [T, k], to [T, H]."""
        return refuse_backward(self._run(x.detach(), ids, weights.detach()), x, weights)

    def _run(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        raise NotImplementedError

    def _share(self, x: Tensor, physical: Tensor, weights: Tensor) -> Tensor:
        return self.experts(x, physical, weights, self.map.local)

    def _exchanged(self, rows: Tensor, sent: list[int] | None = None, received: list[int] | None = None) -> Tensor:
        """Without counts, every rank gets an equal run of the rows."""
        arrived = rows.new_empty(len(rows) if received is None else sum(received), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=self.link.group)
        return arrived


class AllReduce(Dispatch):
    """Every rank has the same tokens."""

    def _run(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        out = self._share(x, self.map.physical(ids, 0), weights).contiguous()
        dist.all_reduce(out, group=self.link.group)
        return out


class AllGather(Dispatch):
    """Each rank has its own tokens. Every rank sees them all, and a reduce-scatter returns the sums."""

    def _run(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        link = self.link
        most = torch.tensor(max(len(x), 1), device=x.device)
        dist.all_reduce(most, dist.ReduceOp.MAX, link.group)
        parcel = Parcel(x, self.map.physical(ids, link.rank), weights)
        padded = parcel.rows[torch.arange(int(most), device=x.device).clamp(max=len(x))]
        gathered = padded.new_empty(link.split.ranks, *padded.shape)
        dist.all_gather(list(gathered), padded, link.group)
        partial = self._share(*parcel.opened(gathered.flatten(0, 1))).contiguous()
        out = x.new_empty(len(padded), x.shape[1])
        dist.reduce_scatter(out, list(partial.chunk(link.split.ranks)), group=link.group)
        return out[: len(x)]


class AllToAll(Dispatch):
    """Each rank has its own tokens, and sends each, quantized, once to every rank that holds a part of its experts."""

    def _run(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        physical = self.map.physical(ids, self.link.rank)
        wanted = self.map.destinations(physical)
        x = x.masked_fill(~wanted.any(1, keepdim=True), 0)  # padding must not sway a per-tensor scale
        tokens, counts = wanted.T.nonzero()[:, 1], wanted.sum(0)
        sent, received = counts.tolist(), self._exchanged(counts).tolist()
        input_scale = None if self.input_scale_bits is None else self.input_scale_bits.view(torch.float32)
        parcel = Parcel(x, physical, weights, self.link.spec, input_scale, self._common_amax(x), self.map.unheld)
        arrived = torch.cat([self._exchanged(parcel.rows[tokens], sent, received), parcel.rows[-1:]])
        results = self._exchanged(self._share(*parcel.opened(arrived))[:-1], received, sent)
        out = torch.zeros_like(x, dtype=torch.float32)
        for rows, part in zip(tokens.split(sent), results.split(sent), strict=True):
            out[rows] += part  # rank by rank, since atomic adds would come in another order on each run
        return out.to(x.dtype)

    def _common_amax(self, x: Tensor) -> Tensor | None:
        """Where one dynamic scale covers all tokens, a filler row of their peak gives every rank that scale."""
        spec = self.link.spec
        if spec is None or spec.static or not (spec.per_tensor or spec.has_global_scale):
            return None
        amax = x.abs().max().float() if len(x) else torch.zeros((), device=x.device)
        dist.all_reduce(amax, dist.ReduceOp.MAX, self.link.group)
        return amax


class Masked(Dispatch):
    """All-to-all with room for `capacity` tokens between each pair of ranks, so the host never waits for a count.

    A token that finds no room comes back as NaN, and is counted in `overflowed`.
    """

    overflowed: Tensor

    def __init__(self, experts: nn.Module, link: Link, input_scale: Tensor | None = None) -> None:
        super().__init__(experts, link, input_scale)
        self.register_buffer("overflowed", torch.zeros((), dtype=torch.int64))

    def _run(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        ranks, capacity = self.link.split.ranks, self.link.capacity
        physical = self.map.physical(ids, self.link.rank)
        wanted = self.map.destinations(physical)
        queue = wanted.cumsum(0) - 1
        fits, nowhere = wanted & (queue < capacity), ranks * capacity
        seats = torch.where(fits, torch.arange(ranks, device=x.device) * capacity + queue, nowhere)
        tokens = torch.arange(len(x), device=x.device)[:, None].expand_as(seats)
        seated = seats.new_full((nowhere + 1,), len(x)).scatter(0, seats.flatten(), tokens.flatten())[:-1]

        parcel = Parcel(x, physical, weights)
        results = self._exchanged(self._share(*parcel.opened(self._exchanged(parcel.rows[seated]))))
        out = nn.functional.pad(results, (0, 0, 0, 1))[seats].sum(1, dtype=torch.float32).to(x.dtype)
        lost = (wanted & ~fits).any(1)
        self.overflowed += lost.sum()
        return out.masked_fill(lost[:, None], torch.nan)


DISPATCHES: dict[str, type[Dispatch]] = {
    "all-reduce": AllReduce,
    "all-gather": AllGather,
    "all-to-all": AllToAll,
    "masked": Masked,
}
