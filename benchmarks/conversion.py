"""Conversion beside `cp` and `sync`, and beside llm-compressor's model_free_ptq.

python -m benchmarks.conversion granite|qwen3 [--peer PYTHON_WITH_LLMCOMPRESSOR]
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.generated import qwen3
from benchmarks.process import MOEQ, Cost, gigabytes, measure, print_row, typical, warm

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PEER = Path(__file__).with_name("conversion_peer.py")
JOBS = {
    "fp8-channel": "FP8_DYNAMIC",
    "fp8-block": "FP8_BLOCK",
    "w8a8": "W8A8",
    "w4a16": "W4A16",
    "mxfp4 --target rocm": "MXFP4A16",
}
"""Our scheme and flags, and the peer's name for the scheme."""


def source_in(model: str, scratch: Path) -> Path:
    if model == "qwen3":
        return qwen3(scratch / "source", layers=7)
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(GRANITE))


def main(options: argparse.Namespace, scratch: Path) -> None:
    source, output = source_in(options.model, scratch), scratch / "out"
    jobs = [job for job in JOBS if job.split()[0] in options.schemes]
    jobs += [f"{job} --device cuda" for job in JOBS if job.split()[0] in options.gpu_schemes]
    commands = {"copy": ["cp", "-rL", "--reflink=never", source, output]}
    commands |= {job: [*MOEQ, "quantize", source, "-o", output, "--scheme", *job.split()] for job in jobs}
    small = qwen3(scratch / "small", layers=1, experts=8, vocabulary=8)
    for job in JOBS.keys() & jobs:  # numba compiles a scheme's kernel once for each installation
        measure([*MOEQ, "quantize", small, "-o", output, "--scheme", *job.split()], output)

    runs: dict[str, list[Cost]] = {name: [] for name in commands}
    for _ in range(options.repeats):
        for name, command in commands.items():
            warm(source)
            runs[name].append(measure(command, output))
            print(name, runs[name][-1], file=sys.stderr)
    copy = typical(runs["copy"])
    print(f"{gigabytes(source):.2f} GB; cp and sync: {', '.join(f'{run.seconds:.2f}' for run in runs['copy'])} s")

    peer_source = source
    if options.peer and options.model == "granite":
        subprocess.run([options.peer, PEER, "split", source, peer_source := scratch / "split"], check=True)
    print_row("Scheme", "Seconds", "Over the copy", "Peak GB", "Output GB", "Peer: seconds", "Over ours", "Peak GB")
    for job in jobs:
        ours, peer = typical(runs[job]), ["-"] * 3
        if options.peer and job in JOBS and job.split()[0] in options.peer_schemes:
            warm(peer_source)
            theirs = measure([options.peer, PEER, "quantize", peer_source, output, JOBS[job]], output)
            assert abs(theirs.output_gb / ours.output_gb - 1) < 0.05, f"The peer did another job: {theirs}"
            peer = [theirs.seconds, theirs.seconds / ours.seconds, theirs.peak_gb]
        print_row(job, ours.seconds, ours.seconds / copy.seconds, ours.peak_gb, ours.output_gb, *peer)


if __name__ == "__main__":
    schemes = [job.split()[0] for job in JOBS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["granite", "qwen3"])
    parser.add_argument("--peer", help="a Python that has llmcompressor")
    parser.add_argument("--schemes", nargs="+", choices=schemes, default=schemes)
    parser.add_argument("--peer-schemes", nargs="+", choices=schemes, default=schemes)
    parser.add_argument("--gpu-schemes", nargs="+", choices=schemes, default=[], help="also time these on a GPU")
    parser.add_argument("--repeats", type=int, default=3)
    with tempfile.TemporaryDirectory(dir=".") as folder:
        main(parser.parse_args(), Path(folder).resolve())
