"""Smoothing: scales and an order for an expert's channels, which leave its output as it is and make it round better.

A scale moves size from a channel's activations to its weights, as in SmoothQuant (Xiao et al., 2023). Sorting puts
channels of like size into the same blocks. docs/accuracy.md has the method.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from moeq.formats.moe import Activation, ExpertShape

LEAST_INPUT_SIZE = 0.5
"""The relative size under which an input channel is scaled up no further, since another text may wake it."""
LEAST_ENERGY = 0.02
"""What is added to each intermediate channel's energy, relative to the mean, for the same reason."""
MAX_SCALE = 32.0
"""The largest scale, and the inverse of the smallest, which keeps a channel with no weights inside fp16's range."""


class ExpertSmoothing(NamedTuple):
    """The transform of one expert. It then reads `x * input_scales`, and gives what it gave for x."""

    input_scales: Tensor
    """The factor on each channel of the expert's input [H]."""
    channel_scales: Tensor
    """The factor on each intermediate channel [I], in the source's order."""
    order: Tensor
    """The source's channel that stands in each place [I]."""

    def down_inputs(self, rows: Tensor) -> Tensor:
        """Return what `down` reads after the transform, given the rows [n, I] that it read before."""
        return (rows * self.channel_scales).index_select(1, self.order)

    def weights(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the expert's float32 matrices after the transform. The bits are the same on every device."""
        smoothed = {name: weight / self.input_scales for name, weight in weights.items() if name != "down"}
        smoothed["up"] *= self.channel_scales[:, None]
        smoothed = {name: weight.index_select(0, self.order) for name, weight in smoothed.items()}
        return smoothed | {"down": (weights["down"] / self.channel_scales).index_select(1, self.order)}

    def biases(self, biases: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the expert's biases [N, 1] after the transform. An expert with biases has channel scales of 1."""
        return {name: bias if name == "down" else bias[self.order] for name, bias in biases.items()}


def is_linear_in_up(shape: ExpertShape, activation: Activation) -> bool:
    """Return whether a factor on a row of `up` comes out of the activation unchanged, so that `down` can undo it.

    A clamp, a cap or an offset would not let it through, and a scaled bias would not fit its stored type.
    """
    is_plain = activation.limit is None and activation.up_softcap is None and activation.up_offset == 0
    return shape.gated and shape.bias is None and is_plain


def input_scales_for(rows: Tensor, column_energies: Tensor) -> Tensor:
    """Return the scales [H] that give a layer's input channels and its weights' columns the same spread.

    `rows` [T, H] are the layer's inputs, and `column_energies` [H] the sums of squares of all gates' and ups' columns.
    A channel's size is its rms or its peak, whichever stands out more. The rms misses one that only sinks fill.
    """
    energies = torch.nn.functional.normalize(rows, dim=1).square_()
    input_sizes = torch.maximum(_relative(energies.sum(0)), _relative(energies.amax(0))).sqrt()
    column_rms = _relative(column_energies).sqrt()
    return (column_rms / input_sizes.clamp(min=LEAST_INPUT_SIZE)).sqrt().clamp(1 / MAX_SCALE, MAX_SCALE)


def channel_scales_and_order(energies: Tensor, column_energies: Tensor, trust: float) -> tuple[Tensor, Tensor]:
    """Return the scales [I] and the order [I] of an expert's intermediate channels.

    The energies [I] are those of `down`'s inputs and of its columns. At a `trust` of 0, the inputs count as equal.
    """
    energies = trust * _relative(energies) + (1 - trust) + LEAST_ENERGY
    column_energies = _relative(column_energies)
    scales = (column_energies / energies).pow(0.25).clamp(1 / MAX_SCALE, MAX_SCALE)
    return scales, (energies * column_energies).argsort(stable=True)


def fold_into_norm(weight: Tensor, scales: Tensor, offset: int) -> Tensor:
    """Return, in its own type, the weight [H] of a norm that multiplies by `offset + weight`, for a scaled output."""
    return ((weight.float() + offset) * scales - offset).to(weight.dtype)


def storable_scales(weight: Tensor, scales: Tensor, offset: int) -> Tensor:
    """Return the factors by which a norm's output really changes, once its weight is folded and rounded to its type."""
    factors = (fold_into_norm(weight, scales, offset).float() + offset) / (weight.float() + offset)
    return factors.where(factors.isfinite() & (factors > 0), 1.0)


def _relative(energies: Tensor) -> Tensor:
    """Return energies over their mean, or ones if all are zero."""
    return (energies / energies.mean()).nan_to_num(1.0)
