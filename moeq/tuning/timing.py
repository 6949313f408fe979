"""The time that a call takes on the GPU, as it does in a server: in a CUDA graph, with its weights not yet in L2."""

import statistics
import time
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

Timer = Callable[[Callable[[], Tensor], int], tuple[float, Tensor]]
"""A function from a call and its number of floating-point operations to its microseconds and its result."""

EVICTING_BYTES = 256 << 20
"""The bytes that are read before each replay, to push the weights out of L2."""
WARM_UP_REPLAYS = 2


def time_graph(call: Callable[[], Tensor], operations: int) -> tuple[float, Tensor]:
    """Return the median microseconds of a CUDA graph of the call, and the result that the graph wrote."""
    stream, ballast, keeper = _timing_gear(torch.cuda.current_device())
    replays = 11 if operations > 5e11 else 31
    if operations > 1e11:
        time.sleep(0.1)  # each starts below the power cap
    call()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        graph.capture_begin(keeper.pool())
        try:
            result = call()
        finally:
            graph.capture_end()
    result.fill_(torch.nan)
    events = []
    for _ in range(WARM_UP_REPLAYS + replays):
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        ballast.sum()
        start.record()
        graph.replay()
        stop.record()
        events.append((start, stop))
    result = result.clone()
    torch.cuda.synchronize()
    return 1000 * statistics.median(start.elapsed_time(stop) for start, stop in events[WARM_UP_REPLAYS:]), result


@cache
def _timing_gear(device: int) -> tuple[torch.cuda.Stream, Tensor, torch.cuda.CUDAGraph]:
    """Return a stream to capture on, the bytes that evict L2, and an empty graph that keeps one memory pool alive."""
    stream, keeper = torch.cuda.Stream(device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(keeper, stream=stream):
        torch.zeros(1, device="cuda")
    return stream, torch.ones(EVICTING_BYTES // 4, dtype=torch.float32, device="cuda"), keeper
