"""The units of work. Each reads a bounded part of the source and yields its bytes in the output, in any order."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from moeq.checkpoint.layers import Layer, Linear
from moeq.checkpoint.reader import NEW_BYTES, Allocate, Checkpoint
from moeq.errors import NotFinite
from moeq.formats.codec import ExpertCodec
from moeq.formats.dtypes import WEIGHT_ELEMENTS
from moeq.formats.fields import Matrix
from moeq.formats.finite import absmax, is_finite
from moeq.formats.schemes import QuantSpec, Scheme, rotation_between
from moeq.formats.tensor import Expert, QuantizedTensor
from moeq.quantizers.already_quantized import already_quantized

Piece = tuple[str, int, np.ndarray]
"""An output tensor's name, a byte offset in it, and the bytes that go there."""
Round = Callable[[Mapping[str, Matrix], Scheme], dict[str, Matrix]]


@dataclass(frozen=True)
class TaskContext:
    """What tasks work with. Without `round`, codes and scales must pass through as they are."""

    source: Checkpoint
    round: Round | None
    allocate: Allocate = NEW_BYTES

    @classmethod
    def on(cls, device: str, source: Checkpoint) -> "TaskContext":
        if device == "cpu":
            return cls(source, _round_on_cpu)
        from moeq.quantizers import rtn_gpu

        return cls(source, partial(rtn_gpu.quantize_mlp, device=device), rtn_gpu.pinned_bytes)

    def recode(self, matrices: Mapping[str, Matrix], old: Scheme, new: Scheme) -> dict[str, Matrix]:
        """Matrices that already lie on the new grid are never rounded a second time."""
        if self.round is not None and not already_quantized(matrices, old, new):
            return self.round(matrices, replace(new, down_rotation=rotation_between(old, new)))
        for name, matrix in matrices.items():
            if not is_finite(matrix):
                raise NotFinite(name)
        return dict(matrices)


def _round_on_cpu(matrices: Mapping[str, Matrix], scheme: Scheme) -> dict[str, Matrix]:
    from moeq.quantizers import rtn_cpu  # numba takes most of a second to load, and a conversion never needs it

    return rtn_cpu.quantize_mlp(matrices, scheme)


@dataclass(frozen=True)
class CopyTask:
    """Part of a tensor that stays as it is."""

    name: str
    offset: int
    nbytes: int

    def run(self, context: TaskContext) -> Iterator[Piece]:
        tensor, data = context.source.tensors[self.name], context.source.read(self.name, self.offset, self.nbytes)
        # Scalars and masks may be infinite on purpose: they are bounds, not weights.
        is_weight = tensor.dtype in WEIGHT_ELEMENTS and tensor.shape and "mask" not in self.name
        if is_weight and not math.isfinite(absmax(data, WEIGHT_ELEMENTS[tensor.dtype])):
            raise NotFinite(f"Tensor {self.name}")
        yield self.name, self.offset, data


@dataclass(frozen=True)
class ExpertTask:
    """`layer` is the source's, and `codec` the output's."""

    layer: Layer
    index: int
    codec: ExpertCodec
    nbytes: int

    def run(self, context: TaskContext) -> Iterator[Piece]:
        expert = context.source.read_expert(self.layer, self.index, context.allocate)
        try:
            for name, matrix in expert.projections.items():
                if matrix.bias is not None and not np.isfinite(matrix.bias).all():
                    raise NotFinite(name)
            expert = Expert.of(context.recode(expert.projections, self.layer.scheme, self.codec.scheme))
        except NotFinite as error:
            raise NotFinite(self.layer.describe(self.index, error.name)) from None
        return self.pieces(expert)

    def pieces(self, expert: Expert[np.ndarray]) -> Iterator[Piece]:
        return self.codec.encode(self.layer.name, self.index, expert)


@dataclass(frozen=True)
class LinearsTask:
    """Modules outside the routed experts whose scheme or format changes. Those in one task share global scales."""

    modules: tuple[tuple[str, Linear], ...]
    nbytes: int

    def run(self, context: TaskContext) -> Iterator[Piece]:
        source, (first, output) = context.source, self.modules[0]
        matrices = {module: _read_matrix(source, module) for module, _ in self.modules}
        old = source.linears[first].scheme if first in source.linears else Scheme("", matrices[first].spec)
        # Widening that is exact belongs to a conversion too, and the plan has refused any other.
        context = (
            context if context.round or old.weights == output.scheme.weights else TaskContext(source, _round_on_cpu)
        )
        matrices = context.recode(matrices, old, output.scheme)
        for module, linear in self.modules:
            for suffix, data in linear.codec.encode(matrices[module], module).items():
                yield module + suffix, 0, data


def _read_matrix(source: Checkpoint, module: str) -> Matrix:
    if module in source.linears:
        return source.read_linear(module)
    tensor = source.tensors[f"{module}.weight"]
    return QuantizedTensor(
        QuantSpec(WEIGHT_ELEMENTS[tensor.dtype]), source.read(f"{module}.weight").reshape(tensor.shape[0], -1)
    )


Task = CopyTask | ExpertTask | LinearsTask
