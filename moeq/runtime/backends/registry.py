"""The table of backends."""

from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

import torch

from moeq.errors import look_up
from moeq.runtime.backends.base import Backend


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
    "aiter": BackendRow("moeq.runtime.backends.aiter.backend", requires="aiter"),
    "triton": BackendRow(
        "moeq.runtime.backends.triton.backend", requires="triton", auto_devices=("cuda",), verifies=True
    ),
    "cpu": BackendRow("moeq.runtime.backends.cpu.backend", requires="llvmlite", auto_devices=("cpu",)),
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


def is_installed(name: str) -> bool:
    """Return whether the package that a backend needs is there."""
    return find_spec(BACKENDS[name].requires) is not None


def named_backend(request: BackendRequest) -> str | None:
    """Return the name of the one backend that a request insists on, or None if it leaves the choice open."""
    if isinstance(request, tuple):
        return None
    return look_up("backend", request, {"auto": None} | {name: name for name in BACKENDS})


def candidates(request: BackendRequest, device: torch.device) -> list[str]:
    """Return the names of the installed backends that a request allows on a device, in the order to try them."""
    if name := named_backend(request):
        return [name] if is_installed(name) else []
    names = request if isinstance(request, tuple) else BACKENDS
    return [
        name for name in names if device.type in (BACKENDS[name].auto_devices or [device.type]) and is_installed(name)
    ]
