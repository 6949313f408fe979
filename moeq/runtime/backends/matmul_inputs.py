"""The inputs of both matmuls, weighted, smoothed, rotated and rounded in float32, for the torch and cpu backends."""

from typing import NamedTuple

import torch
from torch import Tensor

from moeq.quantizers.hadamard import rotate
from moeq.quantizers.rtn import round_activations
from moeq.runtime.backends.base import PackedWeights
from moeq.runtime.tokens import QuantizedTokens, Tokens


class Slots(NamedTuple):
    """The R slots of a call that have a local expert, sorted by that expert."""

    tokens: Tensor
    experts: Tensor
    weights: Tensor
    """The top-k weights, float32 [R, 1]."""


def w13_input(
    x: Tokens, packed: PackedWeights, topk_ids: Tensor, slots: Slots, weight_on_input: bool
) -> tuple[Tensor, Tensor]:
    """Return w13's input, and each slot's row [R] in it. Slots share their token's row unless they change it."""
    if isinstance(x, QuantizedTokens):
        return x.values(_floats(packed, "up.input_scale")), slots.tokens
    experts = packed.template
    if weight_on_input or experts.has_own_input_scales or "up" in experts.smooth_scales:
        rows = (x[slots.tokens] * slots.weights).to(x.dtype) if weight_on_input else x[slots.tokens]
        return _prepared(rows, packed, "up", slots), torch.arange(len(rows), device=x.device)
    if experts.scheme.activations is not None:
        x = x.masked_fill((topk_ids < 0).all(1, keepdim=True), 0)  # padding must not sway a per-tensor scale
    return _prepared(x, packed, "up", slots), slots.tokens


def w2_input(activated: Tensor, packed: PackedWeights, slots: Slots, dtype: torch.dtype) -> Tensor:
    """Return w2's input [R, I], from each slot's activated values, which are first rounded to the model's `dtype`."""
    return _prepared(activated.to(dtype), packed, "down", slots, packed.template.scheme.down_rotation)


def _prepared(rows: Tensor, packed: PackedWeights, projection: str, slots: Slots, rotation: int = 0) -> Tensor:
    """Return rows as a projection reads them. Where it has scales for each expert, there is a row for each slot."""
    rows, dtype, spec = rows.float(), rows.dtype, packed.template.scheme.activations
    if (smooth_scales := _floats(packed, f"{projection}.smooth_scale")) is not None:
        rows = rows * smooth_scales[slots.experts]
    rows = rotate(rows, rotation)
    if spec is None:  # smoothed or rotated, they still reach the matmul in the model's type
        return rows.to(dtype).float()
    input_scales = _floats(packed, f"{projection}.input_scale")
    if input_scales is None:
        return round_activations(rows, spec)
    if not packed.template.has_own_input_scales:
        return round_activations(rows, spec, input_scales.max())
    runs = rows.split(slots.experts.bincount(minlength=len(input_scales)).tolist())
    return torch.cat([round_activations(run, spec, scale) for run, scale in zip(runs, input_scales, strict=True)])


def _floats(packed: PackedWeights, name: str) -> Tensor | None:
    part = packed.tensors.get(name)
    return None if part is None else part.view(torch.float32)
