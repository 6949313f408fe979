"""The time and peak memory of whole processes, each with its output on the disk."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

MOEQ = [sys.executable, "-m", "moeq"]


class Cost(NamedTuple):
    seconds: float
    peak_gb: float
    output_gb: float


def gigabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.glob("*.safetensors")) / 1e9


def warm(folder: Path) -> None:
    """Read it into the page cache, as far as that holds it."""
    subprocess.run(["cat", *folder.glob("*.safetensors")], stdout=subprocess.DEVNULL, check=True)


def evict(folder: Path) -> None:
    """Drop it from the page cache."""
    os.sync()
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(command: list[str | Path], output: Path) -> Cost:
    """`command` writes the folder `output`, which is removed afterwards."""
    cost = time_process(command, output)
    shutil.rmtree(output, ignore_errors=True)
    return cost


def time_process(command: list[str | Path], output: Path) -> Cost:
    """`command` writes the folder `output`."""
    os.sync()
    with tempfile.TemporaryFile("w+") as log:
        began = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=log, stderr=log).pid, 0)
        os.sync()
        seconds = time.perf_counter() - began
        if status:
            log.seek(0)
            sys.exit(f"{command} failed:\n{log.read()[-3000:]}")
    return Cost(seconds, usage.ru_maxrss * 1024 / 1e9, gigabytes(output))


def typical(costs: list[Cost]) -> Cost:
    return Cost(median(cost.seconds for cost in costs), max(cost.peak_gb for cost in costs), costs[0].output_gb)


def print_row(*cells: object) -> None:
    """A line of a Markdown table."""
    print("|", " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)
