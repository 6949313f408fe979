"""Thread pools that share the work on a layer's experts among the CPU's cores."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import torch

from moeq.checkpoint.layers import Layer
from moeq.device import cpu_threads

A = TypeVar("A")
B = TypeVar("B")

WEIGHTS_IN_FLIGHT = 1 << 26
"""The most weights that a pool's threads work on at once.

Larger experts get fewer threads, each with more cores, so that memory does not grow with the cores.
"""
REUSED_BYTES = 31 << 20
"""The size of a block whose freeing makes glibc keep smaller blocks for reuse. It does so for none above 32 MiB."""


@contextmanager
def expert_pool(layer: Layer, device: torch.device, count: int) -> Iterator[ThreadPoolExecutor]:
    """Open a thread pool for `count` jobs on the experts of `layer`, with torch's cores divided among its threads.

    On a CPU, a thread for each expert is faster than all threads meeting after each small operation.
    """
    torch.empty(REUSED_BYTES, dtype=torch.uint8, device="cpu")  # else each temporary matrix is paged in anew
    threads, before = _thread_count(layer, device, count), torch.get_num_threads()
    cores_each = cpu_threads() // threads if threads > 1 else before
    pool = ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(cores_each,))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(before)


def map_experts(layer: Layer, device: torch.device, function: Callable[[A], B], items: Sequence[A]) -> Iterator[B]:
    """Yield `function` of each item in order, computed in an `expert_pool`."""
    if _thread_count(layer, device, len(items)) == 1:  # a pool would run ahead, and hold all the results
        yield from map(function, items)
        return
    with expert_pool(layer, device, len(items)) as pool:
        yield from pool.map(function, items)


def _thread_count(layer: Layer, device: torch.device, count: int) -> int:
    if device.type != "cpu":
        return 1
    return max(1, min(cpu_threads(), count, WEIGHTS_IN_FLIGHT // layer.shape.weights_each))
