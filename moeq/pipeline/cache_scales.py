"""The output's KV cache: the source's, none, or an FP8 one whose scales calibration is to measure."""

from moeq.checkpoint.attention import cached_attentions
from moeq.checkpoint.reader import Checkpoint
from moeq.errors import MoeqError
from moeq.formats.checkpoints.kv_cache import CacheSpec, KVCache
from moeq.formats.dtypes import TensorType
from moeq.pipeline.recipe import FP8_KV_CACHE, NO_KV_CACHE, Recipe


def output_kv_cache(source: Checkpoint, recipe: Recipe) -> KVCache | None:
    """Return the quantized KV cache that the output must hold, not yet in the output's format."""
    if recipe.kv_cache == FP8_KV_CACHE:
        return _planned_cache(source)
    return None if recipe.kv_cache == NO_KV_CACHE else source.kv_cache


def _planned_cache(source: Checkpoint) -> KVCache:
    """Return an FP8 cache with a K and a V scale for each attention module that has a cache."""
    attentions = cached_attentions(source)
    if not attentions:
        raise MoeqError(f"moeq finds no attention with a KV cache in {source.location.model}. Leave out --kv-cache.")
    scales = {
        f"{attention.name}.{operand}_scale": TensorType("F32", ()) for attention in attentions for operand in "kv"
    }
    return KVCache(CacheSpec(), format=None).with_tensors({**source.tensors, **scales}, list(scales))
