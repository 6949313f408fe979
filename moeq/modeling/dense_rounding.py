"""The rounding that a transformers model is given outside its routed experts: of linears' inputs, and of the cache."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from moeq.checkpoint.attention import cached_attentions
from moeq.checkpoint.module_groups import module_groups
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.to_torch import as_tensor
from moeq.formats.casts import round_to
from moeq.formats.checkpoints.kv_cache import Scale
from moeq.formats.elements import E4M3
from moeq.formats.schemes import QuantSpec, Scheme
from moeq.modeling.taps import Taps
from moeq.quantizers.rtn import round_activations


class Watcher(Protocol):
    """An object that is told of each rounding under a stored scale."""

    def watch_input(self, module: str, spec: QuantSpec, x: Tensor, rounded: Tensor) -> None: ...

    def watch_cache(self, tensor: str, scales: Tensor, states: Tensor, rounded: Tensor) -> None: ...


class DenseRounding:
    """The rounding of what one checkpoint's quantized linears read, and of what its attention caches."""

    def __init__(self, checkpoint: Checkpoint, model: Any, watcher: Watcher | None = None) -> None:
        self._checkpoint, self._taps, self._watcher = checkpoint, Taps(model), watcher

    def round_inputs(self, served: Mapping[Scheme, Scheme]) -> None:
        """Round each quantized linear's input to the activations that `served` has for its stored scheme."""
        linears = self._checkpoint.linears
        for group in module_groups(self._checkpoint):
            modules = [module for module in group.modules if module in linears]
            scales = [self._input_scale(module) for module in modules if linears[module].scheme.static]
            scale = torch.stack(scales).max() if scales else None  # engines keep a group's largest
            for module in modules:
                if spec := served[linears[module].scheme].activations:
                    self._taps.on_input(module, partial(self._round_input, module, spec, scale))

    def round_cache(self, stored_scales: bool = True) -> None:
        """Round keys and values to FP8, under the stored scales or else under scales of 1."""
        cache = self._checkpoint.kv_cache
        names = cache.scales if cache and stored_scales else {}
        for attention in cached_attentions(self._checkpoint):
            operands = "kk" if attention.is_latent else "kv"
            keys, values = (self._cache_rounding(names.get(Scale(attention.name, one))) for one in operands)
            self._taps.on_cache(attention, partial(_round_both, keys, values))

    def _input_scale(self, module: str) -> Tensor:
        codec = self._checkpoint.linears[module].codec
        field = next(field for field in codec.fields if field.part == "input_scale")
        return as_tensor(codec.decode_field(field, lambda suffix: self._checkpoint.read(module + suffix)))

    def _round_input(self, module: str, spec: QuantSpec, scale: Tensor | None, x: Tensor) -> Tensor:
        if scale is None or not spec.static:
            return round_activations(x, spec)
        rounded = round_activations(x, spec, scale.to(x.device))
        if self._watcher:
            self._watcher.watch_input(module, spec, x, rounded)
        return rounded

    def _cache_rounding(self, name: str | None) -> Callable[[Tensor], Tensor]:
        """Return the function that rounds states [batch, heads, T, D] under the scale in tensor `name`, or under 1."""
        scales = as_tensor(self._checkpoint.read_floats(name)).reshape(-1, 1, 1) if name else torch.ones(())

        def rounding(states: Tensor) -> Tensor:
            steps = scales.to(states.device)
            rounded = round_to(states.float() / steps, E4M3) * steps
            if self._watcher and name and states.numel():
                self._watcher.watch_cache(name, steps, states, rounded)
            return rounded.to(states.dtype)

        return rounding


def _round_both(
    round_keys: Callable[[Tensor], Tensor], round_values: Callable[[Tensor], Tensor], keys: Tensor, values: Tensor
) -> tuple[Tensor, Tensor]:
    return round_keys(keys), round_values(values)
