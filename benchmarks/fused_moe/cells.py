"""The shapes, schemes and token counts that are timed."""

import os
from dataclasses import dataclass

from moeq.formats.moe import Activation
from moeq.runtime.backends.triton.measured_configs import FOLDER_VARIABLE
from moeq.tuning.sample import Traffic

CLAMPED = Activation(alpha=1.702, limit=7.0, up_offset=1.0)
"""The clamped SwiGLU of gpt-oss."""
OURS, SHIPPED = "moeq", "vLLM Triton"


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

    def traffic(self, skewed=False):
        return Traffic(self.top_k, self.num_experts, skewed=skewed)


@dataclass(frozen=True)
class Layer:
    """One shape in one scheme, and the numbers of tokens at which it is timed."""

    name: str
    shape: Shape
    scheme: str
    tokens: tuple[int, ...]
    skewed_too: bool = False
    """Whether it is also timed with skewed routing, at all but the first number of tokens."""

    def __str__(self):
        return f"{self.name}/{self.scheme}"


def _layers(rows, tokens, skewed):
    """Return the layers of rows (name, shape, schemes). `skewed` names those that are timed with skewed routing too."""
    return [
        Layer(name, shape, scheme, tokens, f"{name}/{scheme}" in skewed)
        for name, shape, schemes in rows
        for scheme in schemes
    ]


FOUR_SCHEMES = "bf16", "fp8-block", "mxfp4", "w4a16"
TEN_SCHEMES = (
    *("bf16", "fp8-tensor", "fp8-channel", "fp8-block", "w8a8"),
    *("w4a16", "mxfp4", "nvfp4-a16", "w4a8-fp8", "mxfp4-a8"),
)
QWEN3 = Shape(128, 8, 2048, 768)

TUNED = _layers(
    [
        ("Qwen3-30B-A3B", QWEN3, TEN_SCHEMES),
        ("DeepSeek-V3-TP8", Shape(256, 8, 7168, 256), TEN_SCHEMES),
        ("Mixtral-8x7B", Shape(8, 2, 4096, 14336), TEN_SCHEMES),
        ("gpt-oss-20b", Shape(32, 4, 2880, 2880, clamped=True), ("bf16", "mxfp4", "mxfp4-a8")),
    ],
    tokens=(1, 16, 256, 4096),
    skewed=["Qwen3-30B-A3B/fp8-block"],
)
"""The cells for which the package holds measured configs."""

FITTING = _layers(
    [
        ("Qwen3-Next", Shape(512, 10, 2048, 512), FOUR_SCHEMES),
        ("DeepSeek-V3-EP8", Shape(32, 2, 7168, 2048), FOUR_SCHEMES),
        ("granite", Shape(32, 8, 1024, 512), FOUR_SCHEMES),
        ("Qwen3-235B-TP4", Shape(128, 8, 4096, 384), FOUR_SCHEMES),
        ("GLM-4.5-Air-TP2", Shape(128, 8, 4096, 704), ("bf16", "fp8-channel", "mxfp4")),  # 704 fills no block of 128
    ],
    tokens=(1, 4, 64, 1024, 8192),
    skewed=["Qwen3-Next/w4a16", "granite/fp8-block"],
)
"""The cells on which the rule for other shapes may be fitted."""

HELD_OUT = _layers(
    [
        ("x".join(map(str, sizes)), Shape(*sizes), FOUR_SCHEMES)
        for sizes in [
            (384, 8, 7168, 256),
            (160, 8, 5120, 384),
            (256, 8, 3072, 768),
            (256, 8, 2048, 512),
            (64, 8, 2048, 1024),
            (16, 1, 5120, 2048),
        ]
    ],
    tokens=(1, 12, 100, 900, 6000),
    skewed=["160x8x5120x384/fp8-block", "256x8x2048x512/w4a16", "64x8x2048x1024/mxfp4"],
)
"""The cells that are only reported on. Nothing may be tuned or fitted on these shapes."""

SETS = {"tuned": TUNED, "fitting": FITTING, "held-out": HELD_OUT}


def ignore_tuned_configs():
    """Keep what `moeq tune` has stored on this machine out of this process and its children."""
    os.environ[FOLDER_VARIABLE] = os.devnull
