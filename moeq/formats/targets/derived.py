"""The tensors that some kernels want beside a matrix's own parts, by the suffix that checkpoints store them under.

Reading skips these tensors. `verify` computes them again, so a suffix changes its meaning only with the format
version (`checkpoints/native_versions.py`).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from moeq.formats.elements import E4M3, INT8, ElementType
from moeq.formats.fields import Derived, Field, Matrix, part_type
from moeq.formats.layouts import ascend, paddle
from moeq.formats.layouts.base import ArrayType
from moeq.formats.schemes import QuantSpec
from moeq.formats.targets.base import FieldEdit, Fields, MatrixInfo

IN_HIGH_NIBBLE = 16.0
"""The factor by which FastDeploy's W4A8 kernel enlarges a code: it leaves the code in the high nibble of an int8."""
AS_SUBNORMAL = 2.0**-9
"""The factor by which FastDeploy's W4AFP8 kernel shrinks a code: it reads the magnitude as a subnormal E4M3."""
FP8_TOKEN_PEAK = 440.0
"""The value to which FastDeploy's dispatch kernel (fused_moe_op.h) maps a token's absmax, a little under E4M3's 448."""
FASTDEPLOY_KERNELS = {
    paddle.PADDLE_W4A8.name: (INT8, INT8.max, IN_HIGH_NIBBLE),
    paddle.FASTDEPLOY_W4AFP8_WEIGHT.name: (E4M3, FP8_TOKEN_PEAK, AS_SUBNORMAL),
}
"""The `inputs`, `dynamic_peak` and `code_gain` of each FastDeploy kernel, by the layout of the codes that it reads."""


@dataclass(frozen=True)
class ScaleBias(Derived):
    """The bias that makes up for the offset of Ascend's W4A8 activations, for each of `chunks` runs of the inputs."""

    chunks: int = 1

    def compute(self, matrix: Matrix) -> np.ndarray:
        scales = matrix.parts["scales"][:, :1]  # int4 in groups is only ever read
        return ascend.ascend_scale_bias(matrix.codes, scales, self.chunks)

    def array_type(self, spec: QuantSpec, rows: int, columns: int) -> ArrayType:
        return ArrayType((rows, self.chunks), np.dtype(np.float32))


@dataclass(frozen=True)
class FastDeployScale(Derived):
    """The base of the two scales that FastDeploy's kernels multiply by.

    A kernel multiplies its inputs by `inputs.max` over their absmax, and its sums by one scale that undoes it all.
    Dividing by these factors rounds, so the results are stored beside the plain scales.
    """

    inputs: ElementType
    dynamic_peak: float
    """What takes the place of `inputs.max` where the absmax is found at run time."""
    code_gain: float
    rotation_gain: float
    """The factor by which the kernel's inputs exceed ours, since its Hadamard matrix is not normalised."""

    def input_absmax(self, matrix: Matrix) -> np.ndarray | float:
        """Return the calibrated absmax of the kernel's inputs, or 1 where it is known only at run time."""
        if matrix.input_scale is None:
            return 1.0
        return matrix.input_scale.astype(np.float64) * self.inputs.max * self.rotation_gain


class FoldedScale(FastDeployScale):
    """The scale of a FastDeploy kernel's sums: the weight scale with every other factor folded in."""

    def compute(self, matrix: Matrix) -> np.ndarray:
        peak = self.dynamic_peak if matrix.input_scale is None else self.inputs.max
        factor = self.input_absmax(matrix) / (peak * self.code_gain * self.rotation_gain)
        return (matrix.parts["scales"].astype(np.float64) * factor).astype(np.float32)

    def array_type(self, spec: QuantSpec, rows: int, columns: int) -> ArrayType:
        return part_type(spec, "scales", rows, columns)


class ActivationScale(FastDeployScale):
    """The static scale of a FastDeploy kernel's inputs: one over their absmax."""

    def compute(self, matrix: Matrix) -> np.ndarray:
        return np.asarray(1 / self.input_absmax(matrix), np.float32)

    def array_type(self, spec: QuantSpec, rows: int, columns: int) -> ArrayType:
        return part_type(spec, "input_scale", rows, columns)


def _fastdeploy_scale(kind: type[FoldedScale | ActivationScale], fields: Fields, info: MatrixInfo) -> Derived:
    """Return a scale of `kind` for the kernel that reads the codes in `fields`."""
    inputs, dynamic_peak, code_gain = FASTDEPLOY_KERNELS[fields["codes"].chain[-1].name]
    return kind(inputs, dynamic_peak, code_gain, math.sqrt(info.scheme.down_rotation) if info.down else 1.0)


DERIVED: dict[str, Callable[[Fields, MatrixInfo], Derived]] = {
    "scale_bias": lambda fields, info: ScaleBias(),
    "folded_scale": lambda fields, info: _fastdeploy_scale(FoldedScale, fields, info),
    "activation_scale": lambda fields, info: _fastdeploy_scale(ActivationScale, fields, info),
}
"""The function that gives each derived tensor of a matrix whose codes are laid out already, by the tensor's name."""


def with_derived(name: str) -> FieldEdit:
    """Return an edit that adds the float32 tensor `name` of `DERIVED`."""
    return lambda fields, info: {**fields, name: Field(f"_{name}", "F32", DERIVED[name](fields, info))}
