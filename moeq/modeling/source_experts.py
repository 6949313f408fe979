"""A layer's experts run from the source's weights one at a time, in float32, each on its routed tokens."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moeq.checkpoint.layers import Layer
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.to_torch import as_tensor
from moeq.errors import MoeqError, NotFinite
from moeq.families import activation_of
from moeq.formats.casts import dequantize, unquantized
from moeq.formats.finite import is_finite
from moeq.formats.schemes import Scheme
from moeq.formats.tensor import Expert
from moeq.modeling.layerwise import LayerActivations
from moeq.modeling.onednn import linear
from moeq.modeling.packed_experts import float_weights
from moeq.modeling.threads import map_experts
from moeq.quantizers.rtn import quantize_mlp
from moeq.runtime.mlp import ExpertMLP


class RoutedTokens(NamedTuple):
    """The n entries of `topk_ids` [T, k] that name one expert. The pair can index `topk_weights` too."""

    tokens: Tensor
    """Each entry's token [n]."""
    slots: Tensor
    """Each entry's place among its token's top-k [n]."""


def tokens_by_expert(activations: LayerActivations) -> list[RoutedTokens]:
    """Return, for each expert of the layer, the tokens that were routed to it."""
    ids, top_k = activations.topk_ids.flatten().long(), activations.topk_ids.shape[1]
    counts = (ids + 1).bincount(minlength=activations.layer.shape.count + 1).tolist()
    _, *entries_by_expert = ids.argsort(stable=True).split(counts)  # those of id -1 come first
    return [RoutedTokens(entries // top_k, entries % top_k) for entries in entries_by_expert]


def gather_inputs(activations: LayerActivations, routed: RoutedTokens) -> tuple[Tensor, Tensor]:
    """Return the rows [n, H] that an expert reads, and the weights [n, 1] that multiply its output."""
    rows = activations.x.index_select(0, routed.tokens).float()
    topk_weights = activations.topk_weights[routed][:, None].float()
    if activations.weight_on_input:
        return rows * topk_weights, torch.ones_like(topk_weights)
    return rows, topk_weights


def read_finite(source: Checkpoint, layer: Layer, index: int) -> Expert[np.ndarray]:
    """Read one expert as the source stores it, and raise `NotFinite` if a weight is NaN or infinite."""
    expert = source.read_expert(layer, index)
    for name, matrix in expert.projections.items():
        if not is_finite(matrix):
            raise NotFinite(layer.describe(index, name))
    return expert


def _check_finite(layer: Layer, *tensors: Tensor) -> None:
    extremes = [extreme for tensor in tensors if tensor.numel() for extreme in tensor.aminmax()]
    if not all(extreme.isfinite() for extreme in extremes):
        raise MoeqError(
            f"The source's own activations at {layer.name} are NaN or infinite. A weight there or before it is "
            "damaged: fetch or export the model again."
        )


def read_mlp(source: Checkpoint, layer: Layer, index: int, device: torch.device | str) -> ExpertMLP:
    """Read one expert of the source as a float32 MLP, with any rotation of its weights undone."""
    expert = read_finite(source, layer, index).map(lambda part: as_tensor(part).to(device))
    weights, biases = float_weights(expert, layer.scheme)
    return ExpertMLP(weights, biases, activation_of(source.config, layer.index), linear=_linear_then_bias)


def _linear_then_bias(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Apply a linear map, and add its bias as a step of its own. The calibrated bytes depend on that order."""
    out = linear(x, weight)
    return out if bias is None else out + bias


def rounded_output(mlp: ExpertMLP, rows: Tensor, scheme: Scheme) -> Tensor:
    """Return an expert's output on `rows` after RTN to `scheme`.

    Static activation scales are not known yet, so dynamic ones stand in.
    """
    matrices = quantize_mlp({name: unquantized(weight) for name, weight in mlp.weights.items()}, scheme)
    rounded = replace(mlp, weights={name: dequantize(matrix) for name, matrix in matrices.items()})
    dynamic = replace(scheme.activations, static=False) if scheme.activations else None
    return rounded(rows, dynamic, scheme.down_rotation)


def run_source_experts(
    source: Checkpoint,
    activations: LayerActivations,
    watch: Callable[[int, ExpertMLP, Tensor], None] | None = None,
    scheme: Scheme | None = None,
) -> Tensor:
    """Return the weighted sum [T, H] of the source's experts: as they are, or after RTN to `scheme`.

    `watch` is called with each unrounded expert's index, its weights, and the input [n, I] of its down projection.
    """
    layer, device = activations.layer, activations.x.device
    by_expert = tokens_by_expert(activations)

    def run(index: int) -> Tensor:
        mlp = read_mlp(source, layer, index, device)
        rows, output_weights = gather_inputs(activations, by_expert[index])
        if scheme is not None:
            return rounded_output(mlp, rows, scheme) * output_weights
        intermediate = mlp.intermediate(rows)
        if watch:
            watch(index, mlp, intermediate)
        return mlp.project("down", intermediate).mul_(output_weights)

    output = torch.zeros_like(activations.x, dtype=torch.float32)
    with source.prefetch(source.expert_ranges(layer)):
        for routed, rows in zip(by_expert, map_experts(layer, device, run, range(len(by_expert))), strict=True):
            output.index_add_(0, routed.tokens, rows)
    _check_finite(layer, activations.x, output)
    return output
