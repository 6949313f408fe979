"""The target for FastDeploy's `moe_expert_ffn` kernels, on NVIDIA cards."""

import math
from dataclasses import replace

from moeq.formats.elements import INT4_BALANCED
from moeq.formats.layouts import paddle
from moeq.formats.layouts.shapes import FLAT, SCALAR
from moeq.formats.moe import ExpertShape, rank_channels
from moeq.formats.schemes import WHOLE, Scheme
from moeq.formats.targets.base import Fields, KernelLayout, MatrixInfo, Target, with_layout
from moeq.formats.targets.derived import with_derived

LARGEST_ROTATION = 128
"""The largest Hadamard size that is used, which is FastDeploy's default `hadamard_block_size`."""


def _with_activation_scale(fields: Fields, info: MatrixInfo) -> Fields:
    """Return `fields` with the kernel's input scale, if the scheme's is static."""
    if not info.scheme.static:
        return fields
    fields = with_derived("activation_scale")(fields, info)
    return with_layout(activation_scale=SCALAR)(fields, info)


def _rotated(scheme: Scheme, shape: ExpertShape, tp: int) -> Scheme:
    """Return `scheme` with the largest Hadamard rotation of down that divides each rank's share.

    A rotation that the weights have already stays, since ranks are cut between its runs.
    """
    if scheme.down_rotation:
        return scheme
    share = len(rank_channels(shape.intermediate, scheme, tp)[0])
    return replace(scheme, down_rotation=math.gcd(LARGEST_ROTATION, shape.intermediate, share))


def _w4afp8(scheme: Scheme, shape: ExpertShape, tp: int) -> Scheme:
    """Return the W4AFP8 kernel's variant: rotated, without the code -8, with a scale per row if static or per 128."""
    weights = replace(scheme.weights, element=INT4_BALANCED, block=(1, WHOLE if scheme.static else 128))
    return _rotated(replace(scheme, weights=weights), shape, tp)


PER_ROW = KernelLayout(multiples=(64, 64), groups=(WHOLE,))

PADDLE = Target(
    "paddle",
    "A100, H100 (SM80, SM90)",
    {
        "bf16": KernelLayout(),
        "w8a16": replace(PER_ROW, edits=(with_layout(codes=paddle.PADDLE_WINT8),)),
        "w4a16": replace(PER_ROW, edits=(with_layout(codes=paddle.PADDLE_WINT4),)),
        "w4a8": replace(
            PER_ROW,
            edits=(
                with_layout(codes=paddle.PADDLE_W4A8),
                with_derived("folded_scale"),
                with_layout(folded_scale=FLAT),
                _with_activation_scale,
            ),
            variant=_rotated,
            rotates=True,
        ),
        "w4a8-fp8": KernelLayout(
            (
                with_layout(codes=paddle.FASTDEPLOY_W4AFP8_WEIGHT),
                with_derived("folded_scale"),
                with_layout(folded_scale=lambda info: paddle.fastdeploy_w4afp8_scale(grouped=not info.scheme.static)),
                _with_activation_scale,
            ),
            multiples=(64, 64),
            variant=_w4afp8,
            rotates=True,
        ),
    },
)
