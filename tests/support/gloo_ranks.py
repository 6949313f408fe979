"""Four ranks on loopback that stay up between tests and run what they are sent."""

import multiprocessing
import os
import pickle
import socket
import traceback
from datetime import timedelta
from unittest.mock import patch

import torch
import torch.distributed as dist

from moeq import FusedMoE
from moeq.checkpoint.reader import Checkpoint

MEMBERS = {2: [1, 3], 4: [0, 1, 2, 3]}
"""The pair's ranks in their group are not their ranks in the world."""
PATIENCE = 120


class Ranks:
    def __init__(self, store):
        context = multiprocessing.get_context("forkserver")  # so that torch is imported once, not four times
        context.set_forkserver_preload(["torch", "moeq.loading.fused_moe"])
        self.pipes, self.processes = [], []
        for rank in range(4):
            ours, theirs = context.Pipe()
            self.pipes.append(ours)
            self.processes.append(context.Process(target=_serve, args=(str(store), rank, theirs), daemon=True))
            self.processes[-1].start()

    def run(self, folder, inputs, layer=0, calls=({},), **options):
        """`inputs` has each rank's arguments: x for the whole layer, or x, ids and weights for the experts alone.

        A fourth is `x_scale`. One layer makes a call with each of the keywords in `calls`, and the last is reported.
        """
        pipes = [self.pipes[rank] for rank in MEMBERS[len(inputs)]]
        for pipe, arguments in zip(pipes, inputs, strict=True):
            pipe.send_bytes(pickle.dumps((len(inputs), folder, layer, options, arguments, calls)))
        assert all(pipe.poll(PATIENCE) for pipe in pipes), "a rank hangs"
        replies = [pickle.loads(pipe.recv_bytes()) for pipe in pipes]
        assert not any(isinstance(reply, str) for reply in replies), "\n".join(map(str, replies))
        return {key: [reply[key] for reply in replies] for key in replies[0]}

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()


def _serve(store, rank, pipe):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    timeout = timedelta(seconds=PATIENCE / 2)
    dist.init_process_group("gloo", store=dist.FileStore(store), rank=rank, world_size=4, timeout=timeout)
    groups = {2: dist.new_group(MEMBERS[2], timeout), 4: None}
    while True:
        size, folder, layer, options, arguments, calls = pickle.loads(pipe.recv_bytes())
        try:
            reply = _job(Checkpoint.open(folder), layer, options | {"group": groups[size]}, arguments, calls)
        except Exception:
            reply = traceback.format_exc()
        pipe.send_bytes(pickle.dumps(reply))


def _job(checkpoint, layer, options, arguments, calls):
    read, arrivals, real = [], [], checkpoint.read

    def counted(name, *byte_range, **keywords):
        data = real(name, *byte_range, **keywords)
        if ".experts." in name:
            read.append(data.nbytes)
        return data

    checkpoint.read = counted
    moe = FusedMoE.from_checkpoint(checkpoint, layer, "cpu", **options)
    moe.routed.experts.register_forward_pre_hook(lambda _, given: arrivals.append(given))
    call = moe if len(arguments) == 1 else moe.run_experts
    scale = {"x_scale": arguments[3]} if len(arguments) == 4 else {}
    with patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        outs = [call(*arguments[:3], **scale, **keywords) for keywords in calls]
    assert len(arrivals) == len(calls)
    x, ids, _, local = arrivals[-1]
    return {
        "out": outs[-1],
        "outs": outs,
        "all_reduces": all_reduce.call_count,
        "shared_channels": 0 if moe.shared is None else moe.shared.template.intermediate_size,
        "expert_counts": moe.expert_counts,
        "bytes_read": sum(read),
        "bytes_held": sum(buffer.nbytes for buffer in moe.routed.experts.buffers()),
        "arrived": x,
        "pairs_run": int(((ids >= 0) & (local[ids] >= 0)).sum()),
        "overflowed": moe.overflowed,
    }
