"""Checks of the tensors and settings from which a layer is built, each with a message that names the way out."""

import math

from torch import Tensor

from moeq.errors import MoeqError, suggestion
from moeq.formats.casts import TORCH_DTYPES
from moeq.formats.moe import Activation, Routing
from moeq.formats.schemes import PLAIN
from moeq.runtime.activations import ACTIVATION_FUNCTIONS
from moeq.runtime.router import SCORING_FUNCTIONS

FLOAT_DTYPES = [TORCH_DTYPES[element] for element in PLAIN]
"""The types that tokens and unquantized weights may have."""


def check_shape(name: str, tensor: Tensor | None, *shape: int) -> None:
    """Refuse a tensor that does not have `shape`. None passes."""
    if tensor is not None and tensor.shape != shape:
        raise MoeqError(f"{name} has shape {list(tensor.shape)}, but this layer needs {list(shape)}.")


def check_tensor(name: str, tensor: Tensor | None, *shape: int) -> None:
    """Refuse a tensor that does not have `shape`, or that holds NaN or infinity. None passes."""
    check_shape(name, tensor, *shape)
    if tensor is not None and not all(extreme.isfinite() for extreme in tensor.detach().aminmax()):
        raise MoeqError(f"{name} holds NaN or infinite values. Load or compute it again.")


def check_activation(activation: Activation) -> None:
    """Refuse an activation whose function is unknown, or whose constants are not numbers."""
    if activation.function not in ACTIVATION_FUNCTIONS:
        advice = suggestion(activation.function, ACTIVATION_FUNCTIONS)
        raise MoeqError(f"Unknown activation {activation.function!r}. {advice}")
    if not (math.isfinite(activation.alpha) and math.isfinite(activation.up_offset)):
        raise MoeqError(f"alpha and up_offset must be finite, not {activation.alpha} and {activation.up_offset}.")
    if activation.limit is not None and math.isnan(activation.limit):
        raise MoeqError("limit is NaN. Give a number, or None for no clamp.")


def check_routing(routing: Routing, num_experts: int) -> None:
    """Refuse a routing rule that cannot choose its top-k among `num_experts` experts."""
    if not math.isfinite(routing.scale):
        raise MoeqError(f"routed_scale must be finite, not {routing.scale}.")
    if routing.scoring not in SCORING_FUNCTIONS:
        raise MoeqError(f"Unknown scoring {routing.scoring!r}. {suggestion(routing.scoring, SCORING_FUNCTIONS)}")
    groups, kept = routing.groups, routing.top_groups
    if not 1 <= kept <= groups or num_experts % groups or (groups > 1 and num_experts // groups < routing.group_best):
        raise MoeqError(
            f"Cannot keep {kept} of {groups} equal groups of {num_experts} experts. Change groups or top_groups."
        )
    candidates = num_experts // groups * kept
    if not 1 <= routing.top_k <= candidates:
        raise MoeqError(f"top_k is {routing.top_k}, but must be from 1 to {candidates}.")
