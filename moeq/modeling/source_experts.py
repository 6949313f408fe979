"""A layer's experts read from the source one at a time, in float32, each with the tokens that were routed to it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moeq.checkpoint.layers import Layer
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.to_torch import as_tensor
from moeq.errors import MoeqError, NotFinite
from moeq.families import activation_of
from moeq.formats.finite import is_finite
from moeq.formats.moe import Activation
from moeq.formats.schemes import QuantSpec
from moeq.formats.tensor import Expert
from moeq.modeling.layerwise import LayerActivations
from moeq.modeling.matmul import linear
from moeq.modeling.replace_experts import float_weights
from moeq.modeling.threads import map_experts
from moeq.quantizers.hadamard import rotate
from moeq.quantizers.rtn import round_activations
from moeq.runtime.activations import activate


class RoutedTokens(NamedTuple):
    """The [n] places in a step's `ids` that name one expert."""

    tokens: Tensor
    slots: Tensor


def tokens_by_expert(step: LayerActivations) -> list[RoutedTokens]:
    ids, k = step.topk_ids.flatten().long(), step.topk_ids.shape[1]
    counts = (ids + 1).bincount(minlength=step.layer.shape.count + 1).tolist()
    return [RoutedTokens(places // k, places % k) for places in ids.argsort(stable=True).split(counts)[1:]]


def gather_inputs(step: LayerActivations, visits: RoutedTokens) -> tuple[Tensor, Tensor]:
    """What an expert reads [n, H], and what multiplies its output [n, 1]."""
    rows, weights = step.x.index_select(0, visits.tokens).float(), step.topk_weights[visits][:, None].float()
    return (rows * weights, torch.ones_like(weights)) if step.weight_on_input else (rows, weights)


def read_finite(source: Checkpoint, layer: Layer, index: int) -> Expert[np.ndarray]:
    expert = source.read_expert(layer, index)
    for name, matrix in expert.projections.items():
        if not is_finite(matrix):
            raise NotFinite(layer.describe(index, name))
    return expert


def check_finite(layer: Layer, *activations: Tensor) -> None:
    if not all(end.isfinite() for tensor in activations if tensor.numel() for end in tensor.aminmax()):
        raise MoeqError(
            f"The source's own activations at {layer.name} are NaN or infinite. A weight there or before it is "
            "damaged: fetch or export the model again."
        )


@dataclass(frozen=True)
class Mlp:
    """One expert, which autograd can follow."""

    weights: dict[str, Tensor]
    """float32 [N, K] by projection, with no rotation."""
    biases: dict[str, Tensor]
    """[N, 1]"""
    activation: Activation

    @classmethod
    def read(cls, source: Checkpoint, layer: Layer, index: int, device: torch.device | str) -> "Mlp":
        expert = read_finite(source, layer, index).map(lambda part: as_tensor(part).to(device))
        return cls(*float_weights(expert, layer.scheme), activation_of(source.config, layer.index))

    def hidden(self, rows: Tensor) -> Tensor:
        gate = self.project("gate", rows) if "gate" in self.weights else None
        return activate(gate, self.project("up", rows), self.activation)

    def project(self, name: str, rows: Tensor) -> Tensor:
        out = linear(rows, self.weights[name])
        return out + self.biases[name].T if name in self.biases else out

    def __call__(self, rows: Tensor, spec: QuantSpec | None = None, rotation: int = 0) -> Tensor:
        """`spec` rounds the activations. `rotation` is that of a `down` which was given rotated."""
        hidden = rotate(self.hidden(round_activations(rows, spec)), rotation)
        return self.project("down", round_activations(hidden, spec))


def run_source_experts(
    source: Checkpoint, step: LayerActivations, watch: Callable[[int, Tensor], None] | None = None
) -> Tensor:
    """The step's output [T, H], with activations not rounded. `watch` sees each expert's input of `down` [n, I]."""
    visits = tokens_by_expert(step)

    def run(index: int) -> Tensor:
        mlp, (rows, gains) = Mlp.read(source, step.layer, index, step.x.device), gather_inputs(step, visits[index])
        hidden = mlp.hidden(rows)
        if watch:
            watch(index, hidden)
        return mlp.project("down", hidden).mul_(gains)

    output = torch.zeros_like(step.x, dtype=torch.float32)
    for visit, rows in zip(visits, map_experts(step.layer, step.x.device, run, range(len(visits))), strict=True):
        output.index_add_(0, visit.tokens, rows)
    check_finite(step.layer, step.x, output)
    return output
