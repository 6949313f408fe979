"""The test of whether two KLs differ beyond the noise."""

import pytest
import torch

from moeq.verification.difference import kl_difference, kl_series


def samples(windows, excess, seed):
    """Two checkpoints on one text, whose windows differ ten times more than the two do."""
    generator = torch.Generator().manual_seed(seed)
    of_text = 1 + 0.1 * torch.randn(windows, 1, generator=generator, dtype=torch.float64)
    noise = 0.01 * 16**0.5 * torch.randn(2, windows, 16, generator=generator, dtype=torch.float64)
    ids = torch.zeros(windows, 16, dtype=torch.long)
    return kl_series(of_text + noise[0] + excess, ids), kl_series(of_text + noise[1], ids)


@pytest.mark.parametrize("windows", [1, 2, 8])
def test_one_in_twenty_equal_pairs_is_called_different(windows):
    outcomes = [kl_difference(*samples(windows, 0, seed))["outcome"] for seed in range(1000)]
    assert 30 <= 1000 - outcomes.count("within the noise") <= 70  # three standard deviations around 50


def test_pairing_finds_what_the_spread_of_the_text_would_hide():
    ours, theirs = samples(8, 0.03, seed=0)
    assert [kl_difference(*pair)["outcome"] for pair in [(ours, theirs), (theirs, ours), (ours, ours)]] == [
        "worse",
        "better",
        "equal",
    ]
    unpaired = kl_difference(ours, theirs.model_copy(update={"tokens_sha256": "another tokenizer's"}))
    assert unpaired["outcome"] == "within the noise" and not unpaired["paired"]


def test_an_output_that_is_not_finite_is_worse():
    assert kl_difference(*samples(8, torch.nan, seed=0))["outcome"] == "worse"
