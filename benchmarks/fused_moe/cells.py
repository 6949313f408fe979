"""The shapes, schemes and token counts that are timed, and how one call is timed."""

import statistics
import time
from dataclasses import dataclass
from functools import cache

import torch

from moeq import FusedMoE
from moeq.formats.moe import Activation
from moeq.loading.from_floats import build_experts, chosen_scheme

CLAMPED = Activation(alpha=1.702, limit=7.0, up_offset=1.0)
"""The clamped SwiGLU of gpt-oss."""


@dataclass(frozen=True)
class Shape:
    """The sizes of a timed layer, and whether its SwiGLU is clamped."""

    num_experts: int
    top_k: int
    hidden_size: int
    intermediate_size: int
    clamped: bool = False

    @property
    def activation(self):
        return CLAMPED if self.clamped else Activation()


SHAPES = {
    "Qwen3-30B-A3B": Shape(128, 8, 2048, 768),
    "DeepSeek-V3-TP8": Shape(256, 8, 7168, 256),
    "Mixtral-8x7B": Shape(8, 2, 4096, 14336),
    "gpt-oss-20b": Shape(32, 4, 2880, 2880, clamped=True),
}
SCHEMES = (
    "bf16",
    "fp8-tensor",
    "fp8-channel",
    "fp8-block",
    "w8a8",
    "w4a16",
    "mxfp4",
    "nvfp4-a16",
    "w4a8-fp8",
    "mxfp4-a8",
)
TOKENS = (1, 16, 256, 4096)
OURS, SHIPPED = "moeq", "vLLM Triton"
SKEWED = ("Qwen3-30B-A3B", "fp8-block")
"""The layer that is timed with skewed routing too."""
DISTINCT = 4
"""The number of distinct experts. Their copies fill a layer, which makes it quick to build and to check."""
CHECKED = 256
"""The number of tokens whose outputs are checked."""
STATIC_SCALE = 16 / 448
"""The static scale of both matmuls' inputs under fp8-tensor."""

LAYERS = [
    (name, scheme)
    for scheme in SCHEMES
    for name, shape in SHAPES.items()
    if not shape.clamped or scheme in ("bf16", "mxfp4", "mxfp4-a8")
]


def quantized_experts(shape, scheme, device="cuda"):
    """Return DISTINCT experts of Gaussian weights, which keep activations near unit size."""
    generator = torch.Generator(device).manual_seed(0)
    sizes = [(shape.intermediate_size, shape.hidden_size)] * 2 + [(shape.hidden_size, shape.intermediate_size)]
    weights = [torch.randn(DISTINCT, *size, generator=generator, device=device) * size[1] ** -0.5 for size in sizes]
    scales = (STATIC_SCALE, STATIC_SCALE) if scheme == "fp8-tensor" else None
    chosen = chosen_scheme(scheme, None, scales is not None)
    return build_experts([weight.bfloat16() for weight in weights], None, chosen, shape.activation, scales)


def repeated(tensor, shape):
    """Repeat a tensor [DISTINCT, ...] for all the layer's experts, each in memory of its own."""
    return tensor.repeat(shape.num_experts // DISTINCT, *[1] * (tensor.dim() - 1))


def expected_output(experts, x, ids, weights):
    """Return the torch backend's output for the first CHECKED tokens."""
    return FusedMoE(experts, backend="torch").run_experts(x[:CHECKED], ids[:CHECKED] % DISTINCT, weights[:CHECKED])


def random_inputs(shape, tokens, skewed=False):
    """Return x, and `topk_ids` and `topk_weights` from Gaussian logits. Skewed routing follows Zipf's law."""
    generator = torch.Generator("cuda").manual_seed(tokens)
    logits = torch.randn(tokens, shape.num_experts, device="cuda", generator=generator)
    if skewed:
        logits -= torch.arange(1, shape.num_experts + 1, device="cuda").log()
    best, ids = logits.topk(shape.top_k)
    x = torch.randn(tokens, shape.hidden_size, device="cuda", generator=generator)
    return x.bfloat16(), ids.int(), best.softmax(-1)


def relative_error(result, expected):
    """Return the relative L2 error of the first CHECKED tokens."""
    return ((result[:CHECKED].float() - expected.float()).norm() / expected.float().norm()).item()


@cache
def _timing_gear():
    """Return a stream to capture on, 256 MiB to read, and an empty graph that keeps one memory pool alive."""
    stream, keeper = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(keeper, stream=stream):
        torch.zeros(1, device="cuda")
    return stream, torch.ones(2**26, device="cuda"), keeper


def time_graph(call, inputs, shape):
    """Return the median microseconds of a CUDA graph of the call, and its result. L2 is evicted before each replay."""
    stream, ballast, keeper = _timing_gear()
    operations = 6 * len(inputs[0]) * shape.top_k * shape.hidden_size * shape.intermediate_size
    replays = 11 if operations > 5e11 else 31
    if operations > 1e11:
        time.sleep(0.1)  # each starts below the power cap
    call(*inputs)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        graph.capture_begin(keeper.pool())
        try:
            result = call(*inputs)
        finally:
            graph.capture_end()
    result.fill_(torch.nan)
    events = []
    for _ in range(2 + replays):
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        ballast.sum()
        start.record()
        graph.replay()
        stop.record()
        events.append((start, stop))
    result = result.clone()
    torch.cuda.synchronize()
    return 1000 * statistics.median(start.elapsed_time(stop) for start, stop in events[2:]), result
