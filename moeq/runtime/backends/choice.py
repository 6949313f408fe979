"""The choice of a layer's backend: the first that supports its experts and, if it is untried, passes its self-check."""

import logging
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch

from moeq.errors import MoeqError
from moeq.runtime.backends import registry
from moeq.runtime.backends.base import Backend, PackedWeights
from moeq.runtime.backends.registry import REFERENCE_BACKEND, BackendRequest, candidates, get_backend, named_backend
from moeq.runtime.backends.self_check import Call, Outcome, self_check
from moeq.runtime.expert_stack import ExpertStack
from moeq.runtime.lazy_stack import LazyStack
from moeq.runtime.stored_stack import AnyStack, StoredStack

log = logging.getLogger("moeq")

OUTCOMES: dict[tuple, Outcome] = {}
"""The self-checks of this process. Kernels are chosen by shapes and types, so one layer's check stands for its like."""


class Workload(NamedTuple):
    """One of a layer's stacks of experts, and the ways in which the layer calls it."""

    experts: AnyStack
    calls: Sequence[Call]


class _Declined(MoeqError):
    """The reason why a backend cannot run a layer."""


def stored_targets(request: BackendRequest, device: torch.device) -> list[str]:
    """Return the targets whose stored bytes one of the requested backends would take as they are."""
    targets = (get_backend(name).target(device) for name in candidates(request, device))
    return [target for target in targets if target is not None]


def choose_and_pack(request: BackendRequest, workloads: Sequence[Workload]) -> tuple[Backend, list[PackedWeights]]:
    """Return the first backend of a request that can run every stack, and the stacks as it packs them."""
    device, named = workloads[0].experts.device, named_backend(request)
    names = candidates(request, device)
    if named and not names:
        raise _refusal(named, f"{registry.BACKENDS[named].requires} is not installed")
    for backend in map(get_backend, names):
        try:
            return backend, _pack_checked(backend, workloads)
        except _Declined as reason:
            if named:
                raise _refusal(named, str(reason)) from None
            if backend.target(device) or backend.self_check_tokens(device):  # the user expects it on this device
                say_once(logging.WARNING, f"The {backend.name} backend is not used, so this will be slow: {reason}.")
    raise MoeqError(f"None of the backends {', '.join(request)} can run this layer. Use backend='auto'.")


def pack_for(backend: Backend, experts: AnyStack) -> PackedWeights:
    """Pack experts by the least work that the backend has a function for."""
    if isinstance(experts, StoredStack) and backend.adopt and backend.target(experts.device) == experts.target:
        return backend.adopt(experts)
    if isinstance(experts, LazyStack) and backend.pack_lazily:
        return backend.pack_lazily(experts)
    plain = experts if isinstance(experts, ExpertStack) else experts.decode()
    try:
        return backend.pack(plain)
    except MoeqError as error:  # a value that the kernels' types cannot hold
        raise _Declined(str(error).rstrip(".")) from None


def _pack_checked(backend: Backend, workloads: Sequence[Workload]) -> list[PackedWeights]:
    """Return each stack packed for the backend, or raise `_Declined`."""
    stacks = [workload.experts for workload in workloads]
    for experts in stacks:
        supported, reason = backend.supports(experts.outline)
        if not supported:
            raise _Declined(reason)
    packed = [pack_for(backend, experts) for experts in stacks]
    for experts, weights, workload in zip(stacks, packed, workloads, strict=True):
        for call in workload.calls:
            if failure := _self_check_failure(backend, experts, weights, call):
                raise _Declined(f"it failed its self-check: {failure}. `moeq selftest` makes a report to send us")
    for experts in stacks:
        scheme, served = experts.outline.scheme, backend.served_scheme(experts.outline)
        if scheme.activations is None and served.activations is not None:
            message = f"The {backend.name} backend rounds the activations of {scheme} to {served.activations.element}."
            say_once(logging.INFO, message)
    return packed


def _self_check_failure(backend: Backend, experts: AnyStack, packed: PackedWeights, call: Call) -> str | None:
    """Return how a backend failed its self-check on this layer or on one like it, or None if it passed or has none."""
    if not backend.self_check_tokens(experts.device):
        return None
    outline = experts.outline
    shapes = tuple((name, tensor.shape) for name, tensor in (outline.tensors | packed.tensors).items())
    key = backend.name, experts.device, type(experts), outline.scheme, outline.activation, shapes, call
    if key not in OUTCOMES:
        OUTCOMES[key] = self_check(backend, experts, packed, call)
    return OUTCOMES[key].failure


def _refusal(name: str, reason: str) -> MoeqError:
    return MoeqError(f"The {name} backend cannot run this layer: {reason}. Use backend='{REFERENCE_BACKEND}'.")


@cache
def say_once(level: int, message: str) -> None:
    """Log a message that each of a model's layers would repeat."""
    log.log(level, "%s", message)
