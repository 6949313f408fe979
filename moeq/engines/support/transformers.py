"""What stock transformers loads, and what it gets wrong."""

import math

from moeq.engines.arithmetic import Arithmetic
from moeq.engines.cache_support import CacheSupport
from moeq.engines.chips import AMD, CPU, NVIDIA
from moeq.engines.engine import Engine
from moeq.engines.known_bug import KnownBug
from moeq.engines.support.shorthand import (
    CT,
    EITHER,
    FP8_BLOCK,
    GRANITE,
    GROUP_SIZES,
    LLAMA4,
    NO_FP8,
    QUARK_GPT_OSS,
    rows,
)
from moeq.engines.traits import CheckpointTraits
from moeq.formats.checkpoints.fp8_blocks import is_blocked
from moeq.formats.elements import E4M3
from moeq.formats.schemes import MXFP8, WHOLE


def _packed_layers_differ(traits: CheckpointTraits) -> bool:
    """Return whether the layers' weights differ, unless all are FP8 or plain, which transformers tells by name."""
    specs = {scheme.weights for scheme in traits.schemes}
    return len(specs) > 1 and any(scheme.quantized and scheme.weights.element != E4M3 for scheme in traits.schemes)


def _linears_differ(traits: CheckpointTraits) -> bool:
    return len({scheme.weights for scheme, _ in traits.linears}) > 1


def _lacks_cache_scales(traits: CheckpointTraits) -> bool:
    cache = traits.kv_cache
    return cache is not None and not cache.spec.dynamic and not cache.tensors


def _has_partial_blocks(traits: CheckpointTraits) -> bool:
    """Return whether a matrix ends in a partial block. transformers takes its blocks to be of one smaller size.

    Outside the experts, only sizes that the number of blocks divides count. It raises on others, or runs them as FP8.
    """

    def is_partial(size: int) -> bool:
        return size > FP8_BLOCK[0] and size % FP8_BLOCK[0] > 0

    sizes: list[int] = []
    for scheme, expert in traits.layers:
        if is_blocked(scheme):
            sizes += [expert.hidden, expert.intermediate]
    for scheme, matrix in traits.linears:
        if is_blocked(scheme):
            sizes += [size for size in matrix if size % math.ceil(size / FP8_BLOCK[0]) == 0]
    return any(map(is_partial, sizes))


ANYWHERE = NVIDIA + AMD + CPU
WIDENED = {"note": "widens the experts to bf16", "computes": (Arithmetic(None),), "run_on": "cpu"}
ANY_GROUP_SIZE = (*GROUP_SIZES, 16, 256)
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
    name="transformers",
    version="5.27.1",
    command='AutoModelForCausalLM.from_pretrained("{model}")',
    kv_cache=CacheSupport(automatic_in=(CT,), scales_in=(CT,), per_head_in=(CT,), latent_in=(CT,), frees_windows=True),
    rows=[
        *rows("bf16", "plain", ANYWHERE, run_on="cpu"),
        *rows("fp8-tensor fp8-channel mxfp4-a8", CT, ANYWHERE, static=EITHER, **WIDENED),
        *rows("mxfp4 mxfp4-a4", CT, ANYWHERE, **WIDENED),
        *rows("w4a8-fp8", CT, ANYWHERE, static=EITHER, group_sizes=(*ANY_GROUP_SIZE, WHOLE), **WIDENED),
        *rows("w8a16", CT, ANYWHERE, group_sizes=(WHOLE, *ANY_GROUP_SIZE), **WIDENED),
        *rows("w4a16", CT, ANYWHERE, group_sizes=(*ANY_GROUP_SIZE, WHOLE), **WIDENED),
        *rows("fp8-block fp8-block-ue8m0", "fp8", ANYWHERE, computes=NO_FP8, run_on="cpu"),
        *rows("fp8-block fp8-block-ue8m0", "deepseek-v4", ANYWHERE, computes=NO_FP8, run_on="cpu"),
        *rows("mxfp4-a8", "deepseek-v4", CPU, activations=MXFP8, **WIDENED),
        *rows("mxfp4", "mxfp4", ANYWHERE, note="was run with Mxfp4Config(dequantize=True)", run_on="cpu"),
    ],
    mixed_formats=(CT,),
    partial_formats=(CT, "fp8"),
    model_types=(*MERGED, *UNMERGED, "inkling_mm_model"),
    unlisted_formats=("plain",),
    formats_by_model_type={
        **dict.fromkeys(MERGED, ("plain", CT, "fp8", "deepseek-v4")),
        **dict.fromkeys((*UNMERGED, "inkling_mm_model"), ("plain",)),
        "gpt_oss": ("plain", "mxfp4"),
    },
    known_bugs=(
        KnownBug("it takes the codes of this format for weights", formats=("moeq", "modelopt", "modelslim", "w4afp8")),
        KnownBug("it misreads the experts where amd-quark is installed", formats=("quark", QUARK_GPT_OSS)),
        KnownBug(AT_RANDOM, formats=(CT, "fp8"), model_types=UNMERGED),
        KnownBug(AT_RANDOM, formats=("fp8",), model_types=LLAMA4),
        KnownBug(
            "it raises on this family beside packed weights",
            formats=(CT,),
            schemes=PACKED,
            model_types=JOINING,
            silent=False,
        ),
        KnownBug("it leaves a KV cache's scales random if none are stored", formats=(CT,), when=_lacks_cache_scales),
        KnownBug("it drops NVFP4's global scale", formats=(CT,), schemes=("nvfp4", "nvfp4-a16")),
        KnownBug("it drops the scale of each tensor", formats=("fp8",), schemes=("fp8-tensor",)),
        KnownBug(
            "it reads packed layers that differ by the first one's scheme", formats=(CT,), when=_packed_layers_differ
        ),
        KnownBug("it reads other modules that differ by the first one's scheme", formats=(CT,), when=_linears_differ),
        KnownBug(
            "it misplaces the scales of a partial FP8 block", formats=("fp8", "deepseek-v4"), when=_has_partial_blocks
        ),
    ),
    linear_rows=[  # it rounds these modules' activations as they are declared
        *rows("fp8-tensor fp8-channel mxfp4-a8 w4a8-fp8", CT, ANYWHERE, static=EITHER),
        *rows("fp8-block fp8-block-ue8m0 mxfp4-a4", CT, ANYWHERE),
    ],
    parses_linears=True,
    remedy="put `import moeq.hf` before `from_pretrained`",
    tp_sizes=(1,),
    widens_weights=True,
)
