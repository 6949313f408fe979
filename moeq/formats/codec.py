"""The codec that takes an expert to its stored bytes and back: slice by rank, pad, join gate and up, and lay out."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial

import numpy as np

from moeq.errors import MoeqError
from moeq.formats.dtypes import TensorType
from moeq.formats.fields import Field, Matrix, MatrixCodec
from moeq.formats.moe import ExpertShape, rank_channels, rank_share
from moeq.formats.naming import ExpertNaming, WeightName
from moeq.formats.schemes import Scheme
from moeq.formats.tensor import COLUMNS, ROWS, Expert, part_shape

Read = Callable[[str, int, int], np.ndarray]
"""A function that returns some bytes of a stored tensor, given its name, a byte offset in it and a length."""


@dataclass(frozen=True)
class ExpertCodec:
    """The writer and reader of one MoE layer's experts.

    Layers that are stored alike have equal codecs, since the methods take the name of the layer's module as `prefix`.
    """

    scheme: Scheme
    shape: ExpertShape
    naming: ExpertNaming
    """The naming that the model itself gives these experts, which may not be the one that they are stored under."""
    fields: tuple[tuple[WeightName, tuple[Field, ...]], ...]
    """Each stored matrix of an expert, with its tensors. The last one is down."""
    tp: int = 1
    padded_to: tuple[int, int] | None = None
    """The hidden size and each rank's intermediate size that zeros pad an expert to, or None for no padding."""

    @property
    def weight_names(self) -> list[WeightName]:
        """The stored matrices of an expert. The last one is down."""
        return [weight_name for weight_name, _ in self.fields]

    @cached_property
    def channels(self) -> list[range]:
        """The intermediate channels of each tensor-parallel rank."""
        return rank_channels(self.shape.intermediate, self.scheme, self.tp)

    @property
    def padded(self) -> tuple[int, int]:
        """The hidden size and each rank's intermediate size as they are stored, with any padding."""
        return self.padded_to or (self.shape.hidden, len(self.channels[0]))

    @cached_property
    def matrices(self) -> dict[WeightName, MatrixCodec]:
        """The codec of each stored matrix of an expert."""
        codecs = {}
        for weight_name, fields in self.fields:
            rows, columns = _matrix_size(weight_name.projections[0], *self.padded)
            codecs[weight_name] = MatrixCodec(fields, self.scheme.weights, len(weight_name.projections) * rows, columns)
        return codecs

    def matrix(self, weight_name: WeightName, index: int) -> MatrixCodec:
        """Return the codec of one of expert `index`'s matrices."""
        return self.matrices[weight_name]

    @cached_property
    def expert_bytes(self) -> int:
        """The number of bytes that one expert takes on disk, over all ranks."""
        return self.tp * sum(stored.nbytes for matrix in self.matrices.values() for stored in matrix.types.values())

    def tensors(self, prefix: str) -> dict[str, TensorType]:
        """Return the type of every stored tensor of the layer's experts, by its name."""
        return {prefix + name: stored for name, stored in _tensors_in_layer(self).items()}

    def encode(self, prefix: str, index: int, expert: Expert[np.ndarray]) -> Iterator[tuple[str, int, np.ndarray]]:
        """Yield each tensor's name, the byte offset of expert `index` in that tensor, and the expert's bytes there."""
        for rank, channels in enumerate(self.channels):
            share = expert if self.tp == 1 else rank_share(expert, rank, channels)
            projections = _resized(share, *self.padded).projections
            for weight_name, matrix in self.matrices.items():
                module = weight_name.module(prefix, index, rank)
                position = 0 if weight_name.per_expert else index
                for suffix, data in matrix.encode(_join(weight_name, projections, module), module).items():
                    yield module + suffix, position * data.nbytes, data

    def decode(self, prefix: str, index: int, read: Read) -> Expert[np.ndarray]:
        """Return expert `index` in plain order, without padding, and with all ranks' shares put together."""
        shares = [self.decode_rank(prefix, index, read, rank) for rank in range(self.tp)]
        return shares[0] if self.tp == 1 else _merged(shares)

    def decode_rank(self, prefix: str, index: int, read: Read, rank: int) -> Expert[np.ndarray]:
        """Return one tensor-parallel rank's share of expert `index`, in plain order and without padding."""
        projections: dict[str, Matrix] = {}
        for weight_name in self.matrices:
            read_field = partial(self._read_field, prefix, index, rank, read, weight_name)
            joined = self.matrix(weight_name, index).decode(read_field, weight_name.module(prefix, index, rank))
            projections |= _split(weight_name, joined)
        return _resized(Expert.of(projections), self.shape.hidden, len(self.channels[rank]))

    def ranges(self, prefix: str, index: int, rank: int | None = None) -> Iterator[tuple[str, int, int]]:
        """Yield the tensor, offset and length of each piece of expert `index`, or of one rank's share of it."""
        for one_rank in range(self.tp) if rank is None else [rank]:
            for weight_name in self.matrices:
                for suffix in self.matrix(weight_name, index).types:
                    yield self._range(prefix, index, one_rank, weight_name, suffix)

    def largest_input_scales(self, prefix: str, read: Read) -> dict[str, float]:
        """Return each projection's largest static input scale over all experts, for which no weight is read."""
        largest: dict[str, float] = {}
        for weight_name, matrix in self.matrices.items():
            for field in (field for field in matrix.fields if field.part == "input_scale"):
                scales = [
                    matrix.decode_field(field, partial(self._read_field, prefix, index, 0, read, weight_name))
                    for index in range(self.shape.count)
                ]
                largest |= dict.fromkeys(weight_name.projections, float(np.max(scales)))
        return largest

    def _read_field(
        self, prefix: str, index: int, rank: int, read: Read, weight_name: WeightName, suffix: str
    ) -> np.ndarray:
        """Return the bytes that one rank's share of expert `index` has in one stored tensor."""
        return read(*self._range(prefix, index, rank, weight_name, suffix))

    def _range(self, prefix: str, index: int, rank: int, weight_name: WeightName, suffix: str) -> tuple[str, int, int]:
        """Return where `_read_field` finds its bytes: a tensor's name, an offset and a length."""
        matrix = self.matrix(weight_name, index)
        size = matrix.types[suffix].nbytes
        position = 0 if weight_name.per_expert or suffix in matrix.shared else index
        return weight_name.module(prefix, index, rank) + suffix, position * size, size


@lru_cache(maxsize=32)
def _tensors_in_layer(codec: ExpertCodec) -> dict[str, TensorType]:
    """Return the type of each of a codec's tensors, by what follows the layer's name. Most layers are alike."""
    tensors, count = {}, codec.shape.count
    for weight_name in codec.matrices:
        for rank in range(codec.tp):
            for index in range(count if weight_name.per_expert else 1):
                module, matrix = weight_name.module("", index, rank), codec.matrix(weight_name, index)
                for suffix, one in matrix.types.items():
                    is_whole = suffix in matrix.shared
                    tensors[module + suffix] = one if is_whole else _for_all_experts(one, weight_name, count)
    return tensors


def _matrix_size(projection: str, hidden: int, intermediate: int) -> tuple[int, int]:
    """Return the rows and columns of an expert's gate, up or down."""
    return (hidden, intermediate) if projection == "down" else (intermediate, hidden)


def _for_all_experts(one: TensorType, weight_name: WeightName, count: int) -> TensorType:
    """Return the type of a stored tensor, given the type of one expert's piece of it."""
    if weight_name.stacked:
        return replace(one, shape=(count, *one.shape))
    if weight_name.concatenated:
        return replace(one, shape=(count * one.shape[0], *one.shape[1:]))
    return one


def _merged(shares: list[Expert[np.ndarray]]) -> Expert[np.ndarray]:
    """Return the expert that the tensor-parallel ranks' shares were cut from."""
    merged = {}
    for name, first in shares[0].projections.items():
        axis = COLUMNS if name == "down" else ROWS
        pieces = [share.projections[name].parts for share in shares]
        parts = {part: np.concatenate([piece[part] for piece in pieces], axis) for part in first.parts_along(axis)}
        merged[name] = first.with_parts(parts)
    return Expert.of(merged)


def _join(weight_name: WeightName, projections: dict[str, Matrix], module: str) -> Matrix:
    """Return the matrix that is stored under `weight_name`: one projection, or gate and up together."""
    if len(weight_name.projections) == 1:
        return projections[weight_name.projections[0]]
    gate, up = projections["gate"], projections["up"]
    along_rows, joined = gate.parts_along(ROWS), {}
    for name, part in gate.parts.items():
        if name in along_rows:
            pair = np.stack([part, up.parts[name]], axis=1 if weight_name.interleaved else 0)
            joined[name] = pair.reshape(-1, pair.shape[-1])
        elif not np.array_equal(part, up.parts[name]):
            raise MoeqError(
                f"{module}: gate and up differ in their {name.replace('_', ' ')}, but this format stores one for "
                "both, so converting would round again. Use `moeq quantize`."
            )
    return gate.with_parts(joined)


def _split(weight_name: WeightName, joined: Matrix) -> dict[str, Matrix]:
    """Return, by name, the projections that `_join` put in one matrix."""
    if len(weight_name.projections) == 1:
        return {weight_name.projections[0]: joined}
    gate, up = {}, {}
    for name in joined.parts_along(ROWS):
        part = joined.parts[name]
        if weight_name.interleaved:
            gate[name], up[name] = part[0::2], part[1::2]
        else:
            gate[name], up[name] = part.reshape(2, -1, part.shape[-1])
    return {"gate": joined.with_parts(gate), "up": joined.with_parts(up)}


def _resized(expert: Expert[np.ndarray], hidden: int, intermediate: int) -> Expert[np.ndarray]:
    """Return an expert that is cut, or padded with zeros, at the end of each axis."""
    if expert.down.shape == (hidden, intermediate):
        return expert
    resized = {}
    for name, matrix in expert.projections.items():
        size = _matrix_size(name, hidden, intermediate)
        parts = {part: _fitted(array, *part_shape(matrix.spec, part, *size)) for part, array in matrix.parts.items()}
        resized[name] = matrix.with_parts(parts)
    return Expert.of(resized)


def _fitted(array: np.ndarray, rows: int, columns: int) -> np.ndarray:
    array = array[:rows, :columns]
    if array.shape == (rows, columns):
        return array
    padded = np.zeros((rows, columns), array.dtype)
    padded[: len(array), : array.shape[1]] = array
    return padded
