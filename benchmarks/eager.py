"""What a layer costs outside CUDA graphs: memory while it loads, seconds to warm up, and host time for a call.

    python -m benchmarks.eager [--baseline CHECKOUT] [--tiny]

Each scheme of each checkout gets a process and an empty Triton cache of its own, and only moeq's public names are used.
The processes are timed in turns. Only the baseline's warm-ups run all at once, beside those of this checkout.
`--tiny` runs a small layer in Triton's interpreter, which tests this program and times nothing of use.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import accumulate
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch
from safetensors.torch import save_file

from benchmarks.process import print_row


class Case(NamedTuple):
    device: str
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    tokens: tuple[int, ...]
    """The sizes of the calls that are timed and checked. The layer warms up for the last."""
    rounds: int
    calls: int


QWEN3 = Case("cuda", 128, 8, 2048, 768, tokens=(1, 16, 512), rounds=10, calls=50)
TINY = Case("cpu", 4, 2, 128, 128, tokens=(1, 2), rounds=1, calls=1)
ERROR_BOUNDS = {"bf16": 2**-7, "fp8-block": 2**-4, "mxfp4": 2**-7, "w4a16": 2**-7}
"""The largest relative error of a token: a step of bf16, or half a step of FP8 where activations are rounded to it."""


def compressed_tensors(format, kind, group_size):
    weights = {"num_bits": 4, "type": kind, "symmetric": True, "strategy": "group", "group_size": group_size}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups, "ignore": ["re:.*gate$"]}


DECLARATIONS = {
    "fp8-block": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "mxfp4": compressed_tensors("mxfp4-pack-quantized", "float", 32),
    "w4a16": compressed_tensors("pack-quantized", "int", 128),
}


def random_weights(scheme, case, rows, columns):
    """Return the stored tensors [E, ...] of one projection, with codes and scales that keep sums near unit size."""

    def uniform(low, high, *shape, dtype=torch.uint8):
        return torch.randint(low, high, (case.experts, *shape), dtype=dtype, device=case.device)

    size = columns**-0.5
    if scheme == "mxfp4":
        return {
            "weight_packed": uniform(0, 256, rows, columns // 2),
            "weight_scale": uniform(118, 122, rows, columns // 32),
        }
    if scheme == "w4a16":
        return {
            "weight_packed": uniform(0, 256, rows, columns // 2).view(torch.int32),
            "weight_scale": (uniform(8, 24, rows, columns // 128) * size / 64).bfloat16(),
            "weight_shape": torch.tensor([rows, columns]).repeat(case.experts, 1),
        }
    normal = torch.randn(case.experts, rows, columns, dtype=torch.bfloat16, device=case.device)
    if scheme == "bf16":
        return {"weight": normal * size}
    scales = uniform(8, 24, rows // 128, columns // 128) * size / 16
    return {"weight": normal.to(torch.float8_e4m3fn), "weight_scale_inv": scales}


def write_checkpoint(folder, scheme, case):
    """Write one MoE layer of a Qwen3 model, in which all experts differ."""
    up = case.intermediate, case.hidden
    shapes = {"gate": up, "up": up, "down": up[::-1]}
    tensors = {"model.layers.0.mlp.gate.weight": torch.randn(case.experts, case.hidden).bfloat16()}
    for projection, shape in shapes.items():
        for suffix, stacked in random_weights(scheme, case, *shape).items():
            for expert, tensor in enumerate(stacked.cpu()):
                tensors[f"model.layers.0.mlp.experts.{expert}.{projection}_proj.{suffix}"] = tensor
    config = {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 1,
        "num_experts": case.experts,
        "num_experts_per_tok": case.top_k,
        "hidden_size": case.hidden,
        "moe_intermediate_size": case.intermediate,
        "hidden_act": "silu",
    }
    if scheme in DECLARATIONS:
        config["quantization_config"] = DECLARATIONS[scheme]
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def with_peak_bytes(function, device):
    """Return a function's result, and the most memory that torch held for it on the device."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        return function(), torch.cuda.max_memory_allocated()
    with torch.profiler.profile(profile_memory=True) as profile:
        result = function()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return result, max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


class Worker:
    """The measurements of one scheme in one checkout. Each method returns some cells of its row in the table."""

    def __init__(self, checkout, folder, cache, case):
        os.environ |= {"TRITON_CACHE_DIR": str(cache), "TRITON_INTERPRET": str(int(case.device == "cpu"))}
        sys.path.insert(0, str(checkout))
        import moeq
        from moeq import FusedMoE

        if not Path(moeq.__file__).is_relative_to(checkout):
            raise SystemExit(f"moeq came from {moeq.__file__}, and not from {checkout}.")
        self.cache, self.case = cache, case
        self.open = lambda backend: FusedMoE.from_checkpoint(folder, 0, case.device, backend)
        self.wait = getattr(torch, case.device).synchronize
        torch.manual_seed(0)
        best, ids = torch.randn(case.tokens[-1], case.experts).topk(case.top_k)
        x = torch.randn(case.tokens[-1], case.hidden).bfloat16()
        self.all_inputs = [tensor.to(case.device) for tensor in (x, ids.int(), best.softmax(-1))]

    def inputs(self, tokens):
        return [tensor[:tokens] for tensor in self.all_inputs]

    def seconds(self, function, *arguments):
        began = time.perf_counter()
        function(*arguments)
        self.wait()
        return time.perf_counter() - began

    def load(self):
        self.moe, peak = with_peak_bytes(lambda: self.open("triton"), self.case.device)
        held = sum(buffer.nbytes for buffer in self.moe.buffers())
        return {"Layer, MiB": held >> 20, "Peak / layer": peak / held}

    def load_again(self):
        """Time a load that has nothing left to import."""
        return {"Load, s": self.seconds(self.open, "triton")}

    def warm_up(self):
        seconds = self.seconds(self.moe.warm_up, self.case.tokens[-1], self.case.top_k)
        return {"Warm-up, s": seconds, "Kernels": len(list(self.cache.glob("*/*.cubin")))}

    def sweep(self):
        """Call the layer with every number of tokens, and count what that adds to Triton's cache."""
        before = set(self.cache.glob("*"))
        counts = range(1, self.case.tokens[-1] + 1)
        slowest = max(self.seconds(self.moe.run_experts, *self.inputs(tokens)) for tokens in counts)
        return {"Compiled later": len(set(self.cache.glob("*")) - before), "Slowest first call, ms": slowest * 1e3}

    def host_times(self):
        run = self.moe.run_experts
        cells = {f"T = {tokens}, µs": self.host_us(run, *self.inputs(tokens)) for tokens in self.case.tokens}
        x = self.inputs(1)[0]
        return cells | {"T = 1 with the router, µs": self.host_us(self.moe, x), "x + x, µs": self.host_us(x.add, x)}

    def host_us(self, function, *arguments):
        """Return the median, over rounds, of the time in which a call returns. No call waits for the GPU."""
        rounds = []
        for _ in range(self.case.rounds):
            self.seconds(function, *arguments)
            began = time.perf_counter()
            for _ in range(self.case.calls):
                function(*arguments)
            rounds.append((time.perf_counter() - began) / self.case.calls)
        return round(median(rounds) * 1e6)

    def check(self):
        """Compare every token with the torch backend's, and compile the router's kernel before it is timed."""
        twin, errors = self.open("torch"), []
        for inputs in map(self.inputs, self.case.tokens):
            expected = twin.run_experts(*inputs).float()
            errors.append((self.moe.run_experts(*inputs) - expected).norm(dim=1) / expected.norm(dim=1))
        self.moe(self.inputs(1)[0])
        return {"Worst error, %": 100 * torch.cat(errors).max().item()}


def start_worker(*arguments):
    global WORKER
    WORKER = Worker(*arguments)


def run_step(name):
    return getattr(WORKER, name)()


def measure(checkouts, case, scratch):
    """Return the row of each scheme and checkout."""
    keys = [(scheme, label) for scheme in ERROR_BOUNDS for label in checkouts]
    pools = {key: ProcessPoolExecutor(1, get_context("spawn")) for key in keys}
    starts = []
    for (scheme, label), pool in pools.items():
        cache = scratch / f"triton-{scheme}-{label}"
        starts.append(pool.submit(start_worker, checkouts[label], scratch / scheme, cache, case))
    torch.manual_seed(0)
    for scheme in ERROR_BOUNDS:
        write_checkpoint(scratch / scheme, scheme, case)
    for start in starts:
        start.result()

    rows = {key: {"Scheme": key[0], "Checkout": key[1]} for key in keys}
    baselines = [key for key in keys if key[1] == "baseline"]
    steps = {"load": keys, "load_again": [], "warm_up": baselines, "sweep": [], "check": keys, "host_times": []}
    for step, at_once in steps.items():  # the processes that are not listed take turns
        began = time.perf_counter()
        running = {key: pools[key].submit(run_step, step) for key in at_once}
        for key in sorted(keys, key=running.__contains__):
            cells = (running.get(key) or pools[key].submit(run_step, step)).result()
            print(f"{time.perf_counter() - began:5.1f} s into {step}:", *key, cells, file=sys.stderr, flush=True)
            rows[key] |= cells
    return list(rows.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--baseline", type=Path, help="a folder that holds another version's moeq/")
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    checkouts = {"this": Path(__file__).resolve().parents[1]}
    if options.baseline:
        checkouts["baseline"] = options.baseline.resolve()
    with tempfile.TemporaryDirectory() as scratch:
        rows = measure(checkouts, TINY if options.tiny else QWEN3, Path(scratch))
    print_row(*rows[0])
    print_row(*["---"] * len(rows[0]))
    for row in rows:
        print_row(*row.values())
    if wrong := [row["Scheme"] for row in rows if not row["Worst error, %"] <= 100 * ERROR_BOUNDS[row["Scheme"]]]:
        sys.exit(f"The outputs in {', '.join(wrong)} differ from the torch backend's.")


if __name__ == "__main__":
    main()
