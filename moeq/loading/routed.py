"""A layer's routed experts, read as they are stored where a backend's kernels take those bytes, or else lazily."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from moeq.checkpoint.layers import Layer
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.tensor_source import TensorRange
from moeq.checkpoint.to_torch import as_tensor
from moeq.families import activation_of
from moeq.formats.checkpoints.native import target_mismatch
from moeq.formats.checkpoints.native_config import stacked_names
from moeq.formats.codec import ExpertCodec
from moeq.formats.moe import rank_share
from moeq.formats.tensor import Expert
from moeq.runtime.backends.choice import stored_targets
from moeq.runtime.backends.registry import BackendRequest
from moeq.runtime.lazy_stack import LazyStack, ReadExperts
from moeq.runtime.parallel.dispatch import ParallelContext
from moeq.runtime.stored_stack import AnyStack, StoredStack, stored_name


def load_for_backend(
    checkpoint: Checkpoint, layer: int, device: torch.device, backend: BackendRequest, parallel: ParallelContext | None
) -> AnyStack:
    """Return a layer's routed experts, or this rank's share of them, in the form that is the least work to pack."""
    stored = _load_stored(checkpoint, layer, device, backend, parallel)
    return stored or _open_lazily(checkpoint, layer, device, parallel)


def _open_lazily(
    checkpoint: Checkpoint, layer: int, device: torch.device, parallel: ParallelContext | None
) -> LazyStack:
    """Return a layer's routed experts, or this rank's share of them, to be read when they are packed."""
    found = checkpoint.layer(layer)
    largest = _largest_input_scales(checkpoint, found)
    read: ReadExperts = partial(_read_whole, checkpoint, found)
    count = found.shape.count
    if parallel is not None:
        read = partial(_read_share, checkpoint, found, parallel, largest)
        count = len(parallel.partition.placement[parallel.rank // parallel.partition.tp])
    return LazyStack.of(read, count, found.scheme, activation_of(checkpoint.config, layer), largest, device)


def _largest_input_scales(checkpoint: Checkpoint, layer: Layer) -> dict[str, float]:
    """Return each projection's largest static input scale in the whole layer, which is the one that it runs on."""
    suffixes = tuple(one.suffix for _, fields in layer.codec.fields for one in fields if one.part == "input_scale")
    if not suffixes:
        return {}
    with checkpoint.prefetch(one for one in checkpoint.expert_ranges(layer, rank=0) if one.name.endswith(suffixes)):
        return layer.codec.largest_input_scales(layer.name, checkpoint.read)


def _read_whole(checkpoint: Checkpoint, layer: Layer, indexes: Sequence[int]) -> Iterator[Expert[Tensor]]:
    """Yield some of a layer's experts."""
    with checkpoint.prefetch(checkpoint.expert_ranges(layer, indexes)):
        for index in indexes:
            yield checkpoint.read_expert(layer, index).map(as_tensor)


def _read_share(
    checkpoint: Checkpoint,
    layer: Layer,
    parallel: ParallelContext,
    input_scales: Mapping[str, float],
    positions: Sequence[int],
) -> Iterator[Expert[Tensor]]:
    """Yield a rank's channels of some of its experts, with the layer's `input_scales`, which may be another rank's.

    Only those channels are read if the checkpoint was cut for this `tp`.
    """
    partition = parallel.partition
    ep_rank, tp_rank = divmod(parallel.rank, partition.tp)
    indexes, is_cut = [partition.placement[ep_rank][position] for position in positions], layer.codec.tp == partition.tp
    with checkpoint.prefetch(checkpoint.expert_ranges(layer, indexes, tp_rank if is_cut else None)):
        for index in indexes:
            if is_cut:
                share = layer.codec.decode_rank(layer.name, index, checkpoint.read, tp_rank)
            else:
                share = rank_share(checkpoint.read_expert(layer, index), tp_rank, partition.channels[tp_rank])
            matrices = share.map(as_tensor).projections
            for name, scale in input_scales.items():
                matrices[name] = replace(matrices[name], input_scale=torch.full((1, 1), scale, dtype=torch.float32))
            yield Expert.of(matrices)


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
