"""Every expert of every layer against the source: its weights, and its output through FusedMoE."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from moeq.checkpoint.documents import Json
from moeq.checkpoint.layers import Layer
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.to_torch import has_tensor, load_experts, load_tensor, stack_experts
from moeq.formats.codecs import dequantize
from moeq.formats.numbers import BF16
from moeq.formats.schemes import Grid, Scheme
from moeq.formats.tensor import Expert
from moeq.model.threads import map_experts
from moeq.progress import Progress
from moeq.quantizers.hadamard import rotate
from moeq.runtime.experts import Experts
from moeq.runtime.layer import FusedMoE
from moeq.runtime.load import activation_of
from moeq.verification.bounds import activation_error, output_error
from moeq.verification.structure import recoded_modules, stored_problems
from moeq.verification.weights import Deviation, deviations

TOKENS_PER_EXPERT = 16
WEIGHTS_PER_BATCH = {"cpu": 1 << 22, "cuda": 1 << 28}


class Outcome(NamedTuple):
    """Of one expert: the sums of squares of its output's error and of the source's output, and their ratio's bound."""

    error: float
    signal: float
    bound: float
    problems: list[str]


@dataclass
class ExpertCheck:
    """`ours` says that moeq wrote the checkpoint, and `rounded_nearest` that it did so from this very source."""

    checkpoint: Checkpoint
    source: Checkpoint
    device: torch.device
    ours: bool
    rounded_nearest: bool
    problems: list[str] = field(default_factory=list)
    backends: set[str] = field(default_factory=set)

    def run(self) -> list[Json]:
        """One row for each layer."""
        self.problems += self._linear_problems()
        pairs = list(zip(self.checkpoint.layers, self.source.layers, strict=True))
        total = sum(original.codec.shape.count * original.codec.expert_bytes for _, original in pairs)
        with Progress("Verifying", total) as progress:
            return [self._layer(layer, original, progress) for layer, original in pairs]

    def _layer(self, layer: Layer, original: Layer, progress: Progress) -> Json:
        shape, outcomes = layer.codec.shape, []
        size = max(WEIGHTS_PER_BATCH[self.device.type] // shape.weights_each, 1)
        batches = [range(shape.count)[start : start + size] for start in range(0, shape.count, size)]
        for batch in map_experts(layer, self.device, lambda some: list(self._batch(layer, original, some)), batches):
            outcomes += batch
            progress.advance(len(batch) * original.codec.expert_bytes)
        self.problems += [problem for outcome in outcomes for problem in outcome.problems]
        errors = [_relative(outcome.error, outcome.signal) for outcome in outcomes]
        worst = max(range(shape.count), key=errors.__getitem__)
        return {
            "name": layer.name,
            "index": layer.index,
            "scheme": str(layer.codec.scheme),
            "relative_error": _relative(sum(one.error for one in outcomes), sum(one.signal for one in outcomes)),
            "worst_expert": worst,
            "bound": outcomes[worst].bound,
            "experts": errors,
        }

    def _batch(self, layer: Layer, original: Layer, indexes: Sequence[int]) -> Iterator[Outcome]:
        problems: dict[int, list[str]] = {}

        def read(index: int) -> Expert:
            expert = self.checkpoint.read_expert(layer, index)
            problems[index] = list(stored_problems(self.checkpoint, layer, index, expert, self.ours))
            return expert

        found = stack_experts(read, indexes, self.device)
        expected = load_experts(self.source, original, indexes, self.device)
        shape, scheme = layer.codec.shape, _with_dynamic_activations(layer.codec.scheme)
        activation = activation_of(self.source, layer.index)
        moe = FusedMoE(Experts(found, scheme, activation))
        reference = Experts(expected, replace(original.codec.scheme, activations=None), activation)
        self.backends.add(moe.backend)

        generator = torch.Generator().manual_seed(indexes[0])
        x = torch.randn(len(indexes) * TOKENS_PER_EXPERT, shape.hidden, generator=generator)
        x = x.to(self.device, torch.float32 if moe.backend == "torch" else torch.bfloat16)
        ids = torch.arange(len(indexes), device=self.device).repeat_interleave(TOKENS_PER_EXPERT)[:, None]
        routing = ids, torch.ones_like(ids, dtype=torch.float32)
        wanted = FusedMoE(reference, backend="torch").run_experts(x.float(), *routing).double()
        both = torch.stack([moe.run_experts(x, *routing) - wanted, wanted], dim=-1)
        both[~wanted.isfinite().all(1)] = 0  # where the source itself overflows, only weights can be compared
        energies = both.square().unflatten(0, (len(indexes), -1)).sum((1, 2)).tolist()

        inputs, hidden = (activation_error(scheme.activations, k, x.dtype) for k in (shape.hidden, shape.intermediate))
        for position, (index, energy) in enumerate(zip(indexes, energies, strict=True)):
            ours, theirs = (stack.map(lambda part, at=position: part[at]) for stack in (found, expected))  # type: ignore[misc]
            weights = self._weights(ours, scheme, theirs, original.codec.scheme)
            bound = output_error({name: one.bound for name, one in weights.items()}, inputs, hidden)
            causes = [f"its {name} {one.problem}" for name, one in weights.items() if one.problem]
            causes += [f"the bias of its {name} is not the source's" for name in _changed_biases(ours, theirs)]
            if not _relative(*energy) <= bound:
                causes.append(f"its output is off by {_relative(*energy):.3g}, where the scheme allows {bound:.3g}")
            if causes:
                problems[index].append(f"Expert {index} of layer {layer.index} ({layer.name}): {'; '.join(causes)}.")
            yield Outcome(energy[0], energy[1], bound, problems[index])

    def _weights(self, ours: Expert, scheme: Scheme, theirs: Expert, original: Scheme) -> dict[str, Deviation]:
        found, source = ({name: dequantize(m) for name, m in one.projections.items()} for one in (ours, theirs))
        if scheme.down_rotation != original.down_rotation:
            source["down"] = rotate(rotate(source["down"], original.down_rotation), scheme.down_rotation)
        return deviations(found, source, scheme.weights, self.rounded_nearest)

    def _linear_problems(self) -> Iterator[str]:
        for module in recoded_modules(self.checkpoint, self.source):
            name, sides = f"{module}.weight", (self.checkpoint, self.source)
            if not all(has_tensor(side, name) for side in sides):
                yield f"Module {module} is in only one of the checkpoint and its source."
                continue
            found, source = (load_tensor(side, name).to(self.device, torch.float32) for side in sides)
            linear = self.checkpoint.linears.get(module)
            if found.shape != source.shape:
                yield f"Module {module} is {list(found.shape)}, and in the source it is {list(source.shape)}."
                continue
            grid = linear.scheme.weights if linear else Grid(BF16)
            if problem := deviations({"down": found}, {"down": source}, grid, False)["down"].problem:
                yield f"Module {module} {problem}."


def _with_dynamic_activations(scheme: Scheme) -> Scheme:
    """Calibrated ranges fit real activations, not random ones. The full verify uses the stored scales."""
    return replace(scheme, activations=scheme.activations and replace(scheme.activations, static=False))


def _changed_biases(ours: Expert[Tensor], theirs: Expert[Tensor]) -> list[str]:
    pairs = {name: (matrix.bias, theirs.projections[name].bias) for name, matrix in ours.projections.items()}
    return [name for name, (one, other) in pairs.items() if one is not None and (other is None or not one.equal(other))]


def _relative(error: float, signal: float) -> float:
    """NaN becomes infinity, so that it sorts as the worst."""
    if error == 0:
        return 0.0
    return math.sqrt(error / signal) if signal and not math.isnan(error) else math.inf
