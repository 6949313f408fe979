"""Expert-parallel load balancing (EPLB): from the number of tokens that each expert gets, to a placement."""

import numpy as np
from numpy.typing import ArrayLike

from moeq.errors import MoeqError

SMALLEST_GAIN = 1e-12
"""The least that a swap must gain, for loads that add up to 1. It is above float64's noise, so the search ends."""


def balance(counts: ArrayLike, *, ranks: int, redundant: int = 0) -> list[list[int]]:
    """Return the experts for each of `ranks` expert-parallel ranks, so that all get about as many tokens.

    `counts` [E] are the tokens of each expert, such as a layer's `expert_counts`. The busiest experts get `redundant`
    more replicas in all. The ranks hold equally many experts, to within one, and none holds an expert twice.
    """
    loads = _checked_loads(counts)
    _check_sizes(len(loads), ranks, redundant)
    num_replicas = _replicate(loads, redundant, ranks)
    replica_loads = loads / num_replicas
    heaviest_first = np.argsort(-replica_loads, kind="stable")
    experts = heaviest_first.repeat(num_replicas[heaviest_first])
    expert_ranks = np.arange(len(experts)) % ranks  # an expert's replicas are neighbours, so their ranks differ
    while sum(_swap_best(rank, experts, expert_ranks, replica_loads) for rank in range(ranks)):
        pass
    return [sorted(experts[expert_ranks == rank].tolist()) for rank in range(ranks)]


def _replicate(loads: np.ndarray, redundant: int, ranks: int) -> np.ndarray:
    """Return each expert's number of replicas, after giving each extra one to the expert whose replicas are busiest."""
    num_replicas = np.ones(len(loads), np.int64)
    for _ in range(redundant):
        num_replicas[np.where(num_replicas < ranks, loads / num_replicas, -1).argmax()] += 1
    return num_replicas


def _swap_best(rank: int, experts: np.ndarray, expert_ranks: np.ndarray, replica_loads: np.ndarray) -> bool:
    """Swap one of a rank's replicas for another rank's, where that most lowers the sum of the ranks' squared loads.

    `experts` and `expert_ranks` say of each replica what it is and where. Return whether any swap helped.
    """
    loads, ours = replica_loads[experts], np.flatnonzero(expert_ranks == rank)
    rank_loads = np.bincount(expert_ranks, loads)
    holds = np.zeros((len(replica_loads), len(rank_loads)), bool)
    holds[experts, expert_ranks] = True

    moved = loads[ours, None] - loads  # [ours, all replicas]
    gains = moved * (rank_loads[rank] - rank_loads[expert_ranks] - moved)
    gains[holds[experts[ours, None], expert_ranks] | holds[experts, rank]] = 0
    position, theirs = np.unravel_index(gains.argmax(), gains.shape)
    if gains[position, theirs] < SMALLEST_GAIN:
        return False
    expert_ranks[ours[position]], expert_ranks[theirs] = expert_ranks[theirs], rank
    return True


def _checked_loads(counts: ArrayLike) -> np.ndarray:
    """Return each expert's share of all tokens, from a list, an array or a tensor on any device."""
    try:
        loads = np.array(counts.tolist() if hasattr(counts, "tolist") else counts, np.float64)
    except (TypeError, ValueError):
        loads = np.zeros(0)
    if loads.ndim != 1 or not loads.size or not np.isfinite(loads).all() or loads.min() < 0:
        raise MoeqError("counts must hold one layer's number of tokens for each expert: [E] numbers, none negative.")
    if not loads.any():
        raise MoeqError("The counts are all 0. Build the layer with count_tokens=True, and run some tokens first.")
    return loads / loads.sum()


def _check_sizes(num_experts: int, ranks: int, redundant: int) -> None:
    if type(ranks) is not int or ranks < 1:
        raise MoeqError(f"ranks is the number of expert-parallel ranks, so 1 or more; not {ranks!r}.")
    fewest, most = max(ranks - num_experts, 0), num_experts * (ranks - 1)
    if type(redundant) is not int or not fewest <= redundant <= most:
        raise MoeqError(
            f"redundant is {redundant!r}, but {num_experts} experts on {ranks} ranks take from {fewest} to {most}: "
            "no rank may be empty, or hold an expert twice."
        )
