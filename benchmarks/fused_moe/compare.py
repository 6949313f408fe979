"""Time FusedMoE's routed experts beside every peer that is installed, in one run on one GPU.

    python -m benchmarks.fused_moe.compare OUT.csv [--only REGEX] [--jobs 10]

Many processes first fill the compilers' caches. Then one alone times each layer's contenders in turn.
"""

import argparse
import csv
import gc
import multiprocessing
import re
import time
import traceback
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from triton.runtime.errors import OutOfResources

from benchmarks.fused_moe import cells, peers
from benchmarks.fused_moe.cells import OURS
from benchmarks.fused_moe.problem import Problem
from moeq import FusedMoE

COLUMNS = "shape", "scheme", "routing", "tokens", "kernel", "microseconds", "error"


def build(kernel, problem):
    if kernel != OURS:
        return peers.build(kernel, problem)
    weights = problem.experts.weights.map(lambda part: cells.repeated(part, problem.shape))
    return FusedMoE(replace(problem.experts, weights=weights), backend="triton").run_experts


def problem_of(name, scheme):
    return Problem(cells.SHAPES[name], scheme, cells.quantized_experts(cells.SHAPES[name], scheme))


@torch.no_grad()
def run_once(name, scheme, kernel):
    run = build(kernel, problem_of(name, scheme))
    for tokens in cells.TOKENS:
        with suppress(OutOfResources):
            run(*cells.random_inputs(cells.SHAPES[name], tokens))
    torch.cuda.synchronize()


def warm_up(job):
    """Run a (shape, scheme, kernel) once to fill the compilers' caches, and return whether that worked."""
    try:
        try:
            run_once(*job)
        finally:
            gc.collect()
            torch.cuda.empty_cache()
    except Exception as error:
        print("/".join(job), "does not warm up:", repr(error)[:200], flush=True)
        return False
    return True


def warm_all(layers, jobs):
    """Warm up every kernel of every layer, in `jobs` processes."""
    work = [(*layer, kernel) for layer, kernels in layers.items() for kernel in kernels]
    order, first_shape = [*peers.PEERS, OURS], work[0][0]
    # The first shape compiles much that the others need too.
    work.sort(key=lambda job: (job[0] != first_shape, order.index(job[2])))
    # Memory can run out, and after a CUDA error a process fails all that it takes. New and fewer ones try again.
    for processes in (jobs, jobs * 2 // 3, jobs // 3):
        if work and processes:
            with multiprocessing.get_context("spawn").Pool(processes) as pool:
                results = pool.map(warm_up, work, chunksize=1)
            work = [job for job, worked in zip(work, results, strict=True) if not worked]


def contenders(kernels, problem):
    """Return each kernel that can be built for the problem, by name."""
    runs = {}
    for kernel in kernels:
        try:
            runs[kernel] = build(kernel, problem)
        except Exception:
            print(f"{kernel} cannot be built:", traceback.format_exc(-3), flush=True)
    return runs


@torch.no_grad()
def time_layer(name, scheme, kernels):
    """Time each kernel on one layer, and yield rows of COLUMNS.

    Errors are from the torch backend on the same weights, with activations not quantized.
    """
    problem = problem_of(name, scheme)
    shape, runs = problem.shape, contenders(kernels, problem)
    plain = replace(problem.experts, scheme=replace(problem.experts.scheme, activations=None))
    loads = [("even", tokens) for tokens in cells.TOKENS]
    loads += [("skewed", tokens) for tokens in cells.TOKENS[1:] if (name, scheme) == cells.SKEWED]
    for routing, tokens in loads:
        inputs = cells.random_inputs(shape, tokens, routing == "skewed")
        expected = cells.expected_output(plain, *inputs)
        for kernel, run in runs.items():
            wanted = expected
            if getattr(run, "clamped", False):
                wanted = cells.expected_output(replace(plain, activation=cells.CLAMPED), *inputs)
            try:
                micros, result = cells.time_graph(run, inputs, shape)
            except OutOfResources:
                continue
            except Exception:
                print(f"{kernel} fails at {tokens} tokens:", traceback.format_exc(-3), flush=True)
                continue
            yield name, scheme, routing, tokens, kernel, f"{micros:.1f}", f"{cells.relative_error(result, wanted):.4f}"


def main(out, only, jobs):
    layers = {}
    for name, scheme in cells.LAYERS:
        kernels = [
            kernel for kernel in (OURS, *peers.installed(scheme)) if re.search(only, f"{name}/{scheme}/{kernel}")
        ]
        if kernels:
            layers[name, scheme] = kernels
    began = time.monotonic()
    if jobs:
        warm_all(layers, jobs)
    print(f"{time.monotonic() - began:4.0f} s  timing on {torch.cuda.get_device_name()}", flush=True)
    with out.open("w", newline="", buffering=1) as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(COLUMNS)
        for layer, kernels in layers.items():
            table.writerows(time_layer(*layer, kernels))
            print(f"{time.monotonic() - began:4.0f} s ", *layer, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", default="", help="searched in shape/scheme/kernel")
    parser.add_argument("--jobs", type=int, default=10, help="processes that compile; 0 if the caches are full")
    main(**vars(parser.parse_args()))
