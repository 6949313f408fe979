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
from moeq.runtime.backends.triton.backend import operands_of, pack, read_layout, typed
from moeq.runtime.backends.triton.launch import Call
from moeq.runtime.backends.triton.packing import padded
from moeq.runtime.backends.triton.slots import Choice


class AbsentGpu:
    """Triton's driver for a process that only compiles, and lists the kernels in `compiled`."""

    def __init__(self, capability):
        self.capability, self.compiled, self.with_launcher, self.waits = capability, [], set(), True

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def stop_launching(locks, capability=90):
    """Processes that share the folder `locks` never compile one kernel at the same time."""
    run, compile_kernel, gpu = triton.JITFunction.run, triton.compiler.compile, AbsentGpu(capability)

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
    """The spec of a layer, with tensors of the right types but a small size."""
    small = quantized_experts(replace(shape, hidden=256, inner=256), scheme, "cpu")
    packed = pack(small)
    info, dtypes = read_layout(packed.layout)
    hidden, inner = padded(shape.hidden), padded(shape.inner)
    first = replace(info.first, channels=2 * inner, columns=hidden)
    second = replace(info.second, channels=hidden, columns=inner)
    return replace(info, first=first, second=second, experts=shape.experts), typed(operands_of(packed), dtypes)


def precompile(shape, scheme, tokens, plan, launchers=True):
    """The `launchers`, in C, need the driver's library."""
    gpu, (info, tensors) = triton.runtime.driver.active, stand_in(shape, scheme)
    x = torch.empty(tokens, shape.hidden, dtype=torch.bfloat16, device="meta")
    ids = torch.empty(tokens, shape.top_k, dtype=torch.int32, device="meta")
    for waits in (False, True):  # first what no other process is compiling
        gpu.waits, gpu.compiled = waits, []
        Call(info, plan, x, Choice(ids, None), torch.empty(ids.shape, device="meta")).run(*tensors)
    for kernel in gpu.compiled if launchers else ():
        if kernel.hash not in gpu.with_launcher:
            CudaLauncher(kernel.src, kernel.metadata)
            gpu.with_launcher.add(kernel.hash)
