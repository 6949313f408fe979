"""The check of the static scales outside the routed experts, by what rounding under them does to real activations."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from moeq.formats.schemes import QuantSpec
from moeq.verification.bounds import activation_bound, nan_as_inf, real_text_bound, relative_error


class StaticScaleCheck:
    """The errors of all rounding under a linear's input scale or a KV cache's scale, gathered during a forward pass."""

    def __init__(self) -> None:
        self._energies: dict[str, list[Tensor]] = defaultdict(list)
        """The energy of the error and that of the signal [2, T], for each token of each batch."""
        self._bounds: dict[str, float] = {}

    def watch(self, holder: str, spec: QuantSpec, x: Tensor, rounded: Tensor) -> None:
        """Note one rounding, of a linear's input [T, K] or of keys or values [batch, heads, T, D]."""
        energies = torch.stack([(rounded - x).square().sum(-1), x.square().sum(-1)])
        if x.dim() == 4:
            energies = energies.sum(2).flatten(1)
        self._energies[holder].append(energies.cpu())
        self._bounds[holder] = real_text_bound(activation_bound(spec, x.shape[-1], x.dtype), static_scales=True)

    def problems(self) -> Iterator[str]:
        """Yield a message for each scale under which both the whole text and its median token are past the bound.

        A right scale can fail either alone: an attention sink may be clipped, or may leave the others few codes.
        """
        for holder, batches in self._energies.items():
            errors, signals = torch.cat(batches, dim=1).double()
            whole = relative_error(float(errors.sum()), float(signals.sum()))
            median = nan_as_inf((errors / signals).where(errors != 0, 0).sqrt().median())
            if min(whole, median) > self._bounds[holder]:
                yield (
                    f"{holder} has a static scale that does not fit its activations. On the text they are off by "
                    f"{whole:.3g} of their size once rounded, where the scheme allows {self._bounds[holder]:.3g}."
                )
