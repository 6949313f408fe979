"""A stack of experts with all that is needed to run it, whichever backend does."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moeq.formats.moe import Activation
from moeq.formats.schemes import WHOLE, Scheme
from moeq.formats.tensor import Expert, QuantizedTensor, stack


@dataclass(frozen=True)
class Experts:
    """A stack of experts [E, ...] and how to run them."""

    weights: Expert[Tensor]
    scheme: Scheme
    activation: Activation

    @property
    def count(self) -> int:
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
    def tensors(self) -> dict[str, Tensor]:
        """Every part of every matrix, by names such as `gate.codes` and `down.scales`."""
        matrices = self.weights.projections.items()
        return {f"{name}.{key}": part for name, matrix in matrices for key, part in matrix.parts.items()}

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> "Experts":
        """The same stack with other data, named as in `tensors`."""
        matrices = {
            name: QuantizedTensor(matrix.spec, **{key: tensors[f"{name}.{key}"] for key in matrix.parts})
            for name, matrix in self.weights.projections.items()
        }
        return replace(self, weights=Expert.of(matrices))

    def on_meta(self) -> "Experts":
        """The same stack with shapes and types, but no data."""
        empty = self.weights.map(lambda part: torch.empty(part.shape, dtype=part.dtype, device="meta"))
        return replace(self, weights=empty)


def with_shared(routed: Experts, shared: Experts) -> Experts | None:
    """`routed` followed by `shared`, cut into experts of the routed size; None if that would change the result."""
    size = routed.intermediate_size
    pieces, rest = divmod(shared.intermediate_size, size)
    if rest or _form(routed) != _form(shared) or not _rounds_alike(routed.scheme, size, pieces):
        return None
    cuts = [shared.weights.channels(start, start + size) for start in range(0, pieces * size, size)]
    if (bias := shared.weights.down.bias) is not None:  # added once, by the first piece
        cuts[1:] = [replace(cut, down=replace(cut.down, bias=torch.zeros_like(bias))) for cut in cuts[1:]]
    return replace(routed, weights=stack([routed.weights, *cuts], torch.cat))


def _form(experts: Experts) -> tuple:
    matrices = [(name, matrix.spec, list(matrix.parts)) for name, matrix in experts.weights.projections.items()]
    return experts.scheme, experts.activation, experts.hidden_size, matrices


def _rounds_alike(scheme: Scheme, size: int, pieces: int) -> bool:
    """No activation scale may span experts, and no cut may pass through a block, a byte or a rotation."""
    spec = scheme.activations
    if spec is not None and (spec.static or spec.has_global_scale or spec.block[0] == WHOLE):
        return False
    runs = [*scheme.weights.block, scheme.down_rotation, 2, scheme.weights.element.codes_per_pack]
    if spec is not None:
        runs.append(spec.block[1] or size * pieces)
    return pieces == 1 or all(size % run == 0 for run in runs if run)
