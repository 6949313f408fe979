"""Bit allocation: a scheme for each layer, spending a budget of bits where they save the most KL."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from moeq.calibration.sensitivity import sensitivities
from moeq.calibration.sinks import FIRST_TOKENS, sink_costs
from moeq.checkpoint.layers import Layer
from moeq.checkpoint.reader import Checkpoint
from moeq.errors import MoeqError
from moeq.formats.schemes import Scheme
from moeq.modeling.layerwise import LayerwiseModel
from moeq.modeling.replace_experts import stored_bytes
from moeq.modeling.text.calibration_set import CalibrationSet
from moeq.modeling.text.first_tokens import first_tokens
from moeq.modeling.text.tokenizer import load_tokenizer
from moeq.progress import progress_bar

log = logging.getLogger("moeq")

MEASURED_TOKENS = 2048
"""The number of tokens on which sensitivity is measured. Layers differ severalfold, so few tokens rank them."""
WINDOW_TOKENS = 256


def allocate_bits(
    source: Checkpoint,
    candidates: Mapping[Scheme, Scheme],
    bits: float,
    method: str,
    texts: CalibrationSet,
    device: str,
) -> dict[int, Scheme]:
    """Return a scheme for each MoE layer, by its index, with a mean of at most `bits` per weight, scales included.

    `candidates` go from narrow to wide, and each has the scheme that it would be served in. Costs are measured by
    RTN. For GPTQ they leave out the errors at first tokens: sinks are so alike that it cancels nearly all of those.
    """
    stored = list(candidates)
    sizes = {layer.index: [layer_bits(layer, scheme) for scheme in stored] for layer in source.layers}
    weights = sum(layer.shape.count * layer.shape.weights_each for layer in source.layers)
    least = sum(row[0] for row in sizes.values())
    if least > bits * weights:
        raise MoeqError(
            f"{stored[0]} alone takes {least / weights:.4g} bits per weight with its scales, and --bits is "
            f"{bits:g}. Give more bits, or a narrower --scheme."
        )
    model, tokenizer = LayerwiseModel(source, device), load_tokenizer(source)
    windows = _spread_windows(texts.windows(tokenizer, WINDOW_TOKENS, quiet=True))
    quantized = [served for scheme, served in candidates.items() if scheme.quantized]
    exact = [0.0 for scheme in candidates if not scheme.quantized]  # 16 bits cost nothing, which saves running them
    costs = {}
    with progress_bar("Measuring", sum(map(stored_bytes, source.layers))) as progress:
        through_sinks = sink_costs(model, first_tokens(tokenizer, FIRST_TOKENS, model.vocabulary), quantized)
        for index, on_text in sensitivities(model, windows, quantized, first_tokens=method != "gptq"):
            costs[index] = np.add(on_text, through_sinks.get(index, 0.0)).tolist() + exact
            log.debug(f"Layer {index} adds a KL of {on_text} on the text, and {through_sinks.get(index)} by sinks.")
            progress.update(stored_bytes(source.layer(index)))
    return {index: stored[choice] for index, choice in spend(bits * weights, sizes, costs).items()}


def layer_bits(layer: Layer, scheme: Scheme) -> int:
    """Return the bits of a layer's codes and block scales in `scheme`, without any padding."""
    return layer.shape.count * sum(scheme.weights.stored_bits(*matrix) for matrix in layer.shape.matrices)


def spend(budget: float, sizes: Mapping[int, Sequence[int]], costs: Mapping[int, Sequence[float]]) -> dict[int, int]:
    """Return the position of each layer's choice in its `sizes` and `costs`, with a total size within `budget`.

    It is greedy: of the widenings that still fit, the one that saves the most for each bit goes next.
    """
    chosen = dict.fromkeys(sizes, 0)
    while True:
        left = budget - sum(sizes[layer][choice] for layer, choice in chosen.items())
        widenings = []
        for layer, choice in chosen.items():
            for wider in range(len(sizes[layer])):
                extra = sizes[layer][wider] - sizes[layer][choice]
                saved = costs[layer][choice] - costs[layer][wider]
                if 0 < extra <= left and saved > 0:
                    widenings.append((saved / extra, layer, wider))
        if not widenings:
            return chosen
        _, layer, wider = max(widenings)
        chosen[layer] = wider


def _spread_windows(windows: Tensor) -> Tensor:
    """Return a few windows of token ids, evenly spread over those that calibration reads."""
    count = min(len(windows), MEASURED_TOKENS // WINDOW_TOKENS)
    spread = windows[torch.linspace(0, len(windows) - 1, count).long()]
    log.info(f"Measuring on {spread.numel():,} tokens, spread over the first {windows.numel():,} of the text.")
    return spread
