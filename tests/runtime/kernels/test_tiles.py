"""Every option of a tile gives the same layer, and the plans fit the cards that they are for."""

import json
from dataclasses import replace

import pytest

from moeq.runtime.kernels import experts as backend
from moeq.runtime.kernels.packing import Form
from moeq.runtime.kernels.tiles import H100, TUNED, Card, Matmul, fit, from_text, plan_for, shared_bytes, to_text
from tests.runtime.kernels.cases import RAGGED, Twins, experts_of, inputs_of

SMALL = "tokens=16 channels=64 depth=64"
TILES = {
    "split": (f"{SMALL} split=2", "sort=0 prefetch_first=1 prefetch_second=1", 1),
    "span": (f"{SMALL} span=2 tma=1", "overlap=0", 9),
    "short": ("tokens=64 channels=128 depth=128 short=16 tma=1 rescale=1", "", 70),
    "tokens-left": ("tokens=64 channels=256 depth=128 tokens_left=1 tma=1 rescale=1", "", 70),
}


@pytest.mark.parametrize("scheme", ["bf16", "fp8-block", "w4a8-fp8"])
@pytest.mark.parametrize("option", TILES)
def test_option(option, scheme, monkeypatch):
    tile, rest, tokens = TILES[option]
    plan, shape = from_text(f"{tile} | {tile} | {rest}"), replace(RAGGED, experts=2, inner=168)

    def forced(first, second, _experts, _slots, card):
        tiles = fit(plan.first, first, card), fit(plan.second, second, card)
        return replace(plan, first=tiles[0], second=tiles[1], overlap=plan.overlap and card.hopper)

    monkeypatch.setattr(backend, "plan_for", forced)
    Twins(experts_of(shape, scheme, biased=True)).check(*inputs_of(shape, tokens))


def test_tuned_plans_read_back():
    plans = [text for cell in json.loads(TUNED.read_text()).values() for text in cell.values()]
    assert plans
    assert [to_text(from_text(text)) for text in plans] == plans


@pytest.mark.parametrize("card", [H100, Card(False, 108, 163 << 10), Card(False, 128, 99 << 10)])
@pytest.mark.parametrize("slots", [1, 64, 3000, 10**6])
def test_plans_fit_the_card(card, slots):
    for form, operand, x_group, bits in [
        (Form(), "bf16", 0, 16),
        (Form("plain", "block", 128, block_rows=128), "e4m3", 128, 8),
        (Form("int4-bf16", "bf16", 128, folded=True), "bf16", 0, 4),
    ]:
        first, second = (Matmul(form, operand, x_group, bits, *sizes) for sizes in ((1536, 2048), (2048, 768)))
        plan = plan_for(first, second, 128, slots, card)
        assert max(shared_bytes(plan.first, first), shared_bytes(plan.second, second)) <= card.shared_bytes
        assert card.hopper or not (plan.overlap or plan.first.tma or plan.second.tma)
