"""Fetching ahead, over files in memory, with requests and windows of a few bytes."""

import threading
from concurrent.futures import CancelledError
from contextlib import closing
from itertools import pairwise
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moeq.checkpoint import prefetch
from moeq.checkpoint.prefetch import FileRange, Prefetcher

FILES = {name: np.random.default_rng(seed).bytes(1000) for seed, name in enumerate("ab")}
SMALL = {"REQUEST_BYTES": 20, "WINDOW_BYTES": 40, "WINDOWS_AHEAD": 2, "WINDOWS_BEHIND": 1}


@pytest.fixture(autouse=True, scope="module")
def small_sizes():
    with patch.multiple(prefetch, **SMALL):
        yield


class Server(list):
    def __call__(self, file, offset, data, stop):
        self.append(FileRange(file, offset, offset + len(data)))
        data[:] = FILES[file][offset : offset + len(data)]


def read(prefetcher, wanted):
    """The bytes from the start of a range that the prefetcher holds."""
    data, done = np.zeros(wanted.nbytes, np.uint8), 0
    while done < len(data) and (count := prefetcher.read_into(wanted.file, wanted.start + done, data[done:])):
        done += count
    return data[:done].tobytes()


def tens(start, stop):
    return [FileRange("a", first, first + 10) for first in range(start, stop, 10)]


any_range = st.builds(
    lambda file, start, length: FileRange(file, start, start + length),
    *(st.sampled_from("ab"), st.integers(0, 200), st.integers(0, 70)),
)


@given(st.lists(any_range), st.lists(any_range))
def test_whatever_is_declared_and_read_the_bytes_are_the_files(declared, others):
    with closing(Prefetcher(declared, Server())) as prefetcher:
        for wanted in [*others, *declared]:
            assert FILES[wanted.file][wanted.start : wanted.stop].startswith(read(prefetcher, wanted))


@given(st.sets(st.integers(0, 300), min_size=2), st.data())
def test_ranges_read_in_their_order_are_each_fetched_once_and_nothing_else_is(cuts, data):
    edges = sorted(cuts)
    pieces = [FileRange(file, *pair) for file in FILES for pair in pairwise(edges)]
    declared, server = data.draw(st.lists(st.sampled_from(pieces), unique=True)), Server()
    with closing(Prefetcher(declared, server)) as prefetcher:
        for wanted in declared:
            assert read(prefetcher, wanted) == FILES[wanted.file][wanted.start : wanted.stop]
    assert sum(request.nbytes for request in server) == sum(wanted.nbytes for wanted in declared)
    assert all(request.nbytes <= SMALL["REQUEST_BYTES"] for request in server)


def test_neighbours_share_a_request_in_any_order():
    declared, server = tens(0, 40)[::-1], Server()
    with closing(Prefetcher(declared, server)) as prefetcher:
        assert all(read(prefetcher, wanted) for wanted in declared)
    assert sorted(server) == [("a", 0, 20), ("a", 20, 40)]


def test_a_range_that_is_declared_again_and_again_is_fetched_once():
    declared, server = [one for own in tens(0, 60) for one in (own, FileRange("b", 0, 4))], Server()
    with closing(Prefetcher(declared, server)) as prefetcher:
        assert all(read(prefetcher, wanted) for wanted in declared)
    assert sum(request.nbytes for request in server) == 64


def test_only_the_windows_around_the_reader_are_fetched_and_held():
    server = Server()
    with closing(Prefetcher(tens(0, 1000), server)) as prefetcher:
        assert read(prefetcher, FileRange("a", 400, 410))  # the tenth window; the ranges before it were skipped
        prefetcher._pool.shutdown()
        assert {request.start // 40 for request in server} == {0, 1, 2, 9, 10, 11, 12}
        assert [bool(read(prefetcher, wanted)) for wanted in tens(0, 400)] == [False] * 36 + [True] * 4
        assert not read(prefetcher, FileRange("a", 390, 400))  # what has been read is let go


def test_closing_frees_a_reader_that_waits():
    def stalled(file, offset, data, stop):
        assert stop.wait(30)
        raise CancelledError

    prefetcher = Prefetcher(tens(0, 40), stalled)
    threading.Timer(0.05, prefetcher.close).start()
    with pytest.raises(CancelledError):
        read(prefetcher, FileRange("a", 0, 10))
