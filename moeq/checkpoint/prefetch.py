"""Byte ranges that are fetched ahead of their readers: merged into few requests, and within bounded memory."""

import mmap
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from threading import Event, Lock
from typing import NamedTuple

import numpy as np

CONNECTIONS = 16
REQUEST_BYTES = 8 << 20
"""The most bytes that one request asks for."""
WINDOW_BYTES = 64 << 20
"""The size of the runs into which the ranges are cut, in their order. Ranges are merged within such a window."""
WINDOWS_AHEAD = 4
"""The number of windows that are fetched beyond the furthest one that has been read."""
WINDOWS_BEHIND = 6
"""The number of windows before that one whose unread bytes are kept, for threads that lag."""


class FileRange(NamedTuple):
    """Some consecutive bytes of a file."""

    file: str
    start: int
    stop: int

    @property
    def nbytes(self) -> int:
        return self.stop - self.start


Fetch = Callable[[str, int, memoryview, Event], None]
"""A function that fills a buffer from a file and an offset, and gives up once the event is set."""


@dataclass
class _Block:
    """The bytes of one request. They are held from when their window opens until all are read, or it closes."""

    range: FileRange
    window: int
    unread: int = 0
    data: Future[np.ndarray] | None = None


class Prefetcher:
    """A fetcher of ranges that will be read in about the given order, by any number of threads."""

    def __init__(self, ranges: Iterable[FileRange], fetch: Fetch) -> None:
        self._fetch = fetch
        reads = Counter(_pieces(ranges))  # a scale that experts share comes up once for each
        self._windows = [_merged(window, number, reads) for number, window in enumerate(_windows(reads))]
        self._blocks = sorted((block for window in self._windows for block in window), key=_place)
        self._open = range(0)
        self._lock, self._stop = Lock(), Event()
        self._pool = ThreadPoolExecutor(CONNECTIONS, thread_name_prefix="prefetch")
        self._move_to(0)

    def covers(self, file: str, offset: int) -> bool:
        """Return whether a byte is among the ranges."""
        return self._block_at(file, offset) is not None

    def read_into(self, file: str, offset: int, data: np.ndarray) -> int:
        """Fill the start of `data` from `offset` on, and return the number of bytes, or 0 if they are not held."""
        block = self._block_at(file, offset)
        if block is None:
            return 0
        count = min(len(data), block.range.stop - offset)
        with self._lock:
            self._move_to(block.window)
            fetched = block.data
            block.unread -= count
            if block.unread <= 0:
                block.data = None
        if fetched is None:
            return 0
        start = offset - block.range.start
        data[:count] = fetched.result()[start : start + count]
        return count

    def close(self) -> None:
        """Cancel the requests that are waiting or under way."""
        self._stop.set()
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _block_at(self, file: str, offset: int) -> _Block | None:
        position = bisect_right(self._blocks, (file, offset), key=_place)
        if position == 0:
            return None
        block = self._blocks[position - 1]
        return block if block.range.file == file and offset < block.range.stop else None

    def _move_to(self, window: int) -> None:
        """Open the windows around one that is being read, and close those that are too far behind. None reopens."""
        was_open = self._open
        start = max(was_open.start, window - WINDOWS_BEHIND)
        stop = max(was_open.stop, window + WINDOWS_AHEAD + 1)
        self._open = range(start, stop)
        for blocks in self._windows[was_open.start : start]:
            for block in blocks:
                block.data = None
        for blocks in self._windows[max(start, was_open.stop) : stop]:
            for block in blocks:
                block.data = self._pool.submit(self._fetched, block.range)

    def _fetched(self, wanted: FileRange) -> np.ndarray:
        data = np.frombuffer(mmap.mmap(-1, wanted.nbytes), np.uint8)  # malloc would keep freed blocks, for each thread
        self._fetch(wanted.file, wanted.start, data.data, self._stop)
        return data


def _place(block: _Block) -> tuple[str, int]:
    return block.range.file, block.range.start


def _pieces(ranges: Iterable[FileRange]) -> Iterator[FileRange]:
    """Yield the ranges in pieces that one request can take."""
    for file, start, stop in ranges:
        for first in range(start, stop, REQUEST_BYTES):
            yield FileRange(file, first, min(first + REQUEST_BYTES, stop))


def _windows(pieces: Iterable[FileRange]) -> Iterator[list[FileRange]]:
    """Yield the pieces in their order, as runs of up to `WINDOW_BYTES`."""
    window: list[FileRange] = []
    size = 0
    for piece in pieces:
        if size + piece.nbytes > WINDOW_BYTES:
            yield window
            window, size = [], 0
        window.append(piece)
        size += piece.nbytes
    yield window


def _merged(pieces: Iterable[FileRange], window: int, reads: Mapping[FileRange, int]) -> list[_Block]:
    """Return a window's blocks, in which pieces that touch are joined. No byte between two pieces is fetched."""
    blocks: list[_Block] = []
    for piece in sorted(pieces):
        if blocks and _can_join(blocks[-1].range, piece):
            blocks[-1].range = blocks[-1].range._replace(stop=piece.stop)
        else:
            blocks.append(_Block(piece, window))
        blocks[-1].unread += reads[piece] * piece.nbytes
    return blocks


def _can_join(first: FileRange, second: FileRange) -> bool:
    return (first.file, first.stop) == (second.file, second.start) and second.stop - first.start <= REQUEST_BYTES
