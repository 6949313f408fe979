"""The table of backends, and the choice of one for a layer."""

from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

from moeq.errors import MoeqError, look_up
from moeq.runtime.backends.base import Backend
from moeq.runtime.experts import Experts


class BackendRow(NamedTuple):
    """Where a backend is and when to try it. Its module is imported only then, since kernel libraries load slowly."""

    module: str
    requires: str = "torch"
    """The package that the module needs."""
    auto_devices: tuple[str, ...] | None = None
    """The types of device on which `auto` tries it, or None for all."""


BACKENDS = {
    "triton": BackendRow("moeq.runtime.backends.triton.backend", requires="triton", auto_devices=("cuda",)),
    "torch": BackendRow("moeq.runtime.backends.reference"),
}
"""In the order in which `auto` tries them. The last runs everything."""


def get_backend(name: str) -> Backend:
    """The backend of a row of `BACKENDS`."""
    backend: Backend = import_module(BACKENDS[name].module).BACKEND
    return backend


def choose_backend(name: str, stacks: Sequence[Experts]) -> Backend:
    """The backend `name` if it supports all of `stacks`; for `auto`, the first in the table that does."""
    name = look_up("backend", name, {name: name for name in ("auto", *BACKENDS)})
    if name == "auto":
        device = stacks[0].device.type
        candidates = [key for key, row in BACKENDS.items() if row.auto_devices is None or device in row.auto_devices]
        name = next(key for key in candidates if _unsupported_reason(key, stacks) is None)
    elif reason := _unsupported_reason(name, stacks):
        raise MoeqError(f"The {name} backend cannot run this layer: {reason}. Use backend='torch'.")
    return get_backend(name)


def _unsupported_reason(name: str, stacks: Sequence[Experts]) -> str | None:
    if not find_spec(BACKENDS[name].requires):
        return f"{BACKENDS[name].requires} is not installed"
    for experts in stacks:
        supported, reason = get_backend(name).supports(experts)
        if not supported:
            return reason
    return None
