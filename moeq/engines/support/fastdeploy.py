"""What FastDeploy loads, and the changes to config.json that it needs."""

from moeq.engines.chips import AMPERE, HOPPER
from moeq.engines.engine import Engine
from moeq.engines.support.shorthand import FP8_BLOCK, STATIC, rows
from moeq.formats.checkpoints.fastdeploy import HIDDEN_MULTIPLE, FastDeploy, fastdeploy_config
from moeq.formats.schemes import WHOLE
from moeq.formats.targets.paddle import ROTATION, kernel_variant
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
    """Return `config` with FastDeploy's module names added, and with the keys by which it knows the model."""
    edited = dict(fastdeploy_config(config))
    quantization = config.get("quantization_config") or {}
    names = set(quantization.get("modules_to_not_convert") or ())
    if names:
        renames = {".gate_up_proj": ".up_gate_proj"} | RENAMES.get(str(config.get("model_type")), {})
        for ours, theirs in renames.items():
            names |= {name.replace(ours, theirs, 1) for name in names}
        edited["quantization_config"] = quantization | {"modules_to_not_convert": sorted(names)}
    return edited


OWN_FORMAT = {
    "model_types": FastDeploy.model_types,
    "adapt": kernel_variant,
    "alignment": (HIDDEN_MULTIPLE, ROTATION),
    "experts_only": True,
    "flags": "--load-choices default",
}
"""The keywords for a row in FastDeploy's own format, whose names only its older loader knows."""
PER_ROW = {"static": STATIC, "group_sizes": (WHOLE,)}
REBUILD = "add the shapes to custom_ops/utils/auto_gen_w4afp8_gemm_kernel.py and rebuild"
W4AFP8_SHAPES = (
    "its kernel is built only for H 7168 and I 3584 with 6 or 7 experts a rank under expert parallelism; for others, "
    + REBUILD
)
NOT_BUILT = f"no such kernel is built: {REBUILD}"
AT_LOAD = "serve the bf16 checkpoint with `--quantization {}`, and it rounds the weights as it loads them"
ERNIE_ONLY = f"its loader of that scheme takes only ernie4_5_moe models{{}}. For any other, {AT_LOAD.format('wint4')}"

FASTDEPLOY = Engine(
    name="fastdeploy",
    version="source of 2026",
    command="python -m fastdeploy.entrypoints.openai.api_server --model {model} --tensor-parallel-size {tp}",
    rows=[
        *rows("bf16", "plain", AMPERE + HOPPER),
        *rows("fp8-block fp8-block-ue8m0", "fp8", HOPPER, alignment=FP8_BLOCK),
        *rows("w4a8", "fastdeploy", AMPERE + HOPPER, **PER_ROW, **OWN_FORMAT),
        *rows("w4a8-fp8", "fastdeploy", HOPPER, note=W4AFP8_SHAPES, needs_more=True, **OWN_FORMAT),
        *rows("w4a8-fp8", "fastdeploy", HOPPER, note=NOT_BUILT, needs_more=True, **PER_ROW, **OWN_FORMAT),
    ],
    model_types=(*RENAMES, "gpt_oss"),
    formats_by_model_type={"gpt_oss": ("plain",)},
    other_ways={
        "w4a16": f"it has no loader for stored wint4. Instead, {AT_LOAD.format('wint4')}",
        "w8a16": f"it has no loader for stored wint8. Instead, {AT_LOAD.format('wint8')}",
        "w4a8": ERNIE_ONLY.format(", with static activations"),
        "w4a8-fp8": ERNIE_ONLY.format(", on Hopper"),
    },
    edit_config=adapt_config,
)
