"""The parallel check: a checkpoint's layers on tp x ep local ranks, against the same layers in one process."""

import os
import socket
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from moeq.checkpoint.layers import Layer
from moeq.checkpoint.reader import Checkpoint
from moeq.errors import MoeqError, RunError
from moeq.families import routing_of
from moeq.formats.tensor import Expert, QuantizedTensor
from moeq.loading.block import load_routed
from moeq.runtime.backends.registry import VERIFY_BACKENDS
from moeq.runtime.expert_stack import ExpertStack
from moeq.runtime.layer import MoELayer
from moeq.runtime.parallel.partition import Partition
from moeq.runtime.router import Router
from moeq.verification.parallel import worker
from moeq.verification.parallel.worker import layer_inputs, output_file

MOST_RANKS = 64
"""The most local ranks that the parallel check starts. Each is a process that can take some 300 MB."""
IMPORT_ROOT = Path(__file__).parents[3]
"""The folder that holds this copy of the moeq package."""
BF16_ROUNDOFF = 2.0**-8
"""The largest relative error of rounding a value to bf16."""


def parallel_problems(checkpoint: Checkpoint, tp: int, ep: int, device: str) -> list[str]:
    """Return a message for each layer whose parallel output is further from one process's than rounding explains."""
    partitions = [Partition.of(layer.shape, layer.scheme, tp, ep) for layer in checkpoint.layers]
    if tp * ep > MOST_RANKS:
        raise MoeqError(
            f"--tp {tp} --ep {ep} would start {tp * ep} processes on this machine. Use {MOST_RANKS} or fewer."
        )
    problems = []
    with tempfile.TemporaryDirectory(prefix="moeq-") as work:
        _run_ranks(checkpoint, tp, ep, device, work)
        for layer, partition in zip(checkpoint.layers, partitions, strict=True):
            out = load_file(output_file(Path(work), layer))["out"]
            expected, bound = _in_one_process(checkpoint, layer, partition, device)
            if problem := _problem(layer, out, expected, bound):
                problems.append(f"{layer.name} at --tp {tp} --ep {ep}: {problem}")
    return problems


def _run_ranks(checkpoint: Checkpoint, tp: int, ep: int, device: str, work: str) -> None:
    """Run the ranks to their end, with this copy of moeq, talking only on the loopback interface."""
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    python_path = [str(IMPORT_ROOT), os.environ.get("PYTHONPATH")]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // (tp * ep))),
        "PYTHONPATH": os.pathsep.join(filter(None, python_path)),
    }
    command = [sys.executable, "-P", "-m", worker.__name__, str(checkpoint.folder), work, device, str(tp), str(ep)]
    done = subprocess.run(command, env=environment, capture_output=True, errors="replace", check=False)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"Its launcher ended with status {done.returncode}."
        raise RunError(f"The parallel check could not finish. {cause}")


def _in_one_process(checkpoint: Checkpoint, layer: Layer, partition: Partition, device: str) -> tuple[Tensor, Tensor]:
    """Return a layer's output [T, H] in one process, and how far from it each token [T] may be on several ranks.

    With n ranks, rounding each share to bf16, each of the n - 1 sums, and the reference twice (down's input and its
    output) moves a token by at most one roundoff of the sum of its shares' norms apiece: n + 2 in all.
    """
    whole = load_routed(checkpoint, layer.index, device)
    x, topk_ids, topk_weights = layer_inputs(layer, device)
    routing = routing_of(checkpoint.config, layer.index)
    router = Router(routing, None) if routing else None

    def run(experts: ExpertStack, ids: Tensor) -> Tensor:
        moe = MoELayer(experts, router, backend=VERIFY_BACKENDS)
        return moe.run_experts(x, ids, topk_weights).float().cpu()

    total, norms = torch.zeros(x.shape), torch.zeros(len(x))
    for held in partition.placement:
        local_ids = (topk_ids - held[0]).masked_fill((topk_ids < held[0]) | (topk_ids > held[-1]), -1)
        for channels in partition.channels:
            share = run(replace(whole, weights=_share_of_rank(whole, held, channels)), local_ids)
            total += share
            norms += share.norm(dim=-1)
    # Rounded activations are a step function, and a scale may cover only one rank's values: see docs/parallel.md.
    expected = run(whole, topk_ids) if whole.scheme.activations is None else total
    return expected, (partition.world_size + 2) * BF16_ROUNDOFF * norms


def _share_of_rank(whole: ExpertStack, held: list[int], channels: range) -> Expert[Tensor]:
    """Return one rank's share of a layer that is whole in memory.

    The ranks cut their shares as they read, so this must not use their code.
    """

    def experts_of(matrix: QuantizedTensor[Tensor]) -> QuantizedTensor[Tensor]:
        if matrix.input_scale is not None and not whole.has_own_input_scales:
            # Engines give all of a layer's experts the largest static scale, whichever rank holds them.
            matrix = replace(matrix, input_scale=matrix.input_scale.max().expand_as(matrix.input_scale))
        return matrix.map(lambda part: part[held[0] : held[-1] + 1].contiguous())

    share = whole.weights.channels(channels.start, channels.stop)
    if channels.start > 0 and share.down.bias is not None:  # outputs are summed, so only the first rank adds the bias
        share = replace(share, down=replace(share.down, bias=torch.zeros_like(share.down.bias)))
    return Expert.of({name: experts_of(matrix) for name, matrix in share.projections.items()})


def _problem(layer: Layer, out: Tensor, expected: Tensor, bound: Tensor) -> str | None:
    """Return a clause about the worst token, if any is past its bound."""
    error = (out.float() - expected).norm(dim=-1)
    if (error <= bound).all():
        return None
    worst = int((error - bound).nan_to_num(torch.inf).argmax())
    _, topk_ids, _ = layer_inputs(layer, "cpu")
    first, second = topk_ids[worst].tolist()
    size = expected[worst].norm()
    return (
        f"a token of experts {first} and {second} differs from the single-process layer by {error[worst] / size:.1%}, "
        f"where rounding explains {bound[worst] / size:.1%}."
    )
