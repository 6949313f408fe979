"""What TensorRT-LLM loads."""

from moeq.engines.arithmetic import Arithmetic
from moeq.engines.cache_support import CacheSupport
from moeq.engines.chips import BLACKWELL, HOPPER, NVIDIA
from moeq.engines.engine import Engine
from moeq.engines.support.shorthand import CT, GRANITE, NO_FP4, OWN_FORMATS, STATIC, fp8_block_rows, rows
from moeq.formats.schemes import MXFP8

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
        *rows("mxfp4", "mxfp4", HOPPER + BLACKWELL, computes=(Arithmetic(MXFP8, chips=BLACKWELL),)),
        *rows("mxfp4", "modelopt", BLACKWELL),
        *rows("mxfp4-a8", "modelopt", BLACKWELL, activations=MXFP8),
        *rows("nvfp4-a16", "modelopt", NVIDIA),
        *rows("nvfp4", "modelopt", HOPPER + BLACKWELL, computes=NO_FP4),
    ],
    mixed_formats=("modelopt",),
    partial_formats=("fp8", "modelopt"),
    formats_by_model_type={**OWN_FORMATS, **dict.fromkeys(GRANITE, ())},
    unchecked_formats=(CT,),
    names_in_full=True,
)
