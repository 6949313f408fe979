"""An MoE layer as data: its routing, activation and shape, and each tensor-parallel rank's share of it."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from moeq.errors import MoeqError
from moeq.formats.elements import ElementType
from moeq.formats.schemes import Scheme
from moeq.formats.tensor import Expert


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


@dataclass(frozen=True)
class ExpertShape:
    """The routed experts of one layer. `bias` is the type of their biases, if they have any."""

    count: int
    hidden: int
    intermediate: int
    gated: bool = True
    bias: ElementType | None = None

    @property
    def weights_each(self) -> int:
        return (2 + self.gated) * self.hidden * self.intermediate


def rank_channels(intermediate: int, scheme: Scheme, ranks: int) -> list[range]:
    """Each tensor-parallel rank's share of the channels, cut between blocks. The first share is the widest."""
    if ranks == 1:
        return [range(intermediate)]
    sizes = [*scheme.weights.block, scheme.down_rotation, 8 // scheme.weights.element.bits]
    sizes += [scheme.activations.block[1]] if scheme.activations else []
    unit = math.lcm(*filter(None, sizes))

    blocks = -(-intermediate // unit)
    if ranks > blocks:
        raise MoeqError(
            f"{intermediate} channels in blocks of {unit} ({scheme.name}) leave a rank empty at tensor-parallel "
            f"size {ranks}. Use a size up to {blocks}, or a scheme with smaller blocks."
        )
    starts = [unit * (rank * (blocks // ranks) + min(rank, blocks % ranks)) for rank in range(ranks)]
    return [range(start, stop) for start, stop in pairwise([*starts, intermediate])]


def rank_share(expert: Expert[np.ndarray], rank: int, channels: range) -> Expert[np.ndarray]:
    """The ranks' outputs are summed, so only the first keeps down's bias."""
    share = expert.channels(channels.start, channels.stop)
    if rank == 0 or share.down.bias is None:
        return share
    return replace(share, down=replace(share.down, bias=np.zeros_like(share.down.bias)))
