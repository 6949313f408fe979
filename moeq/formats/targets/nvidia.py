"""The targets for NVIDIA's GPUs, with the kernels of Triton, CUTLASS, DeepGEMM and TensorRT-LLM."""

from dataclasses import replace

from moeq.formats.layouts import nvidia
from moeq.formats.layouts.base import Layout
from moeq.formats.layouts.shapes import Pad, RepeatRows
from moeq.formats.layouts.values import FlipBits
from moeq.formats.moe import ExpertShape
from moeq.formats.schemes import SCHEMES, Scheme
from moeq.formats.targets.base import KernelLayout, MatrixInfo, Target, as_fp32, mxfp8_activations, with_layout

UNSHUFFLED = KernelLayout((as_fp32("scales"),))
ON_EVERY_CARD = {
    **dict.fromkeys(["bf16", "w8a8"], UNSHUFFLED),
    "w8a16": replace(UNSHUFFLED, takes_fp16_scales=True),
    "w4a16": KernelLayout((with_layout(codes=FlipBits(0x88)),), groups=(128, 64, 32), takes_fp16_scales=True),
}
FROM_ADA_ON = {
    **ON_EVERY_CARD,
    **dict.fromkeys(["fp8-tensor", "fp8-channel", "fp8-block", "fp8-block-ue8m0"], UNSHUFFLED),
}
PLAIN_FP4 = dict.fromkeys(["mxfp4", "nvfp4-a16"], KernelLayout())
"""FP4 weights in plain order, which moeq's own Triton kernels decode on any card."""

AMPERE = Target("ampere", "A100, A10, RTX 3090 (SM80, SM86)", ON_EVERY_CARD | PLAIN_FP4)
ADA = Target("ada", "L40S, L4, RTX 4090 (SM89)", FROM_ADA_ON | PLAIN_FP4)


def _w4a8_scale(info: MatrixInfo) -> Layout:
    """Return the order of W4A8 scales by SGLang's rule. TensorRT-LLM's rule has a factor of 2 as well."""
    return nvidia.hopper_w4a8_scale(factor=1 if info.columns % 512 else 4)


HOPPER = Target(
    "hopper",
    "H100, H200 (SM90)",
    {
        **FROM_ADA_ON,
        "w4a8-fp8": KernelLayout((with_layout(scales=_w4a8_scale),)),
        "mxfp4": KernelLayout(
            (
                as_fp32("bias"),
                with_layout(
                    codes=nvidia.TRITON_HOPPER_VALUE, scales=nvidia.triton_hopper_scale(num_warps=8, col_align=4)
                ),
            ),
            multiples=(64, 64),
        ),
    },
)


def _power_of_two_scales(scheme: Scheme, shape: ExpertShape, tp: int) -> Scheme:
    """Return the variant of block FP8 whose scales are powers of two, as DeepGEMM needs on Blackwell."""
    wanted = SCHEMES["fp8-block-ue8m0"]
    return replace(wanted, activations=scheme.activations) if scheme.static else wanted


SWIZZLE = with_layout(scales=nvidia.NV_SCALE_128X4)
CUTLASS_MX = KernelLayout((as_fp32("bias"), SWIZZLE), multiples=(128, 128))
CUTLASS_NVFP4 = dict.fromkeys(["nvfp4", "nvfp4-a16"], KernelLayout((SWIZZLE,), multiples=(32, 32)))
DEEPGEMM = KernelLayout(
    (with_layout(scales=RepeatRows(128)), with_layout(scales=nvidia.DEEPGEMM_UE8M0)),
    variant=_power_of_two_scales,
)

BLACKWELL = Target(
    "blackwell",
    "B200, GB200 (SM100)",
    {
        **FROM_ADA_ON,
        **dict.fromkeys(["fp8-block", "fp8-block-ue8m0"], DEEPGEMM),
        **dict.fromkeys(["mxfp8", "mxfp4-a4"], CUTLASS_MX),
        "mxfp4-a8": replace(CUTLASS_MX, variant=mxfp8_activations),
        # CUTLASS has no 16-bit activations here. triton_kernels has, and reads the same tiles in pairs.
        "mxfp4": replace(CUTLASS_MX, edits=(with_layout(scales=Pad(columns=8)), *CUTLASS_MX.edits)),
        **CUTLASS_NVFP4,
    },
)
SM120 = Target("sm120", "RTX 5090, RTX PRO 6000 (SM120)", FROM_ADA_ON | PLAIN_FP4 | CUTLASS_NVFP4)


def _up_first(info: MatrixInfo) -> Layout | None:
    return nvidia.UP_GATE_SWAP if info.gated else None


def _rows(info: MatrixInfo) -> Layout:
    return nvidia.trtllm_rows(tile_m=128, gated=info.gated)


TRTLLM_ROWS = with_layout(codes=_up_first, bias=_up_first), with_layout(codes=_rows, bias=_rows)
TRTLLM_ROWS_AND_SCALES = (
    *TRTLLM_ROWS,
    with_layout(scales=_up_first),
    with_layout(scales=lambda info: nvidia.trtllm_scale(info.gated)),
)
TRTLLM_MX = KernelLayout((as_fp32("bias"), *TRTLLM_ROWS_AND_SCALES), multiples=(256, 128))
TRTLLM_NVFP4 = KernelLayout(TRTLLM_ROWS_AND_SCALES, multiples=lambda share: (256, 64 if share.gated else 128))
TRTLLM_BLOCKS = KernelLayout(
    (
        as_fp32("scales"),
        with_layout(codes=_up_first, scales=_up_first, bias=_up_first),
        with_layout(codes=nvidia.TRTLLM_BLOCK_MAJOR_K, bias=nvidia.trtllm_rows(tile_m=64, gated=False)),
    )
)

BLACKWELL_TRTLLM = Target(
    "blackwell-trtllm",
    "B200, GB200 (SM100)",
    {
        "bf16": KernelLayout((*TRTLLM_ROWS, with_layout(codes=nvidia.BLOCK_MAJOR_K)), multiples=(128, 128)),
        "fp8-tensor": KernelLayout(TRTLLM_ROWS, multiples=lambda share: (32, 16 if share.gated else 128)),
        **dict.fromkeys(["fp8-block", "fp8-block-ue8m0"], TRTLLM_BLOCKS),
        **dict.fromkeys(["mxfp8", "mxfp4"], TRTLLM_MX),
        "mxfp4-a8": replace(TRTLLM_MX, variant=mxfp8_activations),
        **dict.fromkeys(["nvfp4", "nvfp4-a16"], TRTLLM_NVFP4),
    },
)
