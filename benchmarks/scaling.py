"""Time and memory as the input grows, and the planning of a DeepSeek-V3.

python -m benchmarks.scaling
"""

import shutil
import tempfile
from pathlib import Path

from benchmarks.generated import qwen3, sparse_deepseek_v3
from benchmarks.process import MOEQ, evict, gigabytes, measure, print_row, typical

JOB = ["--scheme", "mxfp4", "--target", "rocm"]
MEMORY_CAP = ["prlimit", f"--data={1_500_000_000}"]
PLAN = """
import sys
from moeq.checkpoint.reader import Checkpoint
from moeq.pipeline.job import make_job
from moeq.pipeline.plan import make_plan
from moeq.pipeline.recipe import load_recipe
from moeq.pipeline.summary import summarize

summarize(make_plan(make_job(Checkpoint.open(sys.argv[1]), load_recipe("deepseek-mxfp4-mi355"))), "out")
"""
"""`--dry-run` without its check of free space, which few machines would pass."""


def report(name: str, source: Path, command: list[str | Path], output: Path) -> None:
    costs = []
    for _ in range(3):
        evict(source)  # the largest does not fit in the page cache, so none starts there
        costs.append(measure(command, output))
    size, cost = gigabytes(source), typical(costs)
    print_row(name, size, cost.seconds, cost.seconds / size, cost.peak_gb)


def main(scratch: Path) -> None:
    source, output = scratch / "source", scratch / "out"
    quantize = [*MEMORY_CAP, *MOEQ, "quantize", source, *JOB, "-o"]
    models = {f"{layers} layers": {"layers": layers} for layers in (2, 4, 8, 16)}
    models["one layer, with a tensor of 3.2 GB"] = {"layers": 1, "experts": 512, "fused": True}
    print_row("Job", "Input GB", "Seconds", "Seconds a GB", "Peak GB")
    for name, sizes in models.items():
        qwen3(source, vocabulary=1024, **sizes)
        report(name, source, [*quantize, output], output)
        shutil.rmtree(source)
    plan = measure([MOEQ[0], "-c", PLAN, sparse_deepseek_v3(source)], output)
    print_row("planning DeepSeek-V3", gigabytes(source), plan.seconds, "-", plan.peak_gb)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=".") as folder:
        main(Path(folder).resolve())
