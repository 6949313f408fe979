"""The comparison of a checkpoint's quantized KV cache with its source's, whatever the formats of the two."""

import math
from collections.abc import Iterator

import numpy as np

from moeq.checkpoint.attention import cached_attentions
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.record import Record
from moeq.formats.checkpoints.kv_cache import CacheSpec, Scale
from moeq.pipeline.recipe import FP8_KV_CACHE, NO_KV_CACHE


def kv_cache_problems(
    checkpoint: Checkpoint, source: Checkpoint, record: Record | None, is_recorded_source: bool
) -> Iterator[str]:
    """Yield a message for a lost or changed declaration, and for each scale that is missing, extra or changed."""
    ours, theirs = checkpoint.kv_cache, source.kv_cache
    if record and record.recipe.get("kv_cache") == FP8_KV_CACHE:
        yield from _calibrated_cache_problems(checkpoint)
        return
    if ours is None:
        if theirs and not (record and record.recipe.get("kv_cache") == NO_KV_CACHE):
            yield f"The source has a quantized KV cache ({theirs.spec}), and the checkpoint declares none."
        return
    if theirs is None:  # the original has none, if another tool added the cache on the way
        if is_recorded_source and ours.fully_declared:
            yield f"The checkpoint declares a quantized KV cache ({ours.spec}), and its source has none."
        return

    if ours.spec != theirs.spec:
        yield f"The KV cache is declared as {ours.spec}, and in the source as {theirs.spec}."
    if theirs.fully_declared and not ours.fully_declared:
        yield "The KV cache's declaration is missing from a place where engines read it. Restore the config files."
    for scale in sorted(theirs.scales.keys() - ours.scales.keys()):
        yield f"The KV cache lacks {scale}, which is {theirs.scales[scale]} in the source."
    for scale, name in ours.scales.items():
        if scale not in theirs.scales:
            yield f"Tensor {name}, a scale of the KV cache, is not in the source."
        elif not np.array_equal(checkpoint.read_floats(name), source.read_floats(theirs.scales[scale])):
            yield f"Tensor {name}, a scale of the KV cache, differs from the source's {theirs.scales[scale]}."


def _calibrated_cache_problems(checkpoint: Checkpoint) -> Iterator[str]:
    """Yield a message for each way in which a cache differs from one that `--kv-cache fp8` writes."""
    cache = checkpoint.kv_cache
    if cache is None or cache.spec != CacheSpec() or not cache.fully_declared:
        yield "The recipe has an FP8 KV cache, and the config files do not all declare one. Restore them."
        return
    expected = {Scale(attention.name, operand) for attention in cached_attentions(checkpoint) for operand in "kv"}
    for scale in sorted(expected - cache.scales.keys()):
        yield f"The KV cache lacks {scale}."
    for name in cache.scales.values():
        if not 0 < (value := checkpoint.read_floats(name).item()) < math.inf:
            yield f"Tensor {name}, a scale of the KV cache, is {value}."


def copied_names(checkpoint: Checkpoint, other: Checkpoint) -> list[str]:
    """Return the names of a checkpoint's tensors that `other`, its source or its output, must hold as they are.

    Of a KV cache these are a vendor's own tensors if both have the cache, and else those that `other` merely copied.
    """
    cache = checkpoint.kv_cache
    if cache is None:
        return checkpoint.others
    if other.kv_cache:
        return [*checkpoint.others, *cache.vendor_tensors]
    return [*checkpoint.others, *sorted(cache.tensors.keys() & set(other.others))]
