"""The constants and row builders that several engines' files share."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from moeq.engines.arithmetic import Arithmetic
from moeq.engines.chips import ADA, AMPERE, BLACKWELL, CPU, HOPPER, MI355, SM120
from moeq.engines.row import Support
from moeq.formats.checkpoints.fp8 import DeepSeekV4
from moeq.formats.schemes import MXFP8, SCHEMES

CT = "compressed-tensors"
QUARK_GPT_OSS = "quark-gpt-oss"
STATIC = (True,)
"""The value of `Support.static` for a kernel that needs static activation scales."""
EITHER = (False, True)
"""The value of `Support.static` for a kernel that takes dynamic or static activation scales."""
FP8_BLOCK = (128, 128)
GROUP_SIZES = (128, 64, 32)
MARLIN = {"alignment": (128, 64)}
"""The sizes that Marlin's kernels need, as keywords for `rows`."""

BEFORE_BLACKWELL = AMPERE + ADA + HOPPER
NO_FP4 = (Arithmetic(None, chips=BEFORE_BLACKWELL),)
"""The arithmetic of FP4 activations on NVIDIA, whose chips multiply them only from Blackwell on."""
NO_FP8 = (Arithmetic(None, chips=AMPERE + CPU),)
"""The arithmetic of FP8 activations, which Ampere and most CPUs cannot multiply."""
AITER_BATCH = 256
"""The number of tokens from which AITER rounds activations for gpt-oss's activation function."""
GPT_OSS_ON_AITER = Arithmetic(MXFP8, chips=MI355, from_tokens=AITER_BATCH)

GRANITE = ("granitemoe", "granitemoeshared", "granitemoehybrid")
LLAMA4 = ("llama4",)
SARVAM = ("sarvam_moe", "sarvam_mla", "param2moe")
IN_VLLM_AND_SGLANG = (
    *("mixtral", "qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_5_moe", "qwen4_exp", "qwen3_vl_moe"),
    *(
        "deepseek_v2",
        "deepseek_v3",
        "deepseek_v32",
        "deepseek_v4",
        "deepseek_v41",
        "kimi_k2",
        "kimi_k25",
        "kimi_linear",
    ),
    *("kimi_k3", "glm4_moe", "glm4_moe_lite", "glm4v_moe", "glm_moe_dsa", "glm5_next", "minimax_m2", "minimax_m3_vl"),
    *(
        "gpt_oss",
        *LLAMA4,
        *GRANITE,
        "olmoe",
        "phimoe",
        "ernie4_5_moe",
        "hunyuan_v1_moe",
        "hy_v3",
        "hy_v4",
        "nemotron_h",
    ),
    *("gemma4", "step3p5", "step3p7", "longcat_flash", "lfm2_moe", "inkling_mm_model", "inkling", "afmoe"),
    *("bailing_hybrid", "cohere2_moe", "exaone_moe", "mimo_v2_flash", "granitemoe_swa", "mellum", "flint", "beam"),
    *("dots3_note", "inkling2", "inkling2_loop", "muse_spark", "zaya", *SARVAM),
)
"""The model types for which both vLLM and SGLang have a model."""
OWN_FORMATS = {"gpt_oss": ("plain", "mxfp4", QUARK_GPT_OSS), **dict.fromkeys(DeepSeekV4.model_types, ("deepseek-v4",))}
"""The model types that most engines load only in their publisher's own format, each with those formats."""
DEEPSEEK_V3 = ("deepseek_v3", "kimi_k2", "kimi_k25")
"""The model types whose language model has the architecture `DeepseekV3ForCausalLM`."""
AS_RELEASED = {
    "when": lambda traits: traits.shared_expert_quantized,
    "note": "only beside the release's FP8 linears",
    "only_read": True,
}
"""The keywords for a row of DeepSeek-V4 in an engine that is known to load only that arrangement."""


def rows(schemes: str, format: str, chips: tuple[str, ...], **details: Any) -> list[Support]:
    """Return one row of the support table for each of the space-separated `schemes`."""
    return [Support(scheme, format, chips, **details) for scheme in schemes.split()]


def fp8_block_rows(format: str, chips: tuple[str, ...], **details: Any) -> Iterator[Support]:
    """Yield the rows of the support table for the two schemes of FP8 blocks.

    Blackwell gets a row of its own, since DeepGEMM rounds the scales to powers of two as it loads them there.
    """
    details.setdefault("alignment", FP8_BLOCK)
    details.setdefault("computes", NO_FP8)
    float_scales, ue8m0_scales = rows("fp8-block fp8-block-ue8m0", format, chips, **details)
    blackwells = tuple(chip for chip in chips if chip in BLACKWELL + SM120)
    other_chips = tuple(chip for chip in chips if chip not in blackwells)
    if other_chips:
        yield replace(float_scales, chips=other_chips)
    if blackwells:
        ue8m0 = SCHEMES[ue8m0_scales.scheme]
        rounded = Arithmetic(ue8m0.activations, weights=ue8m0.weights)
        yield replace(float_scales, chips=blackwells, converts_to=ue8m0.name, computes=(rounded,), run_on=None)
    yield ue8m0_scales
