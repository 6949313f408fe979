"""Search for the configs in moeq/runtime/backends/triton/configs/h100.json, on an H100.

    python -m benchmarks.fused_moe.tune OUT_FOLDER [--seconds 600] [--only REGEX] [--moves sizes,shares]

Each cell starts from the config that it has now, and makes each move in turn. Other processes compile while this one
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
from dataclasses import fields, is_dataclass, replace
from functools import cache, partial
from itertools import product
from pathlib import Path

import torch
from triton.runtime.cache import triton_key
from triton.runtime.errors import OutOfResources

from benchmarks.fused_moe import cells
from benchmarks.fused_moe.moves import MOVES
from benchmarks.fused_moe.precompile import precompile, stand_in, stop_launching
from moeq.runtime.backends.triton.backend import pack, read_packed
from moeq.runtime.backends.triton.kernel_config import (
    TUNED_FILES,
    choose_config,
    layer_key,
    tuned_entries,
)
from moeq.runtime.backends.triton.launch import FusedExpertsCall
from moeq.runtime.device_caps import H100

WORTH_KEEPING = 0.995
"""The share of the best time that a config must beat. A smaller gain is noise."""


@cache
def layer(shape, scheme):
    """Return the kernels' tensors for the whole layer, and the few experts of which they hold copies."""
    experts = cells.quantized_experts(shape, scheme)
    packed = pack(experts)
    tensors = {name: part if part.dim() == 1 else cells.repeated(part, shape) for name, part in packed.tensors.items()}
    return read_packed(replace(packed, tensors=tensors))[1], experts


class Cell:
    """The search for one shape, scheme and number of tokens."""

    def __init__(self, name, scheme, tokens, moves):
        self.label = f"{name}/{scheme}/{tokens}"
        self.shape, self.scheme, self.tokens = cells.SHAPES[name], scheme, tokens
        self.info = stand_in(self.shape, scheme)[0]
        self.num_slots = tokens * self.shape.top_k
        self.best = choose_config(self.info, self.num_slots, H100)
        self.time = math.inf
        self.moves = list(moves)
        self.tried = {self.best}
        self.batch = {}
        self.inputs = None

    def propose(self, pool):
        """Queue for compiling the best config so far, and the untried ones of the next move."""
        move = self.moves.pop(0)
        configs = set(move(self.best, self.info, self.num_slots / self.shape.num_experts)) - self.tried
        self.tried |= configs
        for config in (self.best, *configs):
            self.batch[config] = pool.apply_async(precompile, (self.shape, self.scheme, self.tokens, config))

    def run(self, config, x, topk_ids, topk_weights):
        tensors = layer(self.shape, self.scheme)[0]
        return FusedExpertsCall(self.info, config, H100, tensors, x, topk_ids, topk_weights).run()

    def measure(self, config, log):
        """Return a config's microseconds, or infinity if it cannot run or gives a wrong result."""
        try:
            micros, result = cells.time_graph(partial(self.run, config), self.inputs, self.shape)
        except OutOfResources:
            return math.inf
        error = cells.relative_error(result, self.expected)
        print(self.label, f"{micros:.1f}", f"{error:.4f}", json.dumps(as_json(config)), sep="\t", file=log, flush=True)
        return micros if error < (0.01 if self.info.quant is None else 0.035) else math.inf

    def settle(self, log):
        """Time the compiled batch, and keep its best config if that is clearly faster."""
        if self.inputs is None:
            self.inputs = cells.random_inputs(self.shape, self.tokens)
            self.expected = cells.expected_output(layer(self.shape, self.scheme)[1], *self.inputs)
        times = {config: self.measure(config, log) for config, job in self.batch.items() if job.successful()}
        self.batch = {}
        slowest_first = sorted(times, key=times.get, reverse=True)
        better = [config for config in slowest_first if times[config] < times.get(self.best, math.inf)]
        # Join the best change of each field, and time the leaders again, so that one lucky reading decides nothing.
        changes = {}
        for config in better:
            changes |= {name: value for name, value in vars(config).items() if value != getattr(self.best, name)}
        finalists = dict.fromkeys([self.best, *better[-1:], replace(self.best, **changes)])
        again = {config: self.measure(config, log) for config in finalists}
        leader = min(again, key=again.get)
        if again[leader] < WORTH_KEEPING * again[self.best]:
            self.best = leader
        self.time = again[self.best]


def as_json(config):
    """Return a `KernelConfig` or a `TileConfig` as a JSON object, without the fields that are at their defaults."""
    changed = {}
    for field in fields(config):
        value = getattr(config, field.name)
        if value != field.default:
            changed[field.name] = as_json(value) if is_dataclass(value) else value
    return changed


def save(searches, folder):
    """Write the package's entries, updated with each measured cell's best config, one entry to a line."""
    found = [
        {"layer": layer_key(cell.info), "num_slots": cell.num_slots, "config": as_json(cell.best)}
        for cell in searches
        if cell.time < math.inf
    ]
    entries = {(*entry["layer"].values(), entry["num_slots"]): entry for entry in tuned_entries(H100.arch) + found}
    lines = ",\n".join(json.dumps(entries[key]) for key in sorted(entries))
    (folder / TUNED_FILES[H100.arch].name).write_text(f"[\n{lines}\n]\n")


def search(folder, seconds, only, moves):
    """Tune the cells that match `only` until the time is up, and save after each step."""
    deadline = time.monotonic() + seconds
    torch.set_num_threads(1)
    searches = []
    # In this order, neighbours in the queue compile different kernels.
    for name, tokens, scheme in product(cells.SHAPES, reversed(cells.TOKENS), cells.SCHEMES):
        is_tuned = (name, scheme) in cells.LAYERS and scheme != "fp8-tensor"  # which takes fp8-channel's configs
        if is_tuned and re.search(only, f"{name}/{scheme}/{tokens}"):
            searches.append(Cell(name, scheme, tokens, moves))
    triton_key()  # slow, and the workers inherit it
    workers = len(os.sched_getaffinity(0))
    with (
        tempfile.TemporaryDirectory() as locks,
        multiprocessing.get_context("fork").Pool(workers, stop_launching, [locks]) as pool,
        (folder / "log.tsv").open("a") as log,
    ):
        for cell in searches:
            cell.propose(pool)
        while time.monotonic() < deadline and (waiting := [cell for cell in searches if cell.batch]):
            ready = [cell for cell in waiting if all(job.ready() for job in cell.batch.values())]
            if not ready:
                time.sleep(0.005)
                continue
            cell = max(ready, key=lambda cell: len(cell.moves))
            cell.settle(log)
            save(searches, folder)
            if cell.moves:
                cell.propose(pool)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--only", default="", help="searched in shape/scheme/tokens")
    parser.add_argument("--moves", default=",".join(MOVES), type=lambda names: [MOVES[n] for n in names.split(",")])
    search(**vars(parser.parse_args()))
