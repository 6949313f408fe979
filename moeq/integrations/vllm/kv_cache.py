"""The scales of a quantized KV cache, handed to vLLM's attention layers."""

from collections.abc import Iterable

from torch import nn
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod

from moeq.checkpoint.layers import natural_order
from moeq.checkpoint.reader import Checkpoint
from moeq.errors import MoeqError
from moeq.formats.checkpoints.kv_cache import DYNAMIC, FUSED, LATENT, CacheStorage
from moeq.integrations.vllm.names import decoder_layer

STORAGE = CacheStorage({name: f".{name}_scale" for name in ("k", "v", "q", "prob")}, holds=(DYNAMIC, FUSED, LATENT))
"""The parameters that vLLM's plain method for FP8 caches gives an attention layer, and the caches that they hold."""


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


def load_cache_scales(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Put each stored scale into its attention layer.

    They are matched by decoder layer. By name, some of vLLM's models pass over a scale, and then use 1 without a word.
    """
    if checkpoint.kv_cache is None:
        return
    scales = checkpoint.kv_cache.scales
    stored = _by_decoder_layer({scale.attention for scale in scales})
    built = _by_decoder_layer(name for name, module in model.named_modules() if _takes_scales(module))
    names: dict[str, str] = {}
    for index in stored.keys() & built.keys():
        if len(stored[index]) != len(built[index]):
            raise MoeqError(
                f"The KV-cache scales of {', '.join(stored[index])} do not pair up with vLLM's attention layers. "
                "Drop them with `moeq convert --kv-cache none`."
            )
        names |= dict(zip(stored[index], built[index], strict=True))
    for scale, tensor in scales.items():
        if scale.attention in names:
            parameter = model.get_parameter(names[scale.attention] + STORAGE.suffixes[scale.operand])
            parameter.data.fill_(checkpoint.read_floats(tensor).item())


def _takes_scales(module: nn.Module) -> bool:
    return isinstance(getattr(module, "quant_method", None), BaseKVCacheMethod)


def _by_decoder_layer(modules: Iterable[str]) -> dict[int | None, list[str]]:
    grouped: dict[int | None, list[str]] = {}
    for module in sorted(modules, key=natural_order):
        grouped.setdefault(decoder_layer(module), []).append(module)
    return grouped
