"""The CPU time of `moeq compare`, beside that of a `moeq verify` for each checkpoint, and the KLs that both give.

python -m benchmarks.compare CKPT CKPT... [--tokens 4096] [--conversion CKPT]
"""

import argparse
import time

import moeq
import moeq.comparison.compare  # so that neither side pays for loading transformers
from benchmarks.process import print_row
from moeq.display.comparison import comparison_text


def main(options: argparse.Namespace) -> None:
    began = time.process_time()
    compared = moeq.compare(*options.checkpoints, *options.conversion, tokens=options.tokens)
    compare_seconds = time.process_time() - began
    print(comparison_text(compared), flush=True)

    kls = {row["name"]: row["kl"] for row in compared["texts"][0]["ranking"]}
    print_row("Checkpoint", "KL by compare", "KL by verify", "CPU seconds of verify")
    began = time.process_time()
    for checkpoint, described in zip(options.checkpoints, compared["checkpoints"], strict=False):
        started = time.process_time()
        kl = moeq.verify(checkpoint, tokens=options.tokens)["kl"]
        print_row(described["name"], f"{kls[described['name']]:.6f}", f"{kl:.6f}", time.process_time() - started)
    print(f"CPU seconds: {compare_seconds:.0f} for compare, and {time.process_time() - began:.0f} for the verifies.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoints", nargs="+")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--conversion", nargs="*", default=[], help="checkpoints that only compare is given")
    main(parser.parse_args())
