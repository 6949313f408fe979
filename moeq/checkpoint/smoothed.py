"""A source seen through its smoothing: the same model, with the values that a smoothed output is rounded from."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from moeq.checkpoint.layers import Layer
from moeq.checkpoint.reader import NEW_BYTES, Allocate, Checkpoint
from moeq.checkpoint.record import NormFold
from moeq.checkpoint.smoothing_file import LayerSmoothing
from moeq.checkpoint.to_torch import as_tensor, load_tensor
from moeq.formats.casts import dequantize, unquantized
from moeq.formats.fields import Matrix
from moeq.formats.tensor import Expert, QuantizedTensor
from moeq.quantizers.smoothing import ExpertSmoothing, fold_into_norm


class SmoothedCheckpoint(Checkpoint):
    """A checkpoint whose reads apply the transforms of some layers, which are given by the layers' names.

    Its experts and quantized modules come in float32. Any other tensor is rounded back to its stored type.
    """

    def __init__(self, source: Checkpoint, smoothings: Mapping[str, LayerSmoothing]) -> None:
        vars(self).update(vars(source))
        self.original = source
        self.smoothings = smoothings
        self._folded = {name: one for one in smoothings.values() if one.fold for name in one.fold.tensors}

    @property
    def reader_scales(self) -> dict[str, Tensor]:
        """The factors [H] on the input of each matrix that reads a smoothed norm, by the matrix's name."""
        layers = self.smoothings.values()
        return {name: as_tensor(one.input_scales) for one in layers if one.fold for name in one.fold.readers}

    def read(self, name: str, offset: int = 0, length: int | None = None, allocate: Allocate = NEW_BYTES) -> np.ndarray:
        if name not in self._folded:
            return self.original.read(name, offset, length, allocate)
        return self._scaled(name).contiguous().view(torch.uint8).numpy().reshape(-1)[offset:][:length]

    def read_linear(self, module: str) -> Matrix:
        if f"{module}.weight" not in self._folded:
            return self.original.read_linear(module)
        return unquantized(self._scaled(f"{module}.weight")).map(Tensor.numpy)

    def read_expert(self, layer: Layer, index: int, allocate: Allocate = NEW_BYTES) -> Expert[np.ndarray]:
        expert = self.original.read_expert(layer, index, allocate)
        if layer.name not in self.smoothings:
            return expert
        smoothing = expert_smoothing(self.smoothings[layer.name], index, torch.device("cpu"))
        return Expert.of(smooth_matrices(expert.map(as_tensor).projections, smoothing)).map(Tensor.numpy)

    def _scaled(self, name: str) -> Tensor:
        fold, scales, *_ = self._folded[name]
        assert fold is not None
        return scale_tensor(fold, name, load_tensor(self.original, name), as_tensor(scales))


def scale_tensor(fold: NormFold, name: str, tensor: Tensor, scales: Tensor) -> Tensor:
    """Return one of a fold's tensors, in its own type, for a norm whose output is multiplied by `scales` [H]."""
    if name in fold.readers:
        return (tensor.float() / scales).to(tensor.dtype)
    return fold_into_norm(tensor, scales, fold.offset if name == fold.weight else 0)


def expert_smoothing(smoothing: LayerSmoothing, index: int, device: torch.device) -> ExpertSmoothing:
    """Return one expert's share of a layer's transforms, on a device."""
    arrays = (
        smoothing.input_scales,
        smoothing.channel_scales[index].astype(np.float32),
        smoothing.order[index].astype(np.int64),
    )
    return ExpertSmoothing(*(as_tensor(array).to(device) for array in arrays))


def smooth_matrices(
    matrices: Mapping[str, QuantizedTensor[Tensor]], smoothing: ExpertSmoothing
) -> dict[str, QuantizedTensor[Tensor]]:
    """Return an expert's matrices after its transform, in float32 and with their biases."""
    weights = smoothing.weights({name: dequantize(matrix) for name, matrix in matrices.items()})
    biases = smoothing.biases({name: matrix.bias for name, matrix in matrices.items() if matrix.bias is not None})
    return {
        name: unquantized(weight, biases[name][:, 0] if name in biases else None) for name, weight in weights.items()
    }
