"""A batch of the source's experts run on random tokens, against which any quantization of them can be measured."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from moeq.checkpoint.layers import Layer
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.to_torch import load_experts
from moeq.families import activation_for_comparing
from moeq.formats.casts import dequantize, unquantized
from moeq.formats.elements import FP32
from moeq.formats.schemes import PLAIN, QuantSpec, Scheme
from moeq.formats.tensor import PROJECTIONS, Expert, QuantizedTensor
from moeq.quantizers.hadamard import rotate
from moeq.quantizers.rtn import quantize_expert
from moeq.runtime.backends.registry import REFERENCE_BACKEND, VERIFY_BACKENDS, BackendRequest
from moeq.runtime.expert_stack import ExpertStack
from moeq.runtime.layer import MoELayer
from moeq.runtime.mlp import ExpertMLP
from moeq.verification.bounds import (
    CALIBRATED_ALLOWANCE,
    FAR_OFF,
    SIZE_RATIO,
    activation_bound,
    output_bound,
    relative_error,
)
from moeq.verification.layers.matrix_values import matrix_values
from moeq.verification.layers.rounding_noise import rounding_noise
from moeq.verification.layers.weight_deviation import projection_deviations
from moeq.verification.served_weights import served_weights
from moeq.verification.transforms.basis import Basis

RANDOM_TOKENS_PER_EXPERT = 16
"""The number of random tokens on which each expert's output is compared."""


class ExpertDeviation(NamedTuple):
    """How far one expert's output and weights are from those of the source's expert."""

    error_energy: float
    """The sum of squares of the output's error."""
    signal_energy: float
    """The sum of squares of the source's output."""
    bound: float
    """The relative error of the output that the served scheme allows."""
    wrong_weights: list[str]
    """A clause for each matrix that is past its own bound, for each changed bias, and for an output's wrong size."""
    backend: str
    weight_error: float = math.inf
    """The root of the sum of squares of the matrices' relative errors, or infinity if they cannot be compared."""

    @property
    def relative(self) -> float:
        """The norm of the output's error, divided by the norm of the source's output."""
        return relative_error(self.error_energy, self.signal_energy)


class ReferenceExperts:
    """Some experts of one layer of the source, each with its own random tokens and its float32 output for them."""

    def __init__(
        self, source: Checkpoint, layer: Layer, indexes: Sequence[int], device: torch.device, basis: Basis | None = None
    ) -> None:
        """Run the experts. `basis` is that of the checkpoint whose experts will be measured."""
        self.shape, self.count, self.basis = layer.shape, len(indexes), basis or Basis()
        scheme = replace(PLAIN[FP32], down_rotation=layer.scheme.down_rotation)
        stored = load_experts(source, layer, indexes, device).projections
        weights = Expert.of({name: _in_float32(matrix) for name, matrix in stored.items()})
        self.source = ExpertStack(weights, scheme, activation_for_comparing(source.config, layer.index))
        generator = torch.Generator().manual_seed(indexes[0])
        x = torch.randn(self.count * RANDOM_TOKENS_PER_EXPERT, self.shape.hidden, generator=generator)
        x = (x * self.basis.source_gain).bfloat16().float().to(device)  # exact in whichever type a backend takes
        self.topk_ids = torch.arange(self.count, device=device).repeat_interleave(RANDOM_TOKENS_PER_EXPERT)[:, None]
        self.expected = self.basis.rotated(self._run(MoELayer(self.source, backend=REFERENCE_BACKEND), x))
        self.x = self.basis.inputs(x)

    def measure(
        self,
        weights: Expert[Tensor],
        stored: Scheme,
        served: Scheme,
        is_rtn: bool,
        backend: BackendRequest = VERIFY_BACKENDS,
        specs: Sequence[Mapping[str, QuantSpec]] | None = None,
    ) -> list[ExpertDeviation]:
        """Return the error of each expert in `weights`, a stack of quantized copies of these reference experts.

        The weights are judged as they are `stored`, and the output as it is `served`. `specs` gives each expert's own,
        where `stored` only says how they are read.
        """
        computed, scheme = served_weights(weights, stored, served)
        if scheme.activations is not None:  # static scales fit real activations, not random ones
            scheme = replace(scheme, activations=replace(scheme.activations, static=False))
        moe = MoELayer(ExpertStack(computed, scheme, self.source.activation), backend=backend)
        dtype = _input_dtype(moe)
        energies = self._energies(self._run(moe, self.x.to(dtype)))

        input_bound = activation_bound(scheme.activations, self.shape.hidden, dtype)
        intermediate_bound = activation_bound(scheme.activations, self.shape.intermediate, dtype)
        errors = []
        for position, (error_energy, signal_energy) in enumerate(energies):
            expert = weights.map(itemgetter(position))
            source_expert = self.source.weights.map(itemgetter(position))
            values = _dequantized(expert)
            source_values = _dequantized(self._rotated(source_expert, stored.down_rotation))
            own_specs = specs[position] if specs else dict.fromkeys(PROJECTIONS, stored.weights)
            deviations = projection_deviations(values, source_values, own_specs, is_rtn)
            weight_bounds = {name: deviation.bound for name, deviation in deviations.items()}
            if computed is not weights:
                rounded_again = _dequantized(computed.map(itemgetter(position)))
                again = projection_deviations(rounded_again, values, dict.fromkeys(PROJECTIONS, scheme.weights), True)
                weight_bounds = {name: math.hypot(bound, again[name].bound) for name, bound in weight_bounds.items()}
            wrong = [f"its {name} {deviation.problem}" for name, deviation in deviations.items() if deviation.problem]
            wrong += [f"the bias of its {name} is not the source's" for name in _changed_biases(expert, source_expert)]
            bound = output_bound(weight_bounds, input_bound, intermediate_bound)
            weight_error = math.hypot(*(deviation.error for deviation in deviations.values()))
            errors.append(ExpertDeviation(error_energy, signal_energy, bound, wrong, moe.backend, weight_error))
        return errors

    def measure_function(
        self, weights: Expert[Tensor], stored: Scheme, specs: Sequence[Mapping[str, QuantSpec]]
    ) -> list[ExpertDeviation]:
        """Return the error of each expert's output alone, for weights that need not be near the source's.

        Activations are not rounded, since smoothing fits their scales to real tokens and not to random ones.
        """
        stack = ExpertStack(weights, replace(stored, activations=None), self.source.activation)
        moe = MoELayer(stack, backend=VERIFY_BACKENDS)
        output = self._run(moe, self.x.to(_input_dtype(moe)))
        energies = self._energies(output)
        sizes = (output.view(self.count, -1).norm(dim=1) / self.expected.view(self.count, -1).norm(dim=1)).tolist()
        storing_error = activation_bound(None, self.shape.hidden, torch.bfloat16)  # of a scale in a norm, for one
        errors = []
        for position, x in enumerate(self.x.split(RANDOM_TOKENS_PER_EXPERT)):
            mlp = ExpertMLP.from_quantized(weights.map(itemgetter(position)).projections, self.source.activation)
            noise = rounding_noise(mlp, specs[position], x, stored.down_rotation)
            error_energy, signal_energy = energies[position]
            bound = min(CALIBRATED_ALLOWANCE * math.hypot(noise, storing_error), FAR_OFF)  # damage may raise the noise
            is_resized = sizes[position] > SIZE_RATIO or sizes[position] < 1 / SIZE_RATIO
            wrong = [f"its output is {sizes[position]:.3g} times as large as the source's"] if is_resized else []
            errors.append(ExpertDeviation(error_energy, signal_energy, bound, wrong, moe.backend))
        return errors

    def measure_rtn(self, stored: Scheme, served: Scheme) -> list[ExpertDeviation]:
        """Return the errors that the schemes themselves give these experts: those of a fresh RTN, in plain torch."""
        weights = quantize_expert(self._rotated(self.source.weights, 0), stored)
        return self.measure(weights, stored, served, is_rtn=True, backend=REFERENCE_BACKEND)

    def _run(self, moe: MoELayer, x: Tensor) -> Tensor:
        """Return a layer's output for the random tokens, each of which goes to its one expert with a weight of 1."""
        topk_weights = torch.ones_like(self.topk_ids, dtype=torch.float32)
        return moe.run_experts(x, self.topk_ids, topk_weights).double()

    def _energies(self, output: Tensor) -> list[list[float]]:
        """Return, for each expert, the sums of squares of an output's error and of the source's output."""
        error_and_signal = torch.stack([output - self.expected, self.expected], dim=-1)
        overflowed = ~self.expected.isfinite().all(1)  # where the source itself overflows, only weights can be compared
        error_and_signal[overflowed] = 0
        return error_and_signal.square().unflatten(0, (self.count, -1)).sum((1, 2)).tolist()

    def _rotated(self, expert: Expert[Tensor], down_rotation: int) -> Expert[Tensor]:
        """Return experts of the source with the given Hadamard rotation of `down` in place of their own."""
        if down_rotation == self.source.scheme.down_rotation:
            return expert
        down = rotate(rotate(dequantize(expert.down), self.source.scheme.down_rotation), down_rotation)
        return replace(expert, down=replace(unquantized(down), bias=expert.down.bias))


def _input_dtype(moe: MoELayer) -> torch.dtype:
    return torch.float32 if torch.float32 in moe.input_dtypes else torch.bfloat16


def _in_float32(matrix: QuantizedTensor[Tensor]) -> QuantizedTensor[Tensor]:
    return replace(unquantized(dequantize(matrix)), bias=matrix.bias)


def _dequantized(expert: Expert[Tensor]) -> dict[str, Tensor]:
    return {name: matrix_values(matrix) for name, matrix in expert.projections.items()}


def _changed_biases(found: Expert[Tensor], expected: Expert[Tensor]) -> list[str]:
    changed = []
    for name, matrix in found.projections.items():
        expected_bias = expected.projections[name].bias
        if matrix.bias is not None and (expected_bias is None or not matrix.bias.equal(expected_bias)):
            changed.append(name)
    return changed
