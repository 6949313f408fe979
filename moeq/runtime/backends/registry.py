"""The table of backends, and the choice of one for a layer."""

from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

from moeq.errors import MoeqError, look_up
from moeq.runtime.backends.base import Backend
from moeq.runtime.expert_stack import ExpertStack


class BackendRow(NamedTuple):
    """Where a backend is and when to try it. Its module is imported only then, since kernel libraries load slowly."""

    module: str
    """The name of the module whose `BACKEND` this row stands for."""
    requires: str = "torch"
    """The package that the module needs."""
    auto_devices: tuple[str, ...] | None = None
    """The types of device on which `auto` tries the backend, or None for all."""
    verifies: bool = False
    """Whether `moeq verify` may use the backend, which its error bounds must then have been derived for."""


REFERENCE_BACKEND = "torch"
"""The name of the backend that is the specification of all others, and that runs every layer on every device."""

BACKENDS = {
    "triton": BackendRow(
        "moeq.runtime.backends.triton.backend", requires="triton", auto_devices=("cuda",), verifies=True
    ),
    REFERENCE_BACKEND: BackendRow("moeq.runtime.backends.reference", verifies=True),
}
"""The backends by name, in the order in which `auto` tries them."""

VERIFY_BACKENDS = tuple(name for name, row in BACKENDS.items() if row.verifies)
"""The backends among which `moeq verify` chooses, so that a new one does not become its judge unasked."""

BackendRequest = str | tuple[str, ...]
"""A backend's name, or `auto`, or the names among which to choose as `auto` does."""


def get_backend(name: str) -> Backend:
    """Import and return the backend that has this name in `BACKENDS`."""
    backend: Backend = import_module(BACKENDS[name].module).BACKEND
    return backend


def choose_backend(request: BackendRequest, stacks: Sequence[ExpertStack]) -> Backend:
    """Return the requested backend, or the first of those requested, that supports all of `stacks`."""
    if isinstance(request, tuple):
        return _first_supported(request, stacks)
    name = look_up("backend", request, {name: name for name in ("auto", *BACKENDS)})
    if name == "auto":
        return _first_supported(list(BACKENDS), stacks)
    if reason := _unsupported_reason(name, stacks):
        raise MoeqError(f"The {name} backend cannot run this layer: {reason}. Use backend='{REFERENCE_BACKEND}'.")
    return get_backend(name)


def _first_supported(names: Sequence[str], stacks: Sequence[ExpertStack]) -> Backend:
    """Return the first of the named backends that can run every stack of experts, on the device that they are on."""
    for name in names:
        devices = BACKENDS[name].auto_devices
        if (devices is None or stacks[0].device.type in devices) and _unsupported_reason(name, stacks) is None:
            return get_backend(name)
    raise MoeqError(f"None of the backends {', '.join(names)} can run this layer. Use backend='auto'.")


def _unsupported_reason(name: str, stacks: Sequence[ExpertStack]) -> str | None:
    """Return why the named backend cannot run one of `stacks`, or None if it can run them all."""
    if not find_spec(BACKENDS[name].requires):
        return f"{BACKENDS[name].requires} is not installed"
    for experts in stacks:
        supported, reason = get_backend(name).supports(experts)
        if not supported:
            return reason
    return None
