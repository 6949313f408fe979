"""A few of the source's experts on random tokens, against which any quantization of them can be measured."""

from collections.abc import Sequence
from dataclasses import replace
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from moeq.checkpoint.layers import Layer
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.to_torch import load_experts
from moeq.families import activation_of
from moeq.formats.casts import dequantize, unquantized
from moeq.formats.schemes import Scheme
from moeq.formats.tensor import Expert
from moeq.quantizers.hadamard import rotate
from moeq.quantizers.rtn import quantize_expert
from moeq.runtime.backends.registry import REFERENCE_BACKEND, VERIFY_BACKENDS, BackendRequest
from moeq.runtime.expert_stack import ExpertStack
from moeq.runtime.layer import MoELayer
from moeq.verification.bounds import activation_bound, output_bound, relative_error
from moeq.verification.layers.weight_error import deviations

TOKENS_PER_EXPERT = 16


class ExpertError(NamedTuple):
    """How far one expert is from the source's."""

    error_energy: float
    signal_energy: float
    """The sums of squares of the output's error, and of the source's output."""
    bound: float
    """The relative error of the output that the scheme allows."""
    wrong_weights: list[str]
    """A clause for each matrix that is past its own bound, and for each changed bias."""
    backend: str

    @property
    def relative(self) -> float:
        """The output's relative error."""
        return relative_error(self.error_energy, self.signal_energy)


class Probe:
    """The experts `indexes` of one of the source's layers, each with its own random tokens."""

    def __init__(self, source: Checkpoint, layer: Layer, indexes: Sequence[int], device: torch.device) -> None:
        self.shape, self.count = layer.shape, len(indexes)
        scheme = replace(layer.scheme, activations=None)
        self.source = ExpertStack(
            load_experts(source, layer, indexes, device), scheme, activation_of(source.config, layer.index)
        )
        generator = torch.Generator().manual_seed(indexes[0])
        x = torch.randn(self.count * TOKENS_PER_EXPERT, self.shape.hidden, generator=generator)
        self.x = x.bfloat16().float().to(device)  # exact in whichever type a backend takes
        self.topk_ids = torch.arange(self.count, device=device).repeat_interleave(TOKENS_PER_EXPERT)[:, None]
        self.expected = self._run(MoELayer(self.source, backend=REFERENCE_BACKEND), torch.float32)

    def measure(
        self, weights: Expert[Tensor], scheme: Scheme, rounded_nearest: bool, backend: BackendRequest = VERIFY_BACKENDS
    ) -> list[ExpertError]:
        """Return the error of each of the stacked `weights`, which stand for the source's experts."""
        if scheme.activations is not None:  # static scales fit real activations, not random ones
            scheme = replace(scheme, activations=replace(scheme.activations, static=False))
        moe = MoELayer(ExpertStack(weights, scheme, self.source.activation), backend=backend)
        dtype = torch.float32 if torch.float32 in moe.input_dtypes else torch.bfloat16
        both = torch.stack([self._run(moe, dtype) - self.expected, self.expected], dim=-1)
        both[~self.expected.isfinite().all(1)] = 0  # where the source itself overflows, only weights can be compared
        energies = both.square().unflatten(0, (self.count, -1)).sum((1, 2)).tolist()

        input_bound = activation_bound(scheme.activations, self.shape.hidden, dtype)
        hidden_bound = activation_bound(scheme.activations, self.shape.intermediate, dtype)
        errors = []
        for position, (error_energy, signal_energy) in enumerate(energies):
            found, expected = weights.map(itemgetter(position)), self.source.weights.map(itemgetter(position))
            values = _dequantized(found), _dequantized(self._rotated(expected, scheme.down_rotation))
            matrices = deviations(*values, scheme.weights, rounded_nearest)
            bound = output_bound({name: one.bound for name, one in matrices.items()}, input_bound, hidden_bound)
            wrong = [f"its {name} {one.problem}" for name, one in matrices.items() if one.problem]
            wrong += [f"the bias of its {name} is not the source's" for name in _changed_biases(found, expected)]
            errors.append(ExpertError(error_energy, signal_energy, bound, wrong, moe.backend))
        return errors

    def measure_rtn(self, scheme: Scheme) -> list[ExpertError]:
        """Return the errors that `scheme` itself gives these experts: those of a fresh RTN, in plain torch."""
        weights = quantize_expert(self._rotated(self.source.weights, 0), scheme)
        return self.measure(weights, scheme, rounded_nearest=True, backend=REFERENCE_BACKEND)

    def _run(self, moe: MoELayer, dtype: torch.dtype) -> Tensor:
        topk_weights = torch.ones_like(self.topk_ids, dtype=torch.float32)
        return moe.run_experts(self.x.to(dtype), self.topk_ids, topk_weights).double()

    def _rotated(self, expert: Expert[Tensor], down_rotation: int) -> Expert[Tensor]:
        """Return experts of the source with the given Hadamard rotation of `down` in place of their own."""
        if down_rotation == self.source.scheme.down_rotation:
            return expert
        down = rotate(rotate(dequantize(expert.down), self.source.scheme.down_rotation), down_rotation)
        return replace(expert, down=replace(unquantized(down), bias=expert.down.bias))


def _dequantized(expert: Expert[Tensor]) -> dict[str, Tensor]:
    return {name: dequantize(matrix) for name, matrix in expert.projections.items()}


def _changed_biases(found: Expert[Tensor], expected: Expert[Tensor]) -> list[str]:
    changed = []
    for name, matrix in found.projections.items():
        expected_bias = expected.projections[name].bias
        if matrix.bias is not None and (expected_bias is None or not matrix.bias.equal(expected_bias)):
            changed.append(name)
    return changed
