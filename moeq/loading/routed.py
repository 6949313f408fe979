"""A layer's routed experts, read as they are stored where a backend's kernels take those bytes, and else decoded."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.tensor_source import TensorRange
from moeq.checkpoint.to_torch import as_tensor
from moeq.families import activation_of
from moeq.formats.checkpoints.native import target_mismatch
from moeq.formats.checkpoints.native_config import stacked_names
from moeq.formats.codec import ExpertCodec
from moeq.loading.block import load_routed
from moeq.loading.parallel import load_share, with_layer_input_scales
from moeq.runtime.backends.choice import stored_targets
from moeq.runtime.backends.registry import BackendRequest
from moeq.runtime.parallel.dispatch import ParallelContext
from moeq.runtime.stored_stack import AnyStack, StoredStack, stored_name


def load_for_backend(
    checkpoint: Checkpoint, layer: int, device: torch.device, backend: BackendRequest, parallel: ParallelContext | None
) -> AnyStack:
    """Return a layer's routed experts, or this rank's share of them, in the form that is the least work to pack."""
    if stored := _load_stored(checkpoint, layer, device, backend, parallel):
        return stored
    if parallel is None:
        return load_routed(checkpoint, layer, device)
    share = load_share(checkpoint, layer, parallel.partition, parallel.rank, device)
    return with_layer_input_scales(share, checkpoint, layer)


def _load_stored(
    checkpoint: Checkpoint, layer: int, device: torch.device, backend: BackendRequest, parallel: ParallelContext | None
) -> StoredStack | None:
    """Return the experts as the bytes of the files, or None unless they are cut for this `tp` and suit a backend.

    The layouts that the config records decide, not the target that it names.
    """
    found = checkpoint.layer(layer)
    codec, tp = found.codec, 1 if parallel is None else parallel.partition.tp
    if not checkpoint.format.kernel_ready or codec.tp != tp:
        return None
    target = next((name for name in stored_targets(backend, device) if not target_mismatch(codec, name)), None)
    if target is None:
        return None

    indexes: Sequence[int] = range(codec.shape.count)
    tp_rank = 0
    if parallel is not None:
        ep_rank, tp_rank = divmod(parallel.rank, tp)
        indexes = parallel.partition.placement[ep_rank]
    tensors = {}
    for weight_name, fields in codec.fields:
        for field in fields:
            name = weight_name.module(found.name, rank=tp_rank) + field.suffix
            stored = tensors[stored_name(name)] = _read_experts(checkpoint, name, codec.shape.count, indexes, device)
            if parallel is not None and field.part == "input_scale":  # the layer runs on the largest of any rank
                stored.view(torch.float32).fill_(float(checkpoint.read(name).view(np.float32).max()))
    share = _codec_of_share(codec, len(indexes), tp_rank)
    return StoredStack(target, share, tensors, activation_of(checkpoint.config, layer))


def _read_experts(
    checkpoint: Checkpoint, name: str, num_experts: int, indexes: Sequence[int], device: torch.device
) -> Tensor:
    """Return some experts' bytes of a stacked tensor, as [experts, bytes]. The host holds one expert at a time."""
    size = checkpoint.tensors[name].nbytes // num_experts
    stacked = torch.empty(len(indexes), size, dtype=torch.uint8, device=device)
    ranges = [TensorRange(name, index * size, size) for index in indexes]
    with checkpoint.prefetch(ranges):
        for position, one in enumerate(ranges):
            stacked[position] = as_tensor(checkpoint.read(*one))
    return stacked


def _codec_of_share(codec: ExpertCodec, num_experts: int, tp_rank: int) -> ExpertCodec:
    """Return the codec of a layer that is one rank's share of another, padded as the widest rank's is."""
    shape = replace(codec.shape, count=num_experts, intermediate=len(codec.channels[tp_rank]))
    fields = zip(stacked_names(shape.gated, tp=1), (fields for _, fields in codec.fields), strict=True)
    return replace(codec, shape=shape, fields=tuple(fields), tp=1, padded_to=codec.padded)
