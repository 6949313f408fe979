"""Placements from counts, judged by their rules and by trying every placement."""

from collections import Counter
from itertools import permutations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moeq.errors import MoeqError
from moeq.runtime.balance import balance


def busiest(placement, counts):
    replicas = Counter(expert for experts in placement for expert in experts)
    return max(sum(counts[expert] / replicas[expert] for expert in experts) for experts in placement)


@given(st.lists(st.integers(0, 10**12), min_size=1, max_size=24).filter(any), st.integers(1, 9), st.data())
def test_every_expert_is_placed_on_ranks_of_equal_size(counts, ranks, data):
    redundant = data.draw(st.integers(max(ranks - len(counts), 0), len(counts) * (ranks - 1)))
    placement = balance(counts, ranks=ranks, redundant=redundant)
    sizes = [len(set(experts)) for experts in placement]
    assert (len(sizes), sum(sizes), set().union(*placement)) == (
        ranks,
        len(counts) + redundant,
        set(range(len(counts))),
    )
    assert max(sizes) - min(sizes) <= 1 <= min(sizes)


@pytest.mark.parametrize("seed", range(8))
def test_pairs_of_experts_are_placed_as_well_as_they_can_be(seed):
    counts = np.random.default_rng(seed).integers(1000, size=6).tolist()
    best = min(busiest([order[:2], order[2:4], order[4:]], counts) for order in permutations(range(6)))
    assert busiest(balance(counts, ranks=3), counts) == best


def test_the_busiest_expert_gets_the_replicas():
    assert balance(torch.tensor([10, 10, 90, 10]), ranks=3, redundant=2) == [[0, 2], [1, 2], [2, 3]]


def test_a_skewed_layer_of_deepseeks_size_is_level():
    counts = np.random.default_rng(0).lognormal(8, 1, 256).round()
    assert busiest(balance(counts, ranks=32, redundant=32), counts) < 1.005 * counts.sum() / 32


@pytest.mark.parametrize(
    ("counts", "options", "message"),
    [
        (None, {}, "one layer's number of tokens"),
        ({"layer": [1, 2]}, {}, "one layer's number of tokens"),
        ([[1, 2], [3, 4]], {}, "one layer's number of tokens"),
        ([1, -2], {}, "none negative"),
        ([1, float("nan")], {}, "none negative"),
        ([0, 0], {}, "count_tokens=True"),
        ([1, 2], {"ranks": 0}, "1 or more"),
        ([1, 2], {"ranks": 3}, "from 1 to 4"),
        ([1, 2], {"redundant": 3}, "from 0 to 2"),
    ],
)
def test_bad_arguments_are_refused(counts, options, message):
    with pytest.raises(MoeqError, match=message):
        balance(counts, **{"ranks": 2} | options)
