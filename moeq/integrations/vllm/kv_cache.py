"""The scales of a quantized KV cache, handed to vLLM's attention layers under the names that they load."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod

from moeq.checkpoint.reader import Checkpoint
from moeq.errors import MoeqError
from moeq.formats.checkpoints.kv_cache import DYNAMIC, FUSED, LATENT, CacheStorage
from moeq.integrations.vllm.names import decoder_layer

STORAGE = CacheStorage(
    {"k": ".k_scale", "v": ".v_scale", "q": ".q_scale", "prob": ".attn.prob_scale"}, holds=(DYNAMIC, FUSED, LATENT)
)
"""What vLLM's plain method for FP8 caches loads. It renames the first three itself."""


def cache_method(config: QuantizationConfig, checkpoint: Checkpoint) -> BaseKVCacheMethod | None:
    """Return the method for an attention layer, or None if the checkpoint's cache is not quantized."""
    if checkpoint.kv_cache is None:
        return None
    if need := STORAGE.unmet_need(checkpoint.kv_cache):
        raise MoeqError(
            f"moeq's plug-in cannot load a KV cache with {need}. Serve the checkpoint without --quantization moeq, "
            "or drop the cache with `moeq convert --kv-cache none`."
        )
    return BaseKVCacheMethod(config)


def cache_tensors(checkpoint: Checkpoint) -> Iterator[tuple[str, Tensor]]:
    """Yield each scale of a checkpoint's cache."""
    for scale, name in checkpoint.kv_cache.scales.items() if checkpoint.kv_cache else ():
        value = torch.tensor(checkpoint.read_cache_scale(name).item(), dtype=torch.float32)
        yield scale.attention + STORAGE.suffixes[scale.operand], value


def check_scales_arrived(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Refuse a model that has passed over a stored scale, for which it would use 1 without a word."""
    stored = {decoder_layer(scale.attention) for scale in checkpoint.kv_cache.scales} if checkpoint.kv_cache else set()
    for name, module in model.named_modules():
        takes_scales = isinstance(getattr(module, "quant_method", None), BaseKVCacheMethod)
        if takes_scales and decoder_layer(name) in stored - {None} and module.k_scale.item() < 0:
            raise MoeqError(
                f"vLLM did not load the KV-cache scales of {name}. Drop them with `moeq convert --kv-cache none`."
            )
