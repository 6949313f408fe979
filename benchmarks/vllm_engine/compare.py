"""The errors of whole vLLM engines: the plug-in on a kernel-ready checkpoint, and vLLM's kernels on its conversion.

    python -m benchmarks.vllm_engine.compare [--layers 2] [--modes eager graphs compiled]

An engine's error is the norm of its logits' distance from a float32 decode, over that decode's, on a prompt and on the
tokens that it then generates. The run fails if the plug-in's is over 1.5 times vLLM's own, if a planted wrong scale
stays under that, or if a kernel of moeq's is compiled after loading.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.vllm_engine.model import TARGETS, float32_decode, random_model, with_wrong_scale, write_checkpoints

MOST_ERROR_RATIO = 1.5


def run_engines(work, cases):
    """Start an engine for each case together, and return their results."""
    workers = {}
    for case, folder in cases.items():
        result = work / f"{'-'.join(case)}.pt"
        command = [sys.executable, "-m", "benchmarks.vllm_engine.worker", folder, case[1], result]
        with result.with_suffix(".log").open("w") as log:
            workers[case] = result, subprocess.Popen(command, stdout=log, stderr=log)
    for result, worker in workers.values():
        if worker.wait():
            print(f"{result.stem} failed:\n{result.with_suffix('.log').read_text()[-3000:]}")
    return {case: torch.load(result) for case, (result, worker) in workers.items() if worker.returncode == 0}


def logit_error(model, result):
    wanted = model(torch.tensor([result["tokens"]], device="cuda")).logits[0].cpu()
    return float((result["logits"] - wanted).norm() / wanted.norm())


def report(work, scheme, results):
    """Print a row for each engine of a scheme, and return whether all are as they should be."""
    model, passed = float32_decode(work / "source", work / scheme), True
    errors = {case: logit_error(model, result) for case, result in results.items() if case[0] == scheme}
    for (_, mode, kernels), error in errors.items():
        result, ratio = results[scheme, mode, kernels], error / errors.get((scheme, mode, "vllm"), torch.nan)
        warmed_up, late = result["kernels"]
        passed &= (ratio > MOST_ERROR_RATIO if kernels == "planted" else ratio <= MOST_ERROR_RATIO) and not late
        cells = scheme, mode, kernels, f"{error:.4f}", f"{ratio:.2f}"
        print("|", " | ".join(cells), f"| {warmed_up} + {late} |")
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--modes", nargs="+", default=["eager", "graphs", "compiled"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        work, cases = Path(folder), {}
        random_model(work / "source", arguments.layers)
        for scheme in TARGETS:
            folders = write_checkpoints(work, scheme)
            folders["planted"] = with_wrong_scale(folders["moeq"], work / f"{scheme}-planted")
            for kernels, checkpoint in folders.items():
                modes = arguments.modes[:1] if kernels == "planted" else arguments.modes
                cases |= {(scheme, mode, kernels): checkpoint for mode in modes}
        torch.cuda.empty_cache()
        results = run_engines(work, cases)
        print(f"{torch.cuda.get_device_name()}, {arguments.layers} layers")
        print("| Scheme | Mode | Kernels | Error | Ratio | Compiled at load + later |")
        passed = [report(work, scheme, results) for scheme in TARGETS]
    sys.exit(not all(passed) or len(results) < len(cases))


if __name__ == "__main__":
    main()
