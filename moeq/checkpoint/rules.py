"""How an MoE block routes tokens and activates its experts, as data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Routing:
    """Score the logits in fp32, choose `top_k` by score plus correction bias, weight by the unbiased scores."""

    top_k: int
    scoring: str = "softmax"
    """A key of `runtime.routing.SCORES`."""
    renormalize: bool = True
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    group_best: int = 2
    """A group's score is the sum of its best this many."""
    weight_on_input: bool = False
    variant: str = "plain"
    """A key of `runtime.router.ROUTERS`. The others change the rule above, each for one family."""
    constant: float = 0.0
    """The one number that a variant may need."""


@dataclass(frozen=True)
class Activation:
    """function(gate) * (up + up_offset), or function(up) where there is no gate."""

    function: str = "silu"
    """A key of `runtime.activations.FUNCTIONS`."""
    alpha: float = 1.0
    """silu is g * sigmoid(alpha * g), and situ is alpha * tanh(g / alpha) * sigmoid(g)."""
    limit: float | None = None
    """Caps the gate from above and clamps up on both sides."""
    limit_after: bool = False
    """The gate is capped after the function, not before it."""
    up_offset: float = 0.0
    up_softcap: float | None = None
    """c * tanh(up / c) stands in for up. Only situ has one."""
