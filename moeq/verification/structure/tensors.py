"""The checks of shapes and of the tensors outside the routed experts."""

from collections.abc import Iterator

import numpy as np
import torch

from moeq.checkpoint.layers import Layer
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.to_torch import has_tensor, load_tensor
from moeq.errors import MoeqError
from moeq.formats.elements import BF16
from moeq.formats.schemes import QuantSpec
from moeq.verification.layers.weight_error import deviation

PIECE_BYTES = 1 << 24


def loading_problems(checkpoint: Checkpoint) -> Iterator[str]:
    """Yield a message if the headers show that the tensors do not fit the config, as the source's may not either."""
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


def linear_problems(checkpoint: Checkpoint, source: Checkpoint, device: torch.device) -> Iterator[str]:
    """Yield a message for each linear, quantized on either side, whose values are too far from the source's."""
    for module in source.linears | checkpoint.linears:
        name = f"{module}.weight"
        if not (has_tensor(checkpoint, name) and has_tensor(source, name)):
            yield f"Module {module} is in only one of the checkpoint and its source."
            continue
        found, expected = (load_tensor(side, name).to(device, torch.float32) for side in (checkpoint, source))
        if found.shape != expected.shape:
            yield f"Module {module} is {list(found.shape)}, and in the source it is {list(expected.shape)}."
            continue
        linear = checkpoint.linears.get(module)
        spec = linear.scheme.weights if linear else QuantSpec(BF16)
        if problem := deviation(found, expected, spec, rounded_nearest=False).problem:
            yield f"Module {module} {problem}."


def copy_problems(checkpoint: Checkpoint, source: Checkpoint) -> Iterator[str]:
    """Yield a message for each unquantized tensor that is missing, extra, or not the source's byte for byte."""
    quantized = {f"{module}.weight" for module in source.linears | checkpoint.linears}
    ours, theirs = set(checkpoint.others), set(source.others)
    for name in dict.fromkeys([*source.others, *checkpoint.others]):
        if name in quantized:
            continue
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
    pieces = ((start, min(PIECE_BYTES, size - start)) for start in range(0, size, PIECE_BYTES))
    return all(np.array_equal(checkpoint.read(name, *piece), source.read(name, *piece)) for piece in pieces)
