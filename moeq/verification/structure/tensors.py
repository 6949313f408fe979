"""The checks of the layers' shapes, and of the tensors that should be copies of the source's."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from moeq.checkpoint.layers import LAYER_NUMBER, Layer
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.to_torch import TORCH_DTYPES, as_tensor
from moeq.errors import MoeqError
from moeq.families import language_config
from moeq.formats.dtypes import WEIGHT_ELEMENTS
from moeq.verification.structure.kv_cache import copied_names

VALUES_PER_READ = 1 << 23
PREDICTION = re.compile(r"(^|[._])(mtp|nextn)([._]|$)")
NORM_WEIGHT = re.compile(r"norm[^.]*\.weight$")


class Difference(NamedTuple):
    """One way in which a checkpoint is further from its source than it should be."""

    message: str
    values_of: str | None = None
    """The name of a tensor outside the routed experts that differs only in its values, as a transform would make it."""
    missing: str | None = None
    """The name of a tensor that only the source has."""


def is_for_prediction(name: str, num_layers: object) -> bool:
    """Return whether a tensor is in a layer of multi-token prediction, by its name or its layer's number."""
    number = LAYER_NUMBER.search(name)
    is_past_the_last = number and ".layers." in name and type(num_layers) is int and int(number[1]) >= num_layers
    return bool(is_past_the_last or PREDICTION.search(name))


def dropped_prediction_layers(checkpoint: Checkpoint, source: Checkpoint) -> set[str]:
    """Return the source's tensors of multi-token prediction, if the checkpoint has none, as transformers saves."""
    num_layers = language_config(source.config).get("num_hidden_layers")
    if any(is_for_prediction(name, num_layers) for name in checkpoint.tensors):
        return set()
    names = [*source.others, *(f"{module}.weight" for module in source.linears)]
    return {name for name in names if is_for_prediction(name, num_layers)}


def norm_names(checkpoint: Checkpoint, layer: Layer) -> Iterator[str]:
    """Yield the names of the weights of the decoder layer's norms that are as wide as the experts' input."""
    number = LAYER_NUMBER.search(layer.name)
    if number is None:
        return
    prefix = layer.name[: number.end(1)] + "."
    for name in checkpoint.others:
        is_as_wide = tuple(checkpoint.tensors[name].shape) == (layer.shape.hidden,)
        if is_as_wide and name.startswith(prefix) and NORM_WEIGHT.search(name):
            yield name


def loading_problems(checkpoint: Checkpoint) -> Iterator[str]:
    """Yield a message if the tensors do not fit the config. A comparison would miss this if the source shares it."""
    try:
        checkpoint.check_loadable()
    except MoeqError as error:
        yield str(error)


def layer_mismatches(checkpoint: Checkpoint, source: Checkpoint) -> list[str]:
    """Return a message for each MoE layer whose experts differ from the source's in number or shape."""
    ours = {layer.name: _shape_text(layer) for layer in checkpoint.layers}
    theirs = {layer.name: _shape_text(layer) for layer in source.layers}
    return [
        f"{name} has {ours.get(name, 'no experts')}, and in the source it has {theirs.get(name, 'no experts')}."
        for name in theirs | ours
        if ours.get(name) != theirs.get(name)
    ]


def _shape_text(layer: Layer) -> str:
    shape = layer.shape
    text = f"{shape.count} experts of {shape.hidden} by {shape.intermediate}"
    if not shape.gated:
        text += " with no gate"
    if shape.bias:
        text += " with biases"
    return text


def copy_differences(
    checkpoint: Checkpoint, source: Checkpoint, allow_casts: bool, embedding: str | None
) -> Iterator[Difference]:
    """Yield each unquantized tensor that is missing, extra, or not the source's byte for byte.

    Other tools save a model in another float type, which `allow_casts` accepts. They may also write out a head that the
    source ties to its `embedding`, which it is then compared with.
    """
    quantized = {f"{module}.weight" for module in source.linears | checkpoint.linears}
    ours = dict.fromkeys(copied_names(checkpoint, source))
    theirs = {name: name for name in copied_names(source, checkpoint)}
    if embedding and language_config(source.config).get("tie_word_embeddings", True):
        theirs = {name: embedding for name in ours if name.endswith("lm_head.weight")} | theirs
    names = [name for name in theirs | ours if name not in quantized]
    with source.prefetch(source.tensor_ranges(names)):
        for name in names:
            if name not in ours:
                yield Difference(f"Tensor {name} of the source is missing.", missing=name)
                continue
            if name not in theirs:
                yield Difference(f"Tensor {name} is not in the source.")
                continue
            found, expected = checkpoint.tensors[name], source.tensors[theirs[name]]
            are_floats = {found.dtype, expected.dtype} <= WEIGHT_ELEMENTS.keys()
            if found.shape != expected.shape or (found.dtype != expected.dtype and not (allow_casts and are_floats)):
                yield Difference(f"Tensor {name} is {found}, and in the source it is {expected}.")
            elif not _is_copy(checkpoint, name, source, theirs[name]):
                message = f"Tensor {name} should be a copy, but differs from the source's."
                yield Difference(message, name if are_floats else None)


def _is_copy(checkpoint: Checkpoint, name: str, source: Checkpoint, source_name: str) -> bool:
    """Return whether a tensor has the bytes of the source's, once that is cast to its type."""
    dtype, source_dtype = checkpoint.tensors[name].dtype, source.tensors[source_name].dtype
    if dtype == source_dtype:
        return all(map(np.array_equal, _pieces(checkpoint, name, 1), _pieces(source, source_name, 1)))
    ours, theirs = TORCH_DTYPES[dtype], TORCH_DTYPES[source_dtype]
    pairs = zip(_pieces(checkpoint, name, ours.itemsize), _pieces(source, source_name, theirs.itemsize), strict=True)
    return all(
        torch.equal(as_tensor(found).view(ours), as_tensor(expected).view(theirs).to(ours)) for found, expected in pairs
    )


def _pieces(model: Checkpoint, name: str, value_bytes: int) -> Iterator[np.ndarray]:
    size, step = model.tensors[name].nbytes, VALUES_PER_READ * value_bytes
    return (model.read(name, offset, min(step, size - offset)) for offset in range(0, size, step))
