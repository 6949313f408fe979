"""Search for the plans in moeq/runtime/backends/triton/configs/h100.json, on an H100.

    python -m benchmarks.fused_moe.tune OUT_FOLDER [--seconds 600] [--only REGEX] [--moves sizes,shares]

Each cell starts from the plan that it has now, and makes each move in turn. Other processes compile while this one
times. The search can stop at any moment: copy OUT_FOLDER/h100.json over the package's, and run it again to go on.
"""

import argparse
import json
import math
import multiprocessing
import os
import re
import tempfile
import time
from dataclasses import fields, replace
from functools import cache, partial
from pathlib import Path

import torch
from triton.runtime.cache import triton_key
from triton.runtime.errors import OutOfResources

from benchmarks.fused_moe import cells
from benchmarks.fused_moe.moves import MOVES
from benchmarks.fused_moe.precompile import precompile, stand_in, stop_launching
from moeq.runtime.backends.triton.backend import operands_of, pack, read_layout, typed
from moeq.runtime.backends.triton.launch import Call
from moeq.runtime.backends.triton.slots import Choice
from moeq.runtime.backends.triton.tiles import TUNED, Plan, plan_for, shape_key, to_text
from moeq.runtime.device_caps import H100

WORTH_KEEPING = 0.995
"""A smaller gain is noise."""


@cache
def layer(shape, scheme):
    """The kernels' tensors for the whole layer, and the experts of which they hold copies."""
    experts = cells.quantized_experts(shape, scheme)
    packed = pack(experts)
    parts = [part if part is None or part.dim() == 1 else cells.repeated(part, shape) for part in operands_of(packed)]
    return typed(parts, read_layout(packed.layout)[1]), experts


class Cell:
    def __init__(self, name, scheme, tokens, moves):
        self.label, self.shape, self.scheme, self.tokens = (
            f"{name}/{scheme}/{tokens}",
            cells.SHAPES[name],
            scheme,
            tokens,
        )
        self.info, self.slots = stand_in(self.shape, scheme)[0], tokens * self.shape.top_k
        self.best = plan_for(self.info.first, self.info.second, self.info.experts, self.slots, H100)
        self.moves, self.tried, self.batch, self.inputs, self.time = list(moves), {self.best}, [], None, math.inf

    def propose(self, pool):
        """Queue the best plan so far, and the untried ones of the next move."""
        plans = set(self.moves.pop(0)(self.best, self.info, self.slots / self.shape.experts)) - self.tried
        self.tried |= plans
        jobs = [(self.shape, self.scheme, self.tokens, plan) for plan in (self.best, *plans)]
        self.batch = [(job[-1], pool.apply_async(precompile, job)) for job in jobs]

    def run(self, plan, x, ids, weights):
        return Call(self.info, plan, x, Choice(ids, None), weights).run(*layer(self.shape, self.scheme)[0])

    def measure(self, plan, log):
        try:
            micros, result = cells.time_graph(partial(self.run, plan), self.inputs, self.shape)
        except OutOfResources:
            return math.inf
        error = cells.relative_error(result, self.expected)
        print(self.label, f"{micros:.1f}", f"{error:.4f}", to_text(plan), sep="\t", file=log, flush=True)
        return micros if error < (0.01 if self.info.rounding is None else 0.035) else math.inf

    def settle(self, log):
        if self.inputs is None:
            self.inputs = cells.random_inputs(self.shape, self.tokens)
            self.expected = cells.expected_output(layer(self.shape, self.scheme)[1], *self.inputs)
        times = {plan: self.measure(plan, log) for plan, job in self.batch if job.successful()}
        self.batch, ranked = [], sorted(times, key=times.get)
        # Join the best change of each field, and time the leaders again, so that one lucky reading decides nothing.
        better = [plan for plan in reversed(ranked) if times[plan] < times.get(self.best, math.inf)]
        names = [field.name for field in fields(Plan)]
        changes = {n: getattr(plan, n) for plan in better for n in names if getattr(plan, n) != getattr(self.best, n)}
        finalists = dict.fromkeys([self.best, *better[-1:], replace(self.best, **changes)])
        again = {plan: self.measure(plan, log) for plan in finalists}
        leader = min(again, key=again.get)
        if again[leader] < WORTH_KEEPING * again[self.best]:
            self.best = leader
        self.time = again[self.best]


def save(spec, folder):
    table = json.loads(TUNED[H100.arch].read_text())
    for cell in spec:
        if cell.time < math.inf:
            key = shape_key(cell.info.first, cell.info.second, cell.info.experts)
            table.setdefault(key, {})[str(cell.slots)] = to_text(cell.best)
    (folder / "h100.json").write_text(json.dumps(table, indent=1, sort_keys=True) + "\n")


def search(folder, seconds, only, moves):
    deadline = time.monotonic() + seconds
    torch.set_num_threads(1)
    spec = [
        Cell(name, scheme, tokens, moves)
        for name in cells.SHAPES  # neighbours in the queue then compile different kernels
        for tokens in reversed(cells.TOKENS)
        for scheme in cells.SCHEMES
        if (name, scheme) in cells.LAYERS and scheme != "fp8-tensor" and re.search(only, f"{name}/{scheme}/{tokens}")
    ]  # fp8-tensor takes the plans of fp8-channel
    triton_key()  # slow, and the workers inherit it
    workers = len(os.sched_getaffinity(0))
    with (
        tempfile.TemporaryDirectory() as locks,
        multiprocessing.get_context("fork").Pool(workers, stop_launching, [locks]) as pool,
        (folder / "log.tsv").open("a") as log,
    ):
        for cell in spec:
            cell.propose(pool)
        while time.monotonic() < deadline and (waiting := [cell for cell in spec if cell.batch]):
            ready = [cell for cell in waiting if all(job.ready() for _, job in cell.batch)]
            if not ready:
                time.sleep(0.005)
                continue
            cell = max(ready, key=lambda cell: len(cell.moves))
            cell.settle(log)
            save(spec, folder)
            if cell.moves:
                cell.propose(pool)
    return spec


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--only", default="", help="searched in shape/scheme/tokens")
    parser.add_argument("--moves", default=",".join(MOVES), type=lambda names: [MOVES[n] for n in names.split(",")])
    search(**vars(parser.parse_args()))
