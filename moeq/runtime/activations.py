"""The experts' activations, in plain torch."""

from collections.abc import Callable

import torch
from torch import Tensor

from moeq.formats.moe import Activation

FUNCTIONS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "silu": lambda x, alpha: x * torch.sigmoid(alpha * x),
    "gelu": lambda x, _: torch.nn.functional.gelu(x),
    "gelu_tanh": lambda x, _: torch.nn.functional.gelu(x, approximate="tanh"),
    "relu2": lambda x, _: x.relu().square(),
    "relu": lambda x, _: x.relu(),
    "situ": lambda x, alpha: alpha * torch.tanh(x / alpha) * torch.sigmoid(x),
}


def activate(gate: Tensor | None, up: Tensor, rule: Activation) -> Tensor:
    """gate and up [..., I] to the input of down [..., I]."""
    function = FUNCTIONS[rule.function]
    if gate is None:
        return function(up, rule.alpha)
    if rule.up_softcap is not None:
        up = rule.up_softcap * torch.tanh(up / rule.up_softcap)
    if rule.limit is None:
        return function(gate, rule.alpha) * (up + rule.up_offset)
    gate = function(gate if rule.limit_after else gate.clamp(max=rule.limit), rule.alpha)
    gate = gate.clamp(max=rule.limit) if rule.limit_after else gate
    return gate * (up.clamp(-rule.limit, rule.limit) + rule.up_offset)
