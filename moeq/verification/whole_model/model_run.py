"""One model's forward passes over several texts, which advance together so that each layer is read once."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from moeq.checkpoint.reader import Checkpoint
from moeq.modeling.dense_rounding import DenseRounding
from moeq.modeling.layerwise import ForwardPass, LayerActivations, LayerEnd, LayerwiseModel, Logits, run_in_pieces
from moeq.verification.arithmetic import VerifiedArithmetic
from moeq.verification.dense_arithmetic import CacheUse, DenseArithmetic
from moeq.verification.served_weights import load_served_experts, load_served_tensor
from moeq.verification.whole_model.static_scales import StaticScaleCheck

Step = LayerActivations | LayerEnd
ExpertInputs = tuple[Tensor, Tensor, Tensor]
"""Tokens [T, H], with their top-k ids and weights [T, k]."""


class ModelRun:
    """A model on its way through the texts. With no `arithmetic` it is a source, whose activations stay exact."""

    def __init__(
        self, checkpoint: Checkpoint, arithmetic: VerifiedArithmetic | None, device: torch.device | str
    ) -> None:
        self.model, self.arithmetic = LayerwiseModel(checkpoint, device), arithmetic
        self.scales = StaticScaleCheck()
        self.backends: set[str] = set()
        self.texts: list[ForwardPass] = []
        self.steps: list[Step] = []
        """Where the pass over each text stands."""
        self.first_norms: Tensor | None = None
        """The norm of each first token's hidden state, halfway through the model. Sinks have formed by then."""
        self.usual_norm = 0.0
        """The median norm of a token of the first text, at the same place."""
        self._first: ForwardPass | None = None
        self._first_step: Step | None = None
        if arithmetic is not None:
            self._serve_dense(arithmetic.dense)

    def start(self, stack: ExitStack, texts: Sequence[Tensor], first_tokens: Tensor | None) -> None:
        """Begin a pass over each text's windows, and one over texts of one token [count, 1]. `stack` ends them."""
        self.texts = [stack.enter_context(self.model.start(windows, loops=True)) for windows in texts]
        if first_tokens is not None:
            self._first = stack.enter_context(self.model.start(first_tokens, loops=True))

    def advance(self) -> bool:
        """Take every pass to its next experts, or to the end of its layer. Return False after the last layer."""
        self.steps = []
        with self.scales.watching():
            self.steps = [step for run in self.texts if (step := next(run.steps, None)) is not None]
        if self._first is not None:
            self._first_step = next(self._first.steps, None)
            if self._first_step == LayerEnd((len(self.model.meta_model.layers) - 1) // 2):
                self.first_norms = self._first.hidden_norms().cpu()
                self.usual_norm = float(self.texts[0].hidden_norms().median())
                self._first = None
        return bool(self.steps)

    @property
    def activations(self) -> list[LayerActivations]:
        """What the experts are given for each text, if the passes stand at a layer's experts."""
        return [step for step in self.steps if isinstance(step, LayerActivations)]

    def run_experts(self, samples: Sequence[ExpertInputs]) -> list[Tensor]:
        """Run the experts at which the passes stand, and return their outputs for `samples` too.

        The experts are loaded for this call alone, since a source's can be tens of gigabytes.
        """
        model, layer = self.model, self.activations[0].layer
        scheme = self.arithmetic.schemes[layer.scheme] if self.arithmetic else replace(layer.scheme, activations=None)
        experts = model.packed_experts(layer, *load_served_experts(model.checkpoint, layer, scheme, model.device))
        self.backends.add(experts.moe.backend)
        for step in (*self.steps, self._first_step):
            if isinstance(step, LayerActivations):
                step.output = run_in_pieces(experts, step.x, step.topk_ids, step.topk_weights)
        return [run_in_pieces(experts, *inputs) for inputs in samples]

    def logits(self, text: int) -> Iterator[Logits]:
        """Yield the logits of one of the texts, in chunks."""
        with self.scales.watching():
            yield from self.texts[text].logits()

    def _serve_dense(self, dense: DenseArithmetic) -> None:
        """Make the model compute its quantized linears and its KV cache in the arithmetic `dense`."""
        checkpoint, meta_model = self.model.checkpoint, self.model.meta_model
        meta_model.read_tensor = partial(load_served_tensor, checkpoint, dense.schemes)
        rounding = DenseRounding(checkpoint, meta_model.model, self.scales)
        rounding.round_inputs(dense.schemes)
        if dense.cache in (CacheUse.ROUNDED, CacheUse.UNSCALED):
            rounding.round_cache(stored_scales=dense.cache == CacheUse.ROUNDED)


def residual_streams(run: ForwardPass) -> list[Tensor]:
    """Return each batch's hidden states [windows, length, ...] after the last layer that ran. Some return more too."""
    return [tree_leaves(output)[0] for output in run.hidden_states.outputs]
