"""The observer of what lies outside the routed experts: it keeps the range of each KV cache."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor

from moeq.checkpoint.attention import Attention
from moeq.errors import MoeqError
from moeq.formats.schemes import FP8_PER_TENSOR
from moeq.modeling.meta_model import MetaModel
from moeq.modeling.taps import no_cache, tap_cache
from moeq.quantizers.rtn import input_scale_for


class DenseObserver:
    """What the attention modules of one decoder layer cache on the calibration text."""

    def __init__(self, part: int, attentions: Sequence[Attention]) -> None:
        self.part = part
        """The index of the decoder layer."""
        self._attentions = attentions
        self._cache_absmaxes: dict[Attention, list[Tensor]] = {attention: [] for attention in attentions}
        """The absmax [2] of the keys and of the values, for each batch."""

    @contextmanager
    def attached(self, model: MetaModel) -> Iterator[None]:
        """Watch `model` for as long as the context lasts."""
        with ExitStack() as taps:
            for attention in self._attentions:
                taps.enter_context(tap_cache(model, attention, partial(self._record_cache, attention)))
            yield

    def cache_scale(self, attention: Attention, operand: str) -> float:
        """Return the FP8 scale of an attention module's "k" or "v". A latent cache is one vector, with one scale."""
        if not self._cache_absmaxes[attention]:
            raise no_cache(attention)
        absmaxes = torch.stack(self._cache_absmaxes[attention])
        absmax = (absmaxes if attention.is_latent else absmaxes[:, "kv".index(operand)]).max()
        if not absmax.isfinite():
            raise MoeqError(
                f"The source's own activations at {attention.name} are NaN or infinite. A weight there or before it "
                "is damaged: fetch or export the model again."
            )
        return float(input_scale_for(absmax, FP8_PER_TENSOR))

    def _record_cache(self, attention: Attention, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        self._cache_absmaxes[attention].append(torch.stack([_absmax(keys), _absmax(values)]))
        return keys, values


def _absmax(x: Tensor) -> Tensor:
    """Return the largest magnitude as float32. It is 0 for an empty tensor, such as MLA's rotary part may be."""
    return (x.abs().max() if x.numel() else x.new_zeros(())).float()
