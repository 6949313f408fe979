"""Work on a layer's experts, shared out among the CPU's cores."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from moeq.checkpoint.layers import Layer
from moeq.device import cpu_threads

A = TypeVar("A")
B = TypeVar("B")

WEIGHTS_IN_FLIGHT = 1 << 26
"""Larger experts get fewer threads, each with more cores, so that memory does not grow with the cores."""


def map_experts(layer: Layer, device: torch.device, function: Callable[[A], B], items: Sequence[A]) -> Iterator[B]:
    """In order. On a CPU, a thread for each expert is faster than all threads meeting after each small operation."""
    cores, before = cpu_threads(), torch.get_num_threads()
    threads = min(cores, len(items), WEIGHTS_IN_FLIGHT // layer.shape.weights_each)
    if threads <= 1 or device.type != "cpu":
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(cores // threads,))
    try:
        yield from pool.map(function, items)
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(before)
