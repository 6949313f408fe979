"""The pass that runs a checkpoint and its source side by side on real text, one layer at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from moeq.checkpoint.reader import Checkpoint
from moeq.errors import MoeqError
from moeq.formats.schemes import Scheme
from moeq.inspection import traits_of
from moeq.modeling.adapter import quiet
from moeq.modeling.dense_rounding import DenseRounding
from moeq.modeling.layerwise import LayerActivations, LayerwiseModel, run_in_pieces
from moeq.modeling.replace_experts import stored_bytes
from moeq.modeling.text.files import VERIFY_TEXT, TextPath
from moeq.modeling.text.tokenizer import load_tokenizer
from moeq.modeling.text.windows import token_windows
from moeq.modeling.threads import map_experts
from moeq.progress import progress_bar
from moeq.verification.dense_arithmetic import CacheUse, DenseArithmetic
from moeq.verification.result import Figures
from moeq.verification.served_weights import load_served_experts, load_served_tensor
from moeq.verification.whole_model.metrics import logit_figures, routing_changed
from moeq.verification.whole_model.static_scales import StaticScaleCheck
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


class ModelComparison(NamedTuple):
    """How far a checkpoint is from its source on real text. A figure that is not a number is infinity."""

    figures: Figures
    """The figures, of which a model with no head has only `routing_changed`."""
    layers: list[LayerOnText]
    """Each MoE layer's error. That of a layer which the model runs several times is from its worst run."""
    tokens: int
    backend: str
    """The names of the FusedMoE backends that ran the checkpoint's experts."""
    scale_problems: list[str]
    """A message for each static scale outside the routed experts that does not fit the text's activations."""
    loose_cache_scales: list[str]
    """A message for each scale of the KV cache that is far larger than the text needs, and does no harm."""


@torch.no_grad()
def compare_models(
    checkpoint: Checkpoint,
    source: Checkpoint,
    text: TextPath | None,
    tokens: int,
    device: torch.device | str,
    served: Mapping[Scheme, Scheme] | None = None,
    dense: DenseArithmetic | None = None,
) -> ModelComparison:
    """Run a checkpoint and its source on a text, and return the KL between them and each layer's error.

    `served` gives the scheme to compute for each stored one of the routed experts, and `dense` the arithmetic of the
    rest. By default both are the checkpoint's own. The source's activations and cache are never rounded. Raises
    `UnsupportedModel` where transformers cannot run the model.
    """
    _check_same_layers(checkpoint, source)
    windows = token_windows(text or VERIFY_TEXT, load_tokenizer(source), tokens)
    if windows.shape[1] < 2:
        raise MoeqError("One token is too few to compare two models. Give a longer text, or more --tokens.")
    model, source_model = LayerwiseModel(checkpoint, device), LayerwiseModel(source, device)
    scales = StaticScaleCheck()
    _serve_dense(model, dense or DenseArithmetic.of(traits_of(checkpoint)), scales)
    parallel_map = partial(map_experts, source.layers[0], model.device)  # two models keep the cores busier than one
    runs: dict[str, list[LayerOnText]] = defaultdict(list)
    backends = set()
    with (
        quiet(),  # it is process-wide, so the two passes' threads must not be the ones to turn it on and off
        model.start(windows, loops=True) as run,
        source_model.start(windows, loops=True) as source_run,
        progress_bar("Running both models", sum(map(stored_bytes, source.layers))) as progress,
    ):
        for activations, source_activations in _parallel_zip(parallel_map, iter(run), iter(source_run)):
            sample = TokenSample(source_activations)
            stored, source_scheme = activations.layer.scheme, source_activations.layer.scheme
            jobs = [
                partial(_run_experts, model, activations, sample, served[stored] if served else stored),
                partial(
                    _run_experts, source_model, source_activations, sample, replace(source_scheme, activations=None)
                ),
            ]
            (found, backend), (expected, _) = parallel_map(lambda job: job(), jobs)
            backends.add(backend)
            topk_ids = (side.topk_ids.reshape(windows.numel(), -1) for side in (activations, source_activations))
            runs[activations.layer.name].append(
                LayerOnText(
                    relative_error=sample.layer_error(found, expected),
                    expert_errors=sample.expert_errors(found, expected),
                    routing_changed=routing_changed(*topk_ids),
                )
            )
            if len(runs[activations.layer.name]) == 1:
                progress.update(stored_bytes(source_activations.layer))
        figures: Figures = {}
        if source_model.meta_model.has_head:
            figures = logit_figures(_parallel_zip(parallel_map, run.logits(), source_run.logits()), run.windows)
    layers = [max(layer_runs, key=attrgetter("relative_error")) for layer_runs in runs.values()]
    figures["routing_changed"] = sum(layer.routing_changed for layer in layers) / len(layers)
    problems, loose = list(scales.problems()), list(scales.loose_cache_scales())
    return ModelComparison(figures, layers, windows.numel(), ", ".join(sorted(backends)), problems, loose)


def _serve_dense(model: LayerwiseModel, dense: DenseArithmetic, scales: StaticScaleCheck) -> None:
    """Make a model compute its quantized linears and its KV cache in the arithmetic `dense`."""
    model.meta_model.read_tensor = partial(load_served_tensor, model.checkpoint, dense.schemes)
    rounding = DenseRounding(model.checkpoint, model.meta_model.model, scales)
    rounding.round_inputs(dense.schemes)
    if dense.cache in (CacheUse.ROUNDED, CacheUse.UNSCALED):
        rounding.round_cache(stored_scales=dense.cache == CacheUse.ROUNDED)


def _check_same_layers(checkpoint: Checkpoint, source: Checkpoint) -> None:
    ours = [(layer.index, layer.shape.count) for layer in checkpoint.layers]
    theirs = [(layer.index, layer.shape.count) for layer in source.layers]
    if ours != theirs:
        raise MoeqError(
            f"{checkpoint.location.model} and {source.location.model} differ in their layers or numbers of experts. "
            "Give the model that it was made from as --against."
        )


def _parallel_zip(parallel_map: ParallelMap, ours: Iterator[T], theirs: Iterator[T]) -> Iterator[tuple[T, T]]:
    """Yield the items of two equally long iterators in pairs, advancing both at the same time."""
    while True:
        our_item, their_item = parallel_map(lambda side: next(side, None), [ours, theirs])
        if our_item is None and their_item is None:
            return
        yield our_item, their_item


def _run_experts(
    model: LayerwiseModel, activations: LayerActivations, sample: TokenSample, scheme: Scheme
) -> tuple[Tensor, str]:
    """Run one layer's experts for the model's own pass, then return their output on the sample and their backend.

    The experts are loaded for this call alone, since a source's can be tens of gigabytes.
    """
    layer = activations.layer
    experts = model.packed_experts(layer, *load_served_experts(model.checkpoint, layer, scheme, model.device))
    activations.output = run_in_pieces(experts, activations.x, activations.topk_ids, activations.topk_weights)
    return run_in_pieces(experts, *sample.inputs()), experts.moe.backend
