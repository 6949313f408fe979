"""Taps on a transformers model: functions that see, and may replace, what goes into a KV cache or a linear module."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from transformers import DynamicCache

from moeq.checkpoint.attention import Attention
from moeq.modeling.adapter import WeightLoader

CacheTap = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""A function from the keys and values that attention would store to those that it stores.

For MLA the two are the latent vector and the key's rotary part.
"""
InputTap = Callable[[Tensor], Tensor]
"""A function from the rows [T, K] that a linear module is given to those that it reads."""
CACHE_ARGUMENTS = ("cache", "past_key_values")
"""The names under which an attention module takes its cache, in newer releases of transformers and in older ones."""


class Taps:
    """The means to tap a model's modules by the names that its files give them. A tap lasts as long as the model.

    The tap of a module that the model lacks, or never calls, is never called.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._loader = WeightLoader(model, model.dtype)
        self._state = model.state_dict(keep_vars=True)
        self._tapped: set[str] = set()
        self._is_on = True

    def module(self, module: str) -> nn.Module | None:
        """Return the model's module that holds the weight of a module of the files, if it has one."""
        name = self._model_name(module)
        return None if name is None else self._model.get_submodule(name)

    @contextmanager
    def off(self) -> Iterator[None]:
        """Let the model run without the taps inside a `with` block."""
        self._is_on = False
        try:
            yield
        finally:
            self._is_on = True

    def on_input(self, module: str, tap: InputTap) -> None:
        """Pass a linear module's input through `tap`. Modules that the model joins into one keep their first tap."""
        name = self._model_name(module)
        if name is None or name in self._tapped:
            return
        self._tapped.add(name)

        def replace_input(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
            if not self._is_on:
                return args
            x, *others = args
            return tap(x.flatten(0, -2)).to(x.dtype).reshape(x.shape), *others

        self._model.get_submodule(name).register_forward_pre_hook(replace_input)

    def on_cache(self, attention: Attention, tap: CacheTap) -> None:
        """Pass what an attention module caches through `tap`, also in a forward pass that keeps no cache."""
        name = self._model_name(attention.projection)
        if name is None:
            return
        module, config = self._model.get_submodule(name.rpartition(".")[0]), self._model.config
        signature = inspect.signature(module.forward)

        def replace_cache(_: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
            if not self._is_on:
                return args, kwargs
            call = signature.bind(*args, **kwargs)
            for argument in signature.parameters.keys() & CACHE_ARGUMENTS:
                cache = call.arguments.get(argument)
                call.arguments[argument] = _TappedCache(DynamicCache(config=config) if cache is None else cache, tap)
            return call.args, call.kwargs

        module.register_forward_pre_hook(replace_cache, with_kwargs=True)

    def _model_name(self, module: str) -> str | None:
        weight = self._loader.target(f"{module}.weight", self._state)
        return weight.rpartition(".")[0] if weight else None


class _TappedCache:
    """A transformers cache, with a tap before it."""

    def __init__(self, cache: Any, tap: CacheTap) -> None:
        self._cache, self._tap = cache, tap

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self._cache.update(*self._tap(key_states, value_states), *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)
