"""A checkpoint and its source run side by side on real text."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from moeq.checkpoint.reader import Checkpoint
from moeq.errors import MoeqError
from moeq.modeling.adapter import quiet
from moeq.modeling.layerwise import LayerActivations, LayerwiseModel, Logits, run_in_pieces
from moeq.modeling.replace_experts import stored_bytes
from moeq.modeling.text.files import VERIFY_TEXT, TextPath
from moeq.modeling.text.tokenizer import load_tokenizer
from moeq.modeling.text.windows import token_windows
from moeq.modeling.threads import map_experts
from moeq.progress import progress_bar

T = TypeVar("T")

SAMPLED_TOKENS = 128
"""A layer's error is taken on this many tokens,"""
SAMPLED_PER_EXPERT = 32
"""and an expert's on at least this many, where that many came to it."""
RUNS = 32
"""Neighbouring tokens are not independent, so the standard error is that of the means of this many runs of them."""
LEAST = torch.finfo(torch.float32).min
"""Stands in for the log of 0, so that a token which both models rule out adds nothing."""


@torch.no_grad()
def compare_models(
    checkpoint: Checkpoint,
    source: Checkpoint,
    text: TextPath | None,
    tokens: int,
    device: torch.device | str,
    weights_only: bool = False,
) -> dict[str, Any]:
    """Raises `UnsupportedModel` where transformers cannot run them. A figure that is not a number comes as infinity.

    The source's activations are never quantized. Errors by layer and expert are the layer's own: both sets of experts
    get the source's inputs and routing. The other figures include what earlier layers passed on.
    """
    _check_alike(checkpoint, source)
    windows = token_windows(text or VERIFY_TEXT, load_tokenizer(source), tokens)
    if windows.shape[1] < 2:
        raise MoeqError("One token is too few to compare two models. Give a longer text, or more --tokens.")
    model, original = LayerwiseModel(checkpoint, device), LayerwiseModel(source, device)
    layers: list[dict[str, Any]] = []
    backends = set()
    progress = progress_bar("Running both models", sum(map(stored_bytes, source.layers)))
    together = partial(map_experts, source.layers[0], model.device)
    # `quiet` is process-wide, so the two passes' threads must not be the ones to turn it on and off.
    with quiet(), model.start(windows) as run, original.start(windows) as source_run, progress:
        for step, reference in _in_pairs(together, iter(run), iter(source_run)):
            sample = _Sample(reference)
            sides = [(model, step, weights_only), (original, reference, True)]
            (found, backend), (expected, _) = together(sample.run_with, sides)
            backends.add(backend)
            changed = {"routing_changed": routing_changed(step.topk_ids, reference.topk_ids)}
            layers.append({"name": step.layer.name} | changed | sample.errors(found, expected))
            progress.update(stored_bytes(reference.layer))
        figures = _compare_logits(_in_pairs(together, run.logits(), source_run.logits()), run.windows)
    return figures | {
        "routing_changed": sum(layer["routing_changed"] for layer in layers) / len(layers),
        "tokens": windows.numel(),
        "backend": ", ".join(sorted(backends)),
        "layers": layers,
    }


def routing_changed(ids: Tensor, source_ids: Tensor) -> float:
    """The share of the source's choices [T, k] that were not made again, in any order."""
    return 1 - (source_ids[:, :, None] == ids[:, None, :]).any(2).double().mean().item()


def _check_alike(checkpoint: Checkpoint, source: Checkpoint) -> None:
    ours, theirs = ([(layer.index, layer.shape.count) for layer in c.layers] for c in (checkpoint, source))
    if ours != theirs:
        raise MoeqError(
            f"{checkpoint.location.model} and {source.location.model} differ in their layers or numbers of experts. "
            "Give the model that it was made from as --against."
        )


def _in_pairs(together: Callable[..., Iterator[Any]], ours: Iterator[T], theirs: Iterator[T]) -> Iterator[list[T]]:
    """As `zip`, but `together` may advance both at once, which keeps a CPU's cores busier than one model can."""
    while any(pair := list(together(lambda side: next(side, None), [ours, theirs]))):
        yield pair


class _Sample:
    """Pairs of a token and one of its experts, each run alone so that the experts' errors can be told apart."""

    def __init__(self, step: LayerActivations) -> None:
        self.step, self.count = step, step.layer.shape.count
        order = torch.randperm(len(step.topk_ids), generator=torch.Generator().manual_seed(0)).to(step.topk_ids.device)
        ids = step.topk_ids[order].long()
        self.rank, slot = (ids >= 0).nonzero(as_tuple=True)
        experts, by_expert = ids[self.rank, slot].sort(stable=True)
        arrival = torch.arange(len(experts), device=ids.device) - torch.searchsorted(experts, experts)
        kept = by_expert[(arrival < SAMPLED_PER_EXPERT) | (self.rank[by_expert] < SAMPLED_TOKENS)]
        self.rank, self.slot = self.rank[kept], slot[kept]
        self.token = order[self.rank]

    def run_with(self, side: tuple[LayerwiseModel, LayerActivations, bool]) -> tuple[Tensor, str]:
        """Run a model's experts for its own step, then for the sample [pairs, H]. Also names the backend.

        They are loaded for this call alone, since a source's can be tens of gigabytes.
        """
        model, step, weights_only = side
        experts = model.packed_experts(step.layer, weights_only=weights_only)
        step.output = run_in_pieces(experts, step.x, step.topk_ids, step.topk_weights)
        source, pair = self.step, (self.token, self.slot, None)
        return run_in_pieces(experts, source.x[self.token], source.ids[pair], source.weights[pair]), experts.moe.backend

    def errors(self, found: Tensor, expected: Tensor) -> dict[str, Any]:
        both = torch.stack([found - expected, expected], 1).double()
        whole = self.rank < SAMPLED_TOKENS
        summed = both.new_zeros(SAMPLED_TOKENS, *both.shape[1:]).index_add(0, self.rank[whole], both[whole])
        ids = self.step.topk_ids[self.token, self.slot].long()
        energies = both.new_zeros(self.count, 2).index_add(0, ids, both.square().sum(2)).tolist()
        visited = set(ids.tolist())
        return {
            "relative_error": _relative(*summed.square().sum((0, 2)).tolist()),
            "experts": [_relative(*pair) if expert in visited else None for expert, pair in enumerate(energies)],
        }


def _relative(error: float, signal: float) -> float:
    if error == 0:
        return 0.0
    return _number(math.sqrt(error / signal)) if signal else math.inf


def _number(value: float | Tensor) -> float:
    """NaN would pass every test of the form `value > limit`."""
    return math.inf if math.isnan(value) else float(value)


def token_kl(q: Tensor, p: Tensor) -> Tensor:
    """[N], of the log-probabilities q [N, vocabulary] from the source's p."""
    terms = p.exp() * (p.clamp(min=LEAST) - q.clamp(min=LEAST))
    return terms.sum(1).double().clamp(min=0)  # rounding can leave it just below


def standard_error(kl: Tensor) -> float:
    means = torch.stack([part.mean() for part in kl.tensor_split(min(RUNS, len(kl)))])
    return _number(means.std() / math.sqrt(len(means)))


def _compare_logits(chunks: Iterator[list[Logits]], windows: Tensor) -> dict[str, float]:
    kl = windows.new_empty(windows.numel(), dtype=torch.float64)
    losses, agreed = kl.new_zeros(2), 0
    for chunk, reference in chunks:
        if chunk.values.shape != reference.values.shape:
            raise MoeqError("The checkpoint and its source differ in vocabulary. Give the right model as --against.")
        # Few rows at a time stay in the processor's cache.
        for values, source_values, targets, places in zip(
            *(part.split(8 if kl.is_cpu else len(part)) for part in (chunk.values, reference.values, *chunk[1:])),
            strict=True,
        ):
            q, p = values.log_softmax(1), source_values.log_softmax(1)
            kl[places] = token_kl(q, p)
            losses += torch.stack([torch.nn.functional.nll_loss(side, targets, reduction="sum") for side in (q, p)])
            agreed += int((values.max(1).indices == source_values.max(1).indices).sum())
    perplexity, source_perplexity = (losses / windows[:, 1:].numel()).exp()
    return {
        "kl": _number(kl.mean()),
        "kl_standard_error": standard_error(kl),
        "kl_p99": _number(kl.quantile(0.99)),
        "top1_agreement": agreed / len(kl),
        "perplexity": _number(perplexity),
        "source_perplexity": _number(source_perplexity),
    }
