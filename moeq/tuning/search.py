"""The search for one layer's configs: a few moves from the config that it has now, at each number of tokens.

Other processes compile the candidates while this one times them. The numbers of tokens take turns, so that a search
that runs out of time has made its first moves at each of them.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from typing import NamedTuple

from moeq.errors import RunError
from moeq.runtime.backends.triton.kernel_config import choose_config, default_config
from moeq.runtime.backends.triton.launch import FusedExpertsCall
from moeq.runtime.backends.triton.measured_configs import MeasuredConfig
from moeq.runtime.backends.triton.tiles import KernelConfig
from moeq.tuning.moves import MOVES, Load, Move
from moeq.tuning.trial import Trial

Compile = Callable[[FusedExpertsCall], Future[bool]]
"""A function that starts compiling a call's kernels. Its future says whether they all compiled."""

WORTH_KEEPING = 0.99
"""The share of another config's time that a config must beat to replace it. A smaller gain is noise."""


class Verdict(NamedTuple):
    """How the best config stands to the default."""

    default_microseconds: float
    microseconds: float
    faster: MeasuredConfig | None
    """The best config with the slots that it is good for, or None if none beats the default."""


class Finding(NamedTuple):
    """What the search has found so far at one number of tokens."""

    tokens: int
    verdict: Verdict
    tried: int
    failed: int
    """The number of configs that did not compile, did not fit the GPU, or gave a wrong result."""
    finished: bool


def token_range(tokens: int) -> tuple[int, int]:
    """Return the fewest and most tokens that a config measured at `tokens` may serve. Powers of two leave no gap."""
    return math.isqrt(tokens**2 // 2) + 1, math.isqrt(2 * tokens**2)


def deadlines(last: float, count: int) -> Iterator[float]:
    """Yield a deadline for each of `count` jobs as it starts, so that one that ends early leaves its time to others."""
    for jobs_left in range(count, 0, -1):
        now = time.monotonic()
        yield now + (last - now) / jobs_left


def search(
    trial: Trial, token_counts: Sequence[int], compile: Compile, deadline: float, moves: Sequence[Move] = MOVES
) -> Iterator[Finding]:
    """Yield a finding after each move at each number of tokens, until `time.monotonic()` passes the deadline."""
    climbs = [_Climb(trial, tokens, compile, moves) for tokens in token_counts]
    while climbs and (seconds_left := deadline - time.monotonic()) > 0:
        ready = [climb for climb in climbs if climb.next_compiled() is not None]
        if not ready:
            pending = [job for climb in climbs for job in climb.compiling.values()]
            wait(pending, seconds_left, FIRST_COMPLETED)
            continue
        climb = max(ready, key=lambda climb: len(climb.moves))
        climb.time_next()
        if not climb.compiling:
            yield climb.end_move()
        climbs = [climb for climb in climbs if climb.compiling]
    for climb in climbs:
        for job in climb.compiling.values():
            job.cancel()
    for climb in climbs:
        if climb.verdict is not None:
            yield climb.finding(climb.settle())


class _Climb:
    """The search at one number of tokens. It keeps the best config of each move, and makes the next move from there."""

    def __init__(self, trial: Trial, tokens: int, compile: Compile, moves: Sequence[Move]) -> None:
        self.trial, self.tokens, self.compile, self.moves = trial, tokens, compile, list(moves)
        self.load = Load(trial.info, trial.caps, trial.mean_rows(tokens))
        self.default = self.best = self._default_at(tokens)
        self.compiling: dict[KernelConfig, Future[bool]] = {}
        self.times: dict[KernelConfig, float] = {}
        """The microseconds of the present move's configs, as far as they have been timed."""
        self.tried: set[KernelConfig] = set()
        self.failed: set[KernelConfig] = set()
        self.verdict: Verdict | None = None

        self._propose([self.default, choose_config(trial.info, trial.num_slots(tokens), trial.caps, trial.local_share)])
        for end in token_range(tokens):
            compile(trial.outline(self._default_at(end), end))

    def next_compiled(self) -> KernelConfig | None:
        """Return a config that is ready to be timed, if there is one."""
        return next((config for config, job in self.compiling.items() if job.done()), None)

    def time_next(self) -> None:
        """Time one config that is ready."""
        config = self.next_compiled()
        assert config is not None
        compiled = self.compiling.pop(config).result()
        self.tried.add(config)
        if config == self.default:
            self.times[config] = self._time_default(self.tokens)
        elif compiled:
            self.times[config] = self._time(config, self.tokens)
        else:
            self.failed.add(config)

    def end_move(self) -> Finding:
        """Settle the present move, start the next one that has anything new to try, and return the finding so far."""
        verdict = self.settle()
        while self.moves and not self.compiling:
            self._propose([config for config in self.moves.pop(0)(self.best, self.load) if config not in self.tried])
        return self.finding(verdict)

    def settle(self) -> Verdict:
        """Take the best of the configs just timed if it is clearly faster, and return how it stands to the default."""
        leader = self._leader() if self.times else self.best
        self.times = {}
        if self.verdict is None or leader != self.best or leader in self.failed:
            self.best = leader
            self.verdict = self._against_default()
        if self.best in self.failed:
            self.best = self.default
        return self.verdict

    def finding(self, verdict: Verdict) -> Finding:
        return Finding(self.tokens, verdict, len(self.tried), len(self.failed), finished=not self.compiling)

    def _propose(self, configs: Sequence[KernelConfig]) -> None:
        for config in dict.fromkeys(configs):
            self.compiling[config] = self.compile(self.trial.outline(config, self.tokens))

    def _leader(self) -> KernelConfig:
        """Return the best config so far. The leaders are timed again, so that one lucky reading decides nothing."""
        to_beat = self.times.get(self.best) or self._time(self.best, self.tokens)
        better = sorted((config for config in self.times if self.times[config] < to_beat), key=self.times.__getitem__)
        if not better:
            return self.best
        joined = self.best  # takes the best change of each field, since a move changes one matmul at a time
        for config in reversed(better):
            changes = {name: value for name, value in vars(config).items() if value != getattr(self.best, name)}
            joined = replace(joined, **changes)
        again = {config: self._time(config, self.tokens) for config in dict.fromkeys([self.best, better[0], joined])}
        leader = min(again, key=again.__getitem__)
        return leader if again[leader] < WORTH_KEEPING * again[self.best] else self.best

    def _against_default(self) -> Verdict:
        """Time the best config beside the default, here and at each end of its range. It keeps the ends it wins."""
        default_time = self._time_default(self.tokens)
        best_time = default_time if self.best == self.default else self._time(self.best, self.tokens)
        if best_time < WORTH_KEEPING * default_time:
            ends = [end if self._holds_at(end) else self.tokens for end in token_range(self.tokens)]
            if self.best not in self.failed:
                slots, first_slots, last_slots = map(self.trial.num_slots, (self.tokens, *ends))
                return Verdict(default_time, best_time, MeasuredConfig(slots, first_slots, last_slots, self.best))
        return Verdict(default_time, default_time, None)

    def _holds_at(self, tokens: int) -> bool:
        """Return whether the best config is no slower than the default at another number of tokens."""
        return tokens == self.tokens or self._time(self.best, tokens) <= self._time_default(tokens)

    def _default_at(self, tokens: int) -> KernelConfig:
        return default_config(self.trial.info, self.trial.num_slots(tokens), self.trial.caps, self.trial.local_share)

    def _time(self, config: KernelConfig, tokens: int) -> float:
        """Return a config's microseconds, or infinity if it fails."""
        reading = self.trial.measure(config, tokens)
        if reading.failure:
            self.failed.add(config)
        return math.inf if config in self.failed else reading.microseconds

    def _time_default(self, tokens: int) -> float:
        reading = self.trial.measure(self._default_at(tokens), tokens)
        if reading.failure:
            raise RunError(
                f"The triton backend fails on this GPU at {tokens} tokens before any tuning: {reading.failure}. "
                "Use backend='torch', and please send us this message."
            )
        return reading.microseconds
