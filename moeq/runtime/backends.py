"""The backends, and which one runs a given layer."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from moeq.checkpoint.rules import Activation
from moeq.errors import look_up
from moeq.formats.schemes import Scheme
from moeq.formats.tensor import Expert
from moeq.runtime.experts import Experts
from moeq.runtime.reference import TorchExperts, route_in_torch
from moeq.runtime.router import Router


class Backend(NamedTuple):
    name: str
    build: Callable[[Expert[Tensor], Scheme, Activation, bool], nn.Module]
    """Makes a module that is called as `TorchExperts` is."""
    route: Callable[[Router, Tensor, Tensor | None], tuple[Tensor, Tensor]]


TORCH = Backend("torch", TorchExperts, route_in_torch)


def choose_backend(name: str, stacks: Sequence[Experts]) -> Backend:
    return look_up("backend", name, {"auto": TORCH, "torch": TORCH})
