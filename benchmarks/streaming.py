"""Quantizing from the Hub into an empty cache: streamed, beside downloading first. It fails if their bytes differ.

python -m benchmarks.streaming [--model HUB_ID] [--repeats N]
"""

import argparse
import hashlib
import os
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.conversion import GRANITE
from benchmarks.generated import qwen3
from benchmarks.process import MOEQ, Cost, measure, print_row, time_process

FLAGS = ("--stream", "--no-stream")


class Run(NamedTuple):
    cost: Cost
    cache_mb: float
    digests: dict[str, str]


def digests(folder: Path) -> dict[str, str]:
    """The SHA-256 of every file."""
    found = {}
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                found[str(path.relative_to(folder))] = hashlib.file_digest(file, "sha256").hexdigest()
    return found


def from_an_empty_cache(model: str, scheme: str, flag: str, scratch: Path) -> Run:
    """With --no-stream, the Hub's client downloads the model, and moeq reads the files in the cache."""
    cache, output = scratch / "cache", scratch / "out"
    os.environ["HF_HUB_CACHE"] = str(cache)
    cost = time_process([*MOEQ, "quantize", model, "--scheme", scheme, "-o", output, flag], output)
    run = Run(cost, sum(path.lstat().st_size for path in cache.rglob("*")) / 1e6, digests(output))
    shutil.rmtree(cache)
    shutil.rmtree(output)
    return run


def main(options: argparse.Namespace, scratch: Path) -> None:
    small, output = qwen3(scratch / "small", layers=1, experts=8, vocabulary=8), scratch / "out"
    measure([*MOEQ, "quantize", small, "-o", output, "--scheme", options.scheme], output)  # numba compiles once

    runs: dict[str, list[Run]] = {flag: [] for flag in FLAGS}
    for repeat in range(options.repeats):
        for flag in reversed(FLAGS) if repeat % 2 else FLAGS:
            runs[flag].append(from_an_empty_cache(options.model, options.scheme, flag, scratch))
            print(flag, runs[flag][-1].cost, file=sys.stderr)
    pairs = list(zip(*runs.values(), strict=True))
    if any(streamed.digests != downloaded.digests for streamed, downloaded in pairs):
        sys.exit("The streamed output differs from the one that was made from the files.")

    print_row("Flag", "Seconds: median", "Least", "Most", "Peak GB", "MB left in the cache")
    for flag, repeats in runs.items():
        seconds, peak = [run.cost.seconds for run in repeats], max(run.cost.peak_gb for run in repeats)
        print_row(flag, median(seconds), min(seconds), max(seconds), peak, max(run.cache_mb for run in repeats))
    ratios = [streamed.cost.seconds / downloaded.cost.seconds for streamed, downloaded in pairs]
    print(f"Streamed over downloaded, pair by pair: {', '.join(f'{ratio:.2f}' for ratio in ratios)}")
    print(f"All {len(pairs[0][0].digests)} files of the outputs are the same.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--scheme", default="mxfp4")
    parser.add_argument("--repeats", type=int, default=3)
    with tempfile.TemporaryDirectory(dir=".") as folder:
        main(parser.parse_args(), Path(folder).resolve())
