"""Where a checkpoint's bytes come from: the shards that are on the disk, and the Hub for those that are not."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from threading import Event
from typing import NamedTuple

import numpy as np

from moeq.checkpoint.header import StoredTensor
from moeq.checkpoint.prefetch import REQUEST_BYTES, FileRange, Prefetcher
from moeq.checkpoint.shard_file import ShardFile


class TensorRange(NamedTuple):
    """Some consecutive bytes of a stored tensor."""

    name: str
    offset: int
    length: int


class TensorSource:
    """A reader of byte ranges of tensors, for many threads. Any read works; one that was declared is only quicker."""

    def __init__(self, shards: Mapping[str, ShardFile], tensors: Mapping[str, StoredTensor]) -> None:
        self._shards, self._tensors = shards, tensors
        self._prefetchers: list[Prefetcher] = []

    @property
    def can_stream(self) -> bool:
        """Whether the server gave each header as a byte range. Some mirrors send only whole files."""
        return all(shard.hub_file.honours_ranges for shard in self._shards.values() if shard.hub_file)

    def read_into(self, name: str, offset: int, data: np.ndarray) -> None:
        """Fill `data` with a tensor's bytes from `offset` on."""
        tensor = self._tensors[name]
        shard, start = self._shards[tensor.file], tensor.start + offset
        if shard.on_disk:
            shard.read_into(start, data)
            return
        done = 0
        while done < len(data):
            done += self._stream_into(tensor.file, start + done, data[done:])

    @contextmanager
    def prefetch(self, ranges: Iterable[TensorRange]) -> Iterator[None]:
        """Declare the ranges that a `with` block reads, in about their order, so that the Hub's are fetched ahead.

        A range that an enclosing block has declared is left to that one.
        """
        streamed = {file for file, shard in self._shards.items() if not shard.on_disk}
        if not streamed:
            yield
            return
        wanted = (one for one in map(self._in_file, ranges) if one.file in streamed and not self._is_declared(one))
        with closing(Prefetcher(wanted, self._fetch)) as prefetcher:
            self._prefetchers.append(prefetcher)
            try:
                yield
            finally:
                self._prefetchers.remove(prefetcher)

    def _stream_into(self, file: str, offset: int, data: np.ndarray) -> int:
        """Fill the start of `data` with one request's bytes, fetched ahead or now, and return their number."""
        for prefetcher in self._prefetchers.copy():
            if count := prefetcher.read_into(file, offset, data):
                return count
        self._fetch(file, offset, data[:REQUEST_BYTES].data, Event())
        return min(len(data), REQUEST_BYTES)

    def _fetch(self, file: str, offset: int, data: memoryview, stop: Event) -> None:
        hub_file = self._shards[file].hub_file
        assert hub_file is not None
        hub_file.read_into(offset, data, stop)

    def _in_file(self, wanted: TensorRange) -> FileRange:
        tensor = self._tensors[wanted.name]
        start = tensor.start + wanted.offset
        return FileRange(tensor.file, start, start + wanted.length)

    def _is_declared(self, wanted: FileRange) -> bool:
        return any(prefetcher.covers(wanted.file, wanted.start) for prefetcher in self._prefetchers.copy())
