"""Every option of a tile gives the same layer."""

import json
from dataclasses import replace

import pytest

from moeq.runtime.backends.triton import backend as backend
from moeq.runtime.backends.triton.packing import Form
from moeq.runtime.backends.triton.tiles import TUNED, Matmul, fit, from_text, plan_for, to_text
from moeq.runtime.device_caps import H100, DeviceCaps
from tests.support.kernel_cases import RAGGED, Twins, experts_of, inputs_of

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

    def forced(first, second, _experts, _slots, caps):
        tiles = fit(plan.first, first, caps), fit(plan.second, second, caps)
        return replace(plan, first=tiles[0], second=tiles[1], overlap=plan.overlap and caps.has_pdl)

    monkeypatch.setattr(backend, "plan_for", forced)
    Twins(experts_of(shape, scheme, biased=True)).check(*inputs_of(shape, tokens))


def test_tuned_plans_read_back():
    plans = [text for cell in json.loads(TUNED[H100.arch].read_text()).values() for text in cell.values()]
    assert plans
    assert [to_text(from_text(text)) for text in plans] == plans


@pytest.mark.parametrize(("capability", "used"), [(80, False), (89, False), (90, True), (100, False)])
def test_only_hopper_gets_tma_and_overlapping_launches(capability, used):
    """`test_machine_code.py` asks the compiler whether plans fit in shared memory."""
    first, second = (Matmul(Form(), "bf16", 0, 16, *sizes) for sizes in ((1024, 2048), (2048, 512)))
    plan = plan_for(first, second, 64, 10**5, DeviceCaps.nvidia(capability, 108, 99 << 10))
    assert (plan.overlap, plan.first.tma, plan.second.tma) == (used, used, used)
