"""Where a tensor lies in the files of a format that renames it, transposes it, or cuts it among ranks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from moeq.formats.dtypes import BITS, TensorType
from moeq.formats.layouts.shapes import Transposed


@dataclass(frozen=True)
class Placement:
    """The stored tensors that hold one tensor of a model. All else in moeq sees only the model's tensor."""

    tensor: TensorType
    """The model's tensor. If it is transposed or cut, it is a matrix."""
    names: tuple[str, ...]
    """The name of each rank's stored tensor. What comes before a `/` in it is the folder that its shard is in."""
    transposed: bool = False
    cut: int | None = None
    """The axis of the model's tensor of which each rank has an equal share, or None if each has a whole copy."""

    @property
    def is_rearranged(self) -> bool:
        """Whether the stored tensors have other bytes than the model's tensor, and not only another name."""
        return self.transposed or self.cut is not None

    @property
    def stored(self) -> dict[str, TensorType]:
        """The type of each stored tensor, by its name."""
        shape = [size // len(self.names) if axis == self.cut else size for axis, size in enumerate(self.tensor.shape)]
        return dict.fromkeys(self.names, TensorType(self.tensor.dtype, tuple(shape[:: -1 if self.transposed else 1])))

    @classmethod
    def of_stored(cls, stored: TensorType, names: tuple[str, ...], transposed: bool, cut: int | None) -> "Placement":
        """Return the placement whose stored tensors each have the type `stored`."""
        share = stored.shape[:: -1 if transposed else 1]
        shape = tuple(size * len(names) if axis == cut else size for axis, size in enumerate(share))
        return cls(TensorType(stored.dtype, shape), names, transposed, cut)

    def split(self, offset: int, data: np.ndarray) -> Iterator[tuple[str, int, np.ndarray]]:
        """Yield the stored tensor, offset and bytes of each piece of `data`, which lies at `offset` in the model's.

        If the tensor is rearranged, `data` is whole rows.
        """
        if not self.is_rearranged:
            yield from ((name, offset, data) for name in self.names)
            return
        row_bytes = self.tensor.nbytes // self.tensor.shape[0]
        first, given = offset // row_bytes, data.reshape(-1, row_bytes)
        for rank, name in enumerate(self.names):
            rows, columns = self._share(rank)
            start = max(rows.start, first)
            block = given[start - first : max(rows.stop - first, 0), columns]
            if not block.size:
                continue
            block = np.ascontiguousarray(block)
            if not self.transposed:
                yield name, (start - rows.start) * block.shape[1], block.reshape(-1)
            elif len(block) == rows.stop - rows.start:
                yield name, 0, self._transpose(block).reshape(-1)
            else:
                for column, run in enumerate(self._transpose(block)):
                    yield name, (column * (rows.stop - rows.start) + start - rows.start) * self._itemsize, run

    def join(self, shares: Sequence[np.ndarray]) -> np.ndarray:
        """Return the bytes of a rearranged tensor, given those of each stored one. Copies count only once."""
        stored_rows = self.stored[self.names[0]].shape[0]
        blocks = [share.reshape(stored_rows, -1) for share in (shares if self.cut is not None else shares[:1])]
        if self.transposed:
            blocks = [self._transpose(block) for block in blocks]
        return np.concatenate(blocks, axis=self.cut or 0).reshape(-1)

    @property
    def _itemsize(self) -> int:
        return BITS[self.tensor.dtype] // 8

    def _transpose(self, block: np.ndarray) -> np.ndarray:
        return Transposed(self._itemsize).apply(block)

    def _share(self, rank: int) -> tuple[slice, slice]:
        """Return a rank's rows, and its bytes of each row."""
        sizes = self.tensor.shape[0], self.tensor.shape[1] * self._itemsize
        rows, columns = (
            slice(rank * size // len(self.names), (rank + 1) * size // len(self.names))
            if axis == self.cut
            else slice(0, size)
            for axis, size in enumerate(sizes)
        )
        return rows, columns


def rank_folder(rank: int) -> str:
    """Return the folder of a tensor-parallel rank's shards, as the start of a path."""
    return f"rank{rank}/"
