"""The arithmetic that a verify measures outside the routed experts: that of quantized linears, and of the KV cache."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Self

from moeq.engines import ENGINES, CheckpointTraits, Served
from moeq.formats.checkpoints.registry import READ_FORMATS
from moeq.formats.elements import E4M3
from moeq.formats.schemes import Scheme


class CacheUse(StrEnum):
    """What is done with a checkpoint's quantized KV cache, in the words of a verify's result."""

    ROUNDED = "an FP8 KV cache"
    UNSCALED = "an FP8 KV cache that goes without the stored scales"
    UNROUNDED = "the KV cache left unrounded"


@dataclass(frozen=True)
class DenseArithmetic:
    """What a verify computes the modules outside the routed experts with."""

    schemes: Mapping[Scheme, Scheme] = field(default_factory=dict)
    """The scheme that is computed, for each one that a linear module is stored in."""
    cache: CacheUse | None = None
    """What is done with the KV cache, or None if the checkpoint does not quantize it."""

    @classmethod
    def of(cls, traits: CheckpointTraits, served: Served | None = None) -> Self:
        """Return the arithmetic of the engine and chip of `served`, or without them that of the checkpoint itself."""
        schemes = {scheme: _served_scheme(traits, served, scheme) for scheme, _ in traits.linears}
        return cls(schemes, _cache_use(traits, served))

    def weights_only(self) -> "DenseArithmetic":
        """Return the arithmetic of the stored weights, with no activation, key or value rounded."""
        schemes = {stored: replace(stored, activations=None) for stored in self.schemes}
        return DenseArithmetic(schemes, CacheUse.UNROUNDED if self.cache else None)


def _served_scheme(traits: CheckpointTraits, served: Served | None, stored: Scheme) -> Scheme:
    """Return what a linear module is computed with.

    That is what its row of the support table says, with two exceptions: only kernels for experts round activations
    that a scheme leaves alone, and the plug-in widens all but FP8.
    """
    if served is None or stored.activations is None:
        return stored
    if READ_FORMATS[traits.format].kernel_ready:
        is_fp8 = stored.weights.element == E4M3 and stored.weights.granularity != "group"
        return stored if is_fp8 else replace(stored, activations=None)
    row = ENGINES[served.engine].linear_row_for(traits, served.chip, stored)
    arithmetic = row.arithmetic_for(stored, traits.base_type, served.chip) if row else None
    return arithmetic.apply(stored) if arithmetic else stored


def _cache_use(traits: CheckpointTraits, served: Served | None) -> CacheUse | None:
    """Return what is done with the KV cache, by an engine that is started with the command that moeq prints."""
    cache = traits.kv_cache
    if cache is None:
        return None
    if not cache.spec.is_static_fp8:
        return CacheUse.UNROUNDED
    if served is None:
        return CacheUse.ROUNDED
    support = ENGINES[served.engine].kv_cache
    if not support.flag_for(cache) and not (cache.format in support.automatic_in and cache.fully_declared):
        return CacheUse.UNROUNDED
    return CacheUse.UNSCALED if support.note(cache) else CacheUse.ROUNDED
