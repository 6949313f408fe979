"""Rounding with a layer's activations: the step between a task's numpy matrices and scale search or GPTQ in torch."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moeq.calibration.dense_observer import DenseObserver
from moeq.calibration.observers import LayerObserver
from moeq.checkpoint.module_groups import ModuleGroup
from moeq.checkpoint.smoothed import expert_smoothing, smooth_matrices
from moeq.checkpoint.to_torch import as_tensor
from moeq.formats.casts import dequantize
from moeq.formats.schemes import Scheme
from moeq.formats.tensor import QuantizedTensor
from moeq.quantizers.calibrated import MatrixGroup, batch_size, quantize_groups
from moeq.quantizers.hadamard import rotate

Matrices = dict[str, QuantizedTensor[np.ndarray]]


class PreparedExpert(NamedTuple):
    """One expert on the device: its float32 weights with the statistics of their inputs, and its biases."""

    gate_up: MatrixGroup
    down: MatrixGroup
    biases: Mapping[str, Tensor | None]


class CalibratedRounding:
    """The rounding of one layer's experts by `method`, on the inputs that an observer saw."""

    def __init__(self, observer: LayerObserver, method: str) -> None:
        self._observer = observer
        self._method = method
        self.device = observer.device
        self._input_scales = observer.input_scales()

    def takes_over(self, needs_rounding: bool) -> bool:
        """Return whether an expert is rounded here. A smoothed one is, even if its codes are in the scheme already."""
        return self._observer.smoothing is not None or (needs_rounding and self._method != "nearest")

    @property
    def batch_size(self) -> int:
        """The number of experts that are solved at once, and so the most whose Hessians exist on one thread."""
        if self._method != "gptq":
            return 1
        shape = self._observer.layer.shape
        return batch_size(shape.hidden, shape.intermediate, self._observer.device)

    def prepare(self, index: int, matrices: Mapping[str, QuantizedTensor[np.ndarray]], rotation: int) -> PreparedExpert:
        """Dequantize an expert on the device, smooth it, rotate its `down`, and pair its weights with their inputs."""
        on_device = _on_device(matrices, self.device)
        if (smoothing := self._observer.smoothing) is not None:
            on_device = smooth_matrices(on_device, expert_smoothing(smoothing, index, self.device))
        weights = {name: dequantize(matrix) for name, matrix in on_device.items()}
        down = {"down": rotate(weights.pop("down"), rotation)}
        gate_up_stats, down_stats = self._observer.hessian_stats(index)
        biases = {name: matrix.bias for name, matrix in on_device.items()}
        return PreparedExpert(MatrixGroup(weights, gate_up_stats), MatrixGroup(down, down_stats), biases)

    def solve(self, experts: Sequence[PreparedExpert]) -> Iterator[dict[str, QuantizedTensor[np.ndarray]]]:
        """Quantize a batch of experts together, and yield each one's matrices."""
        spec = self._observer.scheme.weights
        gate_ups = quantize_groups([expert.gate_up for expert in experts], spec, self._method)
        downs = quantize_groups([expert.down for expert in experts], spec, self._method)
        for expert, gate_up, down in zip(experts, gate_ups, downs, strict=True):
            matrices = gate_up | down
            yield {name: replace(matrix, bias=expert.biases[name]).map(_to_numpy) for name, matrix in matrices.items()}

    def with_input_scales(
        self, index: int, matrices: Mapping[str, QuantizedTensor[np.ndarray]]
    ) -> dict[str, QuantizedTensor[np.ndarray]]:
        """Return an expert's matrices with the static activation scales that its scheme has: its own or the layer's."""
        scales = self._input_scales
        if self._observer.scheme.expert_input_scales:
            scales = self._observer.own_input_scales(index, scales)
        arrays = {name: _to_numpy(scale) for name, scale in scales.items()}
        return {name: replace(matrix, input_scale=arrays.get(name)) for name, matrix in matrices.items()}


class DenseCalibration:
    """The rounding of one decoder layer's linear modules by `method`, and its scales, from what an observer saw."""

    def __init__(self, observer: DenseObserver, method: str, device: str) -> None:
        self.observer = observer
        self._method = method
        self._device = torch.device(device)

    def round(self, group: ModuleGroup, scheme: Scheme, matrices: Matrices) -> Matrices | None:
        """Return a group's matrices quantized by their inputs, or None if it is left to RTN."""
        stats = self.observer.hessian_stats(group)
        if stats is None:
            return None
        weights = {module: dequantize(matrix) for module, matrix in _on_device(matrices, self._device).items()}
        (quantized,) = quantize_groups([MatrixGroup(weights, stats)], scheme.weights, self._method)
        return {module: matrix.map(_to_numpy) for module, matrix in quantized.items()}

    def with_input_scale(self, group: ModuleGroup, scheme: Scheme, matrices: Matrices) -> Matrices:
        """Return a group's matrices with their one static activation scale, if `scheme` has it."""
        scale = self.observer.input_scale(group, scheme)
        if scale is None:
            return matrices
        return {module: replace(matrix, input_scale=_to_numpy(scale)) for module, matrix in matrices.items()}


def _on_device(
    matrices: Mapping[str, QuantizedTensor[np.ndarray]], device: torch.device
) -> dict[str, QuantizedTensor[Tensor]]:
    return {name: matrix.map(lambda part: as_tensor(part).to(device)) for name, matrix in matrices.items()}


def _to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.contiguous().cpu().numpy()
