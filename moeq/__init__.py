"""Quantize the experts of a mixture-of-experts checkpoint, for any vendor, and prove the result.

The names below and `moeq.hf` are the whole public interface. Every other module is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from moeq.api import compare, convert, inspect, plan, quantize, selftest, tune, upload, verify
from moeq.errors import MoeqError
from moeq.version import __version__ as __version__

if TYPE_CHECKING:
    from moeq.loading.fused_moe import FusedMoE
    from moeq.runtime.balance import balance

__all__ = [
    "FusedMoE",
    "MoeqError",
    "balance",
    "compare",
    "convert",
    "inspect",
    "plan",
    "quantize",
    "selftest",
    "tune",
    "upload",
    "verify",
]

_NEED_TORCH = {"FusedMoE": "moeq.loading.fused_moe", "balance": "moeq.runtime.balance"}
"""The module of each public name that is imported only when it is used, since torch takes seconds to load."""


def __getattr__(name: str) -> Any:
    if name not in _NEED_TORCH:
        raise AttributeError(f"module 'moeq' has no attribute {name!r}")
    return getattr(import_module(_NEED_TORCH[name]), name)
