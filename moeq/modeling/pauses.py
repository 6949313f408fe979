"""Hooks that pause a transformers forward before each layer and at its experts, and the means to resume it.

The forward is not ours to make into a generator, so it runs as a greenlet, which can pause from deep inside.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor

from moeq.modeling.meta_model import MetaModel
from moeq.modeling.onednn import OneDnnLinear
from moeq.modeling.replace_experts import RoutedExperts


class BeforeDecoder(NamedTuple):
    """The pause before the decoder. A reply stands for the decoder's output, and None lets the decoder run."""


class BeforeLayer(NamedTuple):
    """The pause before a decoder layer. A reply stands for the layer's output, and None lets the layer run."""

    layer_index: int
    inputs: Any


class AtExperts(NamedTuple):
    """The pause at a layer's routed experts. The reply is their output."""

    experts: RoutedExperts
    x: Tensor
    topk_ids: Tensor
    topk_weights: Tensor


class AfterModule(NamedTuple):
    """The pause after a decoder layer, or the decoder, has run."""

    output: Any


def add_pauses(model: MetaModel) -> None:
    """Make the model's forward pause around its decoder and each decoder layer, and at each layer's routed experts."""
    model.decoder.forward = partial(_paused_decoder, model.decoder.forward)
    for layer_index, layer in enumerate(model.layers):
        layer.forward = partial(_paused_layer, layer_index, layer.forward)
    for experts in model.experts.values():
        experts.run = partial(_paused_experts, experts)


class PausedForwards:
    """Several calls of a model that has pauses, one for each batch, which advance together.

    They share a thread of their own, since a greenlet must stay on one thread and the caller need not.
    """

    def __init__(self, forwards: Sequence[Callable[[], Any]], gradients: bool) -> None:
        self.gradients = gradients
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="moeq-forward")
        self._greenlets = self._thread.submit(_as_greenlets, forwards).result()

    def resume(self, replies: Sequence[Any] | None = None) -> list[Any]:
        """Run each forward on with its reply, and return the pause that each reaches, or at the end its result."""
        if replies is None:
            replies = [None] * len(self._greenlets)
        return [
            self._thread.submit(self._switch_to, forward, reply).result()
            for forward, reply in zip(self._greenlets, replies, strict=True)
        ]

    def close(self) -> None:
        """Unwind the forwards that are still paused, and end their thread."""
        for forward in self._greenlets:
            self._thread.submit(forward.throw)
        self._thread.shutdown()

    def _switch_to(self, forward: greenlet, reply: Any) -> Any:
        # torch keeps both modes for a thread, so entered inside the greenlets, they would be left out of order.
        with torch.set_grad_enabled(self.gradients), OneDnnLinear():
            return forward.switch(reply) if forward else forward.switch()  # one that has not started takes no reply


def _as_greenlets(forwards: Sequence[Callable[[], Any]]) -> list[greenlet]:
    return [greenlet(forward) for forward in forwards]


def _pause(pause: BeforeDecoder | BeforeLayer | AtExperts | AfterModule) -> Any:
    """Hand `pause` to the caller of `PausedForwards.resume`, and return the reply to it."""
    resumer = getcurrent().parent
    assert resumer is not None
    return resumer.switch(pause)


def _paused_decoder(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return _run_unless_answered(BeforeDecoder(), partial(forward, *args, **kwargs))


def _paused_layer(layer_index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return _run_unless_answered(BeforeLayer(layer_index, (args, kwargs)), partial(forward, *args, **kwargs))


def _paused_experts(experts: RoutedExperts, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
    return _pause(AtExperts(experts, x, topk_ids, topk_weights))


def _run_unless_answered(pause: BeforeDecoder | BeforeLayer, forward: Callable[[], Any]) -> Any:
    output = _pause(pause)
    if output is None:
        output = forward()
        _pause(AfterModule(output))
    return output
