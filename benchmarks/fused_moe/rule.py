"""Time the tile rule's choices on the fitting shapes, beside another commit's and some neighbours. No peer runs.

    python -m benchmarks.fused_moe.rule choices OLD.json      # at the other commit; needs no GPU
    python -m benchmarks.fused_moe.rule time OUT.jsonl --against OLD.json [--seconds 100] [--only REGEX]
    python -m benchmarks.fused_moe.rule report OUT.jsonl

`time` first takes every cell through the two rules' configs, and then through neighbours of the present one until the
time is up. It writes a line of JSON for each reading, and exits with 1 if the present rule failed in any cell.
"""

import argparse
import json
import math
import random
import re
import statistics
import sys
import time
from collections import defaultdict
from concurrent.futures import Future, wait
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from benchmarks.fused_moe import cells
from benchmarks.fused_moe.weights import layer_info, random_experts
from moeq.runtime.backends.triton.kernel_config import default_config
from moeq.runtime.backends.triton.tile_cost import Batch
from moeq.runtime.backends.triton.tile_rule import candidates
from moeq.runtime.backends.triton.tiles import KernelConfig
from moeq.runtime.device_caps import H100
from moeq.tuning.moves import MOVES, Load
from moeq.tuning.trial import Reading, Trial
from moeq.tuning.tune import gpu_rig

TOKENS = (1, 4, 16, 64, 256, 1024, 2048, 8192)
NEIGHBOURS = 12
"""The most neighbours of one cell."""
RULE, OTHER, NEIGHBOUR = "rule", "other", "neighbour"


class Job(NamedTuple):
    """Some configs of one cell, by role, that are timed together once they have compiled."""

    cell: str
    trial: Trial
    tokens: int
    configs: dict[str, KernelConfig]
    compiled: dict[str, Future]


def write_choices(out):
    """Write the config that each cell gets on an H100."""
    chosen = {}
    for layer in cells.FITTING:
        info = layer_info(layer.shape, layer.scheme)
        for tokens in TOKENS:
            chosen[f"{layer}/{tokens}"] = default_config(info, tokens * layer.shape.top_k, H100).to_dict()
    out.write_text(json.dumps(chosen))


def neighbours(job):
    """Return the rule's config with each tile that it passed over, and then some that are one move of a search away."""
    info, caps, ours = job.trial.info, job.trial.caps, job.configs[RULE]
    batch = Batch(job.trial.num_slots(job.tokens), info.num_experts, ours.sort)
    passed_over = [replace(ours, w13=tile) for tile in candidates(info.w13, batch, caps)]
    passed_over += [replace(ours, w2=tile) for tile in candidates(info.w2, batch, caps)]
    moved = [config for move in MOVES for config in move(ours, Load(info, caps, job.trial.mean_rows(job.tokens)))]
    moved.sort(key=lambda config: random.Random(repr(config)).random())  # alike in all cells, to share compilations
    return [config for config in dict.fromkeys(passed_over + moved) if config not in job.configs.values()][:NEIGHBOURS]


def readings(jobs, deadline):
    """Time each job that has compiled, the earliest first, and yield a record for each of its configs."""
    waiting = list(jobs)
    while waiting and time.monotonic() < deadline:
        job = next((job for job in waiting if all(future.done() for future in job.compiled.values())), None)
        if job is None:
            wait(waiting[0].compiled.values(), timeout=0.05)
            continue
        waiting.remove(job)
        measured = {}
        for role, config in job.configs.items():
            if role == NEIGHBOUR and not job.compiled[role].result():
                measured[config] = Reading(math.inf, failure="it does not compile")
            elif config not in measured:
                measured[config] = job.trial.measure(config, job.tokens)
            microseconds, error, failure = measured[config]
            figures = {"failure": failure} if failure else {"microseconds": round(microseconds, 2), "error": error}
            yield {"cell": job.cell, "role": role, **figures, "config": config.to_dict()}


def time_layers(layers, token_counts, others, rig, deadline, device="cuda"):
    """Yield the records of both rules for every cell, and then those of the neighbours."""

    def start(cell, trial, tokens, configs):
        compiled = {role: rig.compile(trial.outline(config, tokens)) for role, config in configs.items()}
        return Job(cell, trial, tokens, configs, compiled)

    rules = []
    for layer in layers:
        experts = random_experts(layer.shape, layer.scheme, device)
        trial = Trial(experts, layer.shape.traffic(), max(token_counts), rig.timer)
        for tokens in token_counts:
            cell, ours = f"{layer}/{tokens}", default_config(trial.info, trial.num_slots(tokens), trial.caps)
            rules.append(start(cell, trial, tokens, {RULE: ours, OTHER: KernelConfig.from_dict(others[cell])}))
    yield from readings(rules, deadline)
    for configs in zip_longest(*map(neighbours, rules)):  # one neighbour of each cell at a time
        if time.monotonic() < deadline:
            pairs = [(job, config) for job, config in zip(rules, configs, strict=True) if config is not None]
            jobs = [start(job.cell, job.trial, job.tokens, {NEIGHBOUR: config}) for job, config in pairs]
            yield from readings(jobs, deadline)


def time_all(out, against, seconds, only):
    began = time.monotonic()
    layers = [layer for layer in cells.FITTING if re.search(only, str(layer))]
    others = json.loads(against.read_text())
    with gpu_rig("cuda") as rig, out.open("w", buffering=1) as file:
        print(f"Timing {len(layers) * len(TOKENS)} cells on {rig.gpu}", flush=True)
        for record in time_layers(layers, TOKENS, others, rig, began + seconds):
            print(json.dumps(record | {"at": round(time.monotonic() - began, 1)}), file=file)
        report(out)  # before the compilers are waited for


def report(results):
    """Print the rule's time over the other rule's, and over the best of all that were timed."""
    times = defaultdict(lambda: defaultdict(list))
    for record in map(json.loads, results.read_text().splitlines()):
        times[record["cell"]][record["role"]].append(record.get("microseconds", math.inf))
    failed = [cell for cell, roles in times.items() if roles[RULE] == [math.inf]]
    passed = {cell: roles for cell, roles in times.items() if cell not in failed}
    for title, roles in (("the other rule", [OTHER]), ("the best timed", [RULE, OTHER, NEIGHBOUR])):
        ratios = defaultdict(dict)
        for cell, found in passed.items():
            best = min((one for role in roles for one in found[role]), default=math.inf)
            if best < math.inf:
                _, scheme, tokens = cell.split("/")
                for group in ("all", f"{int(tokens):4} tokens", scheme):
                    ratios[group][cell] = found[RULE][0] / best
        print(f"The rule's time over {title}: cells, geometric mean, worst")
        for group, found in sorted(ratios.items()):
            mean, worst = statistics.geometric_mean(found.values()), max(found, key=found.get)
            print(f"  {group:12} {len(found):3}  {mean:.3f}  {found[worst]:.2f} {worst}", flush=True)
    if failed or not passed:
        sys.exit(f"The rule passed in {len(passed)} cells, and failed in: {', '.join(failed) or 'none'}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    choosing, timing, reporting = (commands.add_parser(name) for name in ("choices", "time", "report"))
    choosing.add_argument("out", type=Path)
    choosing.set_defaults(run=write_choices)
    timing.add_argument("out", type=Path)
    timing.add_argument("--against", type=Path, required=True, help="what `choices` wrote")
    timing.add_argument("--seconds", type=float, default=100)
    timing.add_argument("--only", default="", help="searched in shape/scheme")
    timing.set_defaults(run=time_all)
    reporting.add_argument("results", type=Path)
    reporting.set_defaults(run=report)
    arguments = vars(parser.parse_args())
    arguments.pop("run")(**arguments)
