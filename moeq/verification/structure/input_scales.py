"""The check of static input scales that needs no text: a scale must cover the activations' ordinary size."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from moeq.checkpoint.layers import Layer
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.to_torch import as_tensor, load_tensor
from moeq.families import activation_for_comparing
from moeq.runtime.mlp import ExpertMLP
from moeq.verification.structure.tensors import norm_names

ESTIMATE_TOKENS = 16
"""The number of random tokens from which the size of a layer's activations is estimated."""
ESTIMATE_EXPERTS = 4
"""The number of experts from which the size of the down projection's input is estimated."""
CLIPPING_MARGIN = 4
"""The factor by which the activations' mean magnitude must exceed a static scale's range for that scale to fail."""


def input_scale_problems(checkpoint: Checkpoint, layer: Layer, scales: Mapping[str, list[float]]) -> Iterator[str]:
    """Yield a message for each projection whose input scales, listed by expert, would clip nearly every activation."""
    spec = layer.scheme.activations
    if spec is None or not scales:
        return
    largest_code = spec.element.max
    if spec.has_global_scale and spec.scale is not None:  # the input scale then multiplies the block scales too
        largest_code *= spec.scale.max
    for name, magnitude in _least_magnitudes(checkpoint, layer).items():
        too_small = [
            index for index, scale in enumerate(scales[name]) if scale * largest_code * CLIPPING_MARGIN < magnitude
        ]
        if too_small:
            first = too_small[0]
            yield (
                f"{layer.describe(first, name)} has a static input scale that clips at "
                f"{scales[name][first] * largest_code:.3g}, where its inputs average about {magnitude:.3g} or more. "
                f"Experts of this layer with such a scale: {len(too_small)}."
            )


def _least_magnitudes(checkpoint: Checkpoint, layer: Layer) -> dict[str, float]:
    """Return a low estimate of the mean magnitude of each projection's input, or nothing if the layer has no norm.

    Experts read a normalised token times a norm's gain. Which of the layer's norms that is, and whether its gain is
    the weight or one more, depends on the family, so the least of all these is taken.
    """
    shape, weights = layer.shape, [load_tensor(checkpoint, name).float() for name in norm_names(checkpoint, layer)]
    if not weights:
        return {}
    gains = torch.stack([*weights, *(weight + 1 for weight in weights)])
    x = gains[:, None] * torch.randn(ESTIMATE_TOKENS, shape.hidden, generator=torch.Generator().manual_seed(0))
    activation = activation_for_comparing(checkpoint.config, layer.index)
    intermediates = []
    for index in range(min(shape.count, ESTIMATE_EXPERTS)):
        expert = checkpoint.read_expert(layer, index).map(as_tensor)
        w13 = {name: matrix for name, matrix in expert.projections.items() if name != "down"}
        intermediates.append(ExpertMLP.from_quantized(w13, activation).intermediate(x))
    magnitudes = dict.fromkeys(w13, _least_mean_magnitude(x))
    magnitudes["down"] = _least_mean_magnitude(torch.cat(intermediates))
    return magnitudes


def _least_mean_magnitude(samples: Tensor) -> float:
    """Return the least of the mean magnitudes of several samples [samples, tokens, channels]."""
    return float(samples.abs().mean((1, 2)).min())
