"""The calibration pass: text goes through the source a layer at a time, and an observer keeps what its experts read.

Every layer reads the source's own activations, so no expert's bytes depend on how another was rounded.
"""

import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from statistics import median_low

import torch
from torch import Tensor

from moeq.calibration.dense_observer import DenseObserver, attach_observers
from moeq.checkpoint.attention import Attention
from moeq.checkpoint.module_groups import ModuleGroup
from moeq.checkpoint.reader import Checkpoint
from moeq.errors import MoeqError
from moeq.formats.schemes import Scheme
from moeq.modeling.layerwise import ForwardPass, LayerActivations, LayerEnd, LayerwiseModel
from moeq.modeling.source_experts import gather_inputs, run_source_experts, tokens_by_expert
from moeq.modeling.taps import Taps
from moeq.modeling.text.calibration_set import CalibrationSet
from moeq.modeling.text.tokenizer import load_tokenizer
from moeq.quantizers.hadamard import rotate
from moeq.quantizers.hessian import HessianStats, expert_stats
from moeq.quantizers.rtn import input_scale_for

log = logging.getLogger("moeq")

FEW_TOKENS = 32
"""The number of tokens under which an expert counts as rarely visited."""


class LayerObserver:
    """The inputs of one layer's routed experts on the calibration text.

    It keeps the tokens' rows, from which an expert's Hessians are made when that expert is rounded. All the Hessians
    of a DeepSeek-V3 layer would take 52 GB.
    """

    def __init__(self, activations: LayerActivations, scheme: Scheme, hessians: bool) -> None:
        """Prepare to observe for `scheme`. Without `hessians`, only the ranges for static scales are kept."""
        self.layer = activations.layer
        self.device = activations.x.device
        self.scheme = scheme
        self.gives_hessians = hessians
        self._activations = activations
        self._routed = tokens_by_expert(activations)
        self._down_inputs: dict[int, Tensor] = {}
        self._gate_up_absmaxes: list[Tensor] = []
        self._down_absmaxes: list[Tensor] = []

    @property
    def token_counts(self) -> list[int]:
        """The number of tokens that were routed to each expert."""
        return [len(routed.tokens) for routed in self._routed]

    def record(self, index: int, down_input: Tensor) -> None:
        """Keep what is needed of the input [n, I] of an expert's `down`. Threads may record different experts."""
        down_input = rotate(down_input, self.scheme.down_rotation)
        if self.gives_hessians:
            self._down_inputs[index] = down_input.bfloat16()
        if self.scheme.static and len(down_input):
            rows, _ = gather_inputs(self._activations, self._routed[index])
            self._gate_up_absmaxes.append(rows.abs().max())
            self._down_absmaxes.append(down_input.abs().max())

    def hessian_stats(self, index: int) -> tuple[HessianStats, HessianStats]:
        """Return the statistics of an expert's inputs: those of gate and up, and those of down."""
        rows, output_weights = gather_inputs(self._activations, self._routed[index])
        return expert_stats(rows, self._down_inputs[index].float(), output_weights[:, 0])

    def input_scales(self) -> dict[str, Tensor]:
        """Return the static activation scale [1, 1] of each projection, or nothing if the scheme has none.

        All experts share them: engines keep only a layer's largest, and one expert's few tokens give too small a range.
        """
        spec = self.scheme.activations
        if spec is None or not spec.static:
            return {}
        if self._down_absmaxes:
            gate_up_absmax, down_absmax = (
                torch.stack(self._gate_up_absmaxes).max(),
                torch.stack(self._down_absmaxes).max(),
            )
        else:  # every token went to an expert without weights
            gate_up_absmax = down_absmax = self._activations.x.abs().max()
        gate_up = input_scale_for(gate_up_absmax, spec)
        return {"gate": gate_up, "up": gate_up, "down": input_scale_for(down_absmax, spec)}


class CalibrationPass:
    """One pass of the calibration texts through the source model."""

    def __init__(self, source: Checkpoint, texts: CalibrationSet, device: str) -> None:
        self._source = source
        self._device = device
        self._windows = texts.windows(load_tokenizer(source))
        self._token_counts: list[int] = []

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
        of `groups` or `attentions`.
        """
        model = LayerwiseModel(self._source, self._device)
        dense = attach_observers(Taps(model.meta_model.model), groups, attentions, hessians)
        with model.start(self._windows) as forward:
            yield self._observers(forward, dict(schemes), hessians, dense)

    def coverage(self) -> dict[str, int]:
        """Return how many tokens the observed experts saw, and warn if many of them saw few."""
        counts = self._token_counts
        if not counts:
            return {"tokens": self._windows.numel()}
        few = len([count for count in counts if count < FEW_TOKENS])
        if few > len(counts) / 10:
            log.warning(
                f"{few:,} of {len(counts):,} experts saw under {FEW_TOKENS} tokens, so they gain little from "
                "calibration. Give a longer or more varied text."
            )
        return {
            "tokens": self._windows.numel(),
            "experts": len(counts),
            "median_tokens_each": median_low(counts),
            "fewest_tokens": min(counts),
            "rarely_visited": few - counts.count(0),
            "never_visited": counts.count(0),
        }

    def _observers(
        self, forward: ForwardPass, schemes: dict[str, Scheme], hessians: bool, dense: dict[int | None, DenseObserver]
    ) -> Iterator[LayerObserver | DenseObserver]:
        """Run the source's experts at each layer, and yield observers until `schemes` and `dense` are used up."""
        for step in forward.steps:
            if isinstance(step, LayerEnd):
                if step.layer_index in dense:
                    yield dense[step.layer_index]
                    dense.pop(step.layer_index).release()
            elif step.layer.name in schemes:
                observer = LayerObserver(step, schemes.pop(step.layer.name), hessians)
                step.output = run_source_experts(self._source, step, observer.record)
                self._token_counts += observer.token_counts
                yield observer
                del observer
            else:
                step.output = run_source_experts(self._source, step)
            if not schemes and not dense:
                return
        if schemes:
            raise MoeqError(
                f"transformers never runs {next(iter(schemes))}, so it cannot be calibrated. "
                "Give that layer the scheme bf16 under `layers` in a recipe."
            )
        for _ in forward.logits():  # for the head's inputs
            pass
        yield from dense.values()
