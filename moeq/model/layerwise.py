"""A whole model run one decoder layer at a time, with the routed experts left to the caller.

    model = LayerwiseModel(checkpoint)
    with model.start(windows) as run:
        for step in run:
            step.output = my_experts(step.x, step.ids, step.weights)
        for chunk in run.logits():
            ...

Each batch of windows goes through the model's own forward, which alone knows the family's masks, positions and the
state that its layers share. The forward is paused before each layer and at its experts until all batches are there.
"""

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from moeq.checkpoint.layers import Layer
from moeq.checkpoint.reader import Checkpoint
from moeq.errors import MoeqError, RunError
from moeq.formats.schemes import Scheme
from moeq.formats.tensor import Expert
from moeq.model.coroutine import Coroutine, pause
from moeq.model.experts import PackedExperts, RoutedExperts, RunExperts, packed_experts
from moeq.model.failures import WITHOUT_THE_MODEL, UnsupportedModel, raise_if_out_of_memory, unsupported_on_failure
from moeq.model.faithful import check_experts
from moeq.model.matmul import FastLinear
from moeq.model.skeleton import Skeleton, check_tokens, quiet

__all__ = ["LayerwiseModel", "Logits", "Pass", "RunExperts", "Saved", "Step", "UnsupportedModel"]

BATCH_TOKENS = 2048
MOST_BATCHES = 32
"""Each is a thread."""
LOGIT_TOKENS = 256


@dataclass(frozen=True)
class Saved:
    """A pass at the entrance of decoder layer `depth`: for each batch, what the layer before it returned."""

    depth: int
    outputs: list[Any]


@dataclass
class Step:
    """All the tokens at one layer's routed experts, in the order of `windows.flatten()`."""

    layer: Layer
    x: Tensor
    """[T, H]"""
    ids: Tensor
    """[T, k]; -1 where an expert has no weights."""
    weights: Tensor
    """[T, k]"""
    weight_on_input: bool
    """The weights scale what the experts read, not what they return."""
    saved: Saved
    """Starts another pass at this layer."""
    output: Tensor | None = None
    """[T, H], the weighted sum, for the caller to set. Left unset, the checkpoint's own experts run."""


class Logits(NamedTuple):
    values: Tensor
    """float32 [N, vocabulary]"""
    targets: Tensor
    """[N], the tokens that came next; -100 at the end of a window, which `cross_entropy` ignores."""
    tokens: Tensor
    """[N], places in `windows.flatten()`."""


class _Entering(NamedTuple):
    depth: int


class _Left(NamedTuple):
    output: Any


class _Routed(NamedTuple):
    place: RoutedExperts
    inputs: tuple[Tensor, Tensor, Tensor]


class _Skip(NamedTuple):
    output: Any


class LayerwiseModel:
    """Holds the embeddings and one decoder layer. Several passes may share it, and may take turns."""

    def __init__(
        self, checkpoint: Checkpoint, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32
    ) -> None:
        """Raises `UnsupportedModel` if transformers has no class for the model."""
        self.checkpoint, self.device = checkpoint, torch.device(device)
        self.skeleton = Skeleton(checkpoint, self.device, dtype)
        check_experts(checkpoint)
        self.skeleton.load(None)
        self._held: int | None = None
        self._places = {place.layer.name: place for place in self.skeleton.experts.values()}
        for place in self._places.values():
            place.run = partial(_ask_for_experts, place)
        for depth, layer in enumerate(self.skeleton.layers):
            layer.forward = partial(_ask_to_enter, depth, layer.forward)

    def start(
        self, windows: Tensor, saved: Saved | None = None, until: int | None = None, gradients: bool = False
    ) -> "Pass":
        """A pass over token ids [windows, length], from the start or from a step of a pass over the same windows.

        It stops at the entrance of decoder layer `until`. With `gradients`, autograd follows whatever requires them
        in `saved.outputs` or a `Step.output`, and so keeps each layer that it runs in memory.
        """
        check_tokens(self.checkpoint, self.skeleton.model, windows)
        return Pass(self, windows.to(self.device), saved, until, gradients)

    def experts(
        self,
        layer: Layer,
        weights: Expert[Tensor] | None = None,
        scheme: Scheme | None = None,
        weights_only: bool = False,
    ) -> PackedExperts:
        """FusedMoE on the checkpoint's experts of `layer`, or on other stacked `weights` [E, ...] of `scheme`."""
        on_input = self._places[layer.name].weight_on_input
        return packed_experts(self.checkpoint, layer, on_input, self.device, weights, scheme, weights_only)

    def hold(self, depth: int | None) -> None:
        """Have this decoder layer in memory, and no other."""
        if depth != self._held:
            if self._held is not None:
                self.skeleton.unload(self._held)
                self._held = None
            if depth is not None:
                self.skeleton.load(depth)
            self._held = depth


def _ask_for_experts(place: RoutedExperts, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    return pause(_Routed(place, (x, ids, weights)))


def _ask_to_enter(depth: int, forward: Any, *args: Any, **kwargs: Any) -> Any:
    if skip := pause(_Entering(depth)):
        return skip.output
    output = forward(*args, **kwargs)
    pause(_Left(output))
    return output


class Pass:
    """Iterate over it for a `Step` at each MoE layer, then take `logits`. Use it in a `with` block."""

    def __init__(
        self, model: LayerwiseModel, windows: Tensor, saved: Saved | None, until: int | None, gradients: bool
    ) -> None:
        self.model, self.windows, self.until, self.gradients = model, windows, until, gradients
        size = max(BATCH_TOKENS // windows.shape[1], -(-len(windows) // MOST_BATCHES))
        self._batches = windows.split(size)
        self.saved = saved or Saved(0, [])
        """How far the pass has come."""
        self._steps = self._run()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._steps.close()
        raise_if_out_of_memory(error)

    def __iter__(self) -> Iterator[Step]:
        return self._steps

    def logits(self, chunk_tokens: int = LOGIT_TOKENS) -> Iterator[Logits]:
        """Any layers not yet run use the checkpoint's own experts. Passes over the same windows give like chunks."""
        for _ in self._steps:
            pass
        assert self.until is None
        length = self.windows.shape[1]
        targets = torch.nn.functional.pad(self.windows[:, 1:], (0, 1), value=-100).flatten()
        places = torch.arange(self.windows.numel(), device=self.windows.device).view(-1, length)
        rows = places.split([len(batch) for batch in self._batches])
        for batch, output, tokens in zip(self._batches, self.saved.outputs, rows, strict=True):
            for positions in places[0].split(max(1, chunk_tokens // len(batch))):
                forward = self._forward(batch, positions)
                try:
                    result = self._resume(forward, None)
                    while isinstance(result, _Entering):
                        result = self._resume(forward, _Skip(output))
                finally:
                    forward.close()
                chosen = tokens[:, positions].flatten()
                yield Logits(result.flatten(0, 1).float(), targets[chosen], chosen)

    def _forward(self, batch: Tensor, positions: Tensor) -> Coroutine:
        def logits() -> Tensor:
            with torch.set_grad_enabled(self.gradients), FastLinear():
                return self.model.skeleton.model(input_ids=batch, use_cache=False, logits_to_keep=positions).logits

        return Coroutine(logits)

    def _resume(self, forward: Coroutine, reply: Any) -> Any:
        with quiet(), unsupported_on_failure(self.model.checkpoint, "run", RunError):
            return forward.resume(reply)

    def _run(self) -> Generator[Step, None, None]:
        forwards = [self._forward(batch, batch.new_zeros(1)) for batch in self._batches]
        nothing = [None] * len(forwards)

        def resume_all(replies: Any) -> list[Any]:
            return [self._resume(forward, reply) for forward, reply in zip(forwards, replies, strict=True)]

        try:
            requests, depth = resume_all(nothing), -1
            while isinstance(requests[0], _Entering) and requests[0].depth != self.until:
                if requests[0].depth <= depth:
                    raise self._runs_twice(requests[0].depth)
                depth = requests[0].depth
                if depth < self.saved.depth:
                    requests = resume_all(map(_Skip, self.saved.outputs))
                    continue
                self.model.hold(depth)
                requests = resume_all(nothing)
                if isinstance(requests[0], _Routed):
                    step = self._step(requests)
                    yield step
                    outputs = self._output(step).split([batch.numel() for batch in self._batches])
                    self.model.hold(depth)  # another pass may have had its turn
                    requests = resume_all(outputs)
                    del step, outputs
                if not isinstance(requests[0], _Left):
                    raise self._runs_twice(depth)
                self.saved = Saved(depth + 1, [request.output for request in requests])
                requests = resume_all(nothing)
        finally:
            for forward in forwards:
                forward.close()

    def _runs_twice(self, depth: int) -> MoeqError:
        return MoeqError(
            f"{self.model.checkpoint.location.model} runs layer {depth} more than once, and moeq takes a model through "
            f"each layer once. {WITHOUT_THE_MODEL}"
        )

    def _step(self, requests: list[_Routed]) -> Step:
        place = requests[0].place
        x, ids, weights = map(torch.cat, zip(*(request.inputs for request in requests), strict=True))
        return Step(place.layer, x, ids, weights, place.weight_on_input, self.saved)

    def _output(self, step: Step) -> Tensor:
        if step.output is not None:
            return step.output.to(step.x.dtype)
        with torch.set_grad_enabled(self.gradients):
            return run_in_pieces(self.model.experts(step.layer), step.x, step.ids, step.weights)


def run_in_pieces(experts: RunExperts, x: Tensor, ids: Tensor, weights: Tensor, values: int = 1 << 26) -> Tensor:
    """A backend holds [tokens x k, H] several times over, so it gets only as many tokens as make that many `values`."""
    pieces = -(-ids.numel() * x.shape[1] // values)
    cut = zip(*(tensor.chunk(pieces) for tensor in (x, ids, weights)), strict=True)
    with FastLinear():
        return torch.cat([experts(*piece) for piece in cut])
