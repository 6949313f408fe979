"""A stack of experts that is read as it is needed, so that a backend can pack it without holding it twice."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter

import torch
from torch import Tensor

from moeq.formats.moe import Activation
from moeq.formats.schemes import Scheme
from moeq.formats.tensor import Expert
from moeq.runtime.expert_stack import ExpertStack

ReadExperts = Callable[[Sequence[int]], Iterator[Expert[Tensor]]]
"""A function that yields the experts at some indexes, one at a time, in plain order and on any device."""


@dataclass(frozen=True)
class LazyStack:
    """Experts that are not in memory yet: all of a layer's, or one rank's share."""

    outline: ExpertStack
    """A stack with these experts' shapes, types, device and largest input scales, which takes no memory."""
    read: ReadExperts

    @classmethod
    def of(
        cls,
        read: ReadExperts,
        num_experts: int,
        scheme: Scheme,
        activation: Activation,
        largest_input_scales: Mapping[str, float],
        device: torch.device | str,
    ) -> "LazyStack":
        """Return the stack of the experts that `read` gives. The first is read now, for its shapes and types."""
        (first,) = read([0])
        zeros = first.map(lambda part: part.new_zeros((), device=device).expand(num_experts, *part.shape))
        matrices = zeros.projections
        for name, matrix in matrices.items():
            if matrix.input_scale is not None:
                matrices[name] = replace(matrix, input_scale=matrix.input_scale + largest_input_scales[name])
        return cls(ExpertStack(Expert.of(matrices), scheme, activation), partial(_read_unless_held, read, {0: first}))

    @property
    def device(self) -> torch.device:
        return self.outline.device

    def select(self, indexes: Sequence[int]) -> ExpertStack:
        """Read some of the experts onto the device."""
        return self._stack_next(len(indexes), self.read(indexes))

    def decode(self) -> ExpertStack:
        """Read all of the experts onto the device."""
        return self.select(range(self.outline.num_experts))

    def batches(self, size: int) -> Iterator[ExpertStack]:
        """Yield all of the experts in order, `size` at a time. Each batch is read when it is asked for."""
        num_experts = self.outline.num_experts
        experts = self.read(range(num_experts))
        for start in range(0, num_experts, size):
            yield self._stack_next(min(size, num_experts - start), experts)

    def followed_by(self, others: ExpertStack) -> "LazyStack":
        """Return these experts, and after them `others`."""
        own = self.outline.num_experts
        held = {own + index: others.weights.map(itemgetter(index)) for index in range(others.num_experts)}
        weights = self.outline.weights.map(lambda part: part[:1].expand(own + others.num_experts, -1, -1))
        return LazyStack(replace(self.outline, weights=weights), partial(_read_unless_held, self.read, held))

    def _stack_next(self, count: int, experts: Iterator[Expert[Tensor]]) -> ExpertStack:
        """Copy the next `count` of `experts` into a new stack on the device."""
        weights = self.outline.weights.map(lambda part: part.new_empty(count, *part.shape[1:]))
        for position in range(count):
            for name, matrix in next(experts).projections.items():
                for key, part in matrix.parts.items():
                    weights.projections[name].parts[key][position] = part
        return replace(self.outline, weights=weights)


def _read_unless_held(
    read: ReadExperts, held: Mapping[int, Expert[Tensor]], indexes: Sequence[int]
) -> Iterator[Expert[Tensor]]:
    """Yield the experts at `indexes`, and read only those that are not in `held`."""
    others = read([index for index in indexes if index not in held])
    for index in indexes:
        yield held[index] if index in held else next(others)
