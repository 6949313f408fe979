"""Running a checkpoint on tp x ep local ranks, against the same layers in one process.

Run as a module, this file is one of those ranks.
"""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import Tensor

import moeq
from moeq.checkpoint.layers import Layer
from moeq.checkpoint.reader import Checkpoint
from moeq.errors import MoeqError, RunError
from moeq.formats.tensor import Expert, QuantizedTensor
from moeq.runtime.experts import Experts
from moeq.runtime.layer import FusedMoE
from moeq.runtime.load import load_routed, routing_of
from moeq.runtime.parallel.load import load_parallel
from moeq.runtime.parallel.placement import Split
from moeq.runtime.router import Router

MOST_RANKS = 64
"""Each is a process that imports torch, which takes some 300 MB."""
TOKENS_PER_EXPERT = 2
BF16_ROUNDOFF = 2.0**-8
POLL_SECONDS = 0.05


def check_parallel(checkpoint: Checkpoint, tp: int, ep: int, device: str) -> list[str]:
    """A message for each layer whose parallel output is further from one process's than rounding can explain."""
    splits = [Split.of(layer.codec, tp, ep) for layer in checkpoint.layers]
    if tp * ep > MOST_RANKS:
        raise MoeqError(
            f"--tp {tp} --ep {ep} would start {tp * ep} processes on this machine. Use {MOST_RANKS} or fewer."
        )
    problems = []
    with tempfile.TemporaryDirectory(prefix="moeq-") as name, _ranks(checkpoint, tp, ep, device, Path(name)) as ranks:
        for position, (layer, split) in enumerate(zip(checkpoint.layers, splits, strict=True)):
            _raise_if_one_died(ranks, Path(name))
            expected, bound = _in_one_process(checkpoint, layer, split, device)
            result = Path(name, f"{position}.safetensors")
            while not result.exists():
                _raise_if_one_died(ranks, Path(name))
                time.sleep(POLL_SECONDS)
            if problem := _problem(layer, load_file(result)["out"], expected, bound):
                problems.append(f"{layer.name} at --tp {tp} --ep {ep}: {problem}")
            result.unlink()
    return problems


def _inputs(layer: Layer, device: str) -> tuple[Tensor, Tensor, Tensor]:
    """Each token takes two experts from opposite halves, so that every expert runs and ranks' outputs are summed."""
    shape, generator = layer.codec.shape, torch.Generator().manual_seed(layer.index)
    first = torch.arange(shape.count).repeat(TOKENS_PER_EXPERT)
    ids = torch.stack([first, (first + shape.count // 2) % shape.count], 1)
    x = torch.randn(len(ids), shape.hidden, generator=generator).bfloat16()
    return x.to(device), ids.to(device), (0.25 + torch.rand(ids.shape, generator=generator) / 2).to(device)


def _in_one_process(checkpoint: Checkpoint, layer: Layer, split: Split, device: str) -> tuple[Tensor, Tensor]:
    """The output [T, H], and each token's bound [T].

    With n ranks, rounding each share to bf16, each of the n - 1 sums, and the reference twice (down's input and its
    output) moves a token by at most one roundoff of the sum of its shares' norms apiece: n + 2 in all.
    """
    whole, (x, ids, weights) = load_routed(checkpoint, layer.index, device), _inputs(layer, device)
    rule = routing_of(checkpoint, layer.index)

    def run(experts: Experts, ids: Tensor) -> Tensor:
        return FusedMoE(experts, Router(rule, None) if rule else None).run_experts(x, ids, weights).float().cpu()

    total, norms = torch.zeros(x.shape), torch.zeros(len(x))
    for held in split.held:
        local = (ids - held[0]).masked_fill((ids < held[0]) | (ids > held[-1]), -1)
        for channels in split.channels:
            share = run(replace(whole, weights=_cut(whole.weights, held, channels)), local)
            total, norms = total + share, norms + share.norm(dim=-1)
    # Rounded activations are a step function, and a scale may cover only one rank's values: see docs/parallel.md.
    expected = run(whole, ids) if whole.scheme.activations is None else total
    return expected, (split.ranks + 2) * BF16_ROUNDOFF * norms


def _cut(whole: Expert[Tensor], held: list[int], channels: range) -> Expert[Tensor]:
    """From the whole layer in memory, where the ranks cut as they read."""

    def experts_of(matrix: QuantizedTensor[Tensor]) -> QuantizedTensor[Tensor]:
        if matrix.input_scale is not None:
            matrix = replace(matrix, input_scale=matrix.input_scale.max().expand_as(matrix.input_scale))
        return matrix.map(lambda part: part[held[0] : held[-1] + 1].contiguous())

    share = whole.channels(channels.start, channels.stop)
    if channels.start and share.down.bias is not None:
        share = replace(share, down=replace(share.down, bias=torch.zeros_like(share.down.bias)))
    return Expert.of({name: experts_of(matrix) for name, matrix in share.projections.items()})


def _problem(layer: Layer, out: Tensor, expected: Tensor, bound: Tensor) -> str | None:
    error = (out.float() - expected).norm(dim=-1)
    if (error <= bound).all():
        return None
    worst = int((error - bound).nan_to_num(torch.inf).argmax())
    size, (first, second) = expected[worst].norm(), _inputs(layer, "cpu")[1][worst].tolist()
    return (
        f"a token of experts {first} and {second} differs from the single-process layer by {error[worst] / size:.1%}, "
        f"where rounding explains {bound[worst] / size:.1%}."
    )


@contextmanager
def _ranks(checkpoint: Checkpoint, tp: int, ep: int, device: str, work: Path) -> Iterator[list[subprocess.Popen]]:
    """They meet through a file and talk on loopback. Unlike multiprocessing's, they never rerun the caller's script."""
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    paths = [str(Path(moeq.__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // (tp * ep))),
        "PYTHONPATH": os.pathsep.join(paths),
    }
    command = [sys.executable, "-P", "-m", __name__, str(checkpoint.folder.absolute()), str(work), device]
    ranks = []
    try:
        for rank in range(tp * ep):
            with (work / f"{rank}.log").open("wb") as log:
                arguments = [*command, str(tp), str(ep), str(rank)]
                ranks.append(subprocess.Popen(arguments, env=environment, stdout=log, stderr=log))
        yield ranks
    finally:
        for process in ranks:
            process.kill()
            process.wait()


def _raise_if_one_died(ranks: list[subprocess.Popen], work: Path) -> None:
    """The others soon fail for the loss of it, so one that a signal ended, or else the first to write, is named."""
    logs = {rank: work / f"{rank}.log" for rank, process in enumerate(ranks) if process.poll()}
    if logs:
        rank = min(logs, key=lambda rank: (ranks[rank].returncode > 0, logs[rank].stat().st_mtime_ns))
        code, lines = ranks[rank].returncode, logs[rank].read_text(errors="replace").strip().splitlines()
        cause = lines[-1] if code > 0 and lines else f"signal {-code}, perhaps for want of memory"
        raise RunError(f"Rank {rank} of the parallel check died: {cause}")


def _serve(folder: str, work: Path, device: str, tp: int, ep: int, rank: int) -> None:
    on_gpus = torch.device(device).type == "cuda"
    if on_gpus:
        device = f"cuda:{rank % torch.cuda.device_count()}"
        torch.cuda.set_device(device)
    library = "nccl" if on_gpus and torch.cuda.device_count() >= tp * ep else "gloo"  # NCCL cannot share a GPU
    dist.init_process_group(library, store=dist.FileStore(str(work / "store")), rank=rank, world_size=tp * ep)
    checkpoint = Checkpoint.open(folder)
    for position, layer in enumerate(checkpoint.layers):
        moe = load_parallel(checkpoint, layer.index, device, "auto", None, tp, ep)
        out = moe.run_experts(*_inputs(layer, device))
        del moe
        if rank == 0:
            save_file({"out": out.cpu()}, work / "unfinished")
            (work / "unfinished").rename(work / f"{position}.safetensors")
    dist.destroy_process_group()


if __name__ == "__main__":
    _serve(sys.argv[1], Path(sys.argv[2]), sys.argv[3], *map(int, sys.argv[4:]))
