"""vLLM's own loader and model code on the CPU, from its CUDA wheel, with plain torch in place of its compiled ops.

Importing this module installs the stand-ins. As a plug-in of vLLM, it does so in each process of a server.
"""

import gc
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

os.environ.update(
    VLLM_TARGET_DEVICE="cpu",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_NO_USAGE_STATS="1",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    VLLM_CPU_CI_ENV="1",  # compiles with Dynamo alone, which needs no C++ compiler
    VLLM_CACHE_ROOT=os.environ.get("VLLM_CACHE_ROOT") or tempfile.mkdtemp(),
)

import torch
from vllm import LLM, _cpu_ops, _custom_ops
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models import registry
from vllm.platforms import CpuArchEnum
from vllm.platforms.cpu import CpuPlatform

from tests.support.vllm_ops import OPS

SMALL = {
    "dtype": "bfloat16",
    "max_model_len": 512,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 512,
    "compilation_config": {"custom_ops": ["none"]},
}
SMALL_CACHE = {"kv_cache_memory_bytes": 2**27, "gpu_memory_utilization": 0.05}


def install():
    """vLLM runs without Triton on every CPU but x86, so this one poses as another."""
    CpuPlatform.get_cpu_architecture = classmethod(lambda _: CpuArchEnum.OTHER)
    for name in ("_is_amx_tile_supported", "_is_avx512_bf16_supported", "_is_avx512_supported"):
        setattr(torch.cpu, name, lambda: False)  # else it asks for kernels of its CPU build
    torch.accelerator.empty_cache = lambda: None
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    registry._run_in_subprocess = lambda function: function()
    for function in OPS:
        for module in (_cpu_ops, _custom_ops):
            setattr(module, function.__name__, function)


install()


def engine_config(folder, **arguments):
    """vLLM's reading of a checkpoint's config, under the options of `vllm serve`."""
    defaults = SMALL | {"skip_tokenizer_init": True, "enforce_eager": True}
    return EngineArgs(model=str(folder), **defaults | arguments).create_engine_config()


@contextmanager
def loaded(folder, rank=0, store=None, **arguments):
    """The whole model, as the worker of one rank loads it. Its MoE blocks and linears can be called."""
    config = engine_config(folder, **arguments)
    size, store = config.parallel_config.tensor_parallel_size, store or Path(tempfile.mkdtemp()) / "store"
    with set_current_vllm_config(config), torch.no_grad():
        init_distributed_environment(size, rank, store.as_uri(), rank, backend="gloo")
        ensure_model_parallel_initialized(size, 1)
        model = get_model(vllm_config=config)
        with set_forward_context(None, config):
            yield model


@contextmanager
def engine(folder, **arguments):
    """A whole engine in this process, which samples greedily."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    defaults = SMALL | SMALL_CACHE | {"skip_tokenizer_init": True, "enforce_eager": True}
    llm = LLM(str(folder), **defaults | arguments)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        del llm.llm_engine  # collected later, it would take the next engine's process groups with it
        gc.collect()


def moe_blocks(model):
    """The modules that hold a router, routed experts and any shared ones, in order."""
    names = [name for name, module in model.named_modules() if isinstance(module, RoutedExperts)]
    return [model.get_submodule(name.partition(".experts")[0]) for name in names]
