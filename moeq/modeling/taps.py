"""Taps on a transformers model: functions that see, and may replace, what goes into a KV cache or a linear module."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import DynamicCache

from moeq.checkpoint.attention import Attention
from moeq.errors import MoeqError
from moeq.modeling.meta_model import MetaModel

CacheTap = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""A function from the keys and values that attention stores to those that it reads back.

For MLA the two are the latent vector and the key's rotary part.
"""
CACHE_ARGUMENTS = ("cache", "past_key_values")
"""The names under which an attention module takes its cache, in newer releases of transformers and in older ones."""


class _TappedCache(DynamicCache):
    """A cache for one call of one attention module, which passes keys and values through a tap and keeps none."""

    tap: CacheTap

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return self.tap(key_states, value_states)


def tap_cache(model: MetaModel, attention: Attention, tap: CacheTap) -> RemovableHandle:
    """Pass what an attention module would cache through `tap`, in a model that runs without a cache."""
    name = model.module_name(attention.projection).rpartition(".")[0]
    module = model.model.get_submodule(name)
    signature = inspect.signature(module.forward)
    argument = next((argument for argument in CACHE_ARGUMENTS if argument in signature.parameters), None)
    if argument is None:
        raise no_cache(attention)

    def give_cache(_: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        cache = _TappedCache(config=model.model.config)
        cache.tap = tap
        call = signature.bind(*args, **kwargs)
        call.arguments[argument] = cache
        return call.args, call.kwargs

    return module.register_forward_pre_hook(give_cache, with_kwargs=True)


def no_cache(attention: Attention) -> MoeqError:
    """Return the error for a module that looks like attention, and stores no keys and values."""
    return MoeqError(
        f"transformers keeps no KV cache for {attention.name}, so moeq cannot measure one. Leave out --kv-cache."
    )
