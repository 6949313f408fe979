"""The pass that runs checkpoints and their source side by side on real text, one layer at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import torch

from moeq.checkpoint.accuracy import KlSeries
from moeq.errors import MoeqError
from moeq.modeling.adapter import quiet
from moeq.modeling.replace_experts import stored_bytes
from moeq.modeling.text.tokenizer import load_tokenizer
from moeq.modeling.text.windows import token_windows
from moeq.modeling.threads import map_experts
from moeq.progress import progress_bar
from moeq.verification.candidate import Candidate
from moeq.verification.difference import kl_series
from moeq.verification.options import MeasureOptions
from moeq.verification.result import Figures, FirstTokens
from moeq.verification.source import identity
from moeq.verification.whole_model.forced_layers import ForcedLayers
from moeq.verification.whole_model.metrics import TokenScores, routing_changed, score_tokens
from moeq.verification.whole_model.model_run import ModelRun
from moeq.verification.whole_model.sinks import compare_sinks, tokens_to_try
from moeq.verification.whole_model.token_sample import TokenSample

T = TypeVar("T")
ParallelMap = Callable[..., Iterator[Any]]
"""A function like `map`, which may work on its items at the same time."""


class LayerOnText(NamedTuple):
    """One MoE layer's own error on real text: its experts and the source's get the source's inputs and routing."""

    relative_error: float
    expert_errors: list[float | None]
    """Each expert's relative error, or None if no token came to it."""
    routing_changed: float
    """The share of the source's top-k choices that the errors of earlier layers changed."""


class OnText(NamedTuple):
    """How far a checkpoint is from its source on one text. A figure that is not a number is infinity."""

    tokens: int
    figures: Figures
    """The figures. With no source there is only `perplexity`, and with no head only `routing_changed`."""
    layers: list[LayerOnText]
    """Each MoE layer's error. That of a layer which the model runs several times is from its worst run."""
    series: KlSeries | None


class ModelComparison(NamedTuple):
    """All that running a checkpoint has shown."""

    texts: list[OnText]
    first_tokens: FirstTokens | None
    vocabulary: int
    backend: str
    """The names of the FusedMoE backends that ran the checkpoint's experts."""
    problems: list[str]
    """A message for each static scale outside the routed experts, and each transformed layer, that fails on text."""
    loose_cache_scales: list[str]
    """A message for each scale of the KV cache that is far larger than the text needs, and does no harm."""


def compare_models(
    candidates: Sequence[Candidate], options: MeasureOptions, device: torch.device | str
) -> list[ModelComparison]:
    """Run each checkpoint and its source on the texts. A source that several share is run once, beside them all.

    Raises `UnsupportedModel` where transformers cannot run a model.
    """
    groups: dict[object, list[int]] = defaultdict(list)
    for place, candidate in enumerate(candidates):
        groups[identity(candidate.source) if candidate.source else place].append(place)
    results: dict[int, ModelComparison] = {}
    for places in groups.values():
        side_by_side = _SideBySide([candidates[place] for place in places], options, device)
        results.update(zip(places, side_by_side.run(), strict=True))
        del side_by_side  # before the next group's embeddings are loaded
    return [results[place] for place in range(len(candidates))]


class _SideBySide:
    """One source and the checkpoints that were made from it, or one checkpoint that has none."""

    def __init__(self, candidates: Sequence[Candidate], options: MeasureOptions, device: torch.device | str) -> None:
        source = candidates[0].source
        self.candidates, self.tokenizer = candidates, load_tokenizer(source or candidates[0].checkpoint)
        self.texts = [
            token_windows(text, self.tokenizer, options.tokens, options.window, options.text_column)
            for text in options.texts.values()
        ]
        if min(windows.shape[1] for windows in self.texts) < 2:
            raise MoeqError("One token is too few to measure a model. Give a longer text, or more --tokens.")
        self.runs = [ModelRun(candidate.checkpoint, candidate.arithmetic, device) for candidate in candidates]
        self.source = ModelRun(source, None, device) if source else None
        self.all_runs = [self.source, *self.runs] if self.source else self.runs
        for run in self.runs:
            _check_same_shape(run, self.all_runs[0])
        leader = self.all_runs[0].model
        self.parallel_map: ParallelMap = partial(map_experts, leader.checkpoint.layers[0], leader.device)
        self.layers: dict[tuple[int, int], dict[str, list[LayerOnText]]] = defaultdict(lambda: defaultdict(list))
        """Every run of each layer, by the places of the checkpoint and the text."""

    @torch.no_grad()
    def run(self) -> list[ModelComparison]:
        leader, source = self.all_runs[0], self.source
        first = tokens_to_try(self.tokenizer, self.texts, leader.model.vocabulary) if source else None
        with quiet(), ExitStack() as stack:  # it is process-wide, so the passes' threads must not turn it on and off
            for run in self.all_runs:
                run.start(stack, self.texts, first)
            forced = {}
            for place, (run, candidate) in enumerate(zip(self.runs, self.candidates, strict=True)):
                if source and candidate.changed_tensors:
                    own_pass = stack.enter_context(run.model.start(self.texts[0], loops=True))
                    forced[place] = ForcedLayers(own_pass, source, candidate.transforms, candidate.changed_tensors)
            self._run_layers(list(forced.values()))
            scores = [self._score(text) for text in range(len(self.texts))] if leader.model.meta_model.has_head else []
        return [
            ModelComparison(
                texts=[self._on_text(place, text, scores) for text in range(len(self.texts))],
                first_tokens=compare_sinks(first, self.tokenizer, run, source)
                if source and first is not None
                else None,
                vocabulary=run.model.vocabulary,
                backend=", ".join(sorted(run.backends)),
                problems=[*run.scales.problems(), *(forced[place].problems() if place in forced else ())],
                loose_cache_scales=list(run.scales.loose_cache_scales()),
            )
            for place, run in enumerate(self.runs)
        ]

    def _run_layers(self, forced: list[ForcedLayers]) -> None:
        leader = self.all_runs[0]
        sizes = {layer.name: stored_bytes(layer) for layer in leader.model.checkpoint.layers}
        with progress_bar("Running the text through the weights", sum(sizes.values())) as progress:
            while all(list(self.parallel_map(ModelRun.advance, self.all_runs))):
                if leader.activations:
                    self._run_experts()
                    progress.update(sizes.pop(leader.activations[0].layer.name, 0))
                for one in forced:
                    one.advance()
        for one in forced:
            one.finish()

    def _run_experts(self) -> None:
        """Run every model's experts, and note how far each checkpoint's are from the source's on a sample."""
        if self.source is None:
            self.runs[0].run_experts([])
            return
        samples = [TokenSample(activations) for activations in self.source.activations]
        layer, inputs = samples[0].activations.layer, [sample.inputs() for sample in samples]
        bases = [candidate.transforms.of(layer) for candidate in self.candidates]
        jobs = [partial(self.source.run_experts, inputs)]
        for run, basis in zip(self.runs, bases, strict=True):
            jobs.append(partial(run.run_experts, [(basis.inputs(x), ids, weights) for x, ids, weights in inputs]))
        source_outputs, *outputs = self.parallel_map(lambda job: job(), jobs)
        for place, (run, basis) in enumerate(zip(self.runs, bases, strict=True)):
            for text, sample in enumerate(samples):
                found, expected = outputs[place][text], basis.rotated(source_outputs[text])
                sides = run.activations[text], sample.activations
                rerouted = routing_changed(*(side.topk_ids.reshape(self.texts[text].numel(), -1) for side in sides))
                on_text = LayerOnText(
                    sample.layer_error(found, expected), sample.expert_errors(found, expected), rerouted
                )
                self.layers[place, text][layer.name].append(on_text)

    def _score(self, text: int) -> list[TokenScores]:
        chunks = _parallel_zip(self.parallel_map, [run.logits(text) for run in self.all_runs])
        return score_tokens(chunks, self.all_runs[0].texts[text].windows, len(self.all_runs))

    def _on_text(self, place: int, text: int, scores: list[list[TokenScores]]) -> OnText:
        windows = self.texts[text]
        if self.source is None:
            return OnText(windows.numel(), {"perplexity": scores[text][0].perplexity} if scores else {}, [], None)
        layers = [max(runs, key=attrgetter("relative_error")) for runs in self.layers[place, text].values()]
        figures: Figures = {"routing_changed": sum(layer.routing_changed for layer in layers) / len(layers)}
        if not scores:
            return OnText(windows.numel(), figures, layers, None)
        source_scores, own = scores[text][0], scores[text][1 + place]
        return OnText(windows.numel(), own.figures(source_scores) | figures, layers, kl_series(own.kl, windows))


def _check_same_shape(run: ModelRun, source: ModelRun) -> None:
    def shape(one: ModelRun) -> object:
        experts = [(layer.index, layer.shape.count) for layer in one.model.checkpoint.layers]
        return experts, len(one.model.meta_model.layers), one.model.vocabulary

    if shape(run) != shape(source):
        ours, theirs = (one.model.checkpoint.location.model for one in (run, source))
        raise MoeqError(
            f"{ours} and {theirs} differ in their layers, numbers of experts or vocabulary. "
            "Give the model that it was made from as --against."
        )


def _parallel_zip(parallel_map: ParallelMap, iterators: list[Iterator[T]]) -> Iterator[list[T]]:
    """Yield the items of equally long iterators together, advancing all at the same time."""
    while any(items := list(parallel_map(lambda iterator: next(iterator, None), iterators))):
        yield items
