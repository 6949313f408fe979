"""Mixed precision: a scheme for each layer, spending a budget of bits where they save the most KL."""

import logging
from collections.abc import Mapping, Sequence

import torch

from moeq.calibration.sensitivity import sensitivities
from moeq.checkpoint.layers import Layer
from moeq.checkpoint.reader import Checkpoint
from moeq.errors import MoeqError
from moeq.formats.schemes import Scheme
from moeq.modeling.layerwise import LayerwiseModel
from moeq.modeling.replace_experts import stored_bytes
from moeq.modeling.text.files import TextPath
from moeq.modeling.text.tokenizer import load_tokenizer
from moeq.modeling.text.windows import read_excerpt
from moeq.progress import progress_bar

log = logging.getLogger("moeq")

TEXT_TOKENS = 32768
MEASURED_TOKENS = 2048
"""Taken from all over the text. Layers differ severalfold, so few tokens rank them."""
WINDOW = 256


def allocate_bits(
    source: Checkpoint, candidates: Sequence[Scheme], bits: float, text: TextPath, tokens: int | None, device: str
) -> dict[int, Scheme]:
    """By decoder layer. `candidates` go from narrow to wide, and `bits` a weight, scales included, is never passed."""
    sizes = {layer.index: [layer_bits(layer, scheme) for scheme in candidates] for layer in source.layers}
    weights = sum(layer.shape.count * layer.shape.weights_each for layer in source.layers)
    if (least := sum(row[0] for row in sizes.values())) > bits * weights:
        raise MoeqError(
            f"{candidates[0]} alone takes {least / weights:.4g} bits per weight with its scales, and --bits is "
            f"{bits:g}. Give more bits, or a narrower --scheme."
        )
    windows = read_excerpt(text, load_tokenizer(source), tokens or TEXT_TOKENS, WINDOW).windows
    read = windows.numel()
    windows = windows[torch.linspace(0, len(windows) - 1, min(len(windows), MEASURED_TOKENS // WINDOW)).long()]
    log.info(f"Measuring on {windows.numel():,} tokens, spread over the first {read:,} of the text.")
    # 16 bits count as exact, which saves running them.
    measured, costs = [scheme for scheme in candidates if scheme.quantized], {}
    with progress_bar("Measuring", sum(map(stored_bytes, source.layers))) as progress:
        for index, row in sensitivities(LayerwiseModel(source, device), windows, measured):
            costs[index] = row + [0.0] * (len(candidates) - len(measured))
            progress.update(stored_bytes(source.layer(index)))
    return {index: candidates[choice] for index, choice in spend(bits * weights, sizes, costs).items()}


def layer_bits(layer: Layer, scheme: Scheme) -> int:
    """Codes and block scales, without any padding."""
    return layer.shape.count * sum(scheme.weights.stored_bits(*matrix) for matrix in layer.shape.matrices)


def spend(budget: float, sizes: Mapping[int, Sequence[int]], costs: Mapping[int, Sequence[float]]) -> dict[int, int]:
    """Each layer's choice. Of the widenings that still fit, the one that saves the most for each bit goes next."""
    chosen = dict.fromkeys(sizes, 0)
    while True:
        left = budget - sum(sizes[layer][now] for layer, now in chosen.items())
        moves = [
            ((costs[layer][now] - costs[layer][wider]) / extra, layer, wider)
            for layer, now in chosen.items()
            for wider in range(len(sizes[layer]))
            if 0 < (extra := sizes[layer][wider] - sizes[layer][now]) <= left
            and costs[layer][wider] < costs[layer][now]
        ]
        if not moves:
            return chosen
        _, layer, wider = max(moves)
        chosen[layer] = wider
