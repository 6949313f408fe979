"""`quantize`, `verify --quick` and `convert` on granite, each beside `cp` and `sync` of what it starts from.

python -m benchmarks.beside_a_copy [--repeats 5]
"""

import argparse
import compileall
import subprocess
import tempfile
from pathlib import Path
from statistics import median

import moeq
from benchmarks.conversion import source_in
from benchmarks.process import MOEQ, measure, print_row, warm

MADE = {"fp8-block": ["--scheme", "fp8-block"], "mxfp4 --target rocm": ["--scheme", "mxfp4", "--target", "rocm"]}
CONVERSIONS = [("fp8-block", "--target hopper"), ("mxfp4 --target rocm", "--engine vllm")]


def main(repeats: int, scratch: Path) -> None:
    compileall.compile_dir(Path(moeq.__file__).parent, quiet=1)  # as installing it does
    source, output = source_in("granite", scratch), scratch / "out"
    jobs: dict[str, tuple[Path, list[str | Path]]] = {}
    for name, flags in MADE.items():
        subprocess.run([*MOEQ, "quantize", source, *flags, "-o", scratch / name], check=True, capture_output=True)
        jobs[f"quantize to {name}"] = source, ["quantize", source, *flags, "-o", output]
        jobs[f"verify --quick of {name}"] = source, ["verify", scratch / name, "--quick"]
    for name, flags in CONVERSIONS:
        jobs[f"convert {name} with {flags}"] = scratch / name, ["convert", scratch / name, *flags.split(), "-o", output]

    print_row("Job", "Seconds", "The copy's", "Ratio of medians", "Ratios of pairs")
    for name, (start, arguments) in jobs.items():
        warm(start)
        commands = [*MOEQ, *arguments], ["cp", "-rL", "--reflink=never", start, output]
        pairs = [[measure(command, output).seconds for command in commands] for _ in range(repeats)]
        ours, copy = map(median, zip(*pairs, strict=True))
        ratios = [first / second for first, second in pairs]
        print_row(name, ours, copy, ours / copy, f"{min(ratios):.2f} to {max(ratios):.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    with tempfile.TemporaryDirectory(dir=".") as folder:
        main(parser.parse_args().repeats, Path(folder).resolve())
