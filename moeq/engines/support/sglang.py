"""What SGLang loads, and what it gets wrong."""

from dataclasses import replace

from moeq.engines.arithmetic import Arithmetic
from moeq.engines.cache_support import CacheSupport
from moeq.engines.chips import ADA, AMD, BLACKWELL, CPU, HOPPER, MI300, MI355, NVIDIA, SM120
from moeq.engines.engine import Engine, Flag
from moeq.engines.known_bug import KnownBug
from moeq.engines.support.shorthand import (
    CT,
    DEEPSEEK_V3,
    EITHER,
    GPT_OSS_ON_AITER,
    GROUP_SIZES,
    IN_VLLM_AND_SGLANG,
    MARLIN,
    NO_FP4,
    OWN_FORMATS,
    QUARK_GPT_OSS,
    STATIC,
    fp8_block_rows,
    rows,
)
from moeq.engines.traits import CheckpointTraits
from moeq.families.roles import Role
from moeq.formats.checkpoints.fp8 import DeepSeekV4
from moeq.formats.checkpoints.fp8_blocks import is_blocked
from moeq.formats.schemes import MXFP8, WHOLE

WITH_FP8 = ADA + HOPPER + BLACKWELL + SM120
KIMI = ("kimi_k2", "kimi_k25")


def _fuses_other_scheme(traits: CheckpointTraits) -> bool:
    """Return whether SGLang would fuse a shared expert into routed experts of another scheme.

    It fuses Kimi's only if the model was pruned to DeepSeek's 256 experts.
    """
    is_spared = traits.base_type in KIMI and all(shape.count != 256 for _, shape in traits.layers)
    return traits.shared_expert_differs and not is_spared


def _fuses_other_quantized_scheme(traits: CheckpointTraits) -> bool:
    return traits.shared_expert_quantized and _fuses_other_scheme(traits)


def _has_static_mxfp4(traits: CheckpointTraits) -> bool:
    return any(scheme.name == "mxfp4-a8" and scheme.static for scheme in traits.schemes)


def _is_all_w8a8(traits: CheckpointTraits) -> bool:
    """Return whether all experts and quantized linears are w8a8, which is all that `w8a8_int8` takes them for."""
    return all(scheme.name == "w8a8" for scheme, _ in (*traits.layers, *traits.linears))


def _has_fp8_blocks(traits: CheckpointTraits) -> bool:
    return any(is_blocked(scheme) for scheme, _ in (*traits.layers, *traits.linears))


RENAME_PACKED = ("granitemoe", "deepseek_v2", "deepseek_v3", "deepseek_v32", "kimi_k2", "kimi_k3", "qwen3_5_moe")
"""The model types for which SGLang maps `weight_packed` to the parameter of its MXFP4 experts."""
SHARE_A_RENAMING_LOADER = ("kimi_k25", "glm_moe_dsa", "hy_v4", "minimax_m3_vl", *DeepSeekV4.model_types)
"""The model types whose SGLang loader also maps `weight_packed`, but whose other parts were not read."""
ALWAYS_FUSES_SHARED = ("glm4_moe", "glm4v_moe", "glm5_next", "bailing_hybrid")
"""The model types whose shared expert SGLang fuses without asking the format's config class."""
FUSES_SHARED = (
    *("deepseek_v3", "deepseek_v32", *KIMI, "glm_moe_dsa", "glm4_moe_lite", "minimax_m3_vl"),
    *("qwen3_next", "qwen3_5_moe", "qwen4_exp", "qwen4_moe"),
)
"""The model types whose shared expert SGLang fuses unless the format's config class objects."""
NO_FUSION = "--disable-shared-experts-fusion"
FUSED_SHARED = KnownBug(
    "it loads a shared expert of another scheme into a slot of the quantized experts",
    when=_fuses_other_scheme,
    flag=NO_FUSION,
)
QUARK_GUARD = {"requantization_method": "quark_mxfp4"}
"""SGLang raises when it is asked to quantize a checkpoint in format quark again."""
GPT_OSS_COMPUTES = (Arithmetic(MXFP8, chips=BLACKWELL), GPT_OSS_ON_AITER)
FLASHINFER = {"flags": "--moe-runner-backend flashinfer_mxfp4"}

SGLANG = Engine(
    name="sglang",
    version="1.0.1",
    command="python -m sglang.launch_server --model-path {model} --tp {tp}",
    kv_cache=CacheSupport(
        automatic_in=("fp8", "modelopt"),
        flag="--kv-cache-dtype fp8_e4m3",
        scales_in=(CT, "fp8", "modelopt", "quark"),
        latent_in=("modelopt",),
    ),
    rows=[
        *rows("bf16", "plain", NVIDIA + AMD + CPU),
        *rows("fp8-tensor", "fp8", WITH_FP8 + AMD, static=EITHER),
        *rows("fp8-tensor", CT, WITH_FP8, static=EITHER),
        *rows("fp8-tensor", "modelopt", WITH_FP8, static=STATIC),
        *rows("fp8-tensor", "quark", AMD, static=EITHER),
        *rows("fp8-channel", CT, WITH_FP8 + AMD),
        *rows("fp8-channel", "quark", AMD),
        *fp8_block_rows("fp8", ADA + HOPPER + BLACKWELL + AMD + CPU),
        *fp8_block_rows(CT, ADA + HOPPER + BLACKWELL),
        *fp8_block_rows("deepseek-v4", HOPPER + BLACKWELL, only_read=True),
        *rows("mxfp4", "mxfp4", HOPPER + BLACKWELL + MI355 + CPU, cuts_by_groups=True, computes=GPT_OSS_COMPUTES),
        *rows("mxfp4", CT, NVIDIA, model_types=RENAME_PACKED, **MARLIN),
        *rows("mxfp4-a4", "quark", AMD, computes=(Arithmetic(None, chips=MI300),)),
        *rows("mxfp4-a8", QUARK_GPT_OSS, MI355, static=STATIC, cuts_by_groups=True),
        *rows(
            "mxfp4-a8",
            "deepseek-v4",
            HOPPER + BLACKWELL,
            activations=MXFP8,
            computes=NO_FP4,
            only_read=True,
            **FLASHINFER,
        ),
        *rows("nvfp4-a16", CT, NVIDIA, **MARLIN),
        *rows("nvfp4-a16", "modelopt", NVIDIA, **MARLIN),
        *rows("nvfp4", CT, NVIDIA, computes=NO_FP4, **MARLIN),
        *rows("nvfp4", "modelopt", NVIDIA, computes=NO_FP4, **MARLIN),
        *rows(
            "w8a8", CT, NVIDIA + CPU, flags="--quantization w8a8_int8", when=_is_all_w8a8, note="beside no other scheme"
        ),
        *rows("w8a16", CT, NVIDIA, group_sizes=(WHOLE, *GROUP_SIZES), **MARLIN),
        *rows("w4a16", CT, NVIDIA, group_sizes=(*GROUP_SIZES, WHOLE), **MARLIN),
        *rows("w4a8-fp8", CT, HOPPER, experts_only=True),
    ],
    linear_rows=[
        *rows("w8a8", CT, NVIDIA),
        *rows("fp8-tensor fp8-channel", CT, WITH_FP8, static=EITHER),
        *fp8_block_rows("quark", AMD, model_types=DEEPSEEK_V3, roles=(Role.ATTENTION,)),
    ],
    is_parsed=True,
    model_types=(*IN_VLLM_AND_SGLANG, "qwen4_moe", "qwen3_omni_moe", "dbrx", "ergo"),
    unlisted_formats=("plain", CT, "fp8", "modelopt", "quark"),
    chip_flags=(
        Flag("SGLANG_USE_AITER=1", AMD, reason="it leaves AITER's kernels unused, and raises on some schemes"),
        Flag(
            "SGLANG_USE_MLA_ABSORB_BF16=1",
            MI355,
            formats=("quark",),
            model_types=DEEPSEEK_V3,
            reason="it rounds an unquantized `kv_b_proj` to MXFP4",
        ),
    ),
    mixed_formats=(CT, "quark"),
    partial_formats=(CT, "fp8", "modelopt", "quark"),
    formats_by_model_type=OWN_FORMATS,
    known_bugs=(
        replace(FUSED_SHARED, model_types=ALWAYS_FUSES_SHARED),
        replace(FUSED_SHARED, formats=("fp8",), model_types=FUSES_SHARED),
        replace(FUSED_SHARED, formats=("modelopt",), schemes=("fp8-tensor",), model_types=FUSES_SHARED),
        replace(FUSED_SHARED, formats=(CT,), schemes=("w8a8",), model_types=FUSES_SHARED),
        KnownBug(
            "it takes a shared expert that is quantized at all to be in its layer's scheme",
            formats=(CT,),
            model_types=FUSES_SHARED,
            when=_fuses_other_quantized_scheme,
            flag=NO_FUSION,
        ),
        KnownBug(
            "it skips this family's packed MXFP4 weights",
            formats=(CT,),
            schemes=("mxfp4", "mxfp4-a8", "mxfp4-a4"),
            except_model_types=RENAME_PACKED + SHARE_A_RENAMING_LOADER,
            # It raises on an unknown activation scheme, and shows the value.
            guard={"linear_fp8_config": {"activation_scheme": "(SGLang would skip these packed MXFP4 experts)"}},
        ),
        KnownBug(
            "it computes gpt-oss's activation in place of the model's, given static scales",
            formats=("quark",),
            schemes=("mxfp4-a8",),
            when=_has_static_mxfp4,
            guard=QUARK_GUARD,
        ),
        KnownBug(
            "it skips the scales of FP8 blocks",
            formats=("quark",),
            except_model_types=DEEPSEEK_V3,  # their loader finds the scales of attention, and raises on the others
            when=_has_fp8_blocks,
            guard=QUARK_GUARD,
        ),
    ),
    shared_expert_flag=NO_FUSION,
)
