"""The search keeps a config only if it is right and faster, and only for the batches at which it is."""

import math
import time
from concurrent.futures import Future
from dataclasses import replace

import pytest

from moeq.errors import RunError
from moeq.runtime.backends.triton.kernel_config import default_config
from moeq.runtime.backends.triton.tiles import fit_config
from moeq.runtime.device_caps import H100, DeviceCaps
from moeq.tuning.moves import MOVES, Load
from moeq.tuning.sample import Traffic
from moeq.tuning.search import search, token_range
from moeq.tuning.trial import Trial
from tests.support.kernel_cases import Shape, experts_of
from tests.support.tuning import compiles, fewer_stages, finished, one_stage_is_faster, timer_of, with_stages

TINY = Shape("tiny", experts=2, top_k=1, hidden=64, inner=64)


def trial_with(timer, scheme="bf16"):
    return Trial(experts_of(TINY, scheme), Traffic(TINY.top_k, TINY.experts), 8, timer)


def last_finding(timer, tokens=4, compile=compiles, seconds=600, moves=(fewer_stages,)):
    trial = trial_with(timer)
    *_, finding = search(trial, [tokens], compile, time.monotonic() + seconds, moves)
    return finding, default_config(trial.info, tokens, trial.caps)


def test_the_gains_of_both_matmuls_are_joined():
    finding, default = last_finding(timer_of(one_stage_is_faster))
    default_time, best_time, faster = finding.verdict
    assert (default_time, best_time, faster.config) == (100, 70, with_stages(default, w13=1, w2=1))
    assert (faster.first_slots, faster.num_slots, faster.last_slots) == (3, 4, 5)
    assert (finding.tried, finding.failed, finding.finished) == (3, 0, True)


@pytest.mark.parametrize("candidates_time", [150, 99.5])
def test_a_slower_config_or_a_gain_within_noise_is_not_kept(candidates_time):
    timer = timer_of(lambda config, tokens: 100 if one_stage_is_faster(config, tokens) == 100 else candidates_time)
    assert last_finding(timer, tokens=1)[0].verdict == (100, 100, None)


def test_one_lucky_reading_decides_nothing():
    lucky = iter([10])
    timer = timer_of(lambda config, tokens: next(lucky, 120) if config.w13.num_stages == 1 else 100)
    assert last_finding(timer, tokens=1)[0].verdict.faster is None


def test_an_end_of_the_range_at_which_the_default_wins_is_given_up():
    timer = timer_of(lambda config, tokens: one_stage_is_faster(config, tokens) * (-1 if tokens == 5 else 1) + 200)
    faster = last_finding(timer)[0].verdict.faster
    assert (faster.first_slots, faster.last_slots) == (3, 4)


def test_a_config_with_one_wrong_token_is_passed_over():
    finding, default = last_finding(timer_of(one_stage_is_faster, spoil=lambda config, _: config.w13.num_stages == 1))
    assert (finding.verdict.faster.config, finding.failed) == (with_stages(default, w2=1), 1)


def test_a_config_that_is_wrong_at_an_end_of_its_range_is_not_kept():
    timer = timer_of(one_stage_is_faster, spoil=lambda config, tokens: config.w2.num_stages == 1 and tokens == 3)
    assert last_finding(timer)[0].verdict.faster is None


def test_a_config_that_does_not_compile_is_passed_over():
    finding, default = last_finding(
        timer_of(one_stage_is_faster), tokens=1, compile=lambda call: finished(call.config.w2.num_stages > 1)
    )
    assert (finding.verdict.faster.config, finding.failed) == (with_stages(default, w13=1), 1)


def test_a_wrong_default_ends_the_search():
    with pytest.raises(RunError, match="before any tuning: its error is"):
        last_finding(timer_of(one_stage_is_faster, spoil=lambda config, tokens: True), tokens=1)


def test_at_the_deadline_what_was_timed_is_kept(monkeypatch):
    monkeypatch.setattr("moeq.tuning.search.wait", lambda *_: monkeypatch.setattr(time, "monotonic", lambda: math.inf))
    never = Future()
    finding, default = last_finding(
        timer_of(one_stage_is_faster),
        tokens=1,
        compile=lambda call: never if call.config.w2.num_stages == 1 else finished(True),
    )
    assert (finding.verdict.faster.config, finding.finished) == (with_stages(default, w13=1), False)
    assert never.cancelled()


def test_the_ranges_of_powers_of_two_meet():
    covered = [
        tokens for power in range(14) for first, last in [token_range(2**power)] for tokens in range(first, last + 1)
    ]
    assert covered == list(range(1, len(covered) + 1))


@pytest.mark.parametrize("scheme", ["bf16", "fp8-block", "w4a16"])
@pytest.mark.parametrize(
    "caps",
    [H100, DeviceCaps.nvidia(120, 170, 99 << 10), DeviceCaps.amd("gfx942", 304), DeviceCaps.amd("gfx950", 256)],
    ids=lambda caps: caps.arch,
)
def test_every_chip_gets_candidates_that_it_can_run(caps, scheme):
    info = trial_with(None, scheme).info
    info = replace(info, w13=replace(info.w13, N=1536, K=2048), w2=replace(info.w2, N=2048, K=768), num_experts=128)
    for num_slots in (8, 2048, 65536):
        start, load = default_config(info, num_slots, caps), Load(info, caps, num_slots / 128)
        candidates = {config for move in MOVES for config in move(start, load)}
        assert len(candidates) >= 10
        assert all(config == fit_config(config, info, caps) for config in candidates)
