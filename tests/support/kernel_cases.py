"""Random layers in both backends, and the one measure by which they are compared."""

import math
from dataclasses import dataclass, replace

import pytest
import torch

from moeq import FusedMoE
from moeq.formats.elements import FP32
from moeq.formats.moe import Activation
from moeq.formats.schemes import MXFP8, SCHEMES
from moeq.loading.from_floats import build_experts
from moeq.runtime.backends.registry import is_installed

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"


@dataclass(frozen=True)
class Shape:
    name: str
    experts: int
    top_k: int
    hidden: int
    inner: int
    tokens: tuple[int, ...] = (1, 16, 256, 4096)
    """One count for each of the paths that it takes."""


RAGGED = Shape("ragged", 3, 2, 168, 88, (1, 21, 150) if GPU else (1, 21))
QWEN3 = Shape("qwen3", 128, 8, 2048, 768)
REAL = [
    QWEN3,
    Shape("deepseek", 256, 8, 7168, 256),
    Shape("mixtral", 8, 2, 4096, 14336),
    Shape("gpt-oss", 32, 4, 2880, 2880),
]
every_shape = pytest.mark.parametrize(
    "shape", [RAGGED, *(pytest.param(shape, marks=pytest.mark.gpu) for shape in REAL)], ids=lambda shape: shape.name
)
every_backend_here = pytest.mark.parametrize(
    "backend", [name for name in ("torch", "cpu", "triton") if is_installed(name) and not (GPU and name == "cpu")]
)

VARIANTS = {
    "fp8-static": SCHEMES["fp8-tensor"].with_static_activations(),
    "w8a8-static": SCHEMES["w8a8"].with_static_activations(),
    "w4a8-fp8-static": SCHEMES["w4a8-fp8"].with_static_activations(),
    "w4a8-per-row": SCHEMES["w4a8"].with_group(0),
    "w4a8-fp8-per-row": SCHEMES["w4a8-fp8"].with_group(0),
    "w4a16-per-32": SCHEMES["w4a16"].with_group(32),
    "w4a16-per-row": SCHEMES["w4a16"].with_group(0),
    "w4a16-fp32-scales": replace(SCHEMES["w4a16"], weights=replace(SCHEMES["w4a16"].weights, scale=FP32)),
    "w8a16-per-32": SCHEMES["w8a16"].with_group(32),
    "fp8-block-a16": replace(SCHEMES["fp8-block"], activations=None),
    "mxfp4-mxfp8": replace(SCHEMES["mxfp4-a8"], activations=MXFP8),
}

STATIC_SCALES = {"e4m3": (4 / 448, 8 / 448), "int8": (4 / 127, 8 / 127), "e2m1": (2**-9, 2**-8)}
"""Small enough that the largest values saturate."""


def on_a_gpu_but(quick, among):
    """Parameters of which only `quick` is worth the interpreter's time."""
    return [case if case == quick else pytest.param(case, marks=pytest.mark.gpu) for case in among]


def randn(*size, seed=0, deviation=1.0, dtype=torch.bfloat16):
    generator = torch.Generator(DEVICE).manual_seed(seed)
    return torch.empty(size, dtype=dtype, device=DEVICE).normal_(0, deviation, generator=generator)


def uneven(values, seed, run=16):
    """Each run of columns gets its own size, so that a scale from the wrong place shows."""
    sizes = randn(*values.shape[:-1], -(-values.shape[-1] // run), seed=seed, deviation=0.5, dtype=values.dtype).exp2_()
    for offset in range(run):
        columns = values[..., offset::run]
        columns *= sizes[..., : columns.shape[-1]]
    return values


def weights_of(shape, dtype=torch.bfloat16, seed=0):
    """gate, up and down, which keep activations near unit size."""
    sizes = [(shape.inner, shape.hidden)] * 2 + [(shape.hidden, shape.inner)]
    plain = [
        randn(shape.experts, *size, seed=seed + at, deviation=size[1] ** -0.5, dtype=dtype)
        for at, size in enumerate(sizes)
    ]
    return [uneven(weight, seed + 3 + at) for at, weight in enumerate(plain)]


def biases_of(shape):
    sizes = shape.inner, shape.inner, shape.hidden
    return [randn(shape.experts, size, seed=10 + at, deviation=0.5) for at, size in enumerate(sizes)]


def experts_of(shape, scheme="bf16", activation=Activation(), biased=False, gated=True, dtype=torch.bfloat16):  # noqa: B008
    scheme = SCHEMES[scheme] if isinstance(scheme, str) else scheme
    gate, up, down = weights_of(shape, dtype)
    scales = STATIC_SCALES[scheme.activations.element.name] if scheme and scheme.static else None
    biases = biases_of(shape) if biased else None
    return build_experts((gate if gated else None, up, down), biases, scheme, activation, scales)


def smooth_scales_of(shape):
    """Of x and of down's input. They differ among experts and channels by a factor of about two."""
    widths = shape.hidden, shape.inner
    return [randn(shape.experts, width, seed=40 + width, dtype=torch.float32).exp2() for width in widths]


def own_input_scales_of(shape, scheme):
    """Static scales [E] of x and of down's input. The first expert's clip hard, and no two are a power of two apart."""
    factors = torch.linspace(0.15, 1.7, shape.experts)
    return [scale * factors for scale in STATIC_SCALES[SCHEMES[scheme].activations.element.name]]


def tokens_of(shape, count, dtype=torch.bfloat16):
    return uneven(randn(count, shape.hidden, seed=20 + count, dtype=dtype), 21)


def inputs_of(shape, count, dtype=torch.bfloat16):
    """x, ids and weights."""
    best, ids = randn(count, shape.experts, seed=30 + count, dtype=torch.float32).topk(shape.top_k)
    return tokens_of(shape, count, dtype), ids.int(), best.softmax(-1)


def errors(result, expected):
    """The L2 error of each token, relative to that token. One that should be zero must be."""
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    result, expected = result.flatten(0, -2).float(), expected.flatten(0, -2).float()
    return (result - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)


def root_mean_square(values):
    return values.square().mean().sqrt().item()


@dataclass(frozen=True)
class Bound:
    """How closely a backend must follow the reference where activations are quantized.

    A difference in a sum can tip a hidden value to the next code. Rounding the hidden values makes 0.58 of the error
    that quantized activations cause (it is one of three inputs), so rounding them all anew makes 0.8 of it.
    """

    share: float
    """Of that error, as a root mean square over tokens."""
    tokens: int
    """The fewest tokens in that mean. Smaller calls are pooled, since one tipped value can decide a few tokens."""


ON_A_GPU = Bound(share=0.8, tokens=32)
"""FP8 tensor cores, whose sums keep about 14 bits, tip many values."""
INTERPRETED = Bound(share=0.4, tokens=1)
"""The interpreter tips hardly any."""
BOUND = ON_A_GPU if GPU else INTERPRETED


def assert_close(result, expected, unrounded=None, bound=BOUND):
    """Bound each token's error, and their mean. `unrounded` is what is expected if activations are not quantized.

    The backends also differ by up to four roundings to x's type, which at random come to less than one step of it.
    Two valid roundings of a token can lie on opposite sides of `unrounded`, so it need be near only one of the two.
    """
    step = torch.finfo(expected.dtype).eps
    noise = torch.zeros(1) if unrounded is None else errors(unrounded, expected)
    found = errors(result, expected)
    nearer = found if unrounded is None else found.minimum(errors(result, unrounded))
    assert nearer.max().item() <= step + noise.max().item(), f"token {nearer.argmax().item()}: {nearer.max().item()}"
    mean, limit = root_mean_square(found), math.hypot(step, bound.share * root_mean_square(noise))
    assert mean <= limit, f"{mean} on average, against {limit}"


def assert_agree(run, reference, unrounded, x, *choice, bound=BOUND):
    """Compare calls of x's size, as many as the bound needs. Each further call takes x with its columns rolled."""
    calls = 1 if unrounded is None else math.ceil(bound.tokens / x[..., 0].numel())
    batches = [x, *(x.roll(shift, -1) for shift in range(1, calls))]
    sides = [run, reference] if unrounded is None else [run, reference, unrounded]
    assert_close(*(torch.cat([side(batch, *choice) for batch in batches]) for side in sides), bound=bound)


def without_rounding(moe):
    """A layer in the torch backend, changed so that its routed experts leave activations as they are."""
    experts = moe.routed.unpack()
    moe.routed.pack(replace(experts, scheme=replace(experts.scheme, activations=None)))
    return moe


def assert_checkpoint_runs(moe, path, count):
    """`moe` is layer 0 of a tiny checkpoint, and must agree with the torch backend's on `count` tokens."""
    twin, other = (FusedMoE.from_checkpoint(path, 0, DEVICE, "torch") for _ in range(2))
    x = tokens_of(replace(RAGGED, hidden=256), count)
    assert_agree(moe, twin, without_rounding(other), x)


class Twins:
    """One stack of experts in the Triton backend, in the torch one, and there with activations left as they are."""

    def __init__(self, experts, *parts, **options):
        self.triton = FusedMoE(experts, *parts, backend="triton", **options)
        self.torch = FusedMoE(experts, *parts, backend="torch", **options)
        self.unrounded = None
        if experts.scheme.activations is not None:
            plain = replace(experts, scheme=replace(experts.scheme, activations=None))
            self.unrounded = FusedMoE(plain, *parts, backend="torch", **options)

    def check(self, *inputs, method="run_experts"):
        def run(*arguments):
            poison_free_memory()
            return getattr(self.triton, method)(*arguments)

        unrounded = None if self.unrounded is None else getattr(self.unrounded, method)
        assert_agree(run, getattr(self.torch, method), unrounded, *inputs)


def poison_free_memory():
    """So that what a kernel fails to write is NaN, not the right value from an earlier call."""
    blocks = [torch.full((2**power,), 255, dtype=torch.uint8, device=DEVICE) for power in range(9, 30 if GPU else 18)]
    del blocks


def assert_same_bits(found, expected):
    assert list(found) == list(expected)
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(found[name].flatten().view(torch.uint8), tensor.flatten().view(torch.uint8)), name


def far_from_unit_size():
    """Return weights whose smallest scales the Triton backend raises, or packs in another format."""
    gate, up, down = weights_of(RAGGED)
    up[:, :8, :128], up[:, 8:16, :128], down[:, :, 32:64] = 0, up[:, 8:16, :128] * 2.0**-40, 0
    return gate, up * 2.0**-30, down * 2.0**40
