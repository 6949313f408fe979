"""How far `moeq.balance` lowers the busiest rank's load on granite's routing, for text that the counts are not from.

python -m benchmarks.balance [--tokens 4096] [--cache FILE]
"""

import argparse
from pathlib import Path
from statistics import mean

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

import moeq
from benchmarks.conversion import GRANITE
from benchmarks.process import print_row
from moeq.modeling.text.files import CALIBRATION_TEXT, VERIFY_TEXT
from moeq.modeling.text.windows import token_windows
from moeq.runtime.parallel.partition import Partition, ReplicaTable

RANKS = (4, 8)
TEXTS = {"calibration": CALIBRATION_TEXT, "held out": VERIFY_TEXT}


@torch.inference_mode()
def trace_routing(tokens: int) -> dict[str, Tensor]:
    """Return the top-k ids [layers, windows, tokens, k] that stock transformers chooses on each text."""
    model, tokenizer = AutoModel.from_pretrained(GRANITE, dtype=torch.float32), AutoTokenizer.from_pretrained(GRANITE)
    chosen: list[Tensor] = []
    for layer in model.layers:
        layer.block_sparse_moe.experts.register_forward_pre_hook(lambda _, arguments: chosen.append(arguments[1]))
    routing = {}
    for name, text in TEXTS.items():
        chosen.clear()
        windows = token_windows(text, tokenizer, tokens)
        model(windows, use_cache=False)
        routing[name] = torch.stack(chosen).unflatten(1, windows.shape)
    return routing


def busiest_over_mean(placement: list[list[int]], topk_ids: Tensor) -> float:
    """Return the busiest rank's slots over the mean, for one call [T, k] that takes replicas as the layer does."""
    table = ReplicaTable(Partition(placement, [range(1)]), rank=0)
    slots = table.on_rank[table.physical_ids(topk_ids, 0).flatten()].sum(0).double()
    return float(slots.max() / slots.mean())


def main(options: argparse.Namespace) -> None:
    routing = load_file(options.cache) if options.cache and options.cache.exists() else trace_routing(options.tokens)
    if options.cache and not options.cache.exists():
        save_file(routing, options.cache)
    num_experts = 1 + int(routing["calibration"].max())
    counts = [layer.flatten().bincount(minlength=num_experts) for layer in routing["calibration"]]

    print_row("Ranks", "Placement", "Counted text", "Held-out text", "Its worst layer", "Each of its windows")
    for ranks in RANKS:
        in_runs = [run.tolist() for run in torch.arange(num_experts).tensor_split(ranks)]
        placements = {"in runs": [in_runs] * len(counts)}
        for redundant in (0, ranks, 2 * ranks):
            placements[f"{redundant} redundant"] = [
                moeq.balance(one, ranks=ranks, redundant=redundant) for one in counts
            ]
        for name, by_layer in placements.items():
            counted, held_out = ([*map(busiest_over_mean, by_layer, routing[text].flatten(1, 2))] for text in TEXTS)
            windows = [one for ids in routing["held out"].unbind(1) for one in map(busiest_over_mean, by_layer, ids)]
            figures = mean(counted), mean(held_out), max(held_out), mean(windows)
            print_row(str(ranks), name, *(f"{figure:.2f}" for figure in figures))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096, help="the tokens to take of each text")
    parser.add_argument("--cache", type=Path, help="a safetensors file that keeps the routing between runs")
    main(parser.parse_args())
