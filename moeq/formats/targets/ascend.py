"""Huawei Ascend, through torch_npu's grouped matmuls."""

import numpy as np

from moeq.formats.fields import Field, Matrix
from moeq.formats.layouts import ascend
from moeq.formats.layouts.values import FLAT
from moeq.formats.schemes import WHOLE
from moeq.formats.targets.base import Fields, KernelLayout, MatrixInfo, Target, as_fp32, label, with_layout


def _scale_bias(matrix: Matrix) -> np.ndarray:
    return ascend.ascend_scale_bias(matrix.codes, matrix.parts["scales"])


def _with_scale_bias(fields: Fields, info: MatrixInfo) -> Fields:
    return {**fields, "scale_bias": Field("_scale_bias", "F32", _scale_bias, (FLAT,))}


ASCEND = Target(
    "ascend",
    "910B, A3",
    {
        "bf16": KernelLayout(),
        "w8a8": KernelLayout((with_layout(codes=ascend.ASCEND_NZ_INT8),), multiples=(32, 32)),
        "w4a8": KernelLayout(
            (
                as_fp32("scales"),
                with_layout(codes=ascend.ASCEND_NZ_INT4, scales=ascend.ASCEND_SCALE_U64),
                label("scales", "I64"),
                _with_scale_bias,
            ),
            multiples=(64, 64),
            groups=(WHOLE,),
        ),
    },
)
