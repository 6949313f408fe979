"""The check of the static scales outside the routed experts, by what rounding under them does to real activations."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from moeq.formats.elements import E4M3
from moeq.formats.schemes import FP8_PER_TENSOR, QuantSpec
from moeq.verification.bounds import activation_bound, median_token_error, real_text_bound, relative_error

UNUSED_RANGE = 8
"""The factor by which a KV cache's range may exceed the text's peak before its scale draws a warning."""


class StaticScaleCheck:
    """The errors of all rounding under a linear's input scale or a KV cache's scale, gathered during a forward pass."""

    def __init__(self) -> None:
        self._energies: dict[str, list[Tensor]] = defaultdict(list)
        """The energy of the error and that of the signal [2, T], for each token of each batch."""
        self._bounds: dict[str, float] = {}
        self._largest_codes: dict[str, float] = defaultdict(float)
        """The largest magnitude that each scale of the cache was asked to encode, in units of that scale."""
        self._is_watching = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Note the roundings in a `with` block. Those outside it, such as of first tokens alone, are not like text."""
        self._is_watching = True
        try:
            yield
        finally:
            self._is_watching = False

    def watch_input(self, module: str, spec: QuantSpec, x: Tensor, rounded: Tensor) -> None:
        """Note one rounding of a linear's input [T, K]."""
        if self._is_watching:
            self._note(f"Module {module}", spec, x, rounded)

    def watch_cache(self, tensor: str, scales: Tensor, states: Tensor, rounded: Tensor) -> None:
        """Note one rounding of keys or values [batch, heads, T, D] under the `scales` that `tensor` holds."""
        if not self._is_watching:
            return
        by_token = (one.transpose(1, 2).flatten(2).flatten(0, 1) for one in (states, rounded))
        self._note(f"Tensor {tensor}", FP8_PER_TENSOR, *by_token)
        self._largest_codes[tensor] = max(self._largest_codes[tensor], float((states / scales).abs().max()))

    def loose_cache_scales(self) -> Iterator[str]:
        """Yield a message for each scale of the cache that is far above the text's peak, which FP8 long forgives."""
        for tensor, largest in self._largest_codes.items():
            if 0 < largest * UNUSED_RANGE < E4M3.max:
                yield (
                    f"Tensor {tensor}, a scale of the KV cache, covers {E4M3.max / largest:.3g} times the largest "
                    "value on the text. Calibration seldom gives that, so the scale may be wrong."
                )

    def problems(self) -> Iterator[str]:
        """Yield a message for each scale under which both the whole text and its median token are past the bound.

        A right scale can fail either alone: an attention sink may be clipped, or may leave the others few codes.
        """
        for holder, batches in self._energies.items():
            errors, signals = torch.cat(batches, dim=1).double()
            whole = relative_error(float(errors.sum()), float(signals.sum()))
            median = median_token_error(errors, signals)
            if min(whole, median) > self._bounds[holder]:
                yield (
                    f"{holder} has a static scale that does not fit its activations. On the text they are off by "
                    f"{whole:.3g} of their size once rounded, where the scheme allows {self._bounds[holder]:.3g}."
                )

    def _note(self, holder: str, spec: QuantSpec, x: Tensor, rounded: Tensor) -> None:
        self._energies[holder].append(torch.stack([(rounded - x).square().sum(1), x.square().sum(1)]).cpu())
        self._bounds[holder] = real_text_bound(activation_bound(spec, x.shape[1], x.dtype), static_scales=True)
