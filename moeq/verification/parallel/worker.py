"""The program that starts the ranks of the parallel check, and what each rank does.

    python -m moeq.verification.parallel.worker CKPT WORK DEVICE TP EP

It is a process of its own, since multiprocessing would otherwise rerun the caller's script or fork its CUDA state.
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from safetensors.torch import save_file
from torch import Tensor

from moeq.checkpoint.layers import Layer
from moeq.checkpoint.reader import Checkpoint
from moeq.loading.fused_moe import FusedMoE
from moeq.runtime.backends.registry import VERIFY_BACKENDS

TOKENS_PER_EXPERT = 2
"""The number of the parallel check's tokens that take each expert as their first choice."""


def layer_inputs(layer: Layer, device: str) -> tuple[Tensor, Tensor, Tensor]:
    """Return seeded tokens, top-k ids and top-k weights for a layer.

    Each token takes two experts from opposite halves, so that every expert runs and ranks' outputs are summed.
    """
    shape, generator = layer.shape, torch.Generator().manual_seed(layer.index)
    first = torch.arange(shape.count).repeat(TOKENS_PER_EXPERT)
    topk_ids = torch.stack([first, (first + shape.count // 2) % shape.count], 1)
    x = torch.randn(len(topk_ids), shape.hidden, generator=generator).bfloat16()
    topk_weights = 0.25 + torch.rand(topk_ids.shape, generator=generator) / 2
    return x.to(device), topk_ids.to(device), topk_weights.to(device)


def output_file(work: Path, layer: Layer) -> Path:
    """Return the file in which rank 0 leaves a layer's output."""
    return work / f"{layer.index}.safetensors"


def run_rank(rank: int, folder: str, work: Path, device: str, tp: int, ep: int) -> None:
    """Run every layer as one of `tp * ep` ranks, which meet through a file."""
    backend = "gloo"
    if torch.device(device).type == "cuda":
        device = f"cuda:{rank % torch.cuda.device_count()}"
        torch.cuda.set_device(device)
        if torch.cuda.device_count() >= tp * ep:  # NCCL cannot share a GPU
            backend = "nccl"
    dist.init_process_group(backend, store=dist.FileStore(str(work / "store")), rank=rank, world_size=tp * ep)
    checkpoint = Checkpoint.open(folder)
    for layer in checkpoint.layers:
        moe = FusedMoE.from_checkpoint(
            checkpoint, layer.index, device, VERIFY_BACKENDS, tp=tp, ep=ep, dispatch="all-reduce"
        )
        x, topk_ids, topk_weights = layer_inputs(layer, device)
        out = moe.run_experts(x, topk_ids, topk_weights)
        del moe  # before the next layer is loaded
        if rank == 0:
            save_file({"out": out.cpu()}, output_file(work, layer))
    dist.destroy_process_group()


def main(folder: str, work: str, device: str, tp: str, ep: str) -> None:
    """Start the ranks and wait. If one dies, the others are ended and the last line of stderr says why."""
    arguments = folder, Path(work), device, int(tp), int(ep)
    # Forked ranks share the imported torch. That is safe on a CPU; a GPU's driver needs fresh processes.
    start_method = "fork" if device == "cpu" else "spawn"
    try:
        mp.start_processes(run_rank, arguments, nprocs=int(tp) * int(ep), start_method=start_method)
    except (mp.ProcessRaisedException, mp.ProcessExitedException) as error:
        sys.exit(f"Rank {error.error_index} died: {str(error).strip().splitlines()[-1]}")


if __name__ == "__main__":
    main(*sys.argv[1:])
