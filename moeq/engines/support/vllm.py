"""What vLLM loads, and what it gets wrong."""

from dataclasses import replace

from moeq.engines.arithmetic import Arithmetic
from moeq.engines.cache_support import CacheSupport
from moeq.engines.chips import ADA, AMD, AMPERE, BLACKWELL, CPU, HOPPER, MI300, MI355, NVIDIA, SM120
from moeq.engines.engine import Engine, Flag, Padding
from moeq.engines.known_bug import KnownBug
from moeq.engines.support.shorthand import (
    BEFORE_BLACKWELL,
    CT,
    EITHER,
    GPT_OSS_ON_AITER,
    GROUP_SIZES,
    IN_VLLM_AND_SGLANG,
    LLAMA4,
    MARLIN,
    NO_FP4,
    NO_FP8,
    OWN_FORMATS,
    QUARK_GPT_OSS,
    STATIC,
    fp8_block_rows,
    rows,
)
from moeq.engines.support.vllm_plug_in import PLUG_IN_ROWS
from moeq.engines.traits import CheckpointTraits
from moeq.formats.elements import E4M3
from moeq.formats.schemes import FP8_PER_ROW, INT4_PER_128, MXFP4, MXFP8, SCHEMES, WHOLE

RUN = {"run_on": "hopper"}
"""The mark of a row whose values tests/interop/test_vllm.py has compared on an H100."""
WEIGHTED_TWICE = "its CUTLASS kernel applies this family's router weights twice"
INT4_WITH_FP8_SCALES = replace(INT4_PER_128, scale=E4M3, has_global_scale=True)
SCALES_TO_FP8 = {"alignment": (256, 256), "computes": (Arithmetic(FP8_PER_ROW, weights=INT4_WITH_FP8_SCALES),)}
ON_HUMMING = (Arithmetic(SCHEMES["fp8-block"].activations, chips=HOPPER),)
"""The arithmetic of MXFP8 activations on Hopper, whose kernel is tuned for groups of 128."""
MXFP4_ON_AITER = (Arithmetic(MXFP4, model_types=("kimi_k3",)), Arithmetic(MXFP8))
"""The arithmetic of weight-only MXFP4 on MI355, for which AITER has next to no kernel with 16-bit activations."""
EMULATED = "emulated, by the package amd-quark"
BY_QUARK = {"note": EMULATED, "needs_more": True}


def _self_joined_module_differs(traits: CheckpointTraits) -> bool:
    """Return whether a module that vLLM lists as joined from itself alone is in another scheme than the experts."""
    schemes = (scheme for name, (scheme, _) in traits.modules.items() if name.endswith((".input_linear", ".in_proj")))
    return any(traits.schemes != [scheme] for scheme in schemes)


VLLM = Engine(
    name="vllm",
    version="0.35.0",
    command="vllm serve {model} --tensor-parallel-size {tp}",
    kv_cache=CacheSupport(
        automatic_in=(CT, "modelopt", "moeq"),
        flag="--kv-cache-dtype fp8",
        scales_in=(CT, "fp8", "modelopt", "quark", "moeq"),
        per_head_in=(CT,),
        latent_in=("moeq",),
        frees_windows=True,
    ),
    rows=[
        *rows("bf16", "plain", NVIDIA + AMD + CPU, **RUN),
        *rows("fp8-tensor", "fp8", NVIDIA + AMD, static=EITHER, computes=NO_FP8, **RUN),
        *rows("fp8-tensor", CT, NVIDIA + AMD, static=STATIC, computes=NO_FP8, **RUN),
        *rows("fp8-tensor", "modelopt", NVIDIA, static=STATIC, computes=NO_FP8, **RUN),
        *rows("fp8-tensor", "quark", HOPPER + AMD, static=EITHER, **RUN),
        *rows("fp8-channel", CT, NVIDIA + AMD, computes=NO_FP8, **RUN),
        *rows("fp8-channel", "quark", HOPPER + AMD, **RUN),
        *fp8_block_rows("fp8", NVIDIA + AMD + CPU, alignment=(32, 32), **RUN),
        *fp8_block_rows(CT, NVIDIA + AMD + CPU, **RUN),
        *fp8_block_rows("quark", HOPPER + AMD, **RUN),
        *fp8_block_rows("deepseek-v4", HOPPER + BLACKWELL + AMD, only_read=True),
        *rows("mxfp8", CT, BLACKWELL),
        *rows("mxfp8", "modelopt", BLACKWELL),
        *rows("mxfp4", "mxfp4", NVIDIA + MI300 + CPU, cuts_by_groups=True, **RUN),
        *rows("mxfp4", "mxfp4", MI355, cuts_by_groups=True, computes=(GPT_OSS_ON_AITER,)),
        *rows("mxfp4", CT, BEFORE_BLACKWELL, **MARLIN, **RUN),
        *rows("mxfp4", CT, BLACKWELL, converts_to="mxfp4-a4", computes=(Arithmetic(MXFP4),)),
        *rows("mxfp4", "quark", MI355, computes=MXFP4_ON_AITER),
        *rows("mxfp4-a4", "quark", MI355),
        *rows("mxfp4", "quark", MI300, note=f"with some routers {EMULATED}", needs_more=True),
        *rows("mxfp4-a4", "quark", MI300, **BY_QUARK),
        *rows("mxfp4-a8", CT, HOPPER, **MARLIN, **RUN),
        *rows("mxfp4-a8", "quark", MI355, static=STATIC, **BY_QUARK),
        *rows("mxfp4-a8", QUARK_GPT_OSS, MI355, static=STATIC, cuts_by_groups=True, note="no expert parallelism"),
        *rows(
            "mxfp4-a8",
            "deepseek-v4",
            HOPPER + BLACKWELL + MI355,
            activations=MXFP8,
            computes=ON_HUMMING,
            only_read=True,
        ),
        # On SM120, what it computes MXFP4 in this format with depends on how its kernels were built.
        *rows("mxfp4-a4", CT, BEFORE_BLACKWELL + BLACKWELL, computes=NO_FP4, **MARLIN, **RUN),
        *rows("nvfp4-a16", CT, NVIDIA, **MARLIN, **RUN),
        *rows("nvfp4-a16", "modelopt", NVIDIA, **MARLIN, **RUN),
        *rows("nvfp4", CT, NVIDIA, computes=NO_FP4, **MARLIN, **RUN),
        *rows("nvfp4", "modelopt", NVIDIA, computes=NO_FP4, **MARLIN, **RUN),
        *rows("w8a8", CT, NVIDIA + CPU, **RUN),
        *rows("w8a8", "quark", HOPPER + AMD, **RUN),
        *rows("w8a16 w4a16", CT, NVIDIA, group_sizes=GROUP_SIZES, **MARLIN, **RUN),
        *rows("w8a16 w4a16", CT, AMPERE + ADA + BLACKWELL + SM120, group_sizes=(WHOLE,), **MARLIN),
        # Hopper's first choice, Humming, stops at an assertion on one scale per row.
        *rows("w8a16 w4a16", CT, HOPPER, group_sizes=(WHOLE,), flags="--moe-backend marlin", **MARLIN, **RUN),
        *rows("w8a16 w4a16", CT, AMD, group_sizes=GROUP_SIZES),
        *rows("w4a8", CT, CPU, group_sizes=(*GROUP_SIZES, WHOLE), note="Arm only"),
        # None of its kernels for w4a8-fp8 uses static scales.
        *rows("w4a8-fp8", CT, HOPPER, **SCALES_TO_FP8, **RUN),
        *rows("w4a8-fp8", "w4afp8", HOPPER, experts_only=True, **SCALES_TO_FP8, **RUN),
        *rows("w4a8-fp8", "quark", AMD, group_sizes=(WHOLE,), alignment=(256, 256), experts_only=True),
        *PLUG_IN_ROWS,
    ],
    linear_rows=[
        *rows("fp8-tensor fp8-channel", CT, NVIDIA + AMD, static=EITHER, computes=NO_FP8),
        *rows("fp8-channel", "modelopt", NVIDIA, computes=NO_FP8),
        *fp8_block_rows("w4afp8", HOPPER),
    ],
    is_parsed=True,
    parses_linears=True,
    model_types=(*IN_VLLM_AND_SGLANG, "flex_olmo", "aria", "hy_v4_vl"),
    unlisted_formats=("plain", CT, "fp8", "modelopt", "quark", "w4afp8"),
    chip_flags=(Flag("VLLM_ROCM_USE_AITER=1", AMD, reason="it leaves AITER's kernels unused"),),
    paddings=(
        Padding("mxfp4", "mxfp4", AMPERE + ADA + BLACKWELL + SM120, (256, 128)),
        Padding("mxfp4-a4", "quark", MI355, (256, 128)),
    ),
    mixed_formats=(CT, "modelopt", "quark", "moeq"),
    partial_formats=(CT, "fp8", "deepseek-v4", "modelopt", "quark", "w4afp8"),
    formats_by_model_type={
        **OWN_FORMATS,
        "exaone_moe": ("plain", CT, "fp8", "quark", "w4afp8"),  # its lm_head has no name for ModelOpt's list to match
    },
    known_bugs=(
        KnownBug(
            "it takes this family's shared `input_linear` to be in the experts' scheme",
            formats=("quark",),
            model_types=("granitemoehybrid",),
            when=_self_joined_module_differs,
        ),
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
