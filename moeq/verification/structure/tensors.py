"""The checks of the layers' shapes, and of the tensors that should be copies of the source's."""

from collections.abc import Iterator

import numpy as np

from moeq.checkpoint.layers import Layer
from moeq.checkpoint.reader import Checkpoint
from moeq.errors import MoeqError
from moeq.verification.structure.kv_cache import copied_names

BYTES_PER_READ = 1 << 24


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


def copy_problems(checkpoint: Checkpoint, source: Checkpoint) -> Iterator[str]:
    """Yield a message for each unquantized tensor that is missing, extra, or not the source's byte for byte."""
    quantized = {f"{module}.weight" for module in source.linears | checkpoint.linears}
    ours, theirs = dict.fromkeys(copied_names(checkpoint, source)), dict.fromkeys(copied_names(source, checkpoint))
    names = [name for name in theirs | ours if name not in quantized]
    with source.prefetch(source.tensor_ranges(names)):
        for name in names:
            if name not in ours:
                yield f"Tensor {name} of the source is missing."
            elif name not in theirs:
                yield f"Tensor {name} is not in the source."
            elif str(checkpoint.tensors[name]) != str(source.tensors[name]):
                yield f"Tensor {name} is {checkpoint.tensors[name]}, and in the source it is {source.tensors[name]}."
            elif not _same_bytes(checkpoint, source, name):
                yield f"Tensor {name} should be a copy, but differs from the source's."


def _same_bytes(checkpoint: Checkpoint, source: Checkpoint, name: str) -> bool:
    size = source.tensors[name].nbytes
    for offset in range(0, size, BYTES_PER_READ):
        length = min(BYTES_PER_READ, size - offset)
        if not np.array_equal(checkpoint.read(name, offset, length), source.read(name, offset, length)):
            return False
    return True
