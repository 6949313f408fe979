"""The check of transformed tensors outside the routed experts, by what their decoder layer computes."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from moeq.display.text import counted
from moeq.modeling.layerwise import ForwardPass, LayerActivations
from moeq.verification.bounds import FAR_OFF, UNROUNDED_LIMIT, median_token_error
from moeq.verification.transforms.basis import Transforms
from moeq.verification.transforms.other_tensors import layer_of
from moeq.verification.whole_model.model_run import ModelRun, residual_streams

NAMED_TENSORS = 8


class ForcedLayers:
    """A pass of a checkpoint in which each layer is given the source's hidden states, and the source's routed output.

    No error then reaches a layer from another, nor from its routed experts, which are judged by themselves.
    """

    def __init__(
        self, run: ForwardPass, source: ModelRun, transforms: Transforms, changed_tensors: Sequence[str]
    ) -> None:
        """Follow `source` through its first text, which `run` must be over too."""
        self.run, self.source, self.transforms, self.changed_tensors = run, source, transforms, changed_tensors
        self._errors: dict[int | None, float] = {}
        """The median token's relative error in each decoder layer, and under None in the logits."""
        self._entering: Tensor | None = None

    def advance(self) -> None:
        """Take the step that the source has just taken, with its experts run."""
        step, source_step = next(self.run.steps), self.source.steps[0]
        if isinstance(step, LayerActivations):
            assert isinstance(source_step, LayerActivations) and source_step.output is not None
            basis = self.transforms.of(step.layer)
            step.output = basis.rotated(source_step.output)
            self._note(step.layer.index, step.x, basis.inputs(source_step.x))
            return
        streams = residual_streams(self.run)
        leaving = self.transforms.stream.rotated(torch.cat(residual_streams(self.source.texts[0])))
        entering = 0 if self._entering is None else self._entering  # the embeddings count as the first layer's work
        self._note(step.layer_index, (torch.cat(streams) - entering).flatten(0, 1), (leaving - entering).flatten(0, 1))
        for stream, forced in zip(streams, leaving.split([len(stream) for stream in streams]), strict=True):
            stream.copy_(forced)
        self._entering = leaving

    def finish(self) -> None:
        """Compare the first logits, which only the last norm and the head can have changed."""
        if self.run.model.meta_model.has_head:
            found, expected = (next(run.logits()).values for run in (self.run, self.source.texts[0]))
            self._note(None, found - found.mean(1, keepdim=True), expected - expected.mean(1, keepdim=True))

    def problems(self) -> Iterator[str]:
        """Yield a message for each layer that has changed tensors, and computes something else than the source's."""
        checkpoint = self.run.model.checkpoint
        quantized = set(map(layer_of, checkpoint.linears))
        for index, error in self._errors.items():
            names = [name for name in self.changed_tensors if layer_of(name) == index]
            limit = FAR_OFF if index in quantized or checkpoint.kv_cache else UNROUNDED_LIMIT
            if names and error > limit:
                part = "The head" if index is None else f"Layer {index}"
                more = f" and {counted(len(names) - NAMED_TENSORS, 'other')}" if names[NAMED_TENSORS:] else ""
                yield (
                    f"{part} does not compute what the source's does: on the same inputs it is off by {error:.3g}, "
                    f"where {limit:.3g} is allowed. Its changed tensors: {', '.join(names[:NAMED_TENSORS])}{more}."
                )

    def _note(self, index: int | None, found: Tensor, expected: Tensor) -> None:
        errors, signals = (one.flatten(1).double().square().sum(1) for one in (found - expected, expected))
        self._errors[index] = max(self._errors.get(index, 0), median_token_error(errors, signals))
