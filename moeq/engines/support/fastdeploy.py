"""What FastDeploy loads, and the changes to config.json that it needs."""

from moeq.engines.chips import AMPERE, HOPPER
from moeq.engines.engine import Engine
from moeq.engines.support.shorthand import FP8_BLOCK, rows
from moeq.json_types import Json

_DEEPSEEK = {"model.": "deepseek_v3.", ".fused_qkv_a_proj": ".qkv_a_proj_with_mqa", ".indexer.": "."}
RENAMES = {
    "qwen3_moe": {},
    "ernie4_5_moe": {"model.": "ernie."},
    "glm4_moe": {".self_attn.o_proj": ".self_attn.enable_all_reduce.o_proj"},
    **dict.fromkeys(("deepseek_v3", "deepseek_v32", "kimi_k2", "glm_moe_dsa"), _DEEPSEEK),
}
"""FastDeploy's spelling of parts of module names, for each model type whose FastDeploy source was read.

It builds a module as FP8 unless `modules_to_not_convert` has that module under FastDeploy's own name.
"""


def adapt_config(config: Json) -> Json:
    """Return `config` with FastDeploy's module names added, and no `dtype`, which it takes to mean Paddle's format."""
    edited = {key: value for key, value in config.items() if key != "dtype"}
    edited.setdefault("torch_dtype", config.get("dtype", "bfloat16"))
    quantization = config.get("quantization_config") or {}
    names = set(quantization.get("modules_to_not_convert") or ())
    if names:
        renames = {".gate_up_proj": ".up_gate_proj"} | RENAMES.get(str(config.get("model_type")), {})
        for ours, theirs in renames.items():
            names |= {name.replace(ours, theirs, 1) for name in names}
        edited["quantization_config"] = quantization | {"modules_to_not_convert": sorted(names)}
    return edited


FASTDEPLOY = Engine(
    name="fastdeploy",
    version="source of 2026",
    command="python -m fastdeploy.entrypoints.openai.api_server --model {model} --tensor-parallel-size {tp}",
    rows=[
        *rows("bf16", "plain", AMPERE + HOPPER),
        *rows("fp8-block fp8-block-ue8m0", "fp8", HOPPER, alignment=FP8_BLOCK),
    ],
    model_types=(*RENAMES, "gpt_oss"),
    formats_by_model_type={"gpt_oss": ("plain",)},
    edit_config=adapt_config,
)
