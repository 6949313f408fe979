"""The comparison of every expert with the source's: its weights, and its output through FusedMoE."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from statistics import median
from typing import NamedTuple

import torch
from tqdm import tqdm

from moeq.checkpoint.layers import Layer
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.to_torch import stack_experts
from moeq.formats.schemes import SCHEMES, Scheme
from moeq.modeling.threads import map_experts
from moeq.progress import progress_bar
from moeq.verification.bounds import BACKEND_ALLOWANCE, CALIBRATED_ALLOWANCE, real_text_bound, relative_error
from moeq.verification.layers.reference_experts import ExpertError, Probe
from moeq.verification.result import LayerResult
from moeq.verification.structure.stored_values import StoredValues

WEIGHTS_PER_BATCH = {"cpu": 1 << 22, "cuda": 1 << 28}


class Outcome(NamedTuple):
    """One expert's error, and what explains it."""

    error: ExpertError
    faults: list[str]
    """A clause for each thing that right bytes cannot explain."""

    @property
    def is_ill_suited(self) -> bool:
        """Whether the bytes are right, and the output is past its bound all the same."""
        return not self.faults and self.error.relative > self.error.bound


@dataclass
class LayerComparison:
    """Compares a checkpoint's experts with the source's, and gathers what it finds."""

    stored: StoredValues
    source: Checkpoint
    device: torch.device
    rounded_nearest: bool
    """The checkpoint is known to be an RTN of this very source."""
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    backends: set[str] = field(default_factory=set)

    def run(self) -> list[LayerResult]:
        """Return one row for each layer."""
        pairs = list(zip(self.stored.checkpoint.layers, self.source.layers, strict=True))
        total = sum(original.shape.count * original.codec.expert_bytes for _, original in pairs)
        with progress_bar("Verifying", total) as progress:
            return [self._compare_layer(layer, original, progress) for layer, original in pairs]

    def _compare_layer(self, layer: Layer, original: Layer, progress: tqdm) -> LayerResult:
        shape = layer.shape
        size = max(WEIGHTS_PER_BATCH[self.device.type] // shape.weights_each, 1)
        batches = [range(start, min(start + size, shape.count)) for start in range(0, shape.count, size)]
        outcomes: list[Outcome] = []
        for batch in map_experts(layer, self.device, partial(self._compare_batch, layer, original), batches):
            outcomes += batch
            progress.update(len(batch) * original.codec.expert_bytes)

        for index, outcome in enumerate(outcomes):
            if outcome.faults:
                self.problems.append(f"{_expert_name(layer, index)}: {'; '.join(outcome.faults)}.")
        errors = [outcome.error for outcome in outcomes]
        if ill_suited := [index for index, outcome in enumerate(outcomes) if outcome.is_ill_suited]:
            index = max(ill_suited, key=lambda index: errors[index].relative)
            probe = Probe(self.source, original, batches[index // size], self.device)
            remedy = _better_scheme(probe, index % size, layer.scheme, errors[index].relative)
            self.warnings.append(_ill_suited_warning(layer, index, errors[index], len(ill_suited) - 1, remedy))
        self.backends.update(error.backend for error in errors)
        return _layer_result(layer, errors)

    def _compare_batch(self, layer: Layer, original: Layer, indexes: range) -> list[Outcome]:
        """Return the outcomes of some experts. An output past its bound is a fault unless a fresh RTN is as far off."""
        probe, scheme = Probe(self.source, original, indexes, self.device), layer.scheme
        weights = stack_experts(partial(self.stored.read_expert, layer), indexes, self.device)
        errors = probe.measure(weights, scheme, self.rounded_nearest)
        if all(error.relative <= error.bound for error in errors):
            return [Outcome(error, error.wrong_weights) for error in errors]

        allowance = BACKEND_ALLOWANCE if self.rounded_nearest else CALIBRATED_ALLOWANCE
        outcomes = []
        for error, rtn in zip(errors, probe.measure_rtn(scheme), strict=True):
            limit = max(error.bound, allowance * rtn.relative)
            faults = list(error.wrong_weights)
            if error.relative > limit or math.isinf(error.relative):
                faults.append(f"its output is off by {error.relative:.3g}, where the scheme allows {limit:.3g}")
            outcomes.append(Outcome(error, faults))
        return outcomes


def _layer_result(layer: Layer, errors: list[ExpertError]) -> LayerResult:
    worst = max(range(len(errors)), key=lambda index: errors[index].relative)
    error_energy = sum(error.error_energy for error in errors)
    signal_energy = sum(error.signal_energy for error in errors)
    return {
        "name": layer.name,
        "index": layer.index,
        "scheme": str(layer.scheme),
        "relative_error": relative_error(error_energy, signal_energy),
        "worst_expert": worst,
        "bound": errors[worst].bound,
        "experts": [error.relative for error in errors],
    }


def _better_scheme(probe: Probe, position: int, scheme: Scheme, error: float) -> tuple[str, float] | None:
    """Return the narrowest scheme that keeps one expert within its bound and halves its error, and that error."""
    choices = []
    for other in SCHEMES.values():
        bits, block_size = other.weights.element.bits, max(*other.weights.block, 1)
        fits = probe.shape.hidden % block_size == 0 and probe.shape.intermediate % block_size == 0
        if fits and not other.static and bits >= scheme.weights.element.bits:
            found = probe.measure_rtn(other)[position]
            if found.relative <= min(found.bound, error / 2):
                choices.append((bits, found.relative, other.name))
    if not choices:
        return None
    _, least_error, name = min(choices)
    return name, least_error


def _ill_suited_warning(
    layer: Layer, index: int, error: ExpertError, others: int, remedy: tuple[str, float] | None
) -> str:
    text = (
        f"{_expert_name(layer, index)} is stored rightly, but {layer.scheme} suits its weights badly: "
        f"its output is off by {error.relative:.3g}, where up to {error.bound:.3g} is usual."
    )
    if remedy is not None:
        text += " With --scheme {} it would be off by {:.3g}.".format(*remedy)
    if others:
        text += f" The same holds, less badly, for {others} more of this layer's experts."
    return text


def _expert_name(layer: Layer, index: int) -> str:
    return f"Expert {index} of layer {layer.index} ({layer.name})"


def real_text_problems(layer: Layer, row: LayerResult, weights_only: bool) -> Iterator[str]:
    """Yield a message if a layer is far off on real text.

    Its median expert must be too, since one attention sink among the sampled tokens can outweigh all the others.
    """
    static_scales = layer.scheme.static and not weights_only
    bound = real_text_bound(max(row["bound"], row["relative_error"]), static_scales)
    visited = [error for error in row["real_experts"] if error is not None]
    if visited and min(row["real_error"], median(visited)) > bound:
        if static_scales:
            cause = "Its static input scales do not fit the activations. Calibrate again, or use dynamic ones."
        else:
            cause = f"{layer.scheme} does not suit this model's activations. Use a wider scheme."
        yield (
            f"Layer {layer.index} ({layer.name}) is off by {row['real_error']:.3g} on the text, "
            f"where {bound:.3g} is allowed. {cause}"
        )
