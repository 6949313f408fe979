"""Search for the configs in moeq/runtime/backends/triton/configs/hopper.json, on a Hopper GPU, as `moeq tune` does.

    python -m benchmarks.fused_moe.tune OUT.json [--seconds 600] [--only REGEX]

Each cell starts from the config that it has now. The search can stop at any moment: copy OUT.json over the package's
file, and run it again to go on.
"""

import argparse
import json
import re
import time
from pathlib import Path

from benchmarks.fused_moe import cells
from benchmarks.fused_moe.weights import random_experts
from moeq.runtime.backends.triton.measured_configs import layer_key, shipped_entries
from moeq.runtime.device_caps import H100
from moeq.tuning.search import deadlines, search, token_range
from moeq.tuning.trial import Trial
from moeq.tuning.tune import gpu_rig


def save(entries, path):
    """Write the last entry for each layer and number of slots, one to a line."""
    latest = {(*entry["layer"].values(), entry["num_slots"]): entry for entry in entries}
    lines = ",\n".join(json.dumps(latest[key]) for key in sorted(latest))
    path.write_text(f"[\n{lines}\n]\n")


def main(out, seconds, only):
    cells.ignore_tuned_configs()
    # fp8-tensor takes fp8-channel's configs.
    layers = [layer for layer in cells.TUNED if layer.scheme != "fp8-tensor" and re.search(only, str(layer))]
    entries = list(shipped_entries(H100.arch))
    save(entries, out)
    with gpu_rig("cuda") as rig:
        for layer, deadline in zip(layers, deadlines(time.monotonic() + seconds, len(layers)), strict=True):
            most_tokens = token_range(max(layer.tokens))[1]
            trial = Trial(random_experts(layer.shape, layer.scheme), layer.shape.traffic(), most_tokens, rig.timer)
            for finding in search(trial, layer.tokens, rig.compile, deadline):
                default_microseconds, microseconds, faster = finding.verdict
                print(f"{layer}/{finding.tokens}: {default_microseconds:.1f} to {microseconds:.1f}", flush=True)
                if faster is not None:
                    config = faster.config.to_dict()
                    entries.append({"layer": layer_key(trial.info), "num_slots": faster.num_slots, "config": config})
                    save(entries, out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--only", default="", help="searched in shape/scheme")
    main(**vars(parser.parse_args()))
