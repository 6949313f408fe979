"""A whole model run one decoder layer at a time, with the routed experts left to the caller.

    model = LayerwiseModel(checkpoint)
    with model.start(windows) as run:
        for activations in run:
            activations.output = my_experts(activations.x, activations.topk_ids, activations.topk_weights)
        for chunk in run.logits():
            ...

Each batch of windows goes through the model's own forward, which alone knows the family's masks, positions and the
state that its layers share. The forward is paused before each layer and at its experts until all batches are there.
"""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_any_only, tree_leaves, tree_map_only

from moeq.checkpoint.layers import Layer
from moeq.checkpoint.reader import Checkpoint
from moeq.errors import MoeqError, RunError
from moeq.formats.schemes import Scheme
from moeq.formats.tensor import Expert
from moeq.modeling.adapter import quiet
from moeq.modeling.experts_check import check_experts
from moeq.modeling.failures import WITHOUT_THE_MODEL, raise_if_out_of_memory, unsupported_on_failure
from moeq.modeling.meta_model import OUTSIDE_LAYERS, MetaModel, check_tokens
from moeq.modeling.onednn import OneDnnLinear
from moeq.modeling.packed_experts import PackedExperts, load_packed_experts
from moeq.modeling.pauses import AfterModule, AtExperts, BeforeLayer, PausedForwards, add_pauses
from moeq.modeling.replace_experts import RunExperts
from moeq.runtime.backends.registry import VERIFY_BACKENDS

BATCH_TOKENS = 2048
"""The number of tokens that go through the model's forward together."""
MAX_BATCHES = 32
"""The most batches in a forward pass. A longer text gets larger batches."""
LOGIT_TOKENS = 256
"""The number of tokens whose logits are computed at once."""
IGNORE_INDEX = -100
"""The target that `cross_entropy` ignores."""


@dataclass(frozen=True)
class HiddenStates:
    """The hidden states that enter a decoder layer, from which a forward pass can start at that layer."""

    layer_index: int
    outputs: list[Any]
    """What the layer before returned, for each batch. The list is empty for the first layer."""


@dataclass
class LayerActivations:
    """What one MoE layer's routed experts are given, for all T tokens in the order of `windows.flatten()`.

    Where a model normalises each expert's output, each of a token's choices is a row of its own, and k is 1.
    """

    layer: Layer
    x: Tensor
    """The experts' input [T, H]."""
    topk_ids: Tensor
    """The experts that the router chose [T, k], with -1 for an expert that has no weights."""
    topk_weights: Tensor
    """The router's weight for each chosen expert [T, k]."""
    weight_on_input: bool
    """Whether the top-k weights scale what the experts read, and not what they return."""
    hidden_states: HiddenStates
    """The hidden states that entered this decoder layer."""
    output: Tensor | None = None
    """The experts' weighted sum [T, H], for the caller to set. Left unset, the checkpoint's own experts run."""


class LayerEnd(NamedTuple):
    """The step of a forward pass at which all tokens have gone through a decoder layer, with experts or without."""

    layer_index: int


class Logits(NamedTuple):
    """The logits of N of a forward pass's tokens."""

    values: Tensor
    """The logits, float32 [N, vocabulary]."""
    targets: Tensor
    """The tokens that came next [N], with `IGNORE_INDEX` at the end of a window."""
    tokens: Tensor
    """The tokens' positions in `windows.flatten()` [N]."""


class LayerwiseModel:
    """A transformers model that holds its embeddings, its head and one decoder layer in memory.

    Several forward passes may take turns on it. Building one raises `UnsupportedModel` if transformers has no class
    for the model.
    """

    def __init__(
        self, checkpoint: Checkpoint, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32
    ) -> None:
        self.checkpoint, self.device = checkpoint, torch.device(device)
        self.meta_model = MetaModel(checkpoint, self.device, dtype)
        check_experts(checkpoint)
        self.meta_model.load(OUTSIDE_LAYERS)
        add_pauses(self.meta_model)
        self._loaded_layer: int | None = None
        self._experts = {experts.layer.name: experts for experts in self.meta_model.experts.values()}

    @property
    def vocabulary(self) -> int:
        """The number of tokens that the model has embeddings for."""
        return len(self.meta_model.model.get_input_embeddings().weight)

    def start(
        self,
        windows: Tensor,
        hidden_states: HiddenStates | None = None,
        until: int | None = None,
        gradients: bool = False,
        loops: bool = False,
    ) -> "ForwardPass":
        """Return a forward pass over the token ids `windows` [windows, length].

        The pass starts at the embeddings, or at the `hidden_states` of an earlier pass over the same windows, and stops
        before decoder layer `until`. With `gradients`, autograd follows whatever requires them in `hidden_states` or
        in a `LayerActivations.output`, and so keeps each layer that it runs in memory. A model that runs a layer more
        than once is refused, unless with `loops` the caller is ready for that layer's activations each time.
        """
        check_tokens(self.checkpoint, self.meta_model.model, windows)
        start = hidden_states or HiddenStates(0, [])
        return ForwardPass(self, windows.to(self.device), start, until, gradients, loops)

    def packed_experts(
        self, layer: Layer, weights: Expert[Tensor] | None = None, scheme: Scheme | None = None
    ) -> PackedExperts:
        """Return FusedMoE on the checkpoint's experts of `layer`, or on other stacked `weights` of `scheme`."""
        return load_packed_experts(
            self.checkpoint,
            layer,
            self.device,
            weight_on_input=self._experts[layer.name].weight_on_input,
            backend=VERIFY_BACKENDS,
            weights=weights,
            scheme=scheme,
        )

    def load_layer(self, layer_index: int) -> None:
        """Load one decoder layer in place of the one that is in memory."""
        if layer_index == self._loaded_layer:
            return
        self._unload_layer()
        self.meta_model.load(layer_index)
        self._loaded_layer = layer_index

    @contextmanager
    def reading(self, read_tensor: Callable[[str], Tensor]) -> Iterator[None]:
        """Take the decoder layers' tensors from `read_tensor` inside a `with` block."""
        before = self.meta_model.read_tensor
        self._unload_layer()
        self.meta_model.read_tensor = read_tensor
        try:
            yield
        finally:
            self._unload_layer()
            self.meta_model.read_tensor = before

    def _unload_layer(self) -> None:
        if self._loaded_layer is not None:
            self.meta_model.unload(self._loaded_layer)
            self._loaded_layer = None


class ForwardPass:
    """One run of a `LayerwiseModel` over some windows of tokens.

    Use it in a `with` block, inside which running out of memory raises MemoryError. Iterate over it for the
    `LayerActivations` of each MoE layer, then take `logits`.
    """

    def __init__(
        self,
        model: LayerwiseModel,
        windows: Tensor,
        hidden_states: HiddenStates,
        until: int | None,
        gradients: bool,
        loops: bool,
    ) -> None:
        self.model, self.windows, self.until, self.gradients, self.loops = model, windows, until, gradients, loops
        self.hidden_states = hidden_states
        """The hidden states after the last layer that has run."""
        self._batch_size = max(BATCH_TOKENS // windows.shape[1], math.ceil(len(windows) / MAX_BATCHES))
        self._batches = windows.split(self._batch_size)
        self._decoder_outputs: list[Any] = []
        self.steps = self._run_layers()
        """The activations of each MoE layer, and between them the end of each decoder layer."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.steps.close()
        raise_if_out_of_memory(error)

    def __iter__(self) -> Iterator[LayerActivations]:
        return (step for step in self.steps if isinstance(step, LayerActivations))

    def logits(self, chunk_tokens: int = LOGIT_TOKENS) -> Iterator[Logits]:
        """Yield the logits of all tokens, in chunks that are alike for all passes over the same windows.

        Layers that have not yet run use the checkpoint's own experts. With `gradients`, the chunks share the graph up
        to the head, so a backward from one must retain it.
        """
        if not self.model.meta_model.has_head:
            raise MoeqError(
                f"{self.model.checkpoint.location.model} has no lm_head, and so no KL by which to weigh its layers. "
                "Leave out --bits, and name each layer's scheme in a recipe."
            )
        for _ in self.steps:
            pass
        assert self.until is None
        targets = torch.nn.functional.pad(self.windows[:, 1:], (0, 1), value=IGNORE_INDEX).flatten()
        all_tokens = torch.arange(self.windows.numel(), device=self.windows.device).view(self.windows.shape)
        all_positions = all_tokens[0]
        batches = zip(self._batches, self._decoder_outputs, all_tokens.split(self._batch_size), strict=True)
        for batch, decoder_output, batch_tokens in batches:
            for positions in all_positions.split(max(1, chunk_tokens // len(batch))):
                with self._forwards([batch], positions) as forward:
                    self._resume(forward)
                    (values,) = self._resume(forward, [decoder_output])
                tokens = batch_tokens[:, positions].flatten()
                yield Logits(values.flatten(0, 1).float(), targets[tokens], tokens)

    def hidden_norms(self) -> Tensor:
        """Return the norm [T] of each token's hidden state after the last layer that has run."""
        states = zip(self._batches, self.hidden_states.outputs, strict=True)
        return torch.cat([tree_leaves(output)[0].reshape(batch.numel(), -1).norm(dim=1) for batch, output in states])

    def _forwards(self, batches: Sequence[Tensor], positions: Tensor) -> closing[PausedForwards]:
        """Return the model's forward on each batch, not yet started, which ends with the logits at `positions`."""

        def logits(batch: Tensor) -> Tensor:
            return self.model.meta_model.model(input_ids=batch, use_cache=False, logits_to_keep=positions).logits

        return closing(PausedForwards([partial(logits, batch) for batch in batches], self.gradients))

    def _resume(self, forwards: PausedForwards, replies: Sequence[Any] | None = None) -> list[Any]:
        """Run the forwards to their next pause, with any failure reported as the model's."""
        with quiet(), unsupported_on_failure(self.model.checkpoint, "run", RunError):
            return forwards.resume(replies)

    def _run_layers(self) -> Generator[LayerActivations | LayerEnd, None, None]:
        """Take all batches through one decoder layer after another, and yield at each layer's routed experts."""
        with self._forwards(self._batches, positions=self.windows.new_zeros(1)) as forwards:
            pauses = self._skip_to_start(forwards)
            while isinstance(pauses[0], BeforeLayer):
                layer_index = pauses[0].layer_index
                if layer_index == self.until:
                    return
                if layer_index < self.hidden_states.layer_index and not self.loops:
                    raise self._runs_twice(layer_index)
                self.model.load_layer(layer_index)
                pauses = self._resume(forwards)
                if isinstance(pauses[0], AtExperts):
                    activations = self._join_batches(pauses)
                    yield activations
                    outputs = self._experts_output(activations).split([len(pause.x) for pause in pauses])
                    self.model.load_layer(layer_index)  # another pass may have had its turn
                    pauses = self._resume(forwards, outputs)
                    del activations, outputs
                if not isinstance(pauses[0], AfterModule):
                    raise self._runs_twice(layer_index)
                self.hidden_states = HiddenStates(layer_index + 1, [pause.output for pause in pauses])
                yield LayerEnd(layer_index)
                pauses = self._resume(forwards)
            self._decoder_outputs = [pause.output for pause in pauses]

    def _skip_to_start(self, forwards: PausedForwards) -> list[Any]:
        """Take the forwards to the layer that `hidden_states` enter, running no layer, and return their pauses there.

        Only the last layer's output was kept. The layers before it give NaN, which shows if the model reads them.
        """
        start = self.hidden_states
        self._resume(forwards)  # to the decoder
        pauses = self._resume(forwards)  # to its first layer
        if start.layer_index == 0:
            return pauses
        unknown = tree_map_only(Tensor, _nan_like, start.outputs)
        for _ in range(start.layer_index - 1):
            self._resume(forwards, unknown)
        pauses = self._resume(forwards, start.outputs)
        if _has_nan(pauses) and not _has_nan(start.outputs):
            raise MoeqError(
                f"The layers of {self.model.checkpoint.location.model} read the outputs of several layers before them, "
                "so moeq cannot measure one layer alone. Leave out --bits, and name each layer's scheme in a recipe."
            )
        return pauses

    def _runs_twice(self, layer_index: int) -> MoeqError:
        return MoeqError(
            f"{self.model.checkpoint.location.model} runs layer {layer_index} more than once, and moeq gathers a "
            f"layer's activations from one run. {WITHOUT_THE_MODEL}"
        )

    def _join_batches(self, pauses: list[AtExperts]) -> LayerActivations:
        experts = pauses[0].experts
        return LayerActivations(
            layer=experts.layer,
            x=torch.cat([pause.x for pause in pauses]),
            topk_ids=torch.cat([pause.topk_ids for pause in pauses]),
            topk_weights=torch.cat([pause.topk_weights for pause in pauses]),
            weight_on_input=experts.weight_on_input,
            hidden_states=self.hidden_states,
        )

    def _experts_output(self, activations: LayerActivations) -> Tensor:
        """Return the output that the caller set, or else that of the checkpoint's own experts."""
        if activations.output is not None:
            return activations.output.to(activations.x.dtype)
        with torch.set_grad_enabled(self.gradients):
            experts = self.model.packed_experts(activations.layer)
            return run_in_pieces(experts, activations.x, activations.topk_ids, activations.topk_weights)


def _nan_like(tensor: Tensor) -> Tensor:
    return torch.full_like(tensor, torch.nan) if tensor.is_floating_point() else tensor


def _has_nan(tree: Any) -> bool:
    return tree_any_only(Tensor, lambda tensor: bool(tensor.isnan().any()), tree)


def run_in_pieces(
    experts: RunExperts, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, max_elements: int = 1 << 26
) -> Tensor:
    """Run `experts` on a few tokens at a time, so that [tokens x k, H] has at most about `max_elements` elements.

    A backend holds several tensors of that size.
    """
    count = math.ceil(topk_ids.numel() * x.shape[1] / max_elements)
    pieces = zip(x.chunk(count), topk_ids.chunk(count), topk_weights.chunk(count), strict=True)
    with OneDnnLinear():
        return torch.cat([experts(rows, ids, weights) for rows, ids, weights in pieces])
