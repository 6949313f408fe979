"""Compile a call's kernels into Triton's cache, without touching a GPU, so that many processes can."""

import fcntl
import os
from dataclasses import replace
from functools import cache
from hashlib import sha256
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaLauncher

from benchmarks.fused_moe.cells import quantized_experts
from moeq.runtime.backends.triton.backend import pack, read_packed
from moeq.runtime.backends.triton.launch import FusedExpertsCall
from moeq.runtime.backends.triton.weight_format import padded
from moeq.runtime.device_caps import H100


class AbsentGpu:
    """Triton's driver for a process that only compiles for an H100, and lists the kernels in `compiled`."""

    def __init__(self):
        self.compiled, self.with_launcher, self.waits = [], set(), True

    def get_current_target(self):
        return GPUTarget("cuda", arch=90, warp_size=32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def stop_launching(locks):
    """Make every launch in this process only compile its kernel.

    Processes that share the folder `locks` never compile one kernel at the same time.
    """
    run, compile_kernel, gpu = triton.JITFunction.run, triton.compiler.compile, AbsentGpu()

    def compile_alone(source, **settings):
        with Path(locks, sha256(f"{source.hash()}{settings}".encode()).hexdigest()).open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | (0 if gpu.waits else fcntl.LOCK_NB))
            except BlockingIOError:
                return None
            return compile_kernel(source, **settings)

    os.nice(5)  # the process that times must not wait
    triton.runtime.driver.set_active(gpu)
    triton.compiler.compile = compile_alone
    triton.JITFunction.run = lambda *args, **options: gpu.compiled.append(run(*args, **options | {"warmup": True}))


@cache
def stand_in(shape, scheme):
    """Return a layer's `LayerInfo`, and tensors of the right types but a small size."""
    small = quantized_experts(replace(shape, hidden_size=256, intermediate_size=256), scheme, "cpu")
    info, tensors = read_packed(pack(small))
    hidden_size, intermediate_size = padded(shape.hidden_size), padded(shape.intermediate_size)
    w13 = replace(info.w13, N=2 * intermediate_size, K=hidden_size)
    w2 = replace(info.w2, N=hidden_size, K=intermediate_size)
    return replace(info, w13=w13, w2=w2, num_experts=shape.num_experts), tensors


def precompile(shape, scheme, tokens, config):
    """Compile the kernels of one call, and their launchers, which are in C and need the driver's library."""
    gpu = triton.runtime.driver.active
    info, tensors = stand_in(shape, scheme)
    x = torch.empty(tokens, shape.hidden_size, dtype=torch.bfloat16, device="meta")
    topk_ids = torch.empty(tokens, shape.top_k, dtype=torch.int32, device="meta")
    topk_weights = torch.empty(topk_ids.shape, device="meta")
    for waits in (False, True):  # first what no other process is compiling
        gpu.waits, gpu.compiled = waits, []
        FusedExpertsCall(info, config, H100, tensors, x, topk_ids, topk_weights).run()
    for kernel in gpu.compiled:
        if kernel.hash not in gpu.with_launcher:
            CudaLauncher(kernel.src, kernel.metadata)
            gpu.with_launcher.add(kernel.hash)
