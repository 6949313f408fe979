"""The file in which a smoothed checkpoint keeps its transforms, so that `verify` can apply them to the source.

It is in the safetensors format under another suffix, since engines load every *.safetensors file as weights.
"""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from moeq.checkpoint.layers import Layer
from moeq.checkpoint.record import SMOOTHING, NormFold
from moeq.checkpoint.shard_file import ShardFile
from moeq.errors import MoeqError
from moeq.formats.dtypes import TensorType

NUMPY_TYPES = {"F32": np.float32, "F16": np.float16, "U16": np.uint16, "U32": np.uint32}


class LayerSmoothing(NamedTuple):
    """The transforms of one MoE layer. `ExpertSmoothing` says what they do to each expert."""

    fold: NormFold | None
    """The norm that the input scales are folded into. With none, they are all 1."""
    input_scales: np.ndarray
    """The scales [H] of the layer's input."""
    channel_scales: np.ndarray
    """The scales [E, I] of each expert's intermediate channels."""
    order: np.ndarray
    """The order [E, I] of each expert's intermediate channels."""

    def as_stored(self, layer: Layer) -> "LayerSmoothing":
        """Return the transforms in the types of the file. Only these may be applied, or `verify` would differ."""
        types = stored_types([layer]).values()
        arrays = (array.astype(NUMPY_TYPES[stored.dtype]) for array, stored in zip(self[1:], types, strict=True))
        return LayerSmoothing(self.fold, *arrays)

    def tensors(self, layer: Layer) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each array under its name in the file."""
        return zip(stored_types([layer]), self[1:], strict=True)


def stored_types(layers: Iterable[Layer]) -> dict[str, TensorType]:
    """Return the tensors that the file has for these layers, by name."""
    types = {}
    for layer in layers:
        channels = layer.shape.count, layer.shape.intermediate
        types[f"{layer.name}.input_scales"] = TensorType("F32", (layer.shape.hidden,))
        types[f"{layer.name}.channel_scales"] = TensorType("F16", channels)
        types[f"{layer.name}.order"] = TensorType("U16" if layer.shape.intermediate <= 1 << 16 else "U32", channels)
    return types


def read_smoothing(
    folder: Path, layers: Iterable[Layer], folds: Mapping[str, NormFold | None]
) -> dict[str, LayerSmoothing]:
    """Return the transforms of those `layers` that `folds` names, or refuse any that would change the model."""
    file = ShardFile.open(folder / SMOOTHING)
    return {layer.name: _read_layer(file, layer, folds[layer.name]) for layer in layers if layer.name in folds}


def _read_layer(file: ShardFile, layer: Layer, fold: NormFold | None) -> LayerSmoothing:
    damaged = MoeqError(f"{file.path} has no valid transforms for {layer.name}. Restore the file that moeq wrote.")
    arrays = []
    for name, expected in stored_types([layer]).items():
        stored, start = file.header.get(name, (None, 0))
        if stored != expected:
            raise damaged
        file.read_into(start, data := np.empty(expected.nbytes, np.uint8))
        arrays.append(data.view(NUMPY_TYPES[expected.dtype]).reshape(expected.shape))
    smoothing = LayerSmoothing(fold, *arrays)
    are_positive = all((np.isfinite(scales) & (scales > 0)).all() for scales in arrays[:2])
    is_permutation = (np.sort(smoothing.order) == np.arange(layer.shape.intermediate)).all()
    if not are_positive or not is_permutation or (fold is None and (smoothing.input_scales != 1).any()):
        raise damaged
    return smoothing
