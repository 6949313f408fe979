"""A layer's router: the projection to logits, then the routing rule."""

import torch
from torch import Tensor, nn

from moeq.checkpoint.rules import Routing
from moeq.runtime.routing import route


class Router(nn.Module):
    """weight [E, H]; `bias` [E] is added to the logits, and `correction_bias` [E] only sways the choice."""

    weight: Tensor | None
    bias: Tensor | None
    correction_bits: Tensor | None

    def __init__(
        self, rule: Routing, weight: Tensor | None, bias: Tensor | None = None, correction_bias: Tensor | None = None
    ) -> None:
        super().__init__()
        self.rule = rule
        self.register_buffer("weight", weight)
        self.register_buffer("bias", bias)
        # Held as integers: a bias near 7 is ruined if `.bfloat16()` on a parent module rounds it.
        bits = None if correction_bias is None else correction_bias.float().flatten().view(torch.int32)
        self.register_buffer("correction_bits", bits)

    @property
    def correction_bias(self) -> Tensor | None:
        return None if self.correction_bits is None else self.correction_bits.view(torch.float32)

    def logits(self, x: Tensor) -> Tensor:
        """[T, H] to float32 [T, E]."""
        assert self.weight is not None
        return nn.functional.linear(x.float(), self.weight.float(), None if self.bias is None else self.bias.float())

    def choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """[T, E] to ids and weights [T, k]."""
        return route(logits, self.rule, self.correction_bias)
