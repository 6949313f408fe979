"""The backends, and which one runs a given layer."""

from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import NamedTuple

from torch import Tensor, nn

from moeq.checkpoint.rules import Activation
from moeq.errors import MoeqError, look_up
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
    """`auto` is triton wherever that can run all of `stacks` on a GPU, and torch elsewhere."""
    name = look_up("backend", name, {name: name for name in ("auto", "triton", "torch")})
    if name == "torch" or (name == "auto" and stacks[0].device.type != "cuda"):
        return TORCH
    reason: str | None = "Triton is not installed"
    if find_spec("triton"):
        from moeq.runtime.kernels.experts import TritonExperts, refusal
        from moeq.runtime.kernels.route import route_in_triton

        if not (reason := next(filter(None, map(refusal, stacks)), None)):
            return Backend("triton", TritonExperts, route_in_triton)
    if name == "auto":
        return TORCH
    raise MoeqError(f"The triton backend cannot run this layer: {reason}. Use backend='torch'.")
