"""What vllm-ascend, vLLM's port to Huawei's Ascend chips, loads."""

from moeq.engines.cache_support import CacheSupport
from moeq.engines.chips import ASCEND
from moeq.engines.engine import Engine
from moeq.engines.support.shorthand import CT, GROUP_SIZES, rows
from moeq.formats.checkpoints.fp8 import DeepSeekV4
from moeq.formats.schemes import WHOLE

VLLM_ASCEND = Engine(
    name="vllm-ascend",
    version="0.23.0",
    command="vllm serve {model} --tensor-parallel-size {tp}",
    kv_cache=CacheSupport(automatic_in=("modelslim",), scales_in=("modelslim",)),
    rows=[
        *rows("bf16", "plain", ASCEND),
        *rows("w8a8", "modelslim", ASCEND, flags="--quantization ascend"),
        *rows("w8a8", CT, ASCEND),
        *rows("w4a8", "modelslim", ASCEND, group_sizes=(WHOLE,), flags="--quantization ascend"),
        *rows("w4a8", CT, ASCEND, group_sizes=(WHOLE,)),
        *rows("w4a16", CT, ASCEND, group_sizes=GROUP_SIZES),
    ],
    mixed_formats=(CT, "modelslim"),
    partial_formats=(CT, "modelslim"),
    formats_by_model_type={"gpt_oss": ("plain",), **dict.fromkeys(DeepSeekV4.model_types, ())},
    tp_sizes=(1, 2, 4, 8, 16),
)
