"""The choice of the device, and of the number of threads, that do the work."""

import os
from pathlib import Path

from moeq.errors import MoeqError, look_up

DEVICES = {name: name for name in ("auto", "cpu", "cuda")}


def choose_device(requested: str, worth_a_gpu: bool = True) -> str:
    """Return the name of the torch device for a `--device` flag.

    Under torchrun, each local rank takes a GPU of its own.
    """
    kind = look_up("device", requested, DEVICES, {"gpu": "cuda"})
    if kind == "cpu" or (kind == "auto" and not worth_a_gpu):
        return "cpu"
    import torch

    if torch.cuda.is_available():
        return f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % torch.cuda.device_count()}"
    if kind == "cuda":
        raise MoeqError("--device cuda was given, but torch sees no GPU. Use --device cpu.")
    return "cpu"


def cpu_threads() -> int:
    """Return this process's share of the cores that it may run on, unless MOEQ_THREADS says otherwise."""
    if typed := os.environ.get("MOEQ_THREADS"):
        if not typed.isdecimal() or int(typed) < 1:
            raise MoeqError(f"MOEQ_THREADS is {typed!r}. Set it to a whole number from 1 up, or unset it.")
        return int(typed)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = Path("/sys/fs/cgroup/cpu.max")  # a container sees all of its host's cores, but may not use them
    if quota.exists() and (words := quota.read_text().split())[0].isdecimal():
        cores = min(cores, -(-int(words[0]) // int(words[1])))
    return max(cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)
