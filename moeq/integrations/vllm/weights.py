"""The stream of tensors that vLLM's model loads: the checkpoint's, less the experts, and with the linears recoded."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import ModelConfig, get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.model_loader import DefaultModelLoader

from moeq.checkpoint.reader import Checkpoint
from moeq.errors import MoeqError
from moeq.integrations.vllm.checks import USE_STANDARD
from moeq.integrations.vllm.experts import MoeqMoEMethod
from moeq.integrations.vllm.kv_cache import load_cache_scales
from moeq.integrations.vllm.linears import kept_tensors, widened_weight
from moeq.integrations.vllm.source import open_source

Weights = Iterable[tuple[str, Tensor]]


@cache
def hook_loader(quant_method: str) -> None:
    """Have vLLM's default loader edit the stream of each model with this quantization method, and of no other.

    The hook that vLLM offers, `get_checkpoint_weight_mapper`, can only rename, and misses models with their own loop.
    """
    load_weights = DefaultModelLoader.load_weights

    def load_edited_weights(loader: DefaultModelLoader, model: Any, model_config: ModelConfig) -> None:
        if model_config.quantization != quant_method:
            return load_weights(loader, model, model_config)
        model.load_weights = partial(_load, model, model.load_weights, model_config)
        load_weights(loader, model, model_config)
        model.load_weights = _refuse_reload
        return None

    DefaultModelLoader.load_weights = load_edited_weights


def _refuse_reload(*weights: Any) -> None:
    raise MoeqError(f"moeq's experts cannot be updated in a running server. Restart it. Or: {USE_STANDARD}")


def _load(
    model: nn.Module, load: Callable[[Weights], set[str] | None], model_config: ModelConfig, weights: Weights
) -> set[str] | None:
    """Load a model by its own `load`, and refuse it if any of its experts, or of the checkpoint's, is left out."""
    checkpoint = open_source(model_config.model, model_config.revision)
    experts = {name: module for name, module in model.named_modules() if isinstance(module, RoutedExperts)}
    _check_all_layers_run(checkpoint, experts.values(), model_config)
    kept = {name for module in model.modules() for name in getattr(module, "moeq_modules", ())}
    loaded = load(_edited(weights, checkpoint, kept, model_config.dtype))
    if loaded is not None:
        _check_other_experts_loaded(experts, loaded, model_config)
    load_cache_scales(model, checkpoint)
    return loaded


def _check_all_layers_run(checkpoint: Checkpoint, experts: Iterable[RoutedExperts], model_config: ModelConfig) -> None:
    """Refuse a model that has not built one of its MoE layers around moeq's method, whose tensors it would not get."""
    if model_config.runner_type == "draft":
        return
    methods = [module.quant_method for module in experts]
    built = {method.source.index for method in methods if isinstance(method, MoeqMoEMethod)}
    start, stop = model_config.get_layers_start_end_indices(get_current_vllm_config().parallel_config)
    for layer in checkpoint.layers:
        if start <= layer.index < stop and layer.index not in built:
            raise MoeqError(
                f"vLLM's {model_config.architecture} does not let a plug-in run the experts of {layer.name}. "
                f"{USE_STANDARD}"
            )


def _check_other_experts_loaded(experts: dict[str, RoutedExperts], loaded: set[str], model_config: ModelConfig) -> None:
    """Refuse a model whose experts outside moeq's layers, such as an MTP layer's, vLLM has left empty."""
    for name, module in experts.items():
        for parameter in ("w13_weight", "w2_weight"):
            if hasattr(module, parameter) and f"{name}.{parameter}" not in loaded:
                raise MoeqError(f"{model_config.model} has no tensors for {name}.{parameter}. Fetch it again.")


def _edited(
    weights: Weights, checkpoint: Checkpoint, kept: set[str], dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors that vLLM's model should get. The quantized modules in `kept` stay quantized."""
    device = get_current_vllm_config().device_config.device
    hidden = checkpoint.tensors.keys() - checkpoint.others
    first_tensors = {module + next(iter(linear.codec.types)): module for module, linear in checkpoint.linears.items()}
    for name, tensor in weights:
        module = first_tensors.get(name)
        if module in kept:
            yield from kept_tensors(checkpoint, module)
        elif module is not None:
            yield f"{module}.weight", widened_weight(checkpoint, module, dtype, device)
        elif name not in hidden:
            yield name, tensor
