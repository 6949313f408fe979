"""The support table: which engine loads which scheme, from which format, on which hardware."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from moeq.engines.base import CheckpointTraits, Engine, KnownBug, Support
from moeq.engines.fastdeploy import RENAMES, edit_for_fastdeploy
from moeq.formats.checkpoints.fp8 import DeepSeekV4
from moeq.formats.checkpoints.fp8_blocks import is_blocked
from moeq.formats.elements import E4M3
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


def rows(schemes: str, format: str, hardware: tuple[str, ...], **details: Any) -> list[Support]:
    """Returns one row for each of the space-separated `schemes`."""
    return [Support(scheme, format, hardware, **details) for scheme in schemes.split()]


def blocks(format: str, hardware: tuple[str, ...], **details: Any) -> Iterator[Support]:
    """Yields the rows for FP8 blocks. On Blackwell, DeepGEMM rounds their scales to powers of two as it loads."""
    usual, powers = rows("fp8-block fp8-block-ue8m0", format, hardware, **{"multiples": BLOCKS} | details)
    others = tuple(name for name in hardware if name not in BLACKWELL)
    if others:
        yield replace(usual, hardware=others)
    if others != hardware:
        yield replace(usual, hardware=BLACKWELL, prefers=powers.scheme, note="rounds the scales again", run=None)
    yield powers


AITER = {"flags": "VLLM_ROCM_USE_AITER=1"}
MARLIN = {"multiples": (128, 64)}
RAN = {"run": "hopper"}
LLAMA4 = ("llama4",)
WEIGHTED_TWICE = "its CUTLASS kernel applies this family's router weights twice"
SCALES_TO_FP8 = {"multiples": (256, 256), "note": "rounds the scales again, to FP8"}
VLLM = Engine(
    "vllm",
    "0.35.0",
    "vllm serve {model} --tensor-parallel-size {tp}",
    [
        *rows("bf16", "plain", NVIDIA + AMD + CPU, **RAN),
        *rows("fp8-tensor", "fp8", NVIDIA + AMD, static=EITHER, **RAN),
        *rows("fp8-tensor", CT, NVIDIA + AMD, static=STATIC, **RAN),
        *rows("fp8-tensor", "modelopt", NVIDIA, static=STATIC, **RAN),
        *rows("fp8-tensor", "quark", HOPPER + AMD, static=EITHER, **RAN),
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
        *rows("mxfp4", CT, BLACKWELL, prefers="mxfp4-a4", note="rounds activations to MXFP4"),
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
        # None of its kernels for w4a8-fp8 uses static scales.
        *rows("w4a8-fp8", CT, HOPPER, **SCALES_TO_FP8, **RAN),
        *rows("w4a8-fp8", "w4afp8", HOPPER, **SCALES_TO_FP8, **RAN),
        *rows("w4a8-fp8", "quark", AMD, groups=(WHOLE,), multiples=(256, 256), **AITER),
    ],
    mixes=(CT, "modelopt", "quark"),
    leaves_layers=(CT, "fp8", "deepseek-v4", "modelopt", "quark", "w4afp8"),
    families={
        **OWN_FORMATS,
        **dict.fromkeys(("jamba", "dbrx", "dots1"), ()),
        "exaone_moe": ("plain", CT, "fp8", "quark", "w4afp8"),  # its lm_head has no name for ModelOpt's list to match
    },
    known_bugs=(
        KnownBug(WEIGHTED_TWICE, (CT, "w4afp8"), ("w4a8-fp8",), LLAMA4),
        KnownBug(
            WEIGHTED_TWICE,
            (CT,),
            ("fp8-tensor", "fp8-channel"),
            LLAMA4,
            hardware=HOPPER + BLACKWELL,
            flag="--moe-backend triton",
        ),
    ),
)


KIMI = ("kimi_k2", "kimi_k25")


def _fuses_other_scheme(traits: CheckpointTraits) -> bool:
    """Returns whether a shared expert differs from its layer. Kimi's is fused only if pruned to DeepSeek's size."""
    is_spared = traits.family in KIMI and all(shape.count != 256 for _, shape in traits.layers)
    return traits.shared_expert_differs and not is_spared


def _fuses_other_quantized_scheme(traits: CheckpointTraits) -> bool:
    return traits.shared_expert_quantized and _fuses_other_scheme(traits)


def _has_static_mxfp4(traits: CheckpointTraits) -> bool:
    return any(scheme.name == "mxfp4-a8" and scheme.static for scheme in traits.schemes)


RENAME_PACKED = ("granitemoe", "deepseek_v2", "deepseek_v3", "deepseek_v32", "kimi_k2", "kimi_k3", "qwen3_5_moe")
"""The model types for which SGLang maps `weight_packed` to the parameter of its MXFP4 experts."""
SHARE_A_RENAMING_LOADER = ("kimi_k25", "glm_moe_dsa", "hy_v4", "minimax_m3_vl", *DeepSeekV4.model_types)
"""The model types whose loader has that mapping too, and whose other parts were not read."""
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
    known_bugs=(
        replace(FUSED_SHARED, models=ALWAYS_FUSES_SHARED),
        replace(FUSED_SHARED, formats=("fp8",), models=FUSES_SHARED),
        replace(FUSED_SHARED, formats=("modelopt",), schemes=("fp8-tensor",), models=FUSES_SHARED),
        replace(FUSED_SHARED, formats=(CT,), schemes=("w8a8",), models=FUSES_SHARED),
        KnownBug(
            "it takes a shared expert that is quantized at all to be in its layer's scheme",
            (CT,),
            models=FUSES_SHARED,
            when=_fuses_other_quantized_scheme,
            flag=NO_FUSION,
        ),
        KnownBug(
            "it skips this family's packed MXFP4 weights",
            (CT,),
            ("mxfp4", "mxfp4-a8", "mxfp4-a4"),
            except_models=RENAME_PACKED + SHARE_A_RENAMING_LOADER,
            # It raises on an unknown activation scheme, and shows the value.
            guard={"linear_fp8_config": {"activation_scheme": "(SGLang would skip these packed MXFP4 experts)"}},
        ),
        KnownBug(
            "it computes gpt-oss's activation in place of the model's, given static scales",
            ("quark",),
            ("mxfp4-a8",),
            except_models=("gpt_oss",),
            when=_has_static_mxfp4,
            # It raises when asked to quantize such a checkpoint again.
            guard={"requantization_method": "quark_mxfp4"},
        ),
    ),
    shared_expert_flag=NO_FUSION,
)


def _packed_layers_differ(traits: CheckpointTraits) -> bool:
    """Returns whether the layers' weights differ, unless all are FP8 or plain, which transformers tells by name."""
    specs = {scheme.weights for scheme in traits.schemes}
    return len(specs) > 1 and any(scheme.quantized and scheme.weights.element != E4M3 for scheme in traits.schemes)


def _linears_differ(traits: CheckpointTraits) -> bool:
    return len({scheme.weights for scheme, _ in traits.linears}) > 1


def _has_partial_blocks(traits: CheckpointTraits) -> bool:
    """Returns whether a matrix ends in a partial block. transformers takes its blocks to be of one smaller size.

    Outside the experts, only sizes that the number of blocks divides count. It raises on others, or runs them as FP8.
    """

    def is_partial(size: int) -> bool:
        return size > BLOCKS[0] and size % BLOCKS[0] > 0

    expert_sizes = [
        size for one, shape in traits.layers if is_blocked(one) for size in (shape.hidden, shape.intermediate)
    ]
    linear_sizes = [size for one, shape in traits.linears if is_blocked(one) for size in shape]
    evenly_cut = [size for size in linear_sizes if size % math.ceil(size / BLOCKS[0]) == 0]
    return any(map(is_partial, expert_sizes + evenly_cut))


ANYWHERE = NVIDIA + AMD + CPU
WIDENED = {"note": "widens the experts to bf16", "run": "cpu"}
ANY_GROUP = (*GROUPS, 16, 256)
MERGED = (
    *("mixtral", "qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_5_moe", "qwen4_exp", "qwen4_moe", "qwen3_omni_moe"),
    *("deepseek_v2", "deepseek_v3", "deepseek_v32", "deepseek_v4", "kimi_k25", "kimi_linear", "glm4_moe"),
    *("glm4_moe_lite", "glm4v_moe", "glm_moe_dsa", "glm5_next", "minimax_m2", "minimax_m3_vl", "llama4", "olmoe"),
    *("flex_olmo", "phimoe", "ernie4_5_moe", "hunyuan_v1_moe", "hy_v3", "jamba", "nemotron_h", "mistral_large4"),
    *("longcat_flash", "lfm2_moe", "afmoe", "bailing_hybrid", "cohere2_moe", "dots1", "exaone_moe", "mimo_v2_flash"),
    "solar_open",
)
"""The model types whose experts transformers builds from one quantized matrix each. The tests load every one."""
UNMERGED = (*GRANITE, "qwen3_vl_moe", "gpt_oss", "gemma4", "step3p7", "hy_v4", "dbrx")
"""The model types whose experts transformers stores stacked, and has no rule to build from one matrix each."""
AT_RANDOM = "it fills this family's quantized experts at random"
JOINING = ("kimi_linear", "glm5_next", "minimax_m3_vl", "bailing_hybrid")
"""The model types of which transformers joins other tensors too, and takes those for packed experts."""
PACKED = ("mxfp4", "mxfp4-a8", "mxfp4-a4", "w8a16", "w4a16", "w4a8-fp8")
TRANSFORMERS = Engine(
    "transformers",
    "5.27.1",
    'AutoModelForCausalLM.from_pretrained("{model}")',
    [
        *rows("bf16", "plain", ANYWHERE, run="cpu"),
        *rows("fp8-tensor fp8-channel mxfp4-a8", CT, ANYWHERE, static=EITHER, **WIDENED),
        *rows("mxfp4 mxfp4-a4", CT, ANYWHERE, **WIDENED),
        *rows("w4a8-fp8", CT, ANYWHERE, static=EITHER, groups=(*ANY_GROUP, WHOLE), **WIDENED),
        *rows("w8a16", CT, ANYWHERE, groups=(WHOLE, *ANY_GROUP), **WIDENED),
        *rows("w4a16", CT, ANYWHERE, groups=(*ANY_GROUP, WHOLE), **WIDENED),
        *rows("fp8-block fp8-block-ue8m0", "fp8", ANYWHERE, run="cpu"),
        *rows("fp8-block fp8-block-ue8m0", "deepseek-v4", ANYWHERE, run="cpu"),
        *rows("mxfp4-a8", "deepseek-v4", CPU, inputs=MXFP8, **WIDENED),
        *rows("mxfp4", "mxfp4", ANYWHERE, note="was run with Mxfp4Config(dequantize=True)", run="cpu"),
    ],
    mixes=(CT,),
    leaves_layers=(CT, "fp8"),
    families={
        **dict.fromkeys(MERGED, ("plain", CT, "fp8", "deepseek-v4")),
        "gpt_oss": ("plain", "mxfp4"),
        **dict.fromkeys(("kimi_k2", "kimi_k3", "deepseek_v41", "step3p5", "inkling"), ()),
    },
    other_families=("plain",),
    known_bugs=(
        KnownBug("it takes the codes of this format for weights", ("moeq", "modelopt", "modelslim", "w4afp8")),
        KnownBug("it misreads the experts where amd-quark is installed", ("quark",)),
        KnownBug(AT_RANDOM, (CT, "fp8"), models=UNMERGED),
        KnownBug(AT_RANDOM, ("fp8",), models=LLAMA4),
        KnownBug("it raises on this family beside packed weights", (CT,), PACKED, JOINING, silent=False),
        KnownBug("it drops NVFP4's global scale", (CT,), ("nvfp4", "nvfp4-a16")),
        KnownBug("it drops the scale of each tensor", ("fp8",), ("fp8-tensor",)),
        KnownBug("it reads packed layers that differ by the first one's scheme", (CT,), when=_packed_layers_differ),
        KnownBug("it reads other modules that differ by the first one's scheme", (CT,), when=_linears_differ),
        KnownBug("it misplaces the scales of a partial FP8 block", ("fp8", "deepseek-v4"), when=_has_partial_blocks),
    ),
    extra_linears=((CT, "fp8-block"), (CT, "fp8-block-ue8m0")),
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
    unchecked_formats=(CT,),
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

FASTDEPLOY = Engine(
    "fastdeploy",
    "source of 2026",
    "python -m fastdeploy.entrypoints.openai.api_server --model {model} --tensor-parallel-size {tp}",
    [
        *rows("bf16", "plain", AMPERE + HOPPER),
        *rows("fp8-block fp8-block-ue8m0", "fp8", HOPPER, multiples=BLOCKS),
    ],
    families={**dict.fromkeys(RENAMES, ("plain", "fp8")), **OWN_FORMATS},
    other_families=("plain",),
    edit=edit_for_fastdeploy,
)

ENGINES = {engine.name: engine for engine in (VLLM, SGLANG, TRANSFORMERS, TRTLLM, ATOM, VLLM_ASCEND, FASTDEPLOY)}
SERVING_ENGINES = [engine for engine in ENGINES.values() if engine is not TRANSFORMERS]
ALIASES = {"hf": "transformers", "tensorrt-llm": "trtllm", "trt-llm": "trtllm"}
