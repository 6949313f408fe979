"""The units of work. Each declares the `ranges` of the source that it reads, and yields its bytes in the output."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from moeq.checkpoint.attention import Attention
from moeq.checkpoint.layers import Layer, Linear
from moeq.checkpoint.module_groups import ModuleGroup
from moeq.checkpoint.reader import NEW_BYTES, Allocate, Checkpoint
from moeq.checkpoint.tensor_source import TensorRange
from moeq.errors import NotFinite
from moeq.formats.codec import ExpertCodec
from moeq.formats.dtypes import WEIGHT_ELEMENTS
from moeq.formats.finite import absmax_of_bits, is_finite
from moeq.formats.schemes import PLAIN, Scheme, rotation_between
from moeq.formats.tensor import Expert, QuantizedTensor
from moeq.formats.widening import WideningCodec
from moeq.quantizers.already_quantized import already_quantized

if TYPE_CHECKING:
    from moeq.pipeline.calibrated_rounding import CalibratedRounding, DenseCalibration

Piece = tuple[str, int, np.ndarray]
"""An output tensor's name, a byte offset in it, and the bytes that go there."""
Matrices = dict[str, QuantizedTensor[np.ndarray]]
"""The matrices that one task rounds together, by projection or by module."""


@dataclass(frozen=True)
class TaskContext:
    """What tasks need beside the plan: the source, the device, and what calibration saw of their layer, if anything."""

    source: Checkpoint
    device: str
    lossless: bool
    """Whether the job is a conversion, in which codes and scales pass through as they are."""
    calibrated: "CalibratedRounding | None" = None
    dense: "DenseCalibration | None" = None

    @property
    def allocate(self) -> Allocate:
        """The function that makes the buffers for weights to be read into. For a GPU they are pinned."""
        if self.device == "cpu":
            return NEW_BYTES
        from moeq.quantizers import rtn_gpu

        return rtn_gpu.pinned_bytes


@dataclass(frozen=True)
class CopyTask:
    """A task that copies a range of bytes of a tensor which stays as it is."""

    name: str
    offset: int
    nbytes: int

    def ranges(self, source: Checkpoint) -> Iterable[TensorRange]:
        return [TensorRange(self.name, self.offset, self.nbytes)]

    def copy(self, source: Checkpoint) -> Iterator[Piece]:
        """Yield the bytes, or refuse a weight that is not finite."""
        tensor, data = source.tensors[self.name], source.read(self.name, self.offset, self.nbytes)
        # Scalars and masks may be infinite on purpose: they are bounds, not weights.
        is_weight = tensor.dtype in WEIGHT_ELEMENTS and tensor.shape and "mask" not in self.name
        if is_weight and not math.isfinite(absmax_of_bits(data, WEIGHT_ELEMENTS[tensor.dtype])):
            raise NotFinite(f"Tensor {self.name}")
        yield self.name, self.offset, data


@dataclass(frozen=True)
class CacheScaleTask:
    """A task that writes one scale of the KV cache as float32, under the output format's name for it."""

    name: str
    source_name: str
    nbytes: int

    def ranges(self, source: Checkpoint) -> Iterable[TensorRange]:
        return source.tensor_ranges([self.source_name])

    def copy(self, source: Checkpoint) -> Iterator[Piece]:
        """Yield the scale's bytes, or refuse one that is not finite."""
        values = source.read_floats(self.source_name)
        if not np.isfinite(values).all():
            raise NotFinite(f"Tensor {self.source_name}")
        yield self.name, 0, values.view(np.uint8)


@dataclass(frozen=True)
class MeasuredScaleTask:
    """A task that writes one scale of the KV cache as float32, from what calibration saw."""

    name: str
    attention: Attention
    operand: str
    nbytes: int

    def ranges(self, source: Checkpoint) -> Iterable[TensorRange]:
        return []

    def measure(self, context: TaskContext) -> Iterator[Piece]:
        """Yield the scale's bytes."""
        assert context.dense is not None
        scale = context.dense.observer.cache_scale(self.attention, self.operand)
        yield self.name, 0, np.array([scale], np.float32).view(np.uint8)


@dataclass(frozen=True)
class QuantizeTask(ABC):
    """A task that takes a few matrices from the source's scheme and format to the output's.

    A subclass says where the matrices are: it reads them and encodes them. All are rounded alike.
    """

    source_scheme: Scheme
    scheme: Scheme
    nbytes: int
    """The size of the matrices in the source."""

    @abstractmethod
    def ranges(self, source: Checkpoint) -> Iterable[TensorRange]:
        """Return the bytes of the source that `read` needs."""

    @abstractmethod
    def read(self, context: TaskContext) -> Matrices:
        """Return the matrices, in the source's scheme and in plain order."""

    @abstractmethod
    def encode(self, matrices: Matrices, context: TaskContext) -> Iterator[Piece]:
        """Yield the bytes of quantized matrices, as the output's format lays them out."""

    @abstractmethod
    def describe(self, name: str) -> str:
        """Return the words by which an error message names one of the matrices."""

    @property
    def rounding_scheme(self) -> Scheme:
        """The output's scheme, with only the rotation that the source's matrices still need."""
        return replace(self.scheme, down_rotation=rotation_between(self.source_scheme, self.scheme))

    def needs_rounding(self, matrices: Matrices, lossless: bool) -> bool:
        """Return whether the codes must change. Matrices that are already in the scheme are never rounded again."""
        if lossless:  # the job has refused every change but a widening that is exact
            return self.source_scheme.weights != self.scheme.weights
        return not already_quantized(matrices, self.source_scheme, self.scheme)

    def round(self, matrices: Matrices, context: TaskContext) -> Matrices:
        """Return the matrices quantized by RTN, which gives the same bits on every device."""
        try:
            if context.device == "cpu":
                from moeq.quantizers import rtn_cpu  # numba takes most of a second to load

                return rtn_cpu.quantize_mlp(matrices, self.rounding_scheme)
            from moeq.quantizers import rtn_gpu

            return rtn_gpu.quantize_mlp(matrices, self.rounding_scheme, context.device)
        except NotFinite as error:
            raise NotFinite(self.describe(error.name)) from None

    def check_finite(self, matrices: Matrices) -> None:
        """Refuse matrices that hold NaN or infinity. Rounding makes this check as it goes."""
        for name, matrix in matrices.items():
            if not is_finite(matrix):
                raise NotFinite(self.describe(name))


@dataclass(frozen=True)
class ExpertTask(QuantizeTask):
    """A task for the gate, up and down projections of one routed expert."""

    layer: Layer
    """The source's layer."""
    index: int
    codec: ExpertCodec
    """The codec of the layer in the output."""

    def ranges(self, source: Checkpoint) -> Iterable[TensorRange]:
        return source.expert_ranges(self.layer, [self.index])

    def read(self, context: TaskContext) -> Matrices:
        matrices = context.source.read_expert(self.layer, self.index, context.allocate).projections
        for name, matrix in matrices.items():
            if matrix.bias is not None and not np.isfinite(matrix.bias).all():
                raise NotFinite(self.describe(name))
        return matrices

    def encode(self, matrices: Matrices, context: TaskContext) -> Iterator[Piece]:
        if context.calibrated is not None:
            matrices = context.calibrated.with_input_scales(self.index, matrices)
        return self.codec.encode(self.layer.name, self.index, Expert.of(matrices))

    def describe(self, name: str) -> str:
        return self.layer.describe(self.index, name)


@dataclass(frozen=True)
class LinearsTask(QuantizeTask):
    """A task for one group of linear modules outside the routed experts."""

    group: ModuleGroup
    linears: Mapping[str, Linear]
    """How each module is written, by its name."""

    def ranges(self, source: Checkpoint) -> Iterable[TensorRange]:
        weights = (f"{module}.weight" for module in self.linears)
        return source.tensor_ranges([*weights, *self._folded_biases(source).values()])

    def read(self, context: TaskContext) -> Matrices:
        source, matrices = context.source, {}
        for module in self.linears:
            if module in source.linears:
                matrices[module] = source.read_linear(module)
            else:
                rows = source.tensors[f"{module}.weight"].shape[0]
                codes = source.read(f"{module}.weight").reshape(rows, -1)
                matrices[module] = QuantizedTensor(scheme_in(source, module).weights, codes)
        return matrices

    def round(self, matrices: Matrices, context: TaskContext) -> Matrices:
        if context.dense is not None:
            self.check_finite(matrices)
            if rounded := context.dense.round(self.group, self.scheme, matrices):
                return rounded
        return super().round(matrices, context)

    def encode(self, matrices: Matrices, context: TaskContext) -> Iterator[Piece]:
        if context.dense is not None:
            matrices = context.dense.with_input_scale(self.group, self.scheme, matrices)
        for module, name in self._folded_biases(context.source).items():
            matrices[module] = replace(matrices[module], bias=context.source.read_floats(name).reshape(-1, 1))
        for module, linear in self.linears.items():
            for suffix, data in linear.codec.encode(matrices[module], module).items():
                yield module + suffix, 0, data

    def describe(self, name: str) -> str:
        return name

    def _folded_biases(self, source: Checkpoint) -> dict[str, str]:
        """Return the name of each bias from which the output's format derives a tensor, by its module."""
        names = {module: f"{module}.bias" for module, linear in self.linears.items() if linear.codec.reads_bias}
        return {module: name for module, name in names.items() if name in source.tensors}


@dataclass(frozen=True)
class WidenTask(QuantizeTask):
    """A task for some rows of a module that can only be read as floats, such as a table of any size."""

    module: str
    codec: WideningCodec
    """The module's codec in the source."""
    rows: range

    def ranges(self, source: Checkpoint) -> Iterable[TensorRange]:
        return [
            TensorRange(self.module + suffix, *place) for suffix, place in self.codec.piece_ranges(self.rows).items()
        ]

    def read(self, context: TaskContext) -> Matrices:
        return {self.module: self.codec.decode_piece(self.rows, context.source.read, self.module)}

    def encode(self, matrices: Matrices, context: TaskContext) -> Iterator[Piece]:
        values = matrices[self.module].codes
        yield f"{self.module}.weight", self.rows.start * values.shape[1], values.reshape(-1)

    def describe(self, name: str) -> str:
        return name


Task = CopyTask | CacheScaleTask | MeasuredScaleTask | QuantizeTask


def run_batch(batch: Mapping[int, Task], context: TaskContext) -> Iterator[tuple[int, Iterator[Piece]]]:
    """Read, round and encode a batch of numbered tasks, and yield each one's number with its bytes.

    A batch is one task, except for GPTQ on a GPU, which solves many experts of a layer at once.
    """
    calibrated, waiting, prepared = context.calibrated, {}, []
    for number, task in batch.items():
        if isinstance(task, CopyTask | CacheScaleTask):
            yield number, task.copy(context.source)
            continue
        if isinstance(task, MeasuredScaleTask):
            yield number, task.measure(context)
            continue
        matrices = task.read(context)
        needs_rounding = task.needs_rounding(matrices, context.lossless)
        if calibrated and isinstance(task, ExpertTask) and calibrated.takes_over(needs_rounding):
            waiting[number] = task
            prepared.append(calibrated.prepare(task.index, matrices, task.rounding_scheme.down_rotation))
            continue
        if needs_rounding:
            matrices = task.round(matrices, context)
        else:
            task.check_finite(matrices)
        yield number, task.encode(matrices, context)
    if calibrated and waiting:
        for number, matrices in zip(waiting, calibrated.solve(prepared), strict=True):
            yield number, waiting[number].encode(matrices, context)


def scheme_in(source: Checkpoint, module: str) -> Scheme:
    """Return the scheme in which a checkpoint holds a module outside the routed experts."""
    if module in source.linears:
        return source.linears[module].scheme
    return PLAIN[WEIGHT_ELEMENTS[source.tensors[f"{module}.weight"].dtype]]
