"""What vLLM loads, and what it gets wrong."""

from moeq.engines.chips import AMD, AMPERE, BLACKWELL, CPU, HOPPER, MI300, MI355, NVIDIA
from moeq.engines.engine import Engine, KnownBug
from moeq.engines.support.shorthand import (
    CT,
    EITHER,
    GROUP_SIZES,
    LLAMA4,
    MARLIN,
    OWN_FORMATS,
    STATIC,
    WEIGHT_ONLY,
    fp8_block_rows,
    rows,
)
from moeq.formats.schemes import MXFP8, WHOLE

AITER = {"flags": "VLLM_ROCM_USE_AITER=1"}
RUN = {"run_on": "hopper"}
"""The mark of a row whose values tests/interop/test_vllm.py has compared on an H100."""
WEIGHTED_TWICE = "its CUTLASS kernel applies this family's router weights twice"
SCALES_TO_FP8 = {"alignment": (256, 256), "note": "rounds the scales again, to FP8"}

VLLM = Engine(
    name="vllm",
    version="0.35.0",
    command="vllm serve {model} --tensor-parallel-size {tp}",
    rows=[
        *rows("bf16", "plain", NVIDIA + AMD + CPU, **RUN),
        *rows("fp8-tensor", "fp8", NVIDIA + AMD, static=EITHER, **RUN),
        *rows("fp8-tensor", CT, NVIDIA + AMD, static=STATIC, **RUN),
        *rows("fp8-tensor", "modelopt", NVIDIA, static=STATIC, **RUN),
        *rows("fp8-tensor", "quark", HOPPER + AMD, static=EITHER, **RUN),
        *rows("fp8-channel", CT, NVIDIA + AMD, **RUN),
        *rows("fp8-channel", "quark", HOPPER + AMD, **RUN),
        *fp8_block_rows("fp8", NVIDIA + AMD + CPU, alignment=(32, 32), **RUN),
        *fp8_block_rows(CT, NVIDIA + AMD + CPU, **RUN),
        *fp8_block_rows("quark", HOPPER + AMD, **RUN),
        *fp8_block_rows("deepseek-v4", HOPPER + BLACKWELL + AMD),
        *rows("mxfp8", CT, BLACKWELL),
        *rows("mxfp8", "modelopt", BLACKWELL),
        *rows("mxfp4", "mxfp4", NVIDIA + AMD + CPU, **RUN),
        *rows("mxfp4", CT, AMPERE + HOPPER, **MARLIN, **RUN),
        *rows("mxfp4", CT, BLACKWELL, converts_to="mxfp4-a4", note="rounds activations to MXFP4"),
        *rows("mxfp4 mxfp4-a4", "quark", MI355, **AITER),
        *rows("mxfp4 mxfp4-a4", "quark", MI300, note="emulated"),
        *rows("mxfp4-a8", CT, HOPPER, **MARLIN, **RUN),
        *rows("mxfp4-a8", "quark", MI355, static=STATIC, **AITER),
        *rows("mxfp4-a8", "deepseek-v4", HOPPER + BLACKWELL + MI355, activations=MXFP8),
        *rows("mxfp4-a4", CT, NVIDIA, note=WEIGHT_ONLY, **MARLIN, **RUN),
        *rows("nvfp4-a16", CT, NVIDIA, **MARLIN, **RUN),
        *rows("nvfp4-a16", "modelopt", NVIDIA, **MARLIN, **RUN),
        *rows("nvfp4", CT, NVIDIA, note=WEIGHT_ONLY, **MARLIN, **RUN),
        *rows("nvfp4", "modelopt", NVIDIA, note=WEIGHT_ONLY, **MARLIN, **RUN),
        *rows("w8a8", CT, NVIDIA + CPU, **RUN),
        *rows("w8a8", "quark", HOPPER + AMD, **RUN),
        *rows("w8a16 w4a16", CT, NVIDIA, group_sizes=GROUP_SIZES, **MARLIN, **RUN),
        *rows("w8a16 w4a16", CT, AMPERE + BLACKWELL, group_sizes=(WHOLE,), **MARLIN),
        # Hopper's first choice, Humming, stops at an assertion on one scale per row.
        *rows("w8a16 w4a16", CT, HOPPER, group_sizes=(WHOLE,), flags="--moe-backend marlin", **MARLIN, **RUN),
        *rows("w8a16 w4a16", CT, AMD, group_sizes=GROUP_SIZES),
        *rows("w4a8", CT, CPU, group_sizes=(*GROUP_SIZES, WHOLE), note="Arm only"),
        # None of its kernels for w4a8-fp8 uses static scales.
        *rows("w4a8-fp8", CT, HOPPER, **SCALES_TO_FP8, **RUN),
        *rows("w4a8-fp8", "w4afp8", HOPPER, **SCALES_TO_FP8, **RUN),
        *rows("w4a8-fp8", "quark", AMD, group_sizes=(WHOLE,), alignment=(256, 256), **AITER),
    ],
    mixed_formats=(CT, "modelopt", "quark"),
    partial_formats=(CT, "fp8", "deepseek-v4", "modelopt", "quark", "w4afp8"),
    formats_by_model_type={
        **OWN_FORMATS,
        **dict.fromkeys(("jamba", "dbrx", "dots1"), ()),
        "exaone_moe": ("plain", CT, "fp8", "quark", "w4afp8"),  # its lm_head has no name for ModelOpt's list to match
    },
    known_bugs=(
        KnownBug(WEIGHTED_TWICE, formats=(CT, "w4afp8"), schemes=("w4a8-fp8",), model_types=LLAMA4),
        KnownBug(
            WEIGHTED_TWICE,
            formats=(CT,),
            schemes=("fp8-tensor", "fp8-channel"),
            model_types=LLAMA4,
            chips=HOPPER + BLACKWELL,
            flag="--moe-backend triton",
        ),
    ),
)
