"""What TensorRT-LLM loads."""

from moeq.engines.arithmetic import Arithmetic
from moeq.engines.cache_support import CacheSupport
from moeq.engines.chips import BLACKWELL, HOPPER, NVIDIA
from moeq.engines.engine import Engine
from moeq.engines.support.shorthand import (
    AS_RELEASED,
    BEFORE_BLACKWELL,
    CT,
    DEEPSEEK_V3,
    FP8_BLOCK,
    LLAMA4,
    NO_FP4,
    OWN_FORMATS,
    STATIC,
    fp8_block_rows,
    rows,
)
from moeq.formats.checkpoints.output_manifest import WriteOptions
from moeq.formats.checkpoints.w4afp8 import ALSO_DECLARED
from moeq.formats.schemes import MXFP8
from moeq.json_types import Json

W4A8_MODELS = ("deepseek_v3", "deepseek_v32", "kimi_k2")
"""The model types whose MoE layer asks for the loading mode `W4A8_CUSTOM`. Others expect ModelOpt's AWQ tensors."""


def adapt_config(config: Json) -> Json:
    """Return `config` with the mark of a w4afp8 checkpoint that has ModelOpt's file, the only one that it reads."""
    quantization = config.get("quantization_config") or {}
    if quantization.get("quant_method") != "w4afp8":
        return config
    return config | {"quantization_config": quantization | ALSO_DECLARED}


TRTLLM = Engine(
    name="trtllm",
    version="source of 2026",
    command="trtllm-serve {model} --tp_size {tp}",
    kv_cache=CacheSupport(automatic_in=("modelopt",), scales_in=("modelopt",)),
    rows=[
        *rows("bf16", "plain", NVIDIA),
        *rows("fp8-tensor", "modelopt", HOPPER + BLACKWELL, static=STATIC),
        *fp8_block_rows("fp8", HOPPER + BLACKWELL),
        *fp8_block_rows("modelopt", HOPPER + BLACKWELL),
        *rows("fp8-block-ue8m0", "deepseek-v4", BLACKWELL, alignment=FP8_BLOCK, **AS_RELEASED),
        *rows(
            "mxfp4", "mxfp4", HOPPER + BLACKWELL, cuts_by_groups=True, computes=(Arithmetic(MXFP8, chips=BLACKWELL),)
        ),
        *rows("mxfp4", "modelopt", BLACKWELL),
        *rows("mxfp4-a8", "modelopt", BLACKWELL, activations=MXFP8),
        *rows("mxfp4-a8", "modelopt", BLACKWELL, static=STATIC, alignment=(128, 128)),
        *rows("mxfp4-a8", "deepseek-v4", BLACKWELL, activations=MXFP8, **AS_RELEASED),
        *rows("nvfp4-a16", "modelopt", BEFORE_BLACKWELL + BLACKWELL),
        *rows("nvfp4", "modelopt", HOPPER + BLACKWELL, computes=NO_FP4),
        *rows("w4a8-fp8", "w4afp8", HOPPER, static=STATIC, model_types=W4A8_MODELS, experts_only=True),
    ],
    model_types=(
        *("mixtral", "qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_5_moe", "qwen4_exp", "qwen3_vl_moe", *DEEPSEEK_V3),
        *("deepseek_v32", "deepseek_v4", "deepseek_v41", "kimi_linear", "kimi_k3", "glm4_moe", "glm_moe_dsa"),
        *("glm5_next", "minimax_m2", "minimax_m3_vl", "gpt_oss", *LLAMA4, "hunyuan_v1_moe", "nemotron_h", "gemma4"),
        *("step3p5", "step3p7", "afmoe", "exaone_moe"),
    ),
    mixed_formats=("modelopt",),
    partial_formats=("fp8", "modelopt"),
    formats_by_model_type=OWN_FORMATS,
    unchecked_rows=rows("fp8-channel fp8-block fp8-block-ue8m0 mxfp4 nvfp4", CT, HOPPER + BLACKWELL),
    linear_rows=rows("fp8-block", "w4afp8", HOPPER),
    other_ways={
        "w4a8-fp8": f"it loads that scheme only for {', '.join(W4A8_MODELS)} models, on Hopper, with static activations"
    },
    write_options=WriteOptions(names_in_full=True, modelopt_file=True),
    edit_config=adapt_config,
)
