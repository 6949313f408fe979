"""The KL that rounding a layer adds by keeping first tokens from becoming attention sinks.

A few weak first tokens lose their sink through an error in a layer well before the one that makes it. A text has too
few windows to show that, and the loss is too sudden for gradients, so it is measured on texts of one token.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from moeq.formats.schemes import Scheme
from moeq.modeling.layerwise import LayerActivations, LayerwiseModel
from moeq.modeling.source_experts import run_source_experts

FIRST_TOKENS = 2048
"""The number of first tokens among which the weak ones are looked for."""
WEAK_TOKENS = 128
"""The number of first tokens with the smallest sinks, on which each layer's rounding is tried."""
SINK_GROWTH = 8.0
"""The least factor by which a layer that makes sinks multiplies the first token's norm."""
LOST_SINK_KL = 2.0
"""The KL of a window that has lost its sink, as measured on granite."""

RunLayer = Callable[[LayerActivations], Tensor]


@torch.no_grad()
def sink_costs(model: LayerwiseModel, tokens: Tensor, schemes: Sequence[Scheme]) -> dict[int, list[float]]:
    """Return, for each MoE layer up to the one that makes the sinks, the KL that each of `schemes` adds through them.

    `tokens` [N, 1] are a sample of first tokens. A model that makes no sinks has no such layers.
    """
    source = model.checkpoint

    def exact(activations: LayerActivations) -> Tensor:
        return run_source_experts(source, activations)

    medians = _norms(model, tokens[:WEAK_TOKENS], len(model.meta_model.layers) // 2 + 1, exact).median(1).values
    growth = (medians[1:] / medians[:-1]).nan_to_num(0, 0)
    if not len(growth) or growth.max() < SINK_GROWTH:
        return {}
    until = int(growth.argmax()) + 2
    layers = [layer.index for layer in source.layers if layer.index < until]
    trials = [(layer, scheme) for layer in layers for scheme in schemes]
    if not trials:
        return {}

    norms = _norms(model, tokens, until, exact)[-1]
    has_sink = norms > SINK_GROWTH / 2 * medians[until - 2]
    weak = has_sink.nonzero()[:, 0][norms[has_sink].argsort(stable=True)[:WEAK_TOKENS]]

    def one_layer_rounded(activations: LayerActivations) -> Tensor:
        """Each trial has its own copy of the weak tokens."""
        output = exact(activations)
        size = len(output) // len(trials)
        for number, (layer, scheme) in enumerate(trials):
            if layer == activations.layer.index:
                rows = slice(number * size, (number + 1) * size)
                output[rows] = run_source_experts(source, _rows_of(activations, rows), scheme=scheme)
        return output

    found = _norms(model, tokens[weak].repeat(len(trials), 1), until, one_layer_rounded)[-1]
    lost = (1 - found.view(len(layers), len(schemes), -1) / norms[weak]).clamp(min=0)
    return dict(zip(layers, (LOST_SINK_KL * lost.square().sum(2) / len(tokens)).tolist(), strict=True))


def _norms(model: LayerwiseModel, tokens: Tensor, until: int, run: RunLayer) -> Tensor:
    """Return the norm of each token's hidden state after each decoder layer before `until`, [layers, N]."""
    norms = []
    with model.start(tokens, until=until) as forward:
        for step in forward.steps:
            if isinstance(step, LayerActivations):
                step.output = run(step)
            else:
                norms.append(forward.hidden_norms().cpu())
    return torch.stack(norms)


def _rows_of(activations: LayerActivations, rows: slice) -> LayerActivations:
    x, topk_ids, topk_weights = activations.x[rows], activations.topk_ids[rows], activations.topk_weights[rows]
    return replace(activations, x=x, topk_ids=topk_ids, topk_weights=topk_weights)
