"""The support table: which engine loads which scheme, from which format, on which chips. Each engine has a file."""

from moeq.engines.support.atom import ATOM
from moeq.engines.support.fastdeploy import FASTDEPLOY
from moeq.engines.support.sglang import SGLANG
from moeq.engines.support.transformers import TRANSFORMERS
from moeq.engines.support.trtllm import TRTLLM
from moeq.engines.support.vllm import VLLM
from moeq.engines.support.vllm_ascend import VLLM_ASCEND

ENGINES = {engine.name: engine for engine in (VLLM, SGLANG, TRANSFORMERS, TRTLLM, ATOM, VLLM_ASCEND, FASTDEPLOY)}
"""Every engine by its name, in the order in which moeq lists and suggests them."""
SERVING_ENGINES = [engine for engine in ENGINES.values() if engine is not TRANSFORMERS]
"""The engines that serve requests, which is all but transformers."""
ALIASES = {"hf": "transformers", "tensorrt-llm": "trtllm", "trt-llm": "trtllm"}
"""The other names that `--engine` accepts, each with the engine's own name."""
