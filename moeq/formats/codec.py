"""One expert to its bytes in a checkpoint, and back: slice for each rank, pad, join gate and up, lay out."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from moeq.errors import MoeqError
from moeq.formats.dtypes import TensorType
from moeq.formats.fields import Field, Matrix, MatrixCodec, blank
from moeq.formats.moe import ExpertShape, rank_channels, rank_share
from moeq.formats.naming import ExpertNaming, WeightName
from moeq.formats.schemes import Scheme
from moeq.formats.tensor import COLUMNS, ROWS, Expert, part_shape

Read = Callable[[str, int, int], np.ndarray]
"""A tensor's name, a byte offset in it and a length, to those bytes."""


@dataclass(frozen=True)
class ExpertCodec:
    """Everything about how one layer's experts are stored, but for the name of their block."""

    scheme: Scheme
    shape: ExpertShape
    naming: ExpertNaming
    """The form in which the model itself names these experts."""
    fields: tuple[tuple[WeightName, tuple[Field, ...]], ...]
    tp: int = 1
    multiples: tuple[int, int] = (1, 1)
    """Zeros pad H, and I within each rank, to multiples of these."""

    @property
    def weight_names(self) -> list[WeightName]:
        return [weight_name for weight_name, _ in self.fields]

    @cached_property
    def channels(self) -> list[range]:
        return rank_channels(self.shape.intermediate, self.scheme, self.tp)

    @cached_property
    def padded(self) -> tuple[int, int]:
        """H, and I per rank."""
        hidden, intermediate = self.shape.hidden, len(self.channels[0])
        return hidden + -hidden % self.multiples[0], intermediate + -intermediate % self.multiples[1]

    @cached_property
    def matrices(self) -> dict[WeightName, MatrixCodec]:
        hidden, intermediate = self.padded
        up, down = blank(self.scheme, intermediate, hidden), blank(self.scheme, hidden, intermediate)
        sample = {"gate": up, "up": up, "down": down}
        return {weight_name: MatrixCodec(fields, _join(weight_name, sample, "")) for weight_name, fields in self.fields}

    @cached_property
    def expert_bytes(self) -> int:
        return self.tp * sum(stored.nbytes for matrix in self.matrices.values() for stored in matrix.types.values())

    def tensors(self, block: str) -> dict[str, TensorType]:
        """Every tensor of the layer's experts."""
        tensors, count = {}, self.shape.count
        for weight_name, matrix in self.matrices.items():
            types = matrix.types
            if weight_name.concatenated:
                types = {key: replace(one, shape=(count * one.shape[0], *one.shape[1:])) for key, one in types.items()}
            elif not weight_name.per_expert:
                types = {key: replace(one, shape=(count, *one.shape)) for key, one in types.items()}
            for rank in range(self.tp):
                for index in range(count if weight_name.per_expert else 1):
                    module = weight_name.module(block, index, rank)
                    tensors.update({module + suffix: stored for suffix, stored in types.items()})
        return tensors

    def encode(self, block: str, index: int, expert: Expert[np.ndarray]) -> Iterator[tuple[str, int, np.ndarray]]:
        """Each tensor's name, the expert's byte offset in it, and its bytes."""
        for rank, channels in enumerate(self.channels):
            share = expert if self.tp == 1 else rank_share(expert, rank, channels)
            projections = _resized(share, *self.padded).projections
            for weight_name, matrix in self.matrices.items():
                module = weight_name.module(block, index, rank)
                for suffix, data in matrix.encode(_join(weight_name, projections, module), module).items():
                    yield module + suffix, 0 if weight_name.per_expert else index * data.nbytes, data

    def decode(self, block: str, index: int, read: Read) -> Expert[np.ndarray]:
        shares = [self.decode_rank(block, index, read, rank) for rank in range(self.tp)]
        return shares[0] if self.tp == 1 else _merged(shares)

    def decode_rank(self, block: str, index: int, read: Read, rank: int) -> Expert[np.ndarray]:
        projections: dict[str, Matrix] = {}
        for weight_name, matrix in self.matrices.items():
            module, position = weight_name.module(block, index, rank), 0 if weight_name.per_expert else index
            sizes = {suffix: stored.nbytes for suffix, stored in matrix.types.items()}
            joined = matrix.decode(lambda suffix: read(module + suffix, position * sizes[suffix], sizes[suffix]))  # noqa: B023
            projections |= _split(weight_name, joined)
        return _resized(Expert.of(projections), self.shape.hidden, len(self.channels[rank]))


def _concatenated(matrices: list[Matrix], axis: int) -> Matrix:
    parts = {name: [matrix.parts[name] for matrix in matrices] for name in matrices[0].parts_along(axis)}
    return matrices[0].with_parts({name: np.concatenate(arrays, axis) for name, arrays in parts.items()})


def _merged(shares: list[Expert[np.ndarray]]) -> Expert[np.ndarray]:
    merged = {}
    for name in shares[0].projections:
        matrices = [share.projections[name] for share in shares]
        merged[name] = _concatenated(matrices, COLUMNS if name == "down" else ROWS)
    return Expert.of(merged)


def _join(weight_name: WeightName, projections: dict[str, Matrix], module: str) -> Matrix:
    if len(weight_name.projections) == 1:
        return projections[weight_name.projections[0]]
    gate, up = projections["gate"], projections["up"]
    growing = gate.parts_along(ROWS)
    for name in gate.parts.keys() - growing:
        if not np.array_equal(gate.parts[name], up.parts[name]):
            raise MoeqError(
                f"{module}: gate and up differ in their {name.replace('_', ' ')}, but this format stores one for "
                "both, so converting would round again. Use `moeq quantize`."
            )
    pairs = {name: np.stack([gate.parts[name], up.parts[name]], axis=int(weight_name.interleaved)) for name in growing}
    return gate.with_parts({name: pair.reshape(-1, pair.shape[-1]) for name, pair in pairs.items()})


def _split(weight_name: WeightName, joined: Matrix) -> dict[str, Matrix]:
    if len(weight_name.projections) == 1:
        return {weight_name.projections[0]: joined}

    def half(part: np.ndarray, which: int) -> np.ndarray:
        return part[which::2] if weight_name.interleaved else part.reshape(2, -1, part.shape[-1])[which]

    return {
        projection: joined.with_parts({name: half(joined.parts[name], which) for name in joined.parts_along(ROWS)})
        for which, projection in enumerate(weight_name.projections)
    }


def _resized(expert: Expert[np.ndarray], hidden: int, intermediate: int) -> Expert[np.ndarray]:
    """Cut, or padded with zeros, at the end of each axis."""
    if expert.down.shape == (hidden, intermediate):
        return expert
    resized = {}
    for name, matrix in expert.projections.items():
        rows, columns = (hidden, intermediate) if name == "down" else (intermediate, hidden)
        parts = {key: _fitted(part, *part_shape(matrix.spec, key, rows, columns)) for key, part in matrix.parts.items()}
        resized[name] = matrix.with_parts(parts)
    return Expert.of(resized)


def _fitted(array: np.ndarray, rows: int, columns: int) -> np.ndarray:
    array = array[:rows, :columns]
    if array.shape == (rows, columns):
        return array
    padded = np.zeros((rows, columns), array.dtype)
    padded[: len(array), : array.shape[1]] = array
    return padded
