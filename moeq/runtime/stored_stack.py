"""A stack of experts as a kernel-ready checkpoint stores it, for a backend whose kernels read those very bytes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor

from moeq.formats.codec import ExpertCodec
from moeq.formats.moe import Activation
from moeq.formats.tensor import Expert, QuantizedTensor, part_shape
from moeq.runtime.expert_stack import ExpertStack
from moeq.runtime.lazy_stack import LazyStack


@dataclass(frozen=True)
class StoredStack:
    """Experts that are padded and laid out for a target: all of a layer's, or one rank's share."""

    target: str
    codec: ExpertCodec
    """The codec of a layer that consists of these experts alone, on one rank."""
    tensors: Mapping[str, Tensor]
    """The bytes [E, bytes of one expert] of each stored tensor, under names such as `w13_weight_scale`."""
    activation: Activation

    @classmethod
    def encode(cls, experts: ExpertStack, target: str, codec: ExpertCodec) -> "StoredStack":
        """Lay experts out by `codec`, one at a time on the CPU, exactly as the writer of a checkpoint does."""
        count = experts.num_experts
        codec = replace(codec, shape=replace(codec.shape, count=count))
        tensors = {
            stored_name(name): torch.empty(count, stored.nbytes // count, dtype=torch.uint8, device=experts.device)
            for name, stored in codec.tensors("").items()
        }
        for index in range(count):
            expert = experts.weights.map(itemgetter(index)).map(lambda part: part.contiguous().cpu().numpy())
            for name, _, data in codec.encode("", index, expert):
                tensors[stored_name(name)][index] = torch.from_numpy(data)
        return cls(target, codec, tensors, experts.activation)

    @property
    def device(self) -> torch.device:
        return self.tensors["w2_weight"].device

    @cached_property
    def outline(self) -> ExpertStack:
        """A stack with these experts' shapes, types, device and largest input scales, which takes no memory."""
        shape, spec = self.codec.shape, self.codec.scheme.weights
        input_scales = self.codec.largest_input_scales("", self._read)
        matrices: dict[str, QuantizedTensor[Tensor]] = {}
        for weight_name, fields in self.codec.fields:
            projection = weight_name.projections[0]
            size = shape.matrices[-1 if projection == "down" else 0]
            parts = {}
            for part in (field.part for field in fields if isinstance(field.part, str)):
                value = input_scales[projection] if part == "input_scale" else 0
                one = torch.tensor(value, dtype=torch.uint8 if part == "codes" else torch.float32, device=self.device)
                parts[part] = one.expand(shape.count, *part_shape(spec, part, *size))
            matrices |= dict.fromkeys(weight_name.projections, QuantizedTensor(spec, **parts))
        return ExpertStack(Expert.of(matrices), self.codec.scheme, self.activation)

    def select(self, indexes: Sequence[int]) -> ExpertStack:
        """Return some of the experts in plain order."""
        plain = self.outline.weights.map(lambda part: part.new_empty(len(indexes), *part.shape[1:]))
        selected = replace(self.outline, weights=plain)
        for position, index in enumerate(indexes):
            for name, matrix in self.codec.decode("", index, self._read).projections.items():
                for key, part in matrix.parts.items():
                    selected.tensors[f"{name}.{key}"][position] = torch.from_numpy(np.array(part))
        return selected

    def _read(self, name: str, offset: int, length: int) -> np.ndarray:
        return self.tensors[stored_name(name)].view(-1)[offset : offset + length].cpu().numpy()

    def decode(self) -> ExpertStack:
        """Return all of the experts in plain order."""
        return self.select(range(self.codec.shape.count))

    def followed_by(self, others: ExpertStack) -> "StoredStack":
        """Return these experts, and after them `others`, which are laid out in the same way."""
        added = StoredStack.encode(others, self.target, self.codec).tensors
        shape = replace(self.codec.shape, count=self.codec.shape.count + others.num_experts)
        tensors = {name: torch.cat([tensor, added[name]]) for name, tensor in self.tensors.items()}
        return replace(self, codec=replace(self.codec, shape=shape), tensors=tensors)


AnyStack = ExpertStack | LazyStack | StoredStack
"""Experts in plain order, in memory or yet to be read, or as a checkpoint stores them."""


def stored_name(name: str) -> str:
    """Return the last part of a tensor's name in a kernel-ready checkpoint, such as `w2_weight`."""
    return name.rpartition(".")[2]
