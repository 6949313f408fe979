"""GPTQ time for one layer of a real model's shape, on generated weights and inputs that are already on the device.

    python -m benchmarks.gptq_gpu

It times what calibration does for each expert: its forward pass, Hessians, scale search, GPTQ, and the copy of its
codes to the host. Reading, writing and attention are not included. The error is that of the first expert's gate on
inputs that calibration did not see, over nearest rounding's.
"""

import argparse
import time
from typing import NamedTuple

import torch

from moeq.calibration.held_out import held_out_rows
from moeq.formats.casts import dequantize
from moeq.formats.schemes import scheme_named
from moeq.quantizers.calibrated import MatrixGroup, batch_size, quantize_groups
from moeq.quantizers.hessian import DAMPING, DOWN_DAMPING, SplitStats, outlier_weights
from moeq.quantizers.rtn import quantize


class Shape(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    inner: int


SHAPES = {"Qwen3-30B-A3B": Shape(128, 8, 2048, 768), "DeepSeek-V3": Shape(256, 8, 7168, 2048)}


def generated_expert(shape, tokens, device):
    """gate, up and down; inputs with correlated columns of unequal energy; and the router's weights."""
    sizes = (shape.inner, shape.hidden), (shape.inner, shape.hidden), (shape.hidden, shape.inner)
    with device:
        weights = [(torch.randn(size) * size[1] ** -0.5).bfloat16() for size in sizes]
        shared = torch.randn(2 * tokens, 256) @ torch.randn(256, shape.hidden) / 16
        rows = (shared + torch.randn_like(shared)) * torch.randn(shape.hidden).div(2).exp()
        return weights, rows[:tokens], rows[tokens:], torch.rand(tokens)


def calibrate(experts, spec):
    firsts, seconds = [], []
    for weights, rows, _, gains in experts:
        gate, up, down = (weight.float() for weight in weights)
        hidden = torch.nn.functional.silu(rows @ gate.T) * (rows @ up.T)
        hidden @ down.T  # the layer's output, which the next layer would read
        weights = gains, outlier_weights(hidden.norm(dim=1)), held_out_rows(len(rows), rows.device)
        first, second = SplitStats.of(rows, *weights, DAMPING), SplitStats.of(hidden, *weights, DOWN_DAMPING)
        firsts.append(MatrixGroup({"gate": gate, "up": up}, first))
        seconds.append(MatrixGroup({"down": down}, second))
    groups = [group for side in (firsts, seconds) for group in quantize_groups(side, spec, "gptq")]
    return [{name: matrix.map(torch.Tensor.cpu) for name, matrix in group.items()} for group in groups]


def time_layer(shape, tokens, spec, device):
    size, seconds = batch_size(shape.hidden, shape.inner, device), 0.0
    tokens = tokens * shape.top_k // shape.experts
    calibrate([generated_expert(shape, tokens, device)], spec)  # compiles the kernels
    for start in range(0, shape.experts, size):
        experts = [generated_expert(shape, tokens, device) for _ in range(min(size, shape.experts - start))]
        experts[-1][-1].cpu()  # waits for the device
        began = time.perf_counter()
        results = calibrate(experts, spec)
        seconds += time.perf_counter() - began
    (gate, _, _), _, unseen, _ = experts[0]
    ours, nearest = results[0]["gate"].map(lambda part: part.to(device)), quantize(gate, spec)
    ours, nearest = ((unseen @ (dequantize(matrix) - gate).T).square().sum() for matrix in (ours, nearest))
    return size, seconds, float(ours / nearest)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scheme", default="mxfp4")
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--device", type=torch.device, default="cuda")
    options = parser.parse_args()
    torch.manual_seed(0)
    on_gpu = options.device.type == "cuda"
    print(f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}, {options.scheme}, {options.tokens:,} tokens\n")
    print("| Shape | Experts | In a batch | Seconds | Peak GPU GB | Squared error |\n|---|--:|--:|--:|--:|--:|")
    for name, shape in SHAPES.items():
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        size, seconds, error = time_layer(shape, options.tokens, scheme_named(options.scheme).weights, options.device)
        peak = torch.cuda.max_memory_allocated() / 1e9 if on_gpu else 0
        print(f"| {name} | {shape.experts} | {size} | {seconds:.1f} | {peak:.1f} | {error:.2f} |", flush=True)


if __name__ == "__main__":
    main()
