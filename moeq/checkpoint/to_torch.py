"""Loading a checkpoint's tensors and experts as torch tensors."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from moeq.checkpoint.layers import Layer
from moeq.checkpoint.reader import Checkpoint
from moeq.errors import MoeqError
from moeq.formats.casts import dequantize
from moeq.formats.tensor import Expert

TORCH_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F8_E4M3": torch.float8_e4m3fn,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


def as_tensor(array: np.ndarray) -> Tensor:
    """Return a numpy array as a tensor, which shares its memory if the array is contiguous and writable."""
    return torch.from_numpy(np.require(array, requirements=["C", "W"]))


def has_tensor(checkpoint: Checkpoint, name: str) -> bool:
    """Return whether a checkpoint has the tensor `name`, as it is or as the weight of a quantized module."""
    return name in checkpoint.tensors or _is_quantized_weight(checkpoint, name)


def _is_quantized_weight(checkpoint: Checkpoint, name: str) -> bool:
    return name.endswith(".weight") and name.removesuffix(".weight") in checkpoint.linears


def load_tensor(checkpoint: Checkpoint, name: str) -> Tensor:
    """Return a tensor outside the routed experts. A quantized module's `.weight` comes dequantized, as float32."""
    if _is_quantized_weight(checkpoint, name):
        return dequantize(checkpoint.read_linear(name.removesuffix(".weight")).map(as_tensor))
    stored = checkpoint.tensors.get(name)
    if stored is None or stored.dtype not in TORCH_DTYPES:
        raise MoeqError(f"Tensor {name} is {stored or 'missing'} in {checkpoint.location.model}. Fetch it again.")
    if not stored.nbytes:
        return torch.empty(stored.shape, dtype=TORCH_DTYPES[stored.dtype])
    return as_tensor(checkpoint.read(name)).view(TORCH_DTYPES[stored.dtype]).reshape(stored.shape)


def load_experts(
    checkpoint: Checkpoint, layer: Layer, indexes: Sequence[int] | None = None, device: torch.device | str = "cpu"
) -> Expert[Tensor]:
    """Return a layer's experts at `indexes`, or all of them, stacked [E, ...] and still packed."""
    indexes = range(layer.shape.count) if indexes is None else indexes
    with checkpoint.prefetch(checkpoint.expert_ranges(layer, indexes)):
        return stack_experts(partial(checkpoint.read_expert, layer), indexes, device)


def stack_experts(
    read: Callable[[int], Expert[np.ndarray]], indexes: Sequence[int], device: torch.device | str
) -> Expert[Tensor]:
    """Stack the experts that `read` gives, one at a time, so that only the stack itself is ever in memory."""
    stacked = None
    for position, index in enumerate(indexes):
        expert = read(index).map(as_tensor)
        if stacked is None:
            stacked = expert.map(lambda part: part.new_empty(len(indexes), *part.shape, device=device))
        for name, matrix in expert.projections.items():
            for key, part in matrix.parts.items():
                stacked.projections[name].parts[key][position] = part
    assert stacked is not None
    return stacked
