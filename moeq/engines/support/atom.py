"""What ATOM, AMD's serving engine, loads."""

from moeq.engines.arithmetic import Arithmetic
from moeq.engines.cache_support import CacheSupport
from moeq.engines.chips import AMD, MI355
from moeq.engines.engine import Engine
from moeq.engines.support.shorthand import AITER_BATCH, EITHER, OWN_FORMATS, STATIC, fp8_block_rows, rows
from moeq.formats.schemes import MXFP4

CHOSEN_BY_AITER = (
    Arithmetic(MXFP4, model_types=("gpt_oss", "minimax_m3_vl"), from_tokens=AITER_BATCH),
    Arithmetic(None, model_types=("kimi_k3",)),
    Arithmetic(MXFP4),
)
"""The arithmetic of MXFP4 weights on MI355, which AITER picks by the activation function, whatever the config says."""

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
        *rows("mxfp4", "mxfp4", MI355, computes=CHOSEN_BY_AITER),
        *rows("mxfp4 mxfp4-a4", "quark", MI355, computes=CHOSEN_BY_AITER),
        *rows("mxfp4-a8", "quark", MI355, static=STATIC, computes=CHOSEN_BY_AITER),
    ],
    mixed_formats=("quark",),
    partial_formats=("quark",),
    formats_by_model_type=OWN_FORMATS,
)
