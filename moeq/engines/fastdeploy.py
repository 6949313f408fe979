"""The changes to config.json that FastDeploy needs."""

from moeq.json_types import Json

_DEEPSEEK = {"model.": "deepseek_v3.", ".fused_qkv_a_proj": ".qkv_a_proj_with_mqa", ".indexer.": "."}
RENAMES = {
    "qwen3_moe": {},
    "ernie4_5_moe": {"model.": "ernie."},
    "glm4_moe": {".self_attn.o_proj": ".self_attn.enable_all_reduce.o_proj"},
    **dict.fromkeys(("deepseek_v3", "deepseek_v32", "kimi_k2", "glm_moe_dsa"), _DEEPSEEK),
}
"""How FastDeploy spells parts of module names, for each model type whose file was read.

It builds a module as FP8 unless `modules_to_not_convert` has that module under FastDeploy's own name.
"""


def edit_for_fastdeploy(config: Json) -> Json:
    """Returns `config` with FastDeploy's module names added, and no `dtype`, which it takes to mean Paddle's format."""
    edited = {key: value for key, value in config.items() if key != "dtype"}
    edited.setdefault("torch_dtype", config.get("dtype", "bfloat16"))
    quantization = config.get("quantization_config") or {}
    if names := quantization.get("modules_to_not_convert"):
        names = set(names)
        renames = {".gate_up_proj": ".up_gate_proj"} | RENAMES.get(str(config.get("model_type")), {})
        for ours, theirs in renames.items():
            names |= {name.replace(ours, theirs, 1) for name in names}
        edited["quantization_config"] = quantization | {"modules_to_not_convert": sorted(names)}
    return edited
