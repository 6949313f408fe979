"""The functional kernel API that every backend has: plain functions on quantized tensors in memory.

supported, reason = backend.supports(experts)
packed = backend.pack(experts)
out = backend.fused_experts(x, packed, topk_ids, topk_weights)
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from moeq.formats.schemes import Scheme
from moeq.runtime.expert_stack import ExpertStack
from moeq.runtime.lazy_stack import LazyStack
from moeq.runtime.router import Router, route_in_torch
from moeq.runtime.stored_stack import StoredStack
from moeq.runtime.tokens import Tokens


@dataclass(frozen=True)
class PackedWeights:
    """A stack of experts in the order in which one backend reads it."""

    template: ExpertStack
    """The unpacked stack on the meta device, which gives the scheme, the activation and the shapes."""
    tensors: dict[str, Tensor]
    """All of the stack's data, viewed as integers so that `.half()` on a module that holds it cannot round it."""
    metadata: str = ""
    """A text of the backend's own, with whatever else it needs in order to read `tensors`."""


class FusedExpertsFunction(Protocol):
    """The signature of a backend's `fused_experts`."""

    def __call__(
        self,
        x: Tokens,
        packed: PackedWeights,
        topk_ids: Tensor,
        topk_weights: Tensor,
        *,
        expert_map: Tensor | None = None,
        weight_on_input: bool = False,
    ) -> Tensor:
        """Return the weighted sum [T, H] of the chosen experts' outputs, for x [T, H] and top-k ids and weights [T, k].

        The result has x's type. `expert_map` [all experts] gives each id's place in `packed`. An id of -1, given or
        mapped to, adds nothing. A row whose given ids are all -1 is padding, and its values affect no other row.
        With `weight_on_input`, a top-k weight multiplies its expert's input instead of its output.
        Where the backend `takes_codes`, x may be `QuantizedTokens`, which are not weighted, smoothed or rounded.
        """


@dataclass(frozen=True)
class Backend:
    """The functions by which one backend runs experts. The backend's module has an instance called `BACKEND`."""

    name: str
    """The backend's key in `registry.BACKENDS`."""
    supports: Callable[[ExpertStack], tuple[bool, str]]
    """A function that says whether the backend can run a stack on the stack's device, and if not, why.

    It may be given the stack's `outline`, and so reads no weights.
    """
    pack: Callable[[ExpertStack], PackedWeights]
    """A function that puts a supported stack into the order that the backend's kernels read."""
    unpack: Callable[[PackedWeights], ExpertStack]
    """The inverse of `pack`, bit for bit."""
    fused_experts: FusedExpertsFunction
    input_dtypes: tuple[torch.dtype, ...]
    """The types of x that `fused_experts` takes."""
    route: Callable[[Router, Tensor, Tensor | None], tuple[Tensor, Tensor]] = route_in_torch
    """A function that does what `route_in_torch` does, for a backend with a faster way to choose the top-k."""
    differentiable: bool = False
    """Whether autograd can follow `fused_experts`, where activations are not quantized."""
    served_scheme: Callable[[ExpertStack], Scheme] = lambda experts: experts.scheme
    """A function that gives the scheme that the kernels compute a stack in, where they round activations otherwise."""
    takes_codes: Callable[[PackedWeights], bool] = lambda packed: False
    """A function that says whether `fused_experts` takes tokens that are already in the scheme's activation spec.

    If so, the packed tensors hold the bits of any static scales of the tokens, under `up.input_scale`.
    """
    target: Callable[[torch.device], str | None] = lambda device: None
    """A function that names the target whose stored bytes the kernels read on a device, if there is one."""
    adopt: Callable[[StoredStack], PackedWeights] | None = None
    """A function that takes the place of `pack` for experts that are stored for that target, and copies nothing."""
    pack_lazily: Callable[[LazyStack], PackedWeights] | None = None
    """A function that takes the place of `pack` for experts that are yet to be read, and holds only a few unpacked."""
    self_check_tokens: Callable[[torch.device], tuple[int, ...]] = lambda device: ()
    """A function that gives the numbers of tokens at which the backend must pass `self_check` before it is used."""
    capturable: bool = True
    """Whether `fused_experts` never waits for the device, so that a CUDA graph can capture it."""
    warm_up_tokens: Callable[[int], Iterable[int]] = lambda max_tokens: ()
    """A function that gives numbers of tokens whose calls make the backend ready for calls of up to `max_tokens`."""
    precompile: Callable[[Tensor, PackedWeights, Tensor, Tensor, Tensor | None, bool], None] = lambda *arguments: None
    """A function that compiles the kernels for any number of the rows of `fused_experts`' arguments, and runs none."""


def refusal_of_codes(backend: Backend, packed: PackedWeights, weight_on_input: bool) -> str | None:
    """Return why `fused_experts` takes no `QuantizedTokens` for these experts, or None if it does."""
    experts = packed.template
    spec = experts.scheme.activations
    if spec is None:
        return f"{experts.scheme} does not quantize activations"
    if weight_on_input or "up" in experts.smooth_scales:
        return "it scales a token for each of its experts before rounding it"
    if spec.has_global_scale and (experts.has_own_input_scales or not spec.static):
        return "the global scale of its tokens is not one static number"
    if not backend.takes_codes(packed):
        return f"the {backend.name} backend takes no codes for {experts.scheme}"
    return None
