"""What SGLang loads, and what it gets wrong."""

from dataclasses import replace

from moeq.engines.arithmetic import Arithmetic
from moeq.engines.cache_support import CacheSupport
from moeq.engines.chips import AMD, BLACKWELL, CPU, HOPPER, MI355, NVIDIA
from moeq.engines.engine import Engine, KnownBug
from moeq.engines.support.shorthand import (
    CT,
    EITHER,
    GROUP_SIZES,
    MARLIN,
    NO_FP4,
    OWN_FORMATS,
    STATIC,
    fp8_block_rows,
    rows,
)
from moeq.engines.traits import CheckpointTraits
from moeq.formats.checkpoints.fp8 import DeepSeekV4
from moeq.formats.schemes import MXFP8, WHOLE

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
        *rows("fp8-tensor", "fp8", HOPPER + BLACKWELL + AMD, static=EITHER),
        *rows("fp8-tensor", CT, HOPPER + BLACKWELL, static=STATIC),
        *rows("fp8-tensor", "modelopt", HOPPER + BLACKWELL, static=STATIC),
        *rows("fp8-tensor", "quark", AMD, static=EITHER),
        *rows("fp8-channel", CT, HOPPER + BLACKWELL),
        *rows("fp8-channel", "quark", AMD),
        *fp8_block_rows("fp8", HOPPER + BLACKWELL + AMD + CPU),
        *fp8_block_rows(CT, HOPPER + BLACKWELL),
        *fp8_block_rows("deepseek-v4", HOPPER + BLACKWELL),
        *rows("mxfp4", "mxfp4", HOPPER + BLACKWELL + CPU, computes=(Arithmetic(MXFP8, chips=BLACKWELL),)),
        *rows("mxfp4", CT, NVIDIA, model_types=RENAME_PACKED, **MARLIN),
        *rows("mxfp4-a4", "quark", MI355),
        *rows("mxfp4-a8", "deepseek-v4", HOPPER + BLACKWELL, activations=MXFP8, computes=NO_FP4, **FLASHINFER),
        *rows("nvfp4-a16", CT, NVIDIA, **MARLIN),
        *rows("nvfp4-a16", "modelopt", NVIDIA, **MARLIN),
        *rows("nvfp4", CT, NVIDIA, computes=NO_FP4, **MARLIN),
        *rows("nvfp4", "modelopt", NVIDIA, computes=NO_FP4, **MARLIN),
        *rows("w8a8", CT, NVIDIA + CPU, flags="--quantization w8a8_int8"),
        *rows("w8a16", CT, NVIDIA, group_sizes=(WHOLE, *GROUP_SIZES), **MARLIN),
        *rows("w4a16", CT, NVIDIA, group_sizes=(*GROUP_SIZES, WHOLE), **MARLIN),
        *rows("w4a8-fp8", CT, HOPPER),
    ],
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
            except_model_types=("gpt_oss",),
            when=_has_static_mxfp4,
            # It raises when asked to quantize such a checkpoint again.
            guard={"requantization_method": "quark_mxfp4"},
        ),
    ),
    shared_expert_flag=NO_FUSION,
)
