"""Processes that compile a call's kernels into Triton's cache on disk. None of them touches a GPU."""

import fcntl
import gc
import importlib
import multiprocessing
import os
import signal
import tempfile
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import triton_key

from moeq.device import cpu_threads
from moeq.runtime.backends.triton.launch import FusedExpertsCall
from moeq.runtime.backends.triton.replay import Recording

LONGEST_SECONDS = 120
"""The time after which a call counts as one that does not compile."""


class AbsentGpu(NamedTuple):
    """Triton's driver in a process that only compiles."""

    target: GPUTarget
    launcher_cls: Any = None

    def get_current_target(self) -> GPUTarget:
        return self.target

    def get_current_device(self) -> int:
        return -1  # no real device, so nothing that the parent process compiled counts

    def get_current_stream(self, device: int) -> int:
        return 0


class CompilePool:
    """A context in which calls are compiled on every core, for the current GPU unless `gpu` stands for another."""

    def __init__(self, gpu: AbsentGpu | None = None) -> None:
        self.gpu = gpu
        self.locks = tempfile.TemporaryDirectory()
        _do_slow_firsts()
        self.executor = ProcessPoolExecutor(cpu_threads(), multiprocessing.get_context("fork"), _become_worker)
        self.executor.submit(int).result()  # forks every worker now, while this process is still small

    def __enter__(self) -> "CompilePool":
        return self

    def __exit__(self, *raised: object) -> None:
        self.executor.shutdown(cancel_futures=True)
        self.locks.cleanup()

    def submit(self, call: FusedExpertsCall) -> Future[bool]:
        """Start compiling a call on meta tensors. The future says whether all its kernels compiled."""
        if self.gpu is None:
            driver = triton.runtime.driver.active
            self.gpu = AbsentGpu(driver.get_current_target(), driver.launcher_cls)
        return self.executor.submit(_compile_in_a_child, call, self.gpu, Path(self.locks.name))


def _do_slow_firsts() -> None:
    """Do what takes a second the first time, so that each child inherits the result."""
    triton_key()
    importlib.import_module("triton.compiler.code_generator")
    torch.empty_like(torch.empty(1, device="meta"))  # imports sympy


def _become_worker() -> None:
    gc.freeze()  # freeing one of the parent's CUDA objects would fail here
    os.nice(5)  # the process that times must not wait
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def _compile_in_a_child(call: FusedExpertsCall, gpu: AbsentGpu, locks: Path) -> bool:
    """Return whether a call compiles. On an odd tile the compiler may abort or hang, and then ends only a child."""
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(LONGEST_SECONDS)
        for stream in (1, 2):  # a failure prints pages of the compiler's IR
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        compile_call(call, gpu, locks)
        os._exit(0)
    finally:
        os._exit(1)


def compile_call(call: FusedExpertsCall, gpu: AbsentGpu, locks: Path) -> None:
    """Compile a call's kernels, in a process that will never launch any.

    Processes that share the folder `locks` never compile one kernel at the same time.
    """
    compile_kernel = triton.compiler.compile

    def compile_alone(source: Any, **settings: Any) -> Any:
        with (locks / sha256(f"{source.hash()}{settings}".encode()).hexdigest()).open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
            except BlockingIOError:
                return None
            kernel = compile_kernel(source, **settings)
            with suppress(Exception):  # Triton 3.6 also builds each launcher from C. Later ones need a GPU for this
                gpu.launcher_cls(kernel.src, kernel.metadata)
            return kernel

    triton.runtime.driver.set_active(gpu)
    triton.compiler.compile = compile_alone
    call.queue = recording = Recording()
    call.run()
    for waits in (False, True):  # noqa: B007 - first what no other process is compiling
        for launch in recording.launches:
            launch.compile()
