"""What an engine does with a checkpoint's quantized KV cache, and the option that makes it use one."""

from dataclasses import dataclass

from moeq.formats.checkpoints.kv_cache import LATENT, PER_HEAD, KVCache


@dataclass(frozen=True)
class CacheSupport:
    """An engine's handling of quantized KV caches. By default it is not known to use any."""

    automatic_in: tuple[str, ...] = ()
    """The formats whose declaration turns the quantized cache on, unless it is MLA's latent cache."""
    flag: str = ""
    """The option that turns an FP8 cache on in any other format."""
    scales_in: tuple[str, ...] = ()
    """The formats from which the engine loads the scales."""
    per_head_in: tuple[str, ...] = ()
    """Those of `scales_in` in which it takes a scale for each head."""
    latent_in: tuple[str, ...] = ()
    """Those of `scales_in` in which it finds the scales of MLA's latent cache."""
    discards_scales: bool = False
    """Whether the engine is known to load no scales, in any format."""
    frees_windows: bool = False
    """Whether the engine is known to keep no more than its window for a sliding-window layer."""

    def quantizes(self, cache: KVCache | None) -> bool:
        """Return whether the engine keeps a checkpoint's cache in 8 bits, given the option of `flag_for`."""
        return cache is not None and (self._is_automatic(cache) or bool(self.flag_for(cache)))

    def flag_for(self, cache: KVCache | None) -> str:
        """Return the option without which the engine would keep a 16-bit cache, or "" if it needs or has none."""
        if cache is None or cache.spec.element != "fp8":
            return ""
        if self._is_automatic(cache):
            return ""
        if self.note(cache) and not self.discards_scales:
            return ""  # it would round keys and values with scales of 1, which the checkpoint did not ask for
        return self.flag

    def note(self, cache: KVCache | None) -> str:
        """Return a phrase that says that the engine does without a cache's scales, or "" if it uses them."""
        if cache is None or not cache.tensors:
            return ""
        if self.discards_scales:
            return "discards the KV cache's scales"
        formats = self.scales_in
        if PER_HEAD in cache.needs():
            formats = self.per_head_in
        if LATENT in cache.needs():
            formats = self.latent_in
        return "" if cache.format in formats else "is not known to load the KV cache's scales"

    def _is_automatic(self, cache: KVCache) -> bool:
        return cache.format in self.automatic_in and LATENT not in cache.needs() and cache.fully_declared
