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
    """The rule by which a router turns a token's logits into its top-k experts and their weights.

    Logits are scored in fp32, `top_k` are chosen by score plus correction bias, and the unbiased scores weight them.
    """

    top_k: int
    scoring: str = "softmax"
    """The function that turns logits into scores, as a key of the runtime's `SCORING_FUNCTIONS`."""
    renormalize: bool = True
    """Whether a token's top-k weights are divided by their sum."""
    scale: float = 1.0
    """The routed scaling factor, which multiplies the top-k weights."""
    groups: int = 1
    """The number of equal groups that the experts form for grouped top-k."""
    top_groups: int = 1
    """The number of best groups from which a token's experts are chosen."""
    group_best: int = 2
    """The number of a group's best scores that add up to the group's score."""
    weight_on_input: bool = False
    """Whether the top-k weight multiplies an expert's input instead of its output, as in Llama 4."""
    variant: str = "plain"
    """The kind of router, as a key of the runtime's `ROUTERS`. Each but "plain" changes the rule for one family."""
    norm_order: float = 0.0
    """The p of the p-norm by which the "p-norm" variant divides the top-k weights."""
    jitter: float = 0.0
    """The jitter noise of the "sparse-mixer" variant, which sets how near the best logit another must be to count."""
    rms_norm_eps: float = 0.0
    """The epsilon of the RMS norm that the "normed" variant applies to its input."""


@dataclass(frozen=True)
class Activation:
    """An expert's activation: function(gate) * (up + up_offset), or function(up) where there is no gate."""

    function: str = "silu"
    """The name of the activation function, as a key of the runtime's `ACTIVATION_FUNCTIONS`."""
    alpha: float = 1.0
    """The function's parameter: silu is g * sigmoid(alpha * g), and situ is alpha * tanh(g / alpha) * sigmoid(g)."""
    limit: float | None = None
    """The SwiGLU limit, which caps the gate from above and clamps up on both sides."""
    limit_after: bool = False
    """Whether the limit caps the gate after the activation function, not before it."""
    up_offset: float = 0.0
    """The constant that is added to up before it multiplies the gate, as in gpt-oss."""
    up_softcap: float | None = None
    """The c of the soft cap c * tanh(up / c) that stands in for up. Only situ has one."""


@dataclass(frozen=True)
class ExpertShape:
    """The number and the sizes of one layer's routed experts."""

    count: int
    hidden: int
    intermediate: int
    gated: bool = True
    bias: ElementType | None = None
    """The element type of the experts' biases, or None if they have none."""

    @property
    def matrices(self) -> list[tuple[int, int]]:
        """The shapes of one expert's matrices: gate if it has one, up and down."""
        up, down = (self.intermediate, self.hidden), (self.hidden, self.intermediate)
        return [up, up, down] if self.gated else [up, down]

    @property
    def weights_each(self) -> int:
        """The number of weights in one expert, without its biases."""
        return len(self.matrices) * self.hidden * self.intermediate


def _channel_unit(scheme: Scheme) -> int:
    """Return the fewest intermediate channels that hold whole blocks, rotations and bytes."""
    sizes = [*scheme.weights.block, scheme.down_rotation, scheme.weights.element.codes_per_pack]
    if scheme.activations is not None:
        sizes.append(scheme.activations.block[1])
    return math.lcm(*(size for size in sizes if size))


def channel_blocks(intermediate: int, scheme: Scheme) -> int:
    """Return the number of pieces into which the intermediate channels can be cut, and so the most ranks."""
    return -(-intermediate // _channel_unit(scheme))


def rank_channels(intermediate: int, scheme: Scheme, ranks: int) -> list[range]:
    """Return each tensor-parallel rank's range of the intermediate channels. The first range is the widest.

    No cut passes through a block of weights or of activations, a Hadamard rotation or a byte.
    """
    if ranks == 1:
        return [range(intermediate)]
    unit, blocks = _channel_unit(scheme), channel_blocks(intermediate, scheme)
    if ranks > blocks:
        raise MoeqError(
            f"{intermediate} channels in blocks of {unit} ({scheme.name}) leave a rank empty at tensor-parallel "
            f"size {ranks}. Use a size up to {blocks}, or a scheme with smaller blocks."
        )
    blocks_each, left_over = divmod(blocks, ranks)
    starts = [unit * (rank * blocks_each + min(rank, left_over)) for rank in range(ranks)]
    return [range(start, stop) for start, stop in pairwise([*starts, intermediate])]


def rank_share(expert: Expert[np.ndarray], rank: int, channels: range) -> Expert[np.ndarray]:
    """Return one tensor-parallel rank's share of an expert.

    The ranks' outputs are summed, so only the first rank keeps down's bias.
    """
    share = expert.channels(channels.start, channels.stop)
    if rank == 0 or share.down.bias is None:
        return share
    return replace(share, down=replace(share.down, bias=np.zeros_like(share.down.bias)))
