"""A whole model run one decoder layer at a time, with the routed experts left to the caller.

    model = LayerwiseModel(checkpoint)
    with model.start(windows) as run:
        for step in run:
            step.output = my_experts(step.x, step.topk_ids, step.topk_weights)
        for chunk in run.logits():
            ...

Each batch of windows goes through the model's own forward, which alone knows the family's masks, positions and the
state that its layers share. The forward is paused before each layer and at its experts until all batches are there.
"""

from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_any_only, tree_map_only

from moeq.checkpoint.layers import Layer
from moeq.checkpoint.reader import Checkpoint
from moeq.errors import MoeqError, RunError
from moeq.formats.schemes import Scheme
from moeq.formats.tensor import Expert
from moeq.modeling.adapter import quiet
from moeq.modeling.coroutine import Coroutine, pause
from moeq.modeling.experts_check import check_experts
from moeq.modeling.failures import WITHOUT_THE_MODEL, UnsupportedModel, raise_if_out_of_memory, unsupported_on_failure
from moeq.modeling.matmul import FastLinear
from moeq.modeling.meta_model import MetaModel, check_tokens
from moeq.modeling.replace_experts import PackedExperts, RoutedExperts, RunExperts, packed_experts

__all__ = [
    "ForwardPass",
    "HiddenStates",
    "LayerActivations",
    "LayerwiseModel",
    "Logits",
    "RunExperts",
    "UnsupportedModel",
]

BATCH_TOKENS = 2048
MAX_BATCHES = 32
"""The most batches in a pass. Each takes a thread."""
LOGIT_TOKENS = 256
"""The tokens in a chunk of logits."""


@dataclass(frozen=True)
class HiddenStates:
    """The hidden states at the entrance of decoder layer `depth`: for each batch, what the layer before returned."""

    layer_index: int
    outputs: list[Any]


@dataclass
class LayerActivations:
    """One MoE layer's activations: all the tokens at its routed experts, in the order of `windows.flatten()`."""

    layer: Layer
    x: Tensor
    """The experts' input [T, H]."""
    topk_ids: Tensor
    """The top-k ids [T, k], with -1 for an expert that has no weights."""
    topk_weights: Tensor
    """The top-k weights [T, k]."""
    weight_on_input: bool
    """Whether the top-k weights scale what the experts read, and not what they return."""
    hidden_states: HiddenStates
    """The hidden states from which another pass can start at this layer."""
    output: Tensor | None = None
    """The experts' weighted sum [T, H], for the caller to set. Left unset, the checkpoint's own experts run."""


class Logits(NamedTuple):
    """The logits of N of a pass's tokens."""

    values: Tensor
    """The logits, float32 [N, vocabulary]."""
    targets: Tensor
    """The tokens that came next [N], with -100 at the end of a window, which `cross_entropy` ignores."""
    tokens: Tensor
    """The tokens' positions in `windows.flatten()` [N]."""


class _BeforeDecoder(NamedTuple):
    """A forward is paused before the decoder. A reply stands for the decoder's output, and None lets it run."""


class _BeforeLayer(NamedTuple):
    """A forward is paused before a decoder layer. A reply stands for the layer's output, and None lets it run."""

    depth: int
    inputs: Any


class _AtExperts(NamedTuple):
    """A forward is paused at a layer's routed experts. The reply is their output."""

    experts: RoutedExperts
    inputs: tuple[Tensor, Tensor, Tensor]


class _After(NamedTuple):
    """A forward is paused after a layer, or after the decoder."""

    output: Any


def _paused_decoder(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return _run_unless_answered(_BeforeDecoder(), partial(forward, *args, **kwargs))


def _paused_layer(depth: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return _run_unless_answered(_BeforeLayer(depth, (args, kwargs)), partial(forward, *args, **kwargs))


def _paused_experts(experts: RoutedExperts, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    return pause(_AtExperts(experts, (x, ids, weights)))


def _run_unless_answered(request: _BeforeDecoder | _BeforeLayer, forward: Callable[[], Any]) -> Any:
    output = pause(request)
    if output is None:
        output = forward()
        pause(_After(output))
    return output


class LayerwiseModel:
    """A model that holds its embeddings, its head and one decoder layer. Several passes may take turns on it."""

    def __init__(
        self, checkpoint: Checkpoint, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32
    ) -> None:
        """Raises `UnsupportedModel` if transformers has no class for the model."""
        self.checkpoint, self.device = checkpoint, torch.device(device)
        self.meta_model = MetaModel(checkpoint, self.device, dtype)
        check_experts(checkpoint)
        self.meta_model.load(None)
        self._held: int | None = None
        self._experts = {experts.layer.name: experts for experts in self.meta_model.experts.values()}
        for experts in self._experts.values():
            experts.run = partial(_paused_experts, experts)
        for depth, layer in enumerate(self.meta_model.layers):
            layer.forward = partial(_paused_layer, depth, layer.forward)
        self.meta_model.decoder.forward = partial(_paused_decoder, self.meta_model.decoder.forward)

    def start(
        self, windows: Tensor, saved: HiddenStates | None = None, until: int | None = None, gradients: bool = False
    ) -> "ForwardPass":
        """A pass over token ids [windows, length], from the start or from a step of a pass over the same windows.

        It stops at the entrance of decoder layer `until`. With `gradients`, autograd follows whatever requires them
        in `saved.outputs` or a step's `output`, and so keeps each layer that it runs in memory.
        """
        check_tokens(self.checkpoint, self.meta_model.model, windows)
        return ForwardPass(self, windows.to(self.device), saved, until, gradients)

    def packed_experts(
        self,
        layer: Layer,
        weights: Expert[Tensor] | None = None,
        scheme: Scheme | None = None,
        weights_only: bool = False,
    ) -> PackedExperts:
        """FusedMoE on the checkpoint's experts of `layer`, or on other stacked `weights` [E, ...] of `scheme`."""
        on_input = self._experts[layer.name].weight_on_input
        return packed_experts(self.checkpoint, layer, on_input, self.device, weights, scheme, weights_only)

    def hold(self, depth: int) -> None:
        """Have this decoder layer in memory, and no other."""
        if depth == self._held:
            return
        if self._held is not None:
            self.meta_model.unload(self._held)
            self._held = None
        self.meta_model.load(depth)
        self._held = depth


class ForwardPass:
    """One run of a model over some windows of tokens.

    Use it in a `with` block, inside which running out of memory raises MemoryError. Iterate over it for the
    `LayerActivations` of each MoE layer, then take `logits`.
    """

    def __init__(
        self, model: LayerwiseModel, windows: Tensor, saved: HiddenStates | None, until: int | None, gradients: bool
    ) -> None:
        self.model, self.windows, self.until, self.gradients = model, windows, until, gradients
        size = max(BATCH_TOKENS // windows.shape[1], -(-len(windows) // MAX_BATCHES))
        self._batches = windows.split(size)
        self.hidden_states = saved or HiddenStates(0, [])
        """The hidden states after the last layer that has run."""
        self._decoder_outputs: list[Any] = []
        self._steps = self._run()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._steps.close()
        raise_if_out_of_memory(error)

    def __iter__(self) -> Iterator[LayerActivations]:
        return self._steps

    def logits(self, chunk_tokens: int = LOGIT_TOKENS) -> Iterator[Logits]:
        """The logits of all tokens, in chunks that are alike for all passes over the same windows.

        Layers that have not yet run use the checkpoint's own experts. With `gradients`, the chunks share the graph up
        to the head, so a backward from one must retain it.
        """
        for _ in self._steps:
            pass
        assert self.until is None
        length = self.windows.shape[1]
        targets = torch.nn.functional.pad(self.windows[:, 1:], (0, 1), value=-100).flatten()
        places = torch.arange(self.windows.numel(), device=self.windows.device).view(-1, length)
        rows = places.split([len(batch) for batch in self._batches])
        for batch, hidden, tokens in zip(self._batches, self._decoder_outputs, rows, strict=True):
            for positions in places[0].split(max(1, chunk_tokens // len(batch))):
                forward = self._forward(batch, positions)
                try:
                    self._resume([forward])
                    (values,) = self._resume([forward], [hidden])
                finally:
                    forward.close()
                chosen = tokens[:, positions].flatten()
                yield Logits(values.flatten(0, 1).float(), targets[chosen], chosen)

    def _forward(self, batch: Tensor, positions: Tensor) -> Coroutine:
        """The model's forward on `batch`, not yet started, which ends with the logits at `positions`."""

        def logits() -> Tensor:
            with torch.set_grad_enabled(self.gradients), FastLinear():
                return self.model.meta_model.model(input_ids=batch, use_cache=False, logits_to_keep=positions).logits

        return Coroutine(logits)

    def _resume(self, forwards: list[Coroutine], replies: Iterable[Any] | None = None) -> list[Any]:
        """Run each forward to its next pause, and return what it asks for there."""
        if replies is None:
            replies = [None] * len(forwards)
        with quiet(), unsupported_on_failure(self.model.checkpoint, "run", RunError):
            return [forward.resume(reply) for forward, reply in zip(forwards, replies, strict=True)]

    def _run(self) -> Generator[LayerActivations, None, None]:
        forwards = [self._forward(batch, batch.new_zeros(1)) for batch in self._batches]
        try:
            requests = self._skip_to_saved(forwards)
            while isinstance(requests[0], _BeforeLayer):
                depth = requests[0].depth
                if depth == self.until:
                    return
                if depth < self.hidden_states.layer_index:
                    raise self._runs_twice(depth)
                self.model.hold(depth)
                requests = self._resume(forwards)
                if isinstance(requests[0], _AtExperts):
                    step = self._step(requests)
                    yield step
                    outputs = self._output(step).split([batch.numel() for batch in self._batches])
                    self.model.hold(depth)  # another pass may have had its turn
                    requests = self._resume(forwards, outputs)
                    del step, outputs
                if not isinstance(requests[0], _After):
                    raise self._runs_twice(depth)
                self.hidden_states = HiddenStates(depth + 1, [request.output for request in requests])
                requests = self._resume(forwards)
            self._decoder_outputs = [request.output for request in requests]
        finally:
            for forward in forwards:
                forward.close()

    def _skip_to_saved(self, forwards: list[Coroutine]) -> list[Any]:
        """Start the forwards and take them to the saved layer, running no layer. Returns their requests there.

        Only the last layer's output was saved. The layers before it give NaN, which shows if the model reads them.
        """
        self._resume(forwards)
        requests = self._resume(forwards)
        if self.hidden_states.layer_index == 0:
            return requests
        unknown = tree_map_only(Tensor, _nan_like, self.hidden_states.outputs)
        for _ in range(self.hidden_states.layer_index - 1):
            self._resume(forwards, unknown)
        requests = self._resume(forwards, self.hidden_states.outputs)
        if _has_nan(requests) and not _has_nan(self.hidden_states.outputs):
            raise MoeqError(
                f"The layers of {self.model.checkpoint.location.model} read the outputs of several layers before them, "
                "so moeq cannot measure one layer alone. Leave out --bits, and name each layer's scheme in a recipe."
            )
        return requests

    def _runs_twice(self, depth: int) -> MoeqError:
        return MoeqError(
            f"{self.model.checkpoint.location.model} runs layer {depth} more than once, and moeq takes a model through "
            f"each layer once. {WITHOUT_THE_MODEL}"
        )

    def _step(self, requests: list[_AtExperts]) -> LayerActivations:
        experts = requests[0].experts
        x, ids, weights = map(torch.cat, zip(*(request.inputs for request in requests), strict=True))
        return LayerActivations(experts.layer, x, ids, weights, experts.weight_on_input, self.hidden_states)

    def _output(self, step: LayerActivations) -> Tensor:
        if step.output is not None:
            return step.output.to(step.x.dtype)
        with torch.set_grad_enabled(self.gradients):
            return run_in_pieces(self.model.packed_experts(step.layer), step.x, step.topk_ids, step.topk_weights)


def _nan_like(tensor: Tensor) -> Tensor:
    return torch.full_like(tensor, torch.nan) if tensor.is_floating_point() else tensor


def _has_nan(tree: Any) -> bool:
    return tree_any_only(Tensor, lambda tensor: bool(tensor.isnan().any()), tree)


def run_in_pieces(experts: RunExperts, x: Tensor, ids: Tensor, weights: Tensor, values: int = 1 << 26) -> Tensor:
    """Run `experts` on a few tokens at a time, so that [tokens x k, H] has at most about `values` elements.

    A backend holds several tensors of that size.
    """
    pieces = -(-ids.numel() * x.shape[1] // values)
    cut = zip(*(tensor.chunk(pieces) for tensor in (x, ids, weights)), strict=True)
    with FastLinear():
        return torch.cat([experts(*piece) for piece in cut])
