"""Quantize the experts of a mixture-of-experts checkpoint, for any vendor, and prove the result.

The names below and `moeq.hf` are the whole public interface. Every other module is internal.
"""

from typing import TYPE_CHECKING, Any

from moeq.api import convert, inspect, quantize, selftest, tune, upload, verify
from moeq.errors import MoeqError
from moeq.version import __version__ as __version__

if TYPE_CHECKING:
    from moeq.loading.fused_moe import FusedMoE

__all__ = ["FusedMoE", "MoeqError", "convert", "inspect", "quantize", "selftest", "tune", "upload", "verify"]


def __getattr__(name: str) -> Any:
    if name != "FusedMoE":
        raise AttributeError(f"module 'moeq' has no attribute {name!r}")
    from moeq.loading.fused_moe import FusedMoE  # it needs torch, which takes seconds to load

    return FusedMoE
