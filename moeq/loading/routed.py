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
from moeq.formats.tensor import Expert
from moeq.loading.quantize_at_load import QuantizeAtLoad
from moeq.runtime.backends.choice import stored_targets
from moeq.runtime.backends.registry import BackendRequest
from moeq.runtime.expert_stack import channel_share
from moeq.runtime.lazy_stack import LazyStack, ReadExperts
from moeq.runtime.parallel.dispatch import ParallelContext
from moeq.runtime.stored_stack import AnyStack, StoredStack, stored_name


def load_for_backend(
    checkpoint: Checkpoint,
    layer: int,
    device: torch.device,
    backend: BackendRequest,
    parallel: ParallelContext | None,
    rounding: QuantizeAtLoad | None = None,
) -> AnyStack:
    """Return a layer's routed experts, or this rank's share of them, in the form that is the least work to pack."""
    stored = None if rounding else _load_stored(checkpoint, layer, device, backend, parallel)
    return stored or _open_lazily(checkpoint, layer, device, parallel, rounding)


def _open_lazily(
    checkpoint: Checkpoint,
    layer: int,
    device: torch.device,
    parallel: ParallelContext | None,
    rounding: QuantizeAtLoad | None,
) -> LazyStack:
    """Return a layer's routed experts, or this rank's share of them, to be read when they are packed."""
    found = checkpoint.layer(layer)
    read: ReadExperts = partial(_read_whole, checkpoint, found)
    if rounding is None:
        scheme, largest = found.scheme, _largest_input_scales(checkpoint, found)
    else:
        scheme, largest = rounding.scheme, rounding.largest_input_scales
        read = partial(rounding.read, read, device)

    count = found.shape.count
    if parallel is not None:
        ep_rank, tp_rank = divmod(parallel.rank, parallel.partition.tp)
        if rounding is None and found.codec.tp == parallel.partition.tp:
            read = partial(_read_rank, checkpoint, found, tp_rank)
        else:
            read = partial(_cut, read, parallel.partition.channels[tp_rank])
        experts = parallel.partition.placement[ep_rank]
        read, count = partial(_read_placed, read, experts, {} if scheme.expert_input_scales else largest), len(experts)
    return LazyStack.of(read, count, scheme, activation_of(checkpoint.config, layer), largest, device)


def _largest_input_scales(checkpoint: Checkpoint, layer: Layer) -> dict[str, float]:
    """Return each projection's largest static input scale in the whole layer."""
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


def _read_rank(checkpoint: Checkpoint, layer: Layer, tp_rank: int, indexes: Sequence[int]) -> Iterator[Expert[Tensor]]:
    """Yield one rank's channels of some experts, from a checkpoint that was cut for it. No others are read."""
    with checkpoint.prefetch(checkpoint.expert_ranges(layer, indexes, tp_rank)):
        for index in indexes:
            yield layer.codec.decode_rank(layer.name, index, checkpoint.read, tp_rank).map(as_tensor)


def _cut(read: ReadExperts, channels: range, indexes: Sequence[int]) -> Iterator[Expert[Tensor]]:
    """Yield some channels of experts that are read whole."""
    for expert in read(indexes):
        yield channel_share(expert, channels)


def _read_placed(
    read: ReadExperts, experts: Sequence[int], input_scales: Mapping[str, float], positions: Sequence[int]
) -> Iterator[Expert[Tensor]]:
    """Yield some of a rank's `experts`, with the `input_scales` that the layer runs on, which may be another rank's."""
    for expert in read([experts[position] for position in positions]):
        matrices = expert.projections
        for name in input_scales.keys() & matrices.keys():
            scale = torch.full((1, 1), input_scales[name], dtype=torch.float32)
            matrices[name] = replace(matrices[name], input_scale=scale)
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
    takes_largest = parallel is not None and not codec.scheme.expert_input_scales  # which may be another rank's
    tensors = {}
    for weight_name, fields in codec.fields:
        for field in fields:
            name = weight_name.module(found.name, rank=tp_rank) + field.suffix
            stored = tensors[stored_name(name)] = _read_experts(checkpoint, name, codec.shape.count, indexes, device)
            if takes_largest and field.part == "input_scale":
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
