"""FastDeploy's `moe_expert_ffn`, on NVIDIA cards."""

import math
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from moeq.formats.elements import E4M3, INT4_BALANCED, INT8, ElementType
from moeq.formats.fields import Field, Matrix
from moeq.formats.layouts import paddle
from moeq.formats.layouts.values import FLAT, SCALAR
from moeq.formats.moe import ExpertShape, rank_channels
from moeq.formats.schemes import WHOLE, Scheme
from moeq.formats.targets.base import Fields, KernelLayout, MatrixInfo, Step, Target, with_layout

LARGEST_ROTATION = 128
"""FastDeploy's default `hadamard_block_size`."""
IN_HIGH_NIBBLE = 16.0
"""The W4A8 kernel widens a code to int8 by leaving it in the high nibble."""
AS_SUBNORMAL = 2.0**-9
"""The W4AFP8 kernel reads a code's magnitude as the mantissa of a subnormal E4M3."""


@dataclass(frozen=True)
class Folding:
    """The kernel multiplies inputs by `inputs.max` over their peak, and its sums by one scale that undoes it all.

    Dividing by these factors rounds, so the results are stored beside the plain scales.
    """

    inputs: ElementType
    code_gain: float
    rotation_gain: float
    """The kernel's Hadamard matrix is not normalised, so its inputs are this much larger than ours."""

    def amax(self, matrix: Matrix) -> np.ndarray | float:
        """Without static scales, the peak is known only at run time and is left out."""
        if matrix.input_scale is None:
            return 1.0
        return matrix.input_scale.astype(np.float64) * self.inputs.max * self.rotation_gain

    def weight_scale(self, matrix: Matrix) -> np.ndarray:
        factor = self.amax(matrix) / (self.inputs.max * self.code_gain * self.rotation_gain)
        return (matrix.parts["scales"].astype(np.float64) * factor).astype(np.float32)

    def activation_scale(self, matrix: Matrix) -> np.ndarray:
        return np.asarray(1 / self.amax(matrix), np.float32)


def _folded(inputs: ElementType, code_gain: float) -> Step:
    folding_for = cache(partial(Folding, inputs, code_gain))  # methods are equal only on one instance

    def step(fields: Fields, info: MatrixInfo) -> Fields:
        folding = folding_for(math.sqrt(info.scheme.down_rotation) if info.down else 1.0)
        derived = {"folded_scale": Field("_folded_scale", "F32", folding.weight_scale)}
        if info.scheme.static:
            derived["activation_scale"] = Field("_activation_scale", "F32", folding.activation_scale, (SCALAR,))
        return {**fields, **derived}

    return step


def _rotated(scheme: Scheme, shape: ExpertShape, tp: int) -> Scheme:
    """A rotation that the weights have already stays: ranks are cut between its runs."""
    if scheme.down_rotation:
        return scheme
    share = len(rank_channels(shape.intermediate, scheme, tp)[0])
    return replace(scheme, down_rotation=math.gcd(LARGEST_ROTATION, shape.intermediate, share))


def _w4afp8(scheme: Scheme, shape: ExpertShape, tp: int) -> Scheme:
    """The static kernel has a scale per row, and the dynamic one per 128."""
    weights = replace(scheme.weights, element=INT4_BALANCED, block=(1, WHOLE if scheme.static else 128))
    return _rotated(replace(scheme, weights=weights), shape, tp)


PER_ROW = KernelLayout(multiples=(64, 64), groups=(WHOLE,))

PADDLE = Target(
    "paddle",
    "A100, H100 (SM80, SM90)",
    {
        "bf16": KernelLayout(),
        "w8a16": replace(PER_ROW, steps=(with_layout(codes=paddle.PADDLE_WINT8),)),
        "w4a16": replace(PER_ROW, steps=(with_layout(codes=paddle.PADDLE_WINT4),)),
        "w4a8": replace(
            PER_ROW,
            steps=(_folded(INT8, IN_HIGH_NIBBLE), with_layout(codes=paddle.PADDLE_W4A8, folded_scale=FLAT)),
            variant=_rotated,
            rotates=True,
        ),
        "w4a8-fp8": KernelLayout(
            (
                _folded(E4M3, AS_SUBNORMAL),
                with_layout(
                    codes=paddle.FASTDEPLOY_W4AFP8_WEIGHT,
                    folded_scale=lambda info: paddle.fastdeploy_w4afp8_scale(grouped=not info.scheme.static),
                ),
            ),
            multiples=(64, 64),
            variant=_w4afp8,
            rotates=True,
        ),
    },
)
