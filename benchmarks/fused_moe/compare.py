"""Time FusedMoE's routed experts beside every peer that is installed, in one run on one GPU.

    python -m benchmarks.fused_moe.compare OUT.csv [--shapes tuned|fitting|held-out] [--only REGEX] [--jobs 10]

Many processes first fill the compilers' caches. Then one alone times each layer's contenders in turn, and writes each
row as it comes. It ends with the summary of `report`, and exits with 1 if any cell failed.
"""

import argparse
import csv
import gc
import multiprocessing
import re
import sys
import time
import traceback
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import torch
from triton.runtime.errors import OutOfResources

from benchmarks.fused_moe import cells, peers, report
from benchmarks.fused_moe.cells import OURS
from benchmarks.fused_moe.problem import Problem
from benchmarks.fused_moe.weights import copies_of_one_expert, random_experts
from moeq import FusedMoE
from moeq.tuning.sample import Sample, random_inputs
from moeq.tuning.timing import time_graph

COLUMNS = "shape", "scheme", "routing", "tokens", "kernel", "microseconds", "error", "bound", "failure"
PEER_ALLOWANCE = 2
"""The factor on a peer's bound. Some round scales or weights again, and leaving those out would flatter FusedMoE."""


def build(kernel, problem):
    if kernel == OURS:
        return FusedMoE(problem.experts, backend="triton").run_experts
    return peers.build(kernel, problem)


@torch.no_grad()
def run_once(layer, kernel):
    problem = Problem(layer, copies_of_one_expert(layer.shape, layer.scheme))
    run = build(kernel, problem)
    for tokens in layer.tokens:
        with suppress(OutOfResources):
            run(*random_inputs(problem.experts, layer.shape.traffic(), tokens))
    torch.cuda.synchronize()


def warm_up(job):
    """Run a (layer, kernel) once to fill the compilers' caches, and return whether that worked."""
    try:
        try:
            run_once(*job)
        finally:
            gc.collect()
            torch.cuda.empty_cache()
    except Exception as error:
        print(*job, "does not warm up:", repr(error)[:200], flush=True)
        return False
    return True


def warm_all(kernels_by_layer, jobs):
    """Warm up every kernel of every layer, in `jobs` processes."""
    work = [(layer, kernel) for layer, kernels in kernels_by_layer.items() for kernel in kernels]
    order, first_shape = [*peers.PEERS, OURS], work[0][0].shape
    # The first shape compiles much that the others need too.
    work.sort(key=lambda job: (job[0].shape != first_shape, order.index(job[1])))
    # Memory can run out, and after a CUDA error a process fails all that it takes. New and fewer ones try again.
    for processes in (jobs, jobs * 2 // 3, jobs // 3):
        if work and processes:
            with multiprocessing.get_context("spawn").Pool(min(processes, len(work))) as pool:
                results = pool.map(warm_up, work, chunksize=1)
            work = [job for job, worked in zip(work, results, strict=True) if not worked]


@torch.no_grad()
def time_layer(problem, kernels, timer=time_graph):
    """Time each kernel on one layer, check every token of each result, and yield a row of COLUMNS for each."""
    layer, shape = problem.layer, problem.layer.shape
    built = cache(partial(build, problem=problem))

    @cache
    def sample_for(routing, activation):
        experts = replace(problem.experts, activation=activation)
        return Sample(experts, shape.traffic(skewed=routing == "skewed"), max(layer.tokens))

    def measure(kernel, routing, tokens):
        run = built(kernel)
        sample = sample_for(routing, cells.CLAMPED if getattr(run, "clamped", False) else shape.activation)
        operations = 6 * tokens * shape.top_k * shape.hidden_size * shape.intermediate_size
        microseconds, result = timer(partial(run, *sample.inputs(tokens)), operations)
        error, bound = sample.error_of(result), sample.bound * (1 if kernel == OURS else PEER_ALLOWANCE)
        return f"{microseconds:.1f}", f"{error:.4f}", f"{bound:.4f}", "wrong values" if error > bound else ""

    loads = [("even", tokens) for tokens in layer.tokens]
    loads += [("skewed", tokens) for tokens in layer.tokens[1:] if layer.skewed_too]
    for routing, tokens in loads:
        for kernel in kernels:
            try:
                figures = measure(kernel, routing, tokens)
            except Exception as error:
                print(f"{layer}/{kernel} fails at {tokens} tokens:", traceback.format_exc(-3), flush=True)
                figures = "", "", "", type(error).__name__
            yield layer.name, layer.scheme, routing, tokens, kernel, *figures


def main(out, shapes, only, jobs):
    cells.ignore_tuned_configs()
    kernels_by_layer = {}
    for layer in cells.SETS[shapes]:
        if kernels := [name for name in (OURS, *peers.installed(layer.scheme)) if re.search(only, f"{layer}/{name}")]:
            kernels_by_layer[layer] = kernels
    if not kernels_by_layer:
        sys.exit(f"--only {only} matches no shape/scheme/kernel of --shapes {shapes}.")
    began = time.monotonic()
    if jobs:
        warm_all(kernels_by_layer, jobs)
    print(f"{time.monotonic() - began:4.0f} s  timing on {torch.cuda.get_device_name()}", flush=True)
    with out.open("w", newline="", buffering=1) as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(COLUMNS)
        for layer, kernels in kernels_by_layer.items():
            table.writerows(time_layer(Problem(layer, random_experts(layer.shape, layer.scheme)), kernels))
            print(f"{time.monotonic() - began:4.0f} s ", layer, flush=True)
    report.main(out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--shapes", choices=cells.SETS, default="tuned")
    parser.add_argument("--only", default="", help="searched in shape/scheme/kernel")
    parser.add_argument("--jobs", type=int, default=10, help="processes that compile; 0 if the caches are full")
    main(**vars(parser.parse_args()))
