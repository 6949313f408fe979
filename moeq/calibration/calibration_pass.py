"""The calibration pass: text goes through the source a layer at a time, and observers keep what its modules read.

Every layer reads the source's own activations, so no expert's bytes depend on how another was rounded.
"""

import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from statistics import median_low

import torch

from moeq.calibration.dense_observer import DenseObserver, attach_observers
from moeq.calibration.observers import FEW_TOKENS, LayerObserver
from moeq.calibration.sinks import SINK_GROWTH
from moeq.checkpoint.attention import Attention
from moeq.checkpoint.module_groups import ModuleGroup
from moeq.checkpoint.reader import Checkpoint
from moeq.errors import MoeqError
from moeq.formats.schemes import Scheme
from moeq.modeling.layerwise import ForwardPass, LayerActivations, LayerEnd, LayerwiseModel
from moeq.modeling.source_experts import run_source_experts
from moeq.modeling.taps import Taps
from moeq.modeling.text.calibration_set import CalibrationSet
from moeq.modeling.text.first_tokens import first_tokens
from moeq.modeling.text.tokenizer import load_tokenizer

log = logging.getLogger("moeq")

TOKENS_PER_FIRST_TOKEN = 32
"""The number of the text's tokens for each first token that runs beside them. A window shows only one of those."""


class CalibrationPass:
    """One pass of the calibration texts, and of a sample of first tokens, through the source model."""

    def __init__(self, source: Checkpoint, texts: CalibrationSet, device: str) -> None:
        tokenizer = load_tokenizer(source)
        self.windows = texts.windows(tokenizer)
        self.model = LayerwiseModel(source, device)
        self.token_counts: dict[str, list[int]] = {}
        """The number of the text's tokens that went to each expert, by the name of each observed layer."""
        count = self.windows.numel() // TOKENS_PER_FIRST_TOKEN
        self._first_tokens = first_tokens(tokenizer, count, self.model.vocabulary)

    @contextmanager
    def observe(
        self,
        schemes: Mapping[str, Scheme],
        hessians: bool,
        groups: Collection[ModuleGroup] = (),
        attentions: Collection[Attention] = (),
    ) -> Iterator[Iterator[LayerObserver | DenseObserver]]:
        """Start the pass, and give an iterator over filled observers, in the order in which the model runs.

        There is one for each MoE layer that `schemes` names, and one for each decoder layer, or the head, that has any
        of `groups` or `attentions`. Without `hessians`, those of the latter keep only ranges.
        """
        taps = Taps(self.model.meta_model.model)
        dense = attach_observers(taps, groups, attentions, hessians)
        texts = [self.windows, self._first_tokens] if schemes and len(self._first_tokens) else [self.windows]
        with ExitStack() as stack:
            forwards = [stack.enter_context(self.model.start(windows)) for windows in texts]
            yield self._observers(forwards, taps, dict(schemes), dense)

    def coverage(self) -> dict[str, int]:
        """Return how many tokens the observed experts saw, and warn if many of them saw few."""
        counts = [count for layer in self.token_counts.values() for count in layer]
        if not counts:
            return {"tokens": self.windows.numel()}
        few = len([count for count in counts if count < FEW_TOKENS])
        if few > len(counts) / 10:
            log.warning(
                f"{few:,} of {len(counts):,} experts saw under {FEW_TOKENS} tokens, so they gain little from "
                "calibration. Give a longer or more varied text."
            )
        return {
            "tokens": self.windows.numel(),
            "experts": len(counts),
            "median_tokens_each": median_low(counts),
            "fewest_tokens": min(counts),
            "rarely_visited": few - counts.count(0),
            "never_visited": counts.count(0),
        }

    def _observers(
        self,
        forwards: list[ForwardPass],
        taps: Taps,
        schemes: dict[str, Scheme],
        dense: dict[int | None, DenseObserver],
    ) -> Iterator[LayerObserver | DenseObserver]:
        """Take the passes through each layer together, and yield observers until `schemes` and `dense` are used up."""
        text, *others = forwards
        for step in text.steps:
            with taps.off():
                beside = [next(forward.steps) for forward in others]
            if isinstance(step, LayerEnd):
                others = [forward for forward in others if not _are_sinks(forward, text)]
                if step.layer_index in dense:
                    yield dense[step.layer_index]
                    dense.pop(step.layer_index).release()
            else:
                activations = [step, *(one for one in beside if isinstance(one, LayerActivations))]
                if observer := self._run_experts(activations, schemes.pop(step.layer.name, None)):
                    yield observer
                del observer, activations
            if not schemes and not dense:
                return
        if schemes:
            raise MoeqError(
                f"transformers never runs {next(iter(schemes))}, so it cannot be calibrated. "
                "Give that layer the scheme bf16 under `layers` in a recipe."
            )
        for _ in text.logits():  # for the head's inputs
            pass
        yield from dense.values()

    def _run_experts(self, passes: list[LayerActivations], scheme: Scheme | None) -> LayerObserver | None:
        """Run a layer's experts once for all passes, of which the text's is first, and observe them for `scheme`."""
        joined = replace(
            passes[0],
            x=torch.cat([one.x for one in passes]),
            topk_ids=torch.cat([one.topk_ids for one in passes]),
            topk_weights=torch.cat([one.topk_weights for one in passes]),
        )
        sizes = [len(one.x) for one in passes]
        observer = LayerObserver(joined, sizes[0], scheme) if scheme else None
        outputs = run_source_experts(self.model.checkpoint, joined, observer.record if observer else None)
        for one, x, output in zip(passes, joined.x.split(sizes), outputs.split(sizes), strict=True):
            one.x, one.output = x, output  # so that the rows are held once
        if observer:
            self.token_counts[observer.layer.name] = observer.token_counts
        return observer


def _are_sinks(first_tokens: ForwardPass, text: ForwardPass) -> bool:
    """Return whether first tokens have become sinks, which are all alike and too large for an error to move."""
    return bool(first_tokens.hidden_norms().median() > SINK_GROWTH * text.hidden_norms().median())
