"""The checks that need no arithmetic: finite values, exact padding, and everything else as in the source."""

import filecmp
from collections.abc import Iterator

import numpy as np

from moeq.checkpoint.layers import Layer
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.shards import side_files
from moeq.errors import MoeqError
from moeq.formats.dialects.table import SIDE_FILES
from moeq.formats.finite import is_finite
from moeq.formats.tensor import Expert

PIECE_BYTES = 1 << 24
FREE_KEYS = {
    *("quantization_config", "compression_config", "expert_dtype", "transformers_weights"),
    *("dtype", "torch_dtype", "_name_or_path"),
}
"""A dialect, an engine or an upload may change these keys of config.json."""


def stored_problems(checkpoint: Checkpoint, layer: Layer, index: int, expert: Expert, ours: bool) -> Iterator[str]:
    """Of one decoded expert. Decoding skips padding and derived tensors, so ours are encoded again and compared."""
    for name, matrix in expert.projections.items():
        if not is_finite(matrix):
            yield f"{layer.describe(index, name)} has codes or scales that are NaN or infinite."
            return
        if matrix.input_scale is not None and not matrix.input_scale.item() > 0:
            yield f"{layer.describe(index, name)} has an input scale that is not positive."
    try:
        for name, offset, data in layer.codec.encode(layer.name, index, expert) if ours else ():
            if not np.array_equal(data, checkpoint.read(name, offset, len(data))):
                yield f"Tensor {name} has padding or derived values that do not follow from expert {index}'s weights."
    except MoeqError as error:
        yield f"Expert {index} of {layer.name} could not have been written by moeq: {error}"


def layer_mismatches(checkpoint: Checkpoint, source: Checkpoint) -> list[str]:
    def sizes(one: Checkpoint) -> dict[str, str]:
        shapes = {layer.name: layer.codec.shape for layer in one.layers}
        return {
            name: f"{shape.count} experts of {shape.hidden} by {shape.intermediate}"
            + ("" if shape.gated else " with no gate")
            + (" with biases" if shape.bias else "")
            for name, shape in shapes.items()
        }

    ours, theirs = sizes(checkpoint), sizes(source)
    return [
        f"{name} has {ours.get(name, 'no experts')}, and in the source it has {theirs.get(name, 'no experts')}."
        for name in theirs | ours
        if ours.get(name) != theirs.get(name)
    ]


def recoded_modules(checkpoint: Checkpoint, source: Checkpoint) -> list[str]:
    """The modules outside the routed experts that are quantized on either side, and so are compared by value."""
    return list(source.linears | checkpoint.linears)


def copy_problems(checkpoint: Checkpoint, source: Checkpoint) -> Iterator[str]:
    recoded = {f"{module}.weight" for module in recoded_modules(checkpoint, source)}
    ours, theirs = (dict.fromkeys(name for name in one.others if name not in recoded) for one in (checkpoint, source))
    for name in theirs | ours:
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


def config_problems(ours: dict, theirs: dict, path: str = "") -> Iterator[str]:
    for key in (theirs | ours).keys() - FREE_KEYS:
        mine, original = ours.get(key), theirs.get(key)
        if isinstance(mine, dict) and isinstance(original, dict):
            yield from config_problems(mine, original, f"{path}{key}.")
        elif isinstance(original, str) and ("/" in original or "\\" in original):
            continue  # an upload takes local paths out
        elif repr(mine) != repr(original):  # unlike ==, this finds NaN equal to itself
            yield f"config.json has {path}{key} = {mine!r:.60}, and the source's has {original!r:.60}."


def changed_side_files(checkpoint: Checkpoint, source: Checkpoint) -> list[str]:
    names = [name for name in side_files(source.folder) if name not in ("config.json", "README.md", *SIDE_FILES)]
    names = [name for name in names if not name.startswith(("moeq", "."))]
    _, different, missing = filecmp.cmpfiles(source.folder, checkpoint.folder, names, shallow=False)
    return different + missing
