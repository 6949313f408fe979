"""What vllm-ascend, vLLM's port to Huawei's Ascend chips, loads, and the change to config.json that it needs."""

from moeq.engines.arithmetic import Arithmetic
from moeq.engines.cache_support import CacheSupport
from moeq.engines.chips import ASCEND, ASCEND_950
from moeq.engines.engine import Engine
from moeq.engines.support.shorthand import AS_RELEASED, CT, DEEPSEEK_V3, FP8_BLOCK, GROUP_SIZES, STATIC, rows
from moeq.formats.checkpoints.fp8 import DeepSeekV4
from moeq.formats.schemes import MXFP8, WHOLE
from moeq.json_types import Json

TO_MXFP8 = {"alignment": FP8_BLOCK, "computes": (Arithmetic(MXFP8, weights=MXFP8),)}
"""The keywords for a row of FP8 blocks, which the engine decodes and rounds again to MXFP8."""


def adapt_config(config: Json) -> Json:
    """Return `config` declared as of mixed precision if it has MX activations, which are passed over otherwise."""
    quantization = config.get("quantization_config") or {}
    groups = (quantization.get("config_groups") or {}).values()
    if not any(str(group.get("format")).startswith("mx") and group.get("input_activations") for group in groups):
        return config
    return config | {"quantization_config": quantization | {"format": "mixed-precision"}}


VLLM_ASCEND = Engine(
    name="vllm-ascend",
    version="0.35.0rc1",
    command="vllm serve {model} --tensor-parallel-size {tp}",
    kv_cache=CacheSupport(automatic_in=("modelslim",), scales_in=("modelslim",)),
    rows=[
        *rows("bf16", "plain", ASCEND + ASCEND_950),
        *rows("w8a8", "modelslim", ASCEND, flags="--quantization ascend"),
        *rows("w8a8", CT, ASCEND),
        *rows("w4a8", "modelslim", ASCEND, group_sizes=(WHOLE,), flags="--quantization ascend"),
        *rows("w4a8", CT, ASCEND, group_sizes=(WHOLE,), experts_only=True),
        *rows("w4a16", CT, ASCEND, group_sizes=GROUP_SIZES, experts_only=True),
        *rows("fp8-channel mxfp8 mxfp4-a4", CT, ASCEND_950),
        *rows("fp8-block fp8-block-ue8m0", "fp8", ASCEND_950, **TO_MXFP8),
        # Only Kimi-K3's loader maps `weight_packed` to the parameter of these experts.
        *rows(
            "mxfp4",
            CT,
            ASCEND_950,
            model_types=("kimi_k3", "kimi_linear"),
            computes=(Arithmetic(MXFP8),),
            only_read=True,
        ),
        *rows("mxfp4-a8", "deepseek-v4", ASCEND_950, activations=MXFP8, **AS_RELEASED),
    ],
    linear_rows=[
        *rows("w8a8", "modelslim", ASCEND, static=STATIC),
        *rows("fp8-block-ue8m0", "deepseek-v4", ASCEND_950),
    ],
    is_parsed=True,
    model_types=(
        *("qwen3_moe", "qwen3_next", "qwen3_5_moe", "qwen4_exp", "qwen4_moe", "qwen3_vl_moe"),
        *(*DEEPSEEK_V3, "deepseek_v32", *DeepSeekV4.model_types, "kimi_linear", "kimi_k3", "glm4_moe", "glm_moe_dsa"),
        *("glm5_next", "minimax_m2", "minimax_m3_vl", "hy_v3", "hy_v4", "gemma4"),
    ),
    mixed_formats=(CT, "modelslim"),
    partial_formats=(CT, "fp8", "modelslim"),
    formats_by_model_type=dict.fromkeys(DeepSeekV4.model_types, ("deepseek-v4",)),
    tp_sizes=(1, 2, 4, 8, 16),
    edit_config=adapt_config,
)
