"""What ATOM, AMD's serving engine, loads, and what it gets wrong."""

from moeq.engines.arithmetic import Arithmetic
from moeq.engines.cache_support import CacheSupport
from moeq.engines.chips import AMD, MI355
from moeq.engines.engine import Engine
from moeq.engines.known_bug import KnownBug
from moeq.engines.support.shorthand import (
    AITER_BATCH,
    AS_RELEASED,
    CT,
    DEEPSEEK_V3,
    EITHER,
    FP8_BLOCK,
    OWN_FORMATS,
    QUARK_GPT_OSS,
    SARVAM,
    STATIC,
    fp8_block_rows,
    rows,
)
from moeq.engines.traits import CheckpointTraits
from moeq.formats.schemes import MXFP4, MXFP8
from moeq.json_types import Json

CHOSEN_BY_AITER = (
    Arithmetic(MXFP4, model_types=("gpt_oss", "minimax_m3_vl"), chips=MI355, from_tokens=AITER_BATCH),
    Arithmetic(None, chips=MI355, model_types=("kimi_k3",)),
    Arithmetic(MXFP4, chips=MI355),
)
"""The arithmetic of MXFP4 weights on MI355, which AITER picks by the activation function, whatever the config says."""
INTERLEAVED = "AITER_BF16_FP8_MOE_BOUND=0 ATOM_MOE_GU_ITLV=1"
"""The variables with which AITER takes MXFP8 activations, as ATOM's own recipe for DeepSeek-V4 has them."""
UNANCHORED = r"re:(?!.*\.experts"
"""The start of moeq 0.1's pattern for all modules but the experts, which ATOM takes to match those too."""


def _has_one_scheme(traits: CheckpointTraits) -> bool:
    quantized = [scheme for scheme in traits.schemes if scheme.quantized]
    return len({*quantized, *(scheme for scheme, _ in traits.linears)}) <= 1


def _has_fp8_in_groups(traits: CheckpointTraits) -> bool:
    return any(scheme.name == "fp8-channel" and scheme.weights.granularity == "group" for scheme in traits.schemes)


FOR_E8M0_ONLY = "it hands FP8 in groups with float32 scales to a kernel for E8M0 scales"
FIRST_GROUP_ONLY = {"when": _has_one_scheme, "note": "every quantized module in that one scheme"}
"""The keywords for a row in compressed-tensors, of which ATOM gives the first group's scheme to all modules."""


def adapt_config(config: Json) -> Json:
    """Return `config` with the pattern for all modules but the experts anchored."""
    quantization = config.get("quantization_config") or {}
    names = quantization.get("ignore")
    if not isinstance(names, list):
        return config
    anchored = [name.replace("re:", "re:^", 1) if str(name).startswith(UNANCHORED) else name for name in names]
    return config if anchored == names else config | {"quantization_config": quantization | {"ignore": anchored}}


ATOM = Engine(
    name="atom",
    version="ffdf3bb5d",
    command="python -m atom.entrypoints.openai_server --model {model} -tp {tp}",
    kv_cache=CacheSupport(flag="--kv_cache_dtype fp8", discards_scales=True),
    rows=[
        *rows("bf16", "plain", AMD),
        *rows("fp8-tensor", "quark", AMD, static=EITHER),
        *rows("fp8-channel", "quark", AMD),
        *fp8_block_rows("fp8", AMD),
        *fp8_block_rows("quark", AMD),
        *rows("fp8-tensor fp8-channel", CT, AMD, **FIRST_GROUP_ONLY),
        *fp8_block_rows(CT, AMD, **FIRST_GROUP_ONLY),
        *rows("fp8-block-ue8m0", "deepseek-v4", AMD, alignment=FP8_BLOCK, **AS_RELEASED),
        # It cuts gpt-oss's scales at a rank's first channel, even inside a group, so each share must be whole groups.
        *rows("mxfp4", "mxfp4", AMD, computes=CHOSEN_BY_AITER),
        *rows("mxfp4 mxfp4-a4", "quark", AMD, computes=CHOSEN_BY_AITER),
        *rows("mxfp4-a8", "quark", MI355, static=STATIC, computes=CHOSEN_BY_AITER, experts_only=True),
        *rows("mxfp4-a8", QUARK_GPT_OSS, MI355, static=STATIC, flags="ATOM_USE_TRITON_MOE=1"),
        *rows("mxfp4-a8", "deepseek-v4", MI355, activations=MXFP8, flags=INTERLEAVED, **AS_RELEASED),
    ],
    is_parsed=True,
    model_types=(
        *("mixtral", "qwen3_moe", "qwen3_next", "qwen3_5_moe", *DEEPSEEK_V3, "deepseek_v32", "deepseek_v4", "kimi_k3"),
        *("glm4_moe", "glm_moe_dsa", "minimax_m2", "minimax_m3_vl", "gpt_oss", "mimo_v2_flash", *SARVAM),
    ),
    mixed_formats=("quark",),
    partial_formats=("quark", CT),
    formats_by_model_type=OWN_FORMATS,
    tp_sizes=tuple(range(1, 9)),
    edit_config=adapt_config,
    known_bugs=(
        KnownBug(
            "it guesses a scheme from the words in a config that it does not know",
            formats=("moeq",),
            # Its parser takes this key for a string, and raises on a list.
            guard={"activation_scheme": ["(ATOM would misread these kernel-ready experts. Use `moeq convert`.)"]},
        ),
        KnownBug(
            FOR_E8M0_ONLY,
            formats=(CT,),
            when=_has_fp8_in_groups,
            guard={"activation_scheme": ["(ATOM would misread FP8 in groups with float32 scales.)"]},
        ),
        KnownBug(FOR_E8M0_ONLY, formats=("quark",), when=_has_fp8_in_groups),
    ),
)
