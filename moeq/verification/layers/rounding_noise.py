"""The bound on an expert's output that needs no weights of the source: what the worst rounding would do to it."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from moeq.formats.casts import from_blocks, to_blocks
from moeq.formats.schemes import QuantSpec
from moeq.runtime.mlp import ExpertMLP
from moeq.verification.bounds import absolute_step, relative_error, relative_step


def rounding_noise(mlp: ExpertMLP, specs: Mapping[str, QuantSpec], x: Tensor, down_rotation: int) -> float:
    """Return the relative change of an expert's output when every weight moves half a step, up or down at random.

    Unlike a bound for each matrix, this follows scales that were moved from one matrix to another.
    """
    generator = torch.Generator(x.device).manual_seed(0)
    moved = {name: _moved(weight, specs[name], generator) for name, weight in mlp.weights.items()}
    before, after = (one(x, None, down_rotation).double() for one in (mlp, replace(mlp, weights=moved)))
    signal = float(before.square().sum())
    return relative_error(float((after - before).square().sum()), signal) if 0 < signal < torch.inf else 0.0


def _moved(weight: Tensor, spec: QuantSpec, generator: torch.Generator) -> Tensor:
    magnitudes = to_blocks(weight, spec).abs()
    half_steps = torch.maximum(
        magnitudes * relative_step(spec), magnitudes.amax((-3, -1), keepdim=True) * absolute_step(spec)
    )
    signs = torch.randint(2, weight.shape, generator=generator, device=weight.device, dtype=weight.dtype) * 2 - 1
    return weight + signs * from_blocks(half_steps, *weight.shape)
