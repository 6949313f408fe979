"""A stack of experts with all that is needed to run it, whichever backend does."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import itemgetter

import torch
from torch import Tensor

from moeq.formats.moe import Activation
from moeq.formats.schemes import WHOLE, Scheme
from moeq.formats.tensor import Expert, QuantizedTensor, stack


@dataclass(frozen=True)
class ExpertStack:
    """The quantized weights [E, ...] of a layer's experts in plain order, with their scheme and activation."""

    weights: Expert[Tensor]
    scheme: Scheme
    activation: Activation
    smooth_scales: Mapping[str, Tensor] = field(default_factory=dict)
    """Float32 factors on each expert's inputs before they are rounded: [E, H] under `up`, and [E, I] under `down`."""

    @property
    def num_experts(self) -> int:
        return len(self.weights.up.codes)

    @property
    def hidden_size(self) -> int:
        return self.weights.up.shape[1]

    @property
    def intermediate_size(self) -> int:
        return self.weights.up.shape[0]

    @property
    def device(self) -> torch.device:
        return self.weights.up.codes.device

    @property
    def has_own_input_scales(self) -> bool:
        """Whether each expert rounds its inputs by its own static scales."""
        return self.scheme.static and self.scheme.expert_input_scales

    @property
    def tensors(self) -> dict[str, Tensor]:
        """Every part of every matrix, under names such as `gate.codes`, `down.scales` and `up.smooth_scale`."""
        matrices = self.weights.projections.items()
        parts = {f"{name}.{key}": part for name, matrix in matrices for key, part in matrix.parts.items()}
        return parts | {f"{name}.smooth_scale": scales for name, scales in self.smooth_scales.items()}

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> "ExpertStack":
        """Return a copy of this stack that holds other data, named as in the property `tensors`."""
        matrices = {}
        for name, matrix in self.weights.projections.items():
            parts = {key: tensors[f"{name}.{key}"] for key in matrix.parts}
            matrices[name] = QuantizedTensor(matrix.spec, **parts)
        smooth_scales = {name: tensors[f"{name}.smooth_scale"] for name in self.smooth_scales}
        return replace(self, weights=Expert.of(matrices), smooth_scales=smooth_scales)

    def map(self, function: Callable[[Tensor], Tensor]) -> "ExpertStack":
        """Return the stack with `function` applied to each of its `tensors`."""
        return self.with_tensors({name: function(tensor) for name, tensor in self.tensors.items()})

    @property
    def outline(self) -> "ExpertStack":
        """The stack itself. A `StoredStack` or a `LazyStack` has to make one, to show its shapes."""
        return self

    def select(self, indexes: Sequence[int]) -> "ExpertStack":
        """Return a copy of some of the experts."""
        return self.map(lambda part: part[list(indexes)])

    def batches(self, size: int) -> Iterator["ExpertStack"]:
        """Yield views of all the experts in order, `size` at a time."""
        for start in range(0, self.num_experts, size):
            yield self.map(itemgetter(slice(start, start + size)))

    def followed_by(self, others: "ExpertStack") -> "ExpertStack":
        """Return these experts, and after them `others`."""
        return replace(self, weights=stack([self.weights, others.weights], torch.cat))

    def on_meta(self) -> "ExpertStack":
        """Return a copy of this stack on the meta device, which has its shapes and types but no data."""
        return self.map(lambda part: torch.empty(part.shape, dtype=part.dtype, device="meta"))


def channel_share(experts: Expert[Tensor], channels: range) -> Expert[Tensor]:
    """Return a view of some intermediate channels. Shares' outputs are summed, so only the first has down's bias."""
    share = experts.channels(channels.start, channels.stop)
    if channels.start == 0 or share.down.bias is None:
        return share
    return replace(share, down=replace(share.down, bias=torch.zeros_like(share.down.bias)))


def cut_shared_expert(shared: ExpertStack, routed: ExpertStack) -> ExpertStack | None:
    """Return `shared` cut into experts that can run among `routed`, or None if that would change the result."""
    size = routed.intermediate_size
    num_pieces, remainder = divmod(shared.intermediate_size, size)
    if remainder or _signature(routed) != _signature(shared) or not _rounds_alike(routed.scheme, size, num_pieces):
        return None
    starts = range(0, shared.intermediate_size, size)
    pieces = [channel_share(shared.weights, range(start, start + size)) for start in starts]
    return replace(routed, weights=stack(pieces, torch.cat))


def _signature(experts: ExpertStack) -> tuple:
    """Return all that two stacks must have in common in order to be joined."""
    matrices = [(name, matrix.spec, list(matrix.parts)) for name, matrix in experts.weights.projections.items()]
    return experts.scheme, experts.activation, experts.hidden_size, matrices, list(experts.smooth_scales)


def _rounds_alike(scheme: Scheme, size: int, num_pieces: int) -> bool:
    """Return whether a shared expert keeps its rounding when it runs as `num_pieces` routed experts of `size`.

    No activation scale may cover several experts, and no cut may pass through a block, a byte or a rotation.
    """
    spec = scheme.activations
    if spec is not None and (spec.static or spec.has_global_scale or spec.block[0] == WHOLE):
        return False
    if num_pieces == 1:
        return True
    if spec is not None and (spec.block[1] == WHOLE or size % spec.block[1]):
        return False
    uncut_lengths = [*scheme.weights.block, scheme.down_rotation, 2, scheme.weights.element.codes_per_pack]
    return all(size % length == 0 for length in uncut_lengths if length)
