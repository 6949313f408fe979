"""The experts' activation functions, in plain torch."""

from collections.abc import Callable

import torch
from torch import Tensor

from moeq.formats.moe import Activation

ACTIVATION_FUNCTIONS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "silu": lambda x, alpha: x * torch.sigmoid(alpha * x),
    "gelu": lambda x, _: torch.nn.functional.gelu(x),
    "gelu_tanh": lambda x, _: torch.nn.functional.gelu(x, approximate="tanh"),
    "relu2": lambda x, _: x.relu().square(),
    "relu": lambda x, _: x.relu(),
    "situ": lambda x, alpha: alpha * torch.tanh(x / alpha) * torch.sigmoid(x),
}
"""The elementwise function of x and alpha for each value of `Activation.function`."""


def activate(gate: Tensor | None, up: Tensor, activation: Activation) -> Tensor:
    """Return the down projection's input [..., I], from the outputs [..., I] of the gate and up projections."""
    function, alpha, limit = ACTIVATION_FUNCTIONS[activation.function], activation.alpha, activation.limit
    if gate is None:
        return function(up, alpha)
    if activation.up_softcap is not None:
        up = activation.up_softcap * torch.tanh(up / activation.up_softcap)
    if limit is None:
        return function(gate, alpha) * (up + activation.up_offset)
    up = up.clamp(-limit, limit) + activation.up_offset
    if activation.limit_after:
        return function(gate, alpha).clamp(max=limit) * up
    return function(gate.clamp(max=limit), alpha) * up
