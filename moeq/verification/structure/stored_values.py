"""The checks of stored values that need no source: finite codes and scales, exact padding, sane input scales."""

from collections.abc import Iterator
from functools import cache

import numpy as np

from moeq.checkpoint.layers import Layer
from moeq.checkpoint.reader import Checkpoint
from moeq.errors import MoeqError
from moeq.formats.codec import Read
from moeq.formats.finite import is_finite
from moeq.formats.tensor import Expert, QuantizedTensor
from moeq.verification.structure.input_scales import input_scale_problems
from moeq.verification.structure.odd_experts import MatrixSize, Oddity, odd_experts


class StoredValueCheck:
    """The check of the stored codes and scales of every expert and quantized linear.

    An expert is checked as it is read, so that this and the comparison with the source share one read.
    """

    def __init__(self, checkpoint: Checkpoint, written_by_moeq: bool, finds_oddities: bool) -> None:
        self.checkpoint, self.written_by_moeq, self.finds_oddities = checkpoint, written_by_moeq, finds_oddities
        self._problems: dict[tuple[str, int], list[str]] = {}
        self._input_scales: dict[tuple[str, int], dict[str, float]] = {}
        self._sizes: dict[tuple[str, int], dict[str, MatrixSize]] = {}

    def read_expert(self, layer: Layer, index: int) -> Expert[np.ndarray]:
        """Read an expert, and note its problems for `problems`. Many threads may call this."""
        read = cache(self.checkpoint.read)
        expert = layer.codec.decode(layer.name, index, read)
        self._problems[layer.name, index] = list(self._expert_problems(layer, index, expert, read))
        self._input_scales[layer.name, index] = {
            name: matrix.input_scale.item()
            for name, matrix in expert.projections.items()
            if matrix.input_scale is not None
        }
        if self.finds_oddities and layer.is_quantized and not self._problems[layer.name, index]:
            self._sizes[layer.name, index] = {name: MatrixSize.of(one) for name, one in expert.projections.items()}
        return expert

    def oddities(self) -> Iterator[Oddity]:
        """Yield what is odd in each quantized layer that has no problem. Call `problems` first, which reads all."""
        for layer in self.checkpoint.layers:
            keys = [(layer.name, index) for index in range(layer.shape.count)]
            if all(key in self._sizes for key in keys):
                yield from odd_experts(layer, [self._sizes[key] for key in keys])

    def problems(self) -> Iterator[str]:
        """Yield the problems of every expert and quantized linear, reading those that were not read yet."""
        for layer in self.checkpoint.layers:
            input_scales: dict[str, list[float]] = {}
            for index in range(layer.shape.count):
                if (layer.name, index) not in self._problems:
                    self.read_expert(layer, index)
                yield from self._problems[layer.name, index]
                for name, scale in self._input_scales[layer.name, index].items():
                    input_scales.setdefault(name, []).append(scale)
            yield from input_scale_problems(self.checkpoint, layer, input_scales)
        for module in self.checkpoint.linears:
            if problem := _value_problem(self.checkpoint.read_linear(module)):
                yield f"Module {module} {problem}."

    def _expert_problems(self, layer: Layer, index: int, expert: Expert[np.ndarray], read: Read) -> Iterator[str]:
        for name, matrix in expert.projections.items():
            if problem := _value_problem(matrix):
                yield f"{layer.describe(index, name)} {problem}."
                return
        if not self.written_by_moeq:
            return
        try:  # decoding skips padding and derived tensors, so the expert is encoded again and compared
            for name, offset, data in layer.codec.encode(layer.name, index, expert):
                if not np.array_equal(data, read(name, offset, len(data))):
                    yield f"Tensor {name} has padding or derived values that do not follow from expert {index}."
        except MoeqError as error:
            yield f"Expert {index} of {layer.name} could not have been written by moeq: {error}"


def _value_problem(matrix: QuantizedTensor[np.ndarray]) -> str | None:
    if not is_finite(matrix):
        return "has codes or scales that are NaN or infinite"
    if matrix.input_scale is not None and not matrix.input_scale.item() > 0:
        return "has an input scale that is not positive"
    return None
