"""The support table: which engine loads which scheme, from which dialect, on which hardware."""

from dataclasses import replace
from typing import Any

from moeq.formats.dialects.base import Json
from moeq.formats.dialects.fp8 import DeepSeekV4
from moeq.formats.engines.base import Engine, Misreading, Row
from moeq.formats.schemes import MXFP8, WHOLE

AMPERE, HOPPER, BLACKWELL, MI300, MI355 = ("ampere",), ("hopper",), ("blackwell",), ("mi300",), ("mi355",)
ASCEND, CPU = ("ascend",), ("cpu",)
NVIDIA, AMD = AMPERE + HOPPER + BLACKWELL, MI300 + MI355
CT = "compressed-tensors"
STATIC, EITHER = (True,), (False, True)
BLOCKS = (128, 128)
GROUPS = (128, 64, 32)
GRANITE = ("granitemoe", "granitemoeshared", "granitemoehybrid")
OWN_FORMATS = {"gpt_oss": ("plain", "mxfp4"), **dict.fromkeys(DeepSeekV4.model_types, ("deepseek-v4",))}
WEIGHT_ONLY = "16-bit activations below Blackwell"


def rows(schemes: str, dialect: str, hardware: tuple[str, ...], **details: Any) -> list[Row]:
    return [Row(scheme, dialect, hardware, **details) for scheme in schemes.split()]


def blocks(dialect: str, hardware: tuple[str, ...], **details: Any) -> list[Row]:
    """On Blackwell, DeepGEMM rounds other scales to powers of two as it loads."""
    usual, powers = rows("fp8-block fp8-block-ue8m0", dialect, hardware, **{"multiples": BLOCKS} | details)
    others = tuple(name for name in hardware if name not in BLACKWELL)
    rounded = replace(usual, hardware=BLACKWELL, prefers=powers.scheme, note="rounds the scales again", run=None)
    return [*[replace(usual, hardware=others)] * bool(others), *[rounded] * (others != hardware), powers]


AITER = {"flags": "VLLM_ROCM_USE_AITER=1"}
MARLIN = {"multiples": (128, 64)}
RAN = {"run": "hopper"}
LLAMA4 = ("llama4",)
WEIGHTED_TWICE = "its CUTLASS kernel applies this family's router weights twice"
AVOID_CUTLASS = {"models": LLAMA4, "flags": "--moe-backend triton", "note": f"without the flag, {WEIGHTED_TWICE}"}
SCALES_TO_FP8 = {"multiples": (256, 256), "note": "rounds the scales again, to FP8"}
VLLM = Engine(
    "vllm",
    "0.35.0",
    "vllm serve {model} --tensor-parallel-size {tp}",
    [
        *rows("bf16", "plain", NVIDIA + AMD + CPU, **RAN),
        *rows("fp8-tensor", "fp8", NVIDIA + AMD, static=EITHER, **RAN),
        *rows("fp8-tensor", CT, HOPPER + BLACKWELL, static=STATIC, **AVOID_CUTLASS, **RAN),
        *rows("fp8-tensor", CT, NVIDIA + AMD, static=STATIC, **RAN),
        *rows("fp8-tensor", "modelopt", NVIDIA, static=STATIC, **RAN),
        *rows("fp8-tensor", "quark", HOPPER + AMD, static=EITHER, **RAN),
        *rows("fp8-channel", CT, HOPPER + BLACKWELL, **AVOID_CUTLASS, **RAN),
        *rows("fp8-channel", CT, NVIDIA + AMD, **RAN),
        *rows("fp8-channel", "quark", HOPPER + AMD, **RAN),
        *blocks("fp8", NVIDIA + AMD + CPU, multiples=(32, 32), **RAN),
        *blocks(CT, NVIDIA + AMD + CPU, **RAN),
        *blocks("quark", HOPPER + AMD, **RAN),
        *blocks("deepseek-v4", HOPPER + BLACKWELL + AMD),
        *rows("mxfp8", CT, BLACKWELL),
        *rows("mxfp8", "modelopt", BLACKWELL),
        *rows("mxfp4", "mxfp4", NVIDIA + AMD + CPU, **RAN),
        *rows("mxfp4", CT, AMPERE + HOPPER, **MARLIN, **RAN),
        *rows("mxfp4", CT, BLACKWELL, note="rounds activations to MXFP4"),
        *rows("mxfp4 mxfp4-a4", "quark", MI355, **AITER),
        *rows("mxfp4 mxfp4-a4", "quark", MI300, note="emulated"),
        *rows("mxfp4-a8", CT, HOPPER, **MARLIN, **RAN),
        *rows("mxfp4-a8", "quark", MI355, static=STATIC, **AITER),
        *rows("mxfp4-a8", "deepseek-v4", HOPPER + BLACKWELL + MI355, inputs=MXFP8),
        *rows("mxfp4-a4", CT, NVIDIA, note=WEIGHT_ONLY, **MARLIN, **RAN),
        *rows("nvfp4-a16", CT, NVIDIA, **MARLIN, **RAN),
        *rows("nvfp4-a16", "modelopt", NVIDIA, **MARLIN, **RAN),
        *rows("nvfp4", CT, NVIDIA, note=WEIGHT_ONLY, **MARLIN, **RAN),
        *rows("nvfp4", "modelopt", NVIDIA, note=WEIGHT_ONLY, **MARLIN, **RAN),
        *rows("w8a8", CT, NVIDIA + CPU, **RAN),
        *rows("w8a8", "quark", HOPPER + AMD, **RAN),
        *rows("w8a16 w4a16", CT, NVIDIA, groups=GROUPS, **MARLIN, **RAN),
        *rows("w8a16 w4a16", CT, AMPERE + BLACKWELL, groups=(WHOLE,), **MARLIN),
        # Hopper's first choice, Humming, stops at an assertion on one scale per row.
        *rows("w8a16 w4a16", CT, HOPPER, groups=(WHOLE,), flags="--moe-backend marlin", **MARLIN, **RAN),
        *rows("w8a16 w4a16", CT, AMD, groups=GROUPS),
        *rows("w4a8", CT, CPU, groups=(*GROUPS, WHOLE), note="Arm only"),
        *rows("w4a8-fp8", CT, HOPPER, **SCALES_TO_FP8, **RAN),
        *rows("w4a8-fp8", "w4afp8", HOPPER, static=EITHER, **SCALES_TO_FP8, **RAN),
        *rows("w4a8-fp8", "quark", AMD, groups=(WHOLE,), multiples=(256, 256), static=EITHER, **AITER),
    ],
    mixes=(CT, "modelopt", "quark"),
    leaves_layers=(CT, "fp8", "deepseek-v4", "modelopt", "quark", "w4afp8"),
    families={
        **OWN_FORMATS,
        **dict.fromkeys(("jamba", "dbrx", "dots1"), ()),
        "exaone_moe": ("plain", CT, "fp8", "quark", "w4afp8"),  # its lm_head has no name for ModelOpt's list to match
    },
    misreadings=(Misreading(WEIGHTED_TWICE, (CT, "w4afp8"), ("w4a8-fp8",), LLAMA4),),
)

RENAME_PACKED = (
    *("granitemoe", "deepseek_v2", "deepseek_v3", "deepseek_v32", "kimi_k2", "kimi_k3"),
    *("minimax_m2", "qwen3_5_moe"),
)
FLASHINFER = {"flags": "--moe-runner-backend flashinfer_mxfp4"}
SGLANG = Engine(
    "sglang",
    "1.0.1",
    "python -m sglang.launch_server --model-path {model} --tp {tp}",
    [
        *rows("bf16", "plain", NVIDIA + AMD + CPU),
        *rows("fp8-tensor", "fp8", HOPPER + BLACKWELL + AMD, static=EITHER),
        *rows("fp8-tensor", CT, HOPPER + BLACKWELL, static=STATIC),
        *rows("fp8-tensor", "modelopt", HOPPER + BLACKWELL, static=STATIC),
        *rows("fp8-tensor", "quark", AMD, static=EITHER),
        *rows("fp8-channel", CT, HOPPER + BLACKWELL),
        *rows("fp8-channel", "quark", AMD),
        *blocks("fp8", HOPPER + BLACKWELL + AMD + CPU),
        *blocks(CT, HOPPER + BLACKWELL),
        *blocks("deepseek-v4", HOPPER + BLACKWELL),
        *rows("mxfp4", "mxfp4", HOPPER + BLACKWELL + CPU),
        *rows("mxfp4", CT, NVIDIA, models=RENAME_PACKED, **MARLIN),
        *rows("mxfp4-a4", "quark", MI355),
        *rows("mxfp4-a8", "quark", MI355, static=STATIC),
        *rows("mxfp4-a8", "deepseek-v4", HOPPER + BLACKWELL, inputs=MXFP8, note=WEIGHT_ONLY, **FLASHINFER),
        *rows("nvfp4-a16", CT, NVIDIA, **MARLIN),
        *rows("nvfp4-a16", "modelopt", NVIDIA, **MARLIN),
        *rows("nvfp4", CT, NVIDIA, note=WEIGHT_ONLY, **MARLIN),
        *rows("nvfp4", "modelopt", NVIDIA, note=WEIGHT_ONLY, **MARLIN),
        *rows("w8a8", CT, NVIDIA + CPU, flags="--quantization w8a8_int8"),
        *rows("w8a16", CT, NVIDIA, groups=(WHOLE, *GROUPS), **MARLIN),
        *rows("w4a16", CT, NVIDIA, groups=(*GROUPS, WHOLE), **MARLIN),
        *rows("w4a8-fp8", CT, HOPPER),
    ],
    mixes=(CT, "quark"),
    leaves_layers=(CT, "fp8", "modelopt", "quark"),
    families=OWN_FORMATS,
    misreadings=(
        Misreading("it skips this family's packed MXFP4 weights", (CT,), ("mxfp4", "mxfp4-a4"), ("qwen3_moe",)),
    ),
)

ANYWHERE = NVIDIA + AMD + CPU
WIDENED = {"note": "widens the experts to bf16", "run": "cpu"}
UNMERGED = (*GRANITE, "qwen3_vl_moe", "gpt_oss", "gemma4", "step3p7", "hy_v4", "dbrx")
"""Model types whose experts transformers stores stacked, and has no rule to build from one matrix each."""
AT_RANDOM = "it fills this family's quantized experts at random"
JOINING = ("kimi_linear", "glm5_next", "minimax_m3_vl", "bailing_hybrid")
"""Model types of which transformers joins other tensors too, and takes those for packed experts."""
PACKED = ("mxfp4", "mxfp4-a8", "mxfp4-a4", "w8a16", "w4a16", "w4a8-fp8")
TRANSFORMERS = Engine(
    "transformers",
    "5.27.1",
    'AutoModelForCausalLM.from_pretrained("{model}")',
    [
        *rows("bf16", "plain", ANYWHERE, run="cpu"),
        *rows("fp8-tensor", CT, ANYWHERE, static=EITHER, **WIDENED),
        *rows("fp8-channel mxfp4 mxfp4-a8 mxfp4-a4 w4a8-fp8", CT, ANYWHERE, **WIDENED),
        *rows("w8a16", CT, ANYWHERE, groups=(WHOLE, *GROUPS), **WIDENED),
        *rows("w4a16", CT, ANYWHERE, groups=(*GROUPS, WHOLE), **WIDENED),
        *rows("fp8-block fp8-block-ue8m0", "fp8", ANYWHERE, multiples=BLOCKS, run="cpu"),
        *rows("fp8-block fp8-block-ue8m0", "deepseek-v4", ANYWHERE, multiples=BLOCKS, run="cpu"),
        *rows("mxfp4-a8", "deepseek-v4", CPU, inputs=MXFP8, **WIDENED),
        *rows("mxfp4", "mxfp4", ANYWHERE, note="was run with Mxfp4Config(dequantize=True)", run="cpu"),
    ],
    leaves_layers=("fp8",),
    families={
        "gpt_oss": ("plain", "mxfp4"),
        "inkling_mm_model": ("plain",),
        **dict.fromkeys(("kimi_k2", "kimi_k3", "deepseek_v41", "step3p5", "inkling"), ()),
    },
    misreadings=(
        Misreading("it takes the codes of this format for weights", ("moeq", "modelopt", "modelslim", "w4afp8")),
        Misreading(AT_RANDOM, (CT, "fp8"), models=UNMERGED),
        Misreading(AT_RANDOM, ("fp8",), models=LLAMA4),
        Misreading("it raises on this family beside packed weights", (CT,), PACKED, JOINING, silent=False),
        Misreading("it drops NVFP4's outer scale", (CT,), ("nvfp4", "nvfp4-a16")),
        Misreading("it drops the scale of each tensor", ("fp8",), ("fp8-tensor",)),
        Misreading("it reads every layer by the first one's scheme", (CT,), mixed=True),
    ),
    remedy="put `import moeq.hf` before `from_pretrained`",
    tp_sizes=(1,),
)

TRTLLM = Engine(
    "trtllm",
    "source of 2026",
    "trtllm-serve {model} --tp_size {tp}",
    [
        *rows("bf16", "plain", NVIDIA),
        *rows("fp8-tensor", "modelopt", HOPPER + BLACKWELL, static=STATIC),
        *blocks("fp8", HOPPER + BLACKWELL),
        *blocks("modelopt", HOPPER + BLACKWELL),
        *rows("mxfp4", "mxfp4", HOPPER + BLACKWELL),
        *rows("mxfp4", "modelopt", BLACKWELL),
        *rows("mxfp4-a8", "modelopt", BLACKWELL, inputs=MXFP8),
        *rows("nvfp4-a16", "modelopt", NVIDIA),
        *rows("nvfp4", "modelopt", HOPPER + BLACKWELL, note=WEIGHT_ONLY),
    ],
    mixes=("modelopt",),
    leaves_layers=("fp8", "modelopt"),
    families={**OWN_FORMATS, **dict.fromkeys(GRANITE, ())},
    names_in_full=True,
)

ATOM = Engine(
    "atom",
    "ffdf3bb5d",
    "python -m atom.entrypoints.openai_server --model {model} -tp {tp}",
    [
        *rows("bf16", "plain", AMD),
        *rows("fp8-tensor", "quark", AMD, static=EITHER),
        *rows("fp8-channel", "quark", AMD),
        *blocks("fp8", AMD),
        *blocks("quark", AMD),
        *rows("mxfp4", "mxfp4", MI355),
        *rows("mxfp4", "quark", MI355, note="its kernel chooses the activations' type"),
        *rows("mxfp4-a4", "quark", MI355),
        *rows("mxfp4-a8", "quark", MI355, static=STATIC),
    ],
    mixes=("quark",),
    leaves_layers=("quark",),
    families=OWN_FORMATS,
)

VLLM_ASCEND = Engine(
    "vllm-ascend",
    "0.23.0",
    "vllm serve {model} --tensor-parallel-size {tp}",
    [
        *rows("bf16", "plain", ASCEND),
        *rows("w8a8", "modelslim", ASCEND, flags="--quantization ascend"),
        *rows("w8a8", CT, ASCEND),
        *rows("w4a8", "modelslim", ASCEND, groups=(WHOLE,), flags="--quantization ascend"),
        *rows("w4a8", CT, ASCEND, groups=(WHOLE,)),
        *rows("w4a16", CT, ASCEND, groups=GROUPS),
    ],
    mixes=(CT, "modelslim"),
    leaves_layers=(CT, "modelslim"),
    families={"gpt_oss": ("plain",), **dict.fromkeys(DeepSeekV4.model_types, ())},
    tp_sizes=(1, 2, 4, 8, 16),
)


def _for_fastdeploy(config: Json) -> Json:
    """It takes the key `dtype` to mean Paddle's format, and matches modules under names of its own."""
    edited = {key: value for key, value in config.items() if key != "dtype"}
    edited.setdefault("torch_dtype", config.get("dtype", "bfloat16"))
    if names := config.get("quantization_config", {}).get("modules_to_not_convert"):
        names = {*names, *(name.replace(".gate_up_proj", ".up_gate_proj") for name in names)}
        if str(config.get("model_type")).startswith("ernie"):
            names |= {name.replace("model.", "ernie.", 1) for name in names}
        edited["quantization_config"] = config["quantization_config"] | {"modules_to_not_convert": sorted(names)}
    return edited


FASTDEPLOY = Engine(
    "fastdeploy",
    "source of 2026",
    "python -m fastdeploy.entrypoints.openai.api_server --model {model} --tensor-parallel-size {tp}",
    [
        *rows("bf16", "plain", AMPERE + HOPPER),
        *rows("fp8-block fp8-block-ue8m0", "fp8", HOPPER, multiples=BLOCKS),
    ],
    families=OWN_FORMATS,
    edit=_for_fastdeploy,
)

ENGINES = {engine.name: engine for engine in (VLLM, SGLANG, TRANSFORMERS, TRTLLM, ATOM, VLLM_ASCEND, FASTDEPLOY)}
ALIASES = {"hf": "transformers", "tensorrt-llm": "trtllm", "trt-llm": "trtllm"}
