"""Putting the readings of an MoE layer's matrices together, into the codec that reads its experts."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from moeq.formats.checkpoints.metadata import CheckpointMetadata
from moeq.formats.checkpoints.stored_matrix import Reading, StoredMatrix
from moeq.formats.codec import ExpertCodec
from moeq.formats.dtypes import WEIGHT_ELEMENTS
from moeq.formats.elements import FP32
from moeq.formats.fields import Field, fields_as_found, floats, same_type
from moeq.formats.layouts.shapes import FLAT
from moeq.formats.moe import ExpertShape
from moeq.formats.naming import ExpertNaming, WeightName
from moeq.formats.schemes import QuantSpec
from moeq.formats.widening import WIDENED, WideningCodec, WideningExpertCodec

BIAS = floats(".bias", "bias", FP32, FLAT)


def is_stored(codec: ExpertCodec, prefix: str, metadata: CheckpointMetadata) -> bool:
    """Return whether a checkpoint has every tensor that `codec` reads for the layer `prefix`, in its type and shape."""
    return all(same_type(metadata.tensors.get(name), wanted) for name, wanted in codec.tensors(prefix).items())


@dataclass(frozen=True)
class StoredLayer:
    """The experts of the MoE layer `prefix`, on the guess that they are stored under `weight_names`."""

    metadata: CheckpointMetadata
    prefix: str
    naming: ExpertNaming
    weight_names: tuple[WeightName, ...]
    read_matrix: Callable[[StoredMatrix], Reading | None]

    def codec(self, count: int | None) -> ExpertCodec | None:
        """Return the codec that reads the experts, or None if not even the first one's down projection is there.

        If the other tensors fit no codec, it is the one that this projection calls for, and shows what is amiss.
        """
        count = self._stack_height() if self.weight_names[-1].stacked else count
        down = self._read(self.weight_names[-1], 0, count) if count else None
        if not count or down is None or down.shape is None:
            return None
        bias = down.matrix.tensors.get(".bias")
        if self.naming.needs_bias and bias is None:
            return None
        shape = ExpertShape(count, *down.shape, self.naming.gated, WEIGHT_ELEMENTS.get(bias.dtype) if bias else None)
        readings = [self._read(weight_name, 0, count) for weight_name in self.weight_names]
        fields = []
        for weight_name, reading in zip(self.weight_names, readings, strict=True):
            if reading is None or reading.scheme != down.scheme:
                reading = down.applied_to(self._matrix(weight_name, 0, count))
            fields.append((weight_name, _stored_fields(reading, shape)))
        alike = ExpertCodec(down.scheme, shape, self.naming, tuple(fields))
        widens = any(reading.widens for reading in readings if reading)
        keeps_codes = not widens and not self._blocks_span_gate_and_up(down.scheme.weights, shape)
        if keeps_codes and is_stored(alike, self.prefix, self.metadata):
            return alike
        return self._widening(alike) or (alike if keeps_codes else None)

    def _widening(self, alike: ExpertCodec) -> ExpertCodec | None:
        """Return the codec that reads each matrix in its own way, or None unless all are of `alike`'s sizes."""
        shape, codecs = alike.shape, []
        for weight_name in self.weight_names:
            of_experts = []
            for index in range(shape.count if weight_name.per_expert else 1):
                reading = self._read(weight_name, index, shape.count)
                if reading is None or not reading.fits or reading.shape != _size(weight_name, shape):
                    return None
                fields = _stored_fields(reading, shape)
                of_experts.append(_widening_codec(fields, reading.scheme.weights, reading.shape))
            codecs.append(tuple(of_experts))
        return WideningExpertCodec(WIDENED, shape, self.naming, alike.fields, codecs=tuple(codecs))

    def _blocks_span_gate_and_up(self, spec: QuantSpec, shape: ExpertShape) -> bool:
        """Return whether some block scale covers rows of both, so that they cannot be parted while quantized."""
        first, height = self.weight_names[0], spec.block[0]
        return len(first.projections) > 1 and height > 1 and (first.interleaved or shape.intermediate % height != 0)

    def _stack_height(self) -> int | None:
        tensors = self._matrix(self.weight_names[-1], 0, 1).stored.values()
        return max((tensor.shape[0] for tensor in tensors if len(tensor.shape) >= 3), default=None)

    def _matrix(self, weight_name: WeightName, index: int, count: int) -> StoredMatrix:
        return StoredMatrix(self.metadata, weight_name.module(self.prefix, index), weight_name, count)

    def _read(self, weight_name: WeightName, index: int, count: int) -> Reading | None:
        return self.read_matrix(self._matrix(weight_name, index, count))


def _size(weight_name: WeightName, shape: ExpertShape) -> tuple[int, int]:
    """Return the outputs and inputs of one expert's matrix under `weight_name`."""
    if "down" in weight_name.projections:
        return shape.hidden, shape.intermediate
    return len(weight_name.projections) * shape.intermediate, shape.hidden


def _stored_fields(reading: Reading, shape: ExpertShape) -> tuple[Field, ...]:
    """Return the fields of a matrix's real tensors, with its bias if the layer has biases."""
    bias = fields_as_found([BIAS], "", reading.matrix.tensors) if shape.bias else ()
    return tuple(map(reading.matrix.as_stored, (*reading.fields, *bias)))


@cache
def _widening_codec(fields: tuple[Field, ...], spec: QuantSpec, size: tuple[int, int]) -> WideningCodec:
    return WideningCodec(fields, spec, *size)
