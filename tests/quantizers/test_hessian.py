import gc
import weakref
from dataclasses import replace

import pytest
import torch

from moeq.quantizers.calibrated import fit
from moeq.quantizers.hessian import DAMPING, HessianStats, outlier_weights
from tests.support.quantizer_samples import SPECS, activations, output_error, random, stats_of


def test_the_hessian_weighs_each_tokens_direction_by_its_squared_router_weight():
    rows, gains = activations(50, 600), random(50, seed=1)
    stats, directions = HessianStats.of(rows, gains), (rows / rows.norm(dim=1, keepdim=True)).double()
    expected = torch.einsum("n,ni,nj->ij", gains.double() ** 2, directions, directions)
    expected = expected / expected.diagonal().mean() + stats.damping * torch.eye(600)
    torch.testing.assert_close(stats.hessian(), expected.float())
    torch.testing.assert_close(stats.hessian_diag, expected.diagonal().float())


@pytest.mark.parametrize("tokens", [8, 32])
def test_damping_keeps_gptq_from_fitting_the_noise_of_a_few_tokens(tokens):
    """Independent inputs have nothing to teach, so all that GPTQ moves adds to the error on unseen ones."""
    weight, stats, unseen = random(256, 128), stats_of(random(tokens, 128, seed=1)), torch.eye(128)

    def error(damping):
        (matrix,) = fit([weight], [replace(stats, damping=damping)], SPECS["w4a16"], "gptq")
        return output_error(matrix, weight, unseen)

    unmoved = error(1e6)
    harm, harm_if_fixed = error(stats.damping) - unmoved, error(DAMPING) - unmoved
    assert abs(harm) < harm_if_fixed / 2


def test_damping_falls_as_tokens_get_many_but_never_vanishes():
    rows = activations(4096, 32)
    none, one, some, many = (stats_of(rows[:count]).damping for count in (0, 1, 64, 4096))
    assert none == float("inf") > one > some > many > DAMPING


def test_tokens_that_say_nothing_do_not_count():
    rows, gains = activations(10, 32), torch.tensor([1.0] * 7 + [1e-6, 0, 1])
    rows[9] = 0
    stats = HessianStats.of(rows, gains)
    assert stats.tokens == pytest.approx(7)
    torch.testing.assert_close(stats.hessian(), stats_of(rows[:7]).hessian())
    sides = (
        HessianStats.of(side, gains[:7], outlier_weights(torch.zeros(7))) for side in (rows[:7], torch.zeros(7, 8))
    )
    assert [side.tokens for side in sides] == pytest.approx([7, 0])


def test_an_attention_sink_is_served_far_better_at_little_cost_to_the_rest():
    weight, rows, hidden = random(64, 256), activations(1000, 256), random(1000, 8, seed=1)
    rows[:2] = random(256, seed=2)

    def errors(sink_size):
        outliers = outlier_weights(torch.cat([hidden[:2] * sink_size, hidden[2:]]).norm(dim=1))
        (matrix,) = fit([weight], [HessianStats.of(rows, torch.ones(1000), outliers)], SPECS["w4a16"], "gptq")
        return [output_error(matrix, weight, part) for part in (rows[:2], rows[2:])]

    (sink, rest), (sink_before, rest_before) = errors(1e6), errors(1)
    assert sink < sink_before / 10
    assert rest < 1.1 * rest_before


def test_a_batchs_memory_is_given_back_without_the_garbage_collector(monkeypatch):
    made, clone = [], torch.Tensor.clone
    monkeypatch.setattr(torch.Tensor, "clone", lambda tensor: made.append(weakref.ref(out := clone(tensor))) or out)
    batch = [random(8, 128)], [stats_of(activations(50, 128))]
    fit(*batch, SPECS["w4a16"], "gptq")  # compiling leaves cycles of its own
    made.clear()
    gc.disable()
    try:
        fit(*batch, SPECS["w4a16"], "gptq")
        assert [reference() for reference in made] == [None]
    finally:
        gc.enable()
