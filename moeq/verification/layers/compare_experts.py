"""The comparison of every expert with the source's: its weights, and its output through FusedMoE."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from moeq.checkpoint.layers import Layer
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.to_torch import stack_experts
from moeq.formats.schemes import SCHEMES, QuantSpec, Scheme
from moeq.formats.tensor import Expert
from moeq.modeling.threads import map_experts
from moeq.progress import progress_bar
from moeq.verification.arithmetic import operands_text
from moeq.verification.bounds import BACKEND_ALLOWANCE, CALIBRATED_ALLOWANCE, real_text_bound, relative_error
from moeq.verification.layers.reference_experts import ExpertDeviation, ReferenceExperts
from moeq.verification.result import LayerResult
from moeq.verification.structure.stored_values import StoredValueCheck
from moeq.verification.transforms.basis import Basis, Transforms

WEIGHTS_PER_BATCH = {"cpu": 1 << 22, "cuda": 1 << 28}
"""The number of weights that are compared at a time, by the type of device."""
CANCELLATION = 0.9
"""The share of its weights' errors under which an expert's output error shows that those errors cancel each other."""


class ExpertJudgement(NamedTuple):
    """One expert's error, and the faults found in it, if any."""

    error: ExpertDeviation
    faults: list[str]
    """A clause for each difference from the source that rounding cannot explain."""
    is_transformed: bool = False
    """Whether its weights are not the source's, and compute the same."""

    @property
    def is_ill_suited(self) -> bool:
        """Whether the bytes are right, and the output is past its bound all the same."""
        return not self.faults and self.error.relative > self.error.bound


class BetterScheme(NamedTuple):
    """A scheme that would suit an expert better. These sort by width, then by the relative error that they give."""

    bits: int
    error: float
    name: str


@dataclass
class ExpertComparison:
    """The comparison of every routed expert of a checkpoint with the source's, and the messages that it gives."""

    stored_values: StoredValueCheck
    source: Checkpoint
    served: Mapping[Scheme, Scheme]
    """The scheme that is computed, for each stored one."""
    device: torch.device
    is_rtn: bool
    """Whether the checkpoint is known to be an RTN of this very source."""
    transforms: Transforms | None = None
    """The transforms of another tool's checkpoint, or None if the weights must be near the source's."""
    transformed: int = 0
    """The number of experts that passed by what they compute alone."""
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    backends: set[str] = field(default_factory=set)

    def run(self) -> list[LayerResult]:
        """Compare every expert, and return the errors of each layer."""
        pairs = list(zip(self.stored_values.checkpoint.layers, self.source.layers, strict=True))
        total = sum(source_layer.shape.count * source_layer.codec.expert_bytes for _, source_layer in pairs)
        ranges = (one for layer in self.source.layers for one in self.source.expert_ranges(layer))
        with self.source.prefetch(ranges), progress_bar("Verifying", total) as progress:
            return [self._compare_layer(layer, source_layer, progress) for layer, source_layer in pairs]

    def _compare_layer(self, layer: Layer, source_layer: Layer, progress: tqdm) -> LayerResult:
        shape, served = layer.shape, self.served[layer.scheme]
        batch_size = max(WEIGHTS_PER_BATCH[self.device.type] // shape.weights_each, 1)
        batches = [range(start, min(start + batch_size, shape.count)) for start in range(0, shape.count, batch_size)]
        judgements: list[ExpertJudgement] = []
        for batch in map_experts(layer, self.device, partial(self._compare_batch, layer, source_layer), batches):
            judgements += batch
            progress.update(len(batch) * source_layer.codec.expert_bytes)

        for index, judgement in enumerate(judgements):
            if judgement.faults:
                self.problems.append(f"{_expert_name(layer, index)}: {'; '.join(judgement.faults)}.")
        self.transformed += sum(judgement.is_transformed for judgement in judgements)
        errors = [judgement.error for judgement in judgements]
        ill_suited = [index for index, judgement in enumerate(judgements) if judgement.is_ill_suited]
        if ill_suited:
            worst = max(ill_suited, key=lambda index: errors[index].relative)
            batch_number, position = divmod(worst, batch_size)
            reference = ReferenceExperts(self.source, source_layer, batches[batch_number], self.device)
            better = _better_scheme(reference, position, layer.scheme, errors[worst].relative)
            self.warnings.append(_ill_suited_warning(layer, served, worst, errors[worst], len(ill_suited) - 1, better))
        self.backends.update(error.backend for error in errors)
        return _layer_result(layer, served, errors)

    def _compare_batch(self, layer: Layer, source_layer: Layer, indexes: range) -> list[ExpertJudgement]:
        """Judge a batch of experts by their weights, or where those may have been transformed, by their outputs."""
        basis = self.transforms.of(layer) if self.transforms else Basis()
        reference = ReferenceExperts(self.source, source_layer, indexes, self.device, basis)
        weights = stack_experts(partial(self.stored_values.read_expert, layer), indexes, self.device)
        specs = [_stored_specs(layer, index) for index in indexes]
        if basis.is_changed:
            return [_judge_function(error) for error in reference.measure_function(weights, layer.scheme, specs)]
        judgements = self._judge_weights(layer, reference, weights, specs)
        if self.transforms is None or not any(judgement.error.wrong_weights for judgement in judgements):
            return judgements
        return list(map(_judge_again, judgements, reference.measure_function(weights, layer.scheme, specs)))

    def _judge_weights(
        self, layer: Layer, reference: ReferenceExperts, weights: Expert[Tensor], specs: list[dict[str, QuantSpec]]
    ) -> list[ExpertJudgement]:
        """Judge weights and outputs. An output past its bound is a fault unless a fresh RTN is about as far off."""
        served = self.served[layer.scheme]
        errors = reference.measure(weights, layer.scheme, served, self.is_rtn, specs=specs)
        if all(error.relative <= error.bound for error in errors):
            return [ExpertJudgement(error, error.wrong_weights) for error in errors]

        allowance = BACKEND_ALLOWANCE if self.is_rtn else CALIBRATED_ALLOWANCE
        judgements = []
        for error, rtn in zip(errors, reference.measure_rtn(layer.scheme, served), strict=True):
            limit = max(error.bound, allowance * rtn.relative)
            faults = list(error.wrong_weights)
            if error.relative > limit or math.isinf(error.relative):
                faults.append(_output_fault(error, limit))
            judgements.append(ExpertJudgement(error, faults))
        return judgements


def _stored_specs(layer: Layer, index: int) -> dict[str, QuantSpec]:
    """Return how each matrix of an expert is stored, which the scheme of a layer that is read as floats hides."""
    codec = layer.codec
    return {
        projection: codec.matrix(name, index).spec for name in codec.weight_names for projection in name.projections
    }


def _judge_function(error: ExpertDeviation) -> ExpertJudgement:
    """Judge an expert by its output alone."""
    faults = [*error.wrong_weights, *([_output_fault(error, error.bound)] if error.relative > error.bound else [])]
    return ExpertJudgement(error, faults, is_transformed=not faults)


def _judge_again(judgement: ExpertJudgement, function: ExpertDeviation) -> ExpertJudgement:
    """Clear an expert whose matrices are off in ways that cancel, as when scales were moved between up and down."""
    cancels = function.relative < CANCELLATION * judgement.error.weight_error
    if judgement.error.wrong_weights and cancels and not (again := _judge_function(function)).faults:
        return again
    return judgement


def _output_fault(error: ExpertDeviation, limit: float) -> str:
    return f"its output is off by {error.relative:.3g}, where the scheme allows {limit:.3g}"


def _layer_result(layer: Layer, served: Scheme, errors: list[ExpertDeviation]) -> LayerResult:
    worst = max(range(len(errors)), key=lambda index: errors[index].relative)
    error_energy = sum(error.error_energy for error in errors)
    signal_energy = sum(error.signal_energy for error in errors)
    return {
        "name": layer.name,
        "index": layer.index,
        "scheme": str(layer.scheme),
        "arithmetic": operands_text(layer.scheme, served),
        "relative_error": relative_error(error_energy, signal_energy),
        "worst_expert": worst,
        "bound": errors[worst].bound,
        "experts": [error.relative for error in errors],
    }


def _better_scheme(reference: ReferenceExperts, position: int, scheme: Scheme, error: float) -> BetterScheme | None:
    """Return the narrowest scheme that keeps one expert within its bound and halves its error, if any does."""
    candidates = []
    for other in SCHEMES.values():
        bits, block_size = other.weights.element.bits, max(*other.weights.block, 1)
        fits = reference.shape.hidden % block_size == 0 and reference.shape.intermediate % block_size == 0
        if fits and other != scheme and not other.static and bits >= scheme.weights.element.bits:
            found = reference.measure_rtn(other, other)[position]
            if found.relative <= min(found.bound, error / 2):
                candidates.append(BetterScheme(bits, found.relative, other.name))
    return min(candidates, default=None)


def _ill_suited_warning(
    layer: Layer, served: Scheme, index: int, error: ExpertDeviation, others: int, better: BetterScheme | None
) -> str:
    text = (
        f"{_expert_name(layer, index)} is stored rightly, but {_scheme_text(layer, served)} suits its weights badly: "
        f"its output is off by {error.relative:.3g}, where up to {error.bound:.3g} is usual."
    )
    if better is not None:
        text += f" With --scheme {better.name} it would be off by {better.error:.3g}."
    if others:
        text += f" The same holds, less badly, for {others} more of this layer's experts."
    return text


def _scheme_text(layer: Layer, served: Scheme) -> str:
    return str(served) if served == layer.scheme else operands_text(layer.scheme, served)


def _expert_name(layer: Layer, index: int) -> str:
    return f"Expert {index} of layer {layer.index} ({layer.name})"


def real_text_problems(layer: Layer, row: LayerResult, served: Scheme, where: str) -> Iterator[str]:
    """Yield a message if a layer is far off on the real text that `where` names.

    Its median expert must be too, since one attention sink among the sampled tokens can outweigh all the others.
    """
    bound = real_text_bound(max(row["bound"], row["relative_error"]), served.static)
    visited = [error for error in row["real_experts"] if error is not None]
    if visited and min(row["real_error"], median(visited)) > bound:
        if served.static:
            cause = "Its static input scales do not fit the activations. Calibrate again, or use dynamic ones."
        else:
            cause = f"{_scheme_text(layer, served)} does not suit this model's activations. Use a wider scheme."
        yield (
            f"Layer {layer.index} ({layer.name}) is off by {row['real_error']:.3g}{where}, "
            f"where {bound:.3g} is allowed. {cause}"
        )
