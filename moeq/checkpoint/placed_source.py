"""Reading a model's tensors from the files of a format that renames them, transposes them, or cuts them among ranks."""

import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager

import numpy as np

from moeq.checkpoint.tensor_source import TensorRange, TensorSource
from moeq.errors import MoeqError
from moeq.formats.checkpoints.placement import Placement


class PlacedSource:
    """A `TensorSource` by the model's own names and shapes.

    A tensor that must be put together is read whole. The last one is kept, since callers read large tensors in pieces.
    """

    def __init__(self, stored: TensorSource, placements: Mapping[str, Placement]) -> None:
        self._stored, self._placements = stored, placements
        self._last: tuple[str, np.ndarray] | None = None
        self._lock = threading.Lock()

    @property
    def can_stream(self) -> bool:
        return self._stored.can_stream

    def read_into(self, name: str, offset: int, data: np.ndarray) -> None:
        """Fill `data` with a tensor's bytes from `offset` on."""
        placement = self._placements[name]
        if _is_one_tensor(placement):
            self._stored.read_into(placement.names[0], offset, data)
            return
        with self._lock:
            if self._last is None or self._last[0] != name:
                self._last = None  # so that two are never in memory
                self._last = name, self._read_whole(placement)
            whole = self._last[1]
        data[:] = whole[offset : offset + len(data)]

    def prefetch(self, ranges: Iterable[TensorRange]) -> AbstractContextManager[None]:
        """Declare the ranges that a `with` block reads, as `TensorSource.prefetch` does."""
        return self._stored.prefetch(self._stored_ranges(ranges))

    def _stored_ranges(self, ranges: Iterable[TensorRange]) -> Iterator[TensorRange]:
        for wanted in ranges:
            placement = self._placements[wanted.name]
            if _is_one_tensor(placement):
                yield wanted._replace(name=placement.names[0])
            elif wanted.offset == 0:
                yield from (TensorRange(name, 0, tensor.nbytes) for name, tensor in placement.stored.items())

    def _read_whole(self, placement: Placement) -> np.ndarray:
        shares = [np.empty(tensor.nbytes, np.uint8) for tensor in placement.stored.values()]
        for name, share in zip(placement.names, shares, strict=True):
            self._stored.read_into(name, 0, share)
            if placement.cut is None and not np.array_equal(share, shares[0]):
                raise MoeqError(f"Tensor {name} should be a copy of {placement.names[0]}. Fetch the checkpoint again.")
        return placement.join(shares) if placement.is_rearranged else shares[0]


def _is_one_tensor(placement: Placement) -> bool:
    return len(placement.names) == 1 and not placement.is_rearranged
