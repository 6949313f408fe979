"""The interface of a backend: plain functions on quantized tensors in memory.

supported, reason = backend.supports(experts)
packed = backend.pack(experts)
out = backend.fused_experts(x, packed, topk_ids, topk_weights)
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from moeq.runtime.expert_stack import ExpertStack
from moeq.runtime.router import Router, route_in_torch


@dataclass(frozen=True)
class PackedWeights:
    """A stack of experts in the order in which one backend reads it."""

    template: ExpertStack
    """The same stack on the meta device: its scheme, activation and shapes."""
    tensors: dict[str, Tensor]
    """All of the data, in integer types, which `.half()` on a module that holds them cannot round."""
    layout: str = ""
    """Whatever else the backend needs in order to read `tensors`."""


class FusedExpertsFunction(Protocol):
    def __call__(
        self,
        x: Tensor,
        packed: PackedWeights,
        topk_ids: Tensor,
        topk_weights: Tensor,
        *,
        expert_map: Tensor | None = None,
        weight_on_input: bool = False,
    ) -> Tensor:
        """The weighted sum [T, H] of the chosen experts' outputs, for x [T, H] and ids and weights [T, k].

        The result has x's type. `expert_map` [all experts] gives each id's place in `packed`. An id of -1, given or
        mapped to, adds nothing. A row whose given ids are all -1 is padding, and its values affect no other row.
        """


@dataclass(frozen=True)
class Backend:
    """The functions of one backend. Its file names an instance `BACKEND`."""

    name: str
    supports: Callable[[ExpertStack], tuple[bool, str]]
    """Whether it can run these experts on their device, and if not, why."""
    pack: Callable[[ExpertStack], PackedWeights]
    unpack: Callable[[PackedWeights], ExpertStack]
    """The inverse of `pack`, bit for bit."""
    fused_experts: FusedExpertsFunction
    input_dtypes: tuple[torch.dtype, ...]
    """The types of x that it takes."""
    route: Callable[[Router, Tensor, Tensor | None], tuple[Tensor, Tensor]] = route_in_torch
    differentiable: bool = False
    """Whether autograd can follow `fused_experts`, where activations are not quantized."""
