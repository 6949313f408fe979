"""The target for Huawei Ascend, whose kernels are torch_npu's grouped matmuls."""

from moeq.formats.layouts import ascend
from moeq.formats.layouts.shapes import FLAT
from moeq.formats.schemes import WHOLE
from moeq.formats.targets.base import KernelLayout, Target, as_fp32, with_layout
from moeq.formats.targets.derived import with_derived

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
                with_derived("scale_bias"),
                with_layout(scale_bias=FLAT),
            ),
            multiples=(64, 64),
            groups=(WHOLE,),
        ),
    },
)
