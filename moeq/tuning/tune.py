"""`moeq tune`: a search on each kind of layer in a checkpoint, within a time budget, that stores what is faster."""

import logging
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TypedDict

import torch

from moeq.checkpoint.streaming import open_streaming
from moeq.runtime.backends.triton.measured_configs import tuned_file
from moeq.tuning.compile_pool import CompilePool
from moeq.tuning.moves import MOVES, Move
from moeq.tuning.options import TuneOptions
from moeq.tuning.search import Compile, Finding, deadlines, search, token_range
from moeq.tuning.store import check_folder, store
from moeq.tuning.timing import Timer, time_graph
from moeq.tuning.trial import Trial
from moeq.tuning.workloads import Workload, distinct_shares, load_workloads

log = logging.getLogger("moeq")


class BatchResult(TypedDict):
    """What the search found at one number of tokens."""

    tokens: int
    default_microseconds: float
    microseconds: float
    stored_for: list[int] | None
    """The fewest and the most tokens that the stored config serves, or None where the default stays."""
    tried: int
    failed: int
    finished: bool


class LayerResult(TypedDict):
    """What the search found for one stack of experts."""

    layer: int
    scheme: str
    shape: list[int]
    """The number of experts on the GPU, and their hidden and intermediate sizes."""
    top_k: int
    file: str
    batches: list[BatchResult]
    """A row for each number of tokens that the search reached."""
    finished: bool


class TuneResult(TypedDict):
    """What `moeq tune --json` prints."""

    gpu: str
    seconds: float
    layers: list[LayerResult]
    finished: bool
    """Whether every search made all of its moves before the time was up."""


class Rig(NamedTuple):
    """How a search compiles, times and changes its configs."""

    gpu: str
    compile: Compile
    timer: Timer
    moves: Sequence[Move] = MOVES


@contextmanager
def gpu_rig(device: str) -> Iterator[Rig]:
    """Give the rig of a GPU, which is torch's current one meanwhile."""
    with CompilePool() as pool, torch.cuda.device(device):
        yield Rig(torch.cuda.get_device_name(), pool.submit, time_graph)


@torch.no_grad()
def tune_checkpoint(location: str | Path, revision: str | None, options: TuneOptions, device: str) -> TuneResult:
    """Search for each kind of layer in turn. Each gets an equal part of the time that is left."""
    began = time.monotonic()
    checkpoint = open_streaming(os.fspath(location), revision)
    shares = distinct_shares(checkpoint, options.tp, options.ep)
    check_folder()
    layers: list[LayerResult] = []
    with gpu_rig(device) as rig:
        for share, share_deadline in zip(shares, deadlines(began + options.seconds, len(shares)), strict=True):
            workloads = load_workloads(checkpoint, share, device)
            for workload, deadline in zip(workloads, deadlines(share_deadline, len(workloads)), strict=True):
                layers.append(_tune_layer(share.layer, workload, options.token_counts, rig, deadline))
    seconds = round(time.monotonic() - began, 1)
    return TuneResult(gpu=rig.gpu, seconds=seconds, layers=layers, finished=all(layer["finished"] for layer in layers))


def _tune_layer(layer: int, workload: Workload, token_counts: list[int], rig: Rig, deadline: float) -> LayerResult:
    """Search for one stack of experts, and store each gain as it is found."""
    experts, traffic = workload
    shape = [experts.num_experts, experts.hidden_size, experts.intermediate_size]
    log.info("Tuning layer %d: %s, %d experts of %d x %d.", layer, experts.scheme, *shape)
    trial = Trial(experts, traffic, token_range(token_counts[-1])[1], rig.timer)
    findings: dict[int, Finding] = {}
    for finding in search(trial, token_counts, rig.compile, deadline, rig.moves):
        verdict, earlier = finding.verdict, findings.get(finding.tokens)
        if earlier is None or earlier.verdict != verdict:
            store(trial.info, trial.caps, trial.num_slots(finding.tokens), verdict.faster)
            if verdict.faster is not None:
                times = verdict.default_microseconds, verdict.microseconds
                log.info("A batch of %d: from %.1f to %.1f microseconds.", finding.tokens, *times)
        findings[finding.tokens] = finding
    return LayerResult(
        layer=layer,
        scheme=str(experts.scheme),
        shape=shape,
        top_k=traffic.top_k,
        file=str(tuned_file(trial.info, trial.caps)),
        batches=[_batch_result(findings[tokens], traffic.top_k) for tokens in sorted(findings)],
        finished=all(tokens in findings and findings[tokens].finished for tokens in token_counts),
    )


def _batch_result(finding: Finding, top_k: int) -> BatchResult:
    default_microseconds, microseconds, faster = finding.verdict
    return BatchResult(
        tokens=finding.tokens,
        default_microseconds=round(default_microseconds, 1),
        microseconds=round(microseconds, 1),
        stored_for=None if faster is None else [faster.first_slots // top_k, faster.last_slots // top_k],
        tried=finding.tried,
        failed=finding.failed,
        finished=finding.finished,
    )
