"""The targets for AMD Instinct, whose kernels are AITER's."""

from dataclasses import replace

from moeq.formats.layouts import rocm
from moeq.formats.schemes import WHOLE
from moeq.formats.targets.base import KernelLayout, Target, as_fp32, mxfp8_activations, with_layout

TILED = KernelLayout((as_fp32("scales"), with_layout(codes=rocm.AITER_TILE16)), multiples=(32, 32))
# The 16-bit kernel works in tiles of 64 channels on narrow experts, and of 128 on the rest.
TILED_16_BIT = replace(TILED, multiples=lambda share: (32, 64 if share.intermediate <= 192 else 128))
FP8 = ("fp8-tensor", "fp8-channel", "fp8-block", "fp8-block-ue8m0")
W4A8 = KernelLayout((as_fp32("scales"), with_layout(codes=rocm.AITER_INT4_W4A8)), multiples=(256, 256), groups=(WHOLE,))

# AITER cannot see the order of gate and up in the bytes: its caller passes gate_mode INTERLEAVE or SEPARATED.
MX_INTERLEAVED = KernelLayout(
    (
        as_fp32("bias"),
        with_layout(
            codes=lambda info: rocm.aiter_a16w4_weight(info.gated),
            scales=lambda info: rocm.aiter_a16w4_scale(info.gated),
        ),
    ),
    multiples=(256, 256),
)
MX_SEPARATED = KernelLayout(
    (as_fp32("bias"), with_layout(codes=rocm.AITER_TILE16, scales=rocm.AITER_E8M0)), multiples=(256, 256)
)

MI355 = Target(
    "rocm",
    "MI350, MI355 (gfx950)",
    {
        "bf16": TILED_16_BIT,
        **dict.fromkeys([*FP8, "w8a8"], TILED),
        "mxfp8": MX_INTERLEAVED,
        "mxfp4": MX_INTERLEAVED,
        "mxfp4-a8": replace(MX_INTERLEAVED, variant=mxfp8_activations),
        "mxfp4-a4": MX_SEPARATED,
        "w4a8-fp8": W4A8,
    },
)

MX_FOR_TRITON = KernelLayout((as_fp32("bias"), with_layout(scales=rocm.TRITON_CDNA4_SCALE)), multiples=(256, 256))

MI355_TRITON = Target(
    "rocm-triton",
    "MI350, MI355 (gfx950), with AITER's Triton kernels",
    {
        "bf16": KernelLayout(),
        **dict.fromkeys(["mxfp4", "mxfp4-a4"], MX_FOR_TRITON),
        "mxfp4-a8": replace(MX_FOR_TRITON, variant=mxfp8_activations),
    },
)

FNUZ = (
    as_fp32("scales"),
    with_layout(codes=rocm.FP8_FN_TO_FNUZ, scales=rocm.FNUZ_SCALE, input_scale=rocm.FNUZ_SCALE),
    with_layout(codes=rocm.AITER_TILE16),
)
FNUZ_INPUTS = with_layout(input_scale=rocm.FNUZ_SCALE)

MI300 = Target(
    "rocm-mi300",
    "MI300, MI325 (gfx942)",
    {
        "bf16": TILED_16_BIT,
        "w8a8": TILED,
        **dict.fromkeys(FP8, replace(TILED, edits=FNUZ)),
        **dict.fromkeys(["mxfp4", "mxfp4-a4"], KernelLayout((as_fp32("bias"),), multiples=(256, 256))),
        "mxfp4-a8": KernelLayout((as_fp32("bias"), FNUZ_INPUTS), multiples=(256, 256)),
        "w4a8-fp8": replace(W4A8, edits=(*W4A8.edits, FNUZ_INPUTS)),
        "w4a16": KernelLayout(
            (with_layout(codes=rocm.AITER_INT4_W4A16_WEIGHT, scales=rocm.AITER_INT4_W4A16_SCALE),),
            multiples=(64, 64),
            groups=(32,),
        ),
    },
)
