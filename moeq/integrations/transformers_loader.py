"""The loader of a whole transformers model, with its experts kept packed in FusedMoE."""

import copy
from functools import partial
from typing import Any, Self

import torch
from torch import nn
from transformers import GenerationConfig
from transformers.quantizers import HfQuantizer, register_quantizer

from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.to_torch import load_tensor
from moeq.engines import TRANSFORMERS_GUARD
from moeq.errors import MoeqError
from moeq.modeling.adapter import LazyTensor, QuantizationConfigMixin
from moeq.modeling.config import QUANTIZATION_KEYS
from moeq.modeling.dense_rounding import DenseRounding
from moeq.modeling.experts_check import check_experts, first_of_second_bank
from moeq.modeling.meta_model import check_loaded
from moeq.modeling.packed_experts import load_packed_experts
from moeq.modeling.replace_experts import RoutedExperts, replace_experts, stored_bytes
from moeq.runtime.layer import MoELayer

QUANT_METHOD = "moeq"
"""The `quant_method` under which transformers finds moeq's quantizer."""
GENERATION_CONFIG = "generation_config.json"


def load_pretrained(
    model_class: Any, checkpoint: Checkpoint, config: Any, *args: Any, experts_device: str | None = None, **options: Any
) -> Any:
    """Return what `model_class.from_pretrained` does with these options, for a checkpoint in any format or layout.

    `experts_device` sends the experts straight there, which `device_map` does only if accelerate is installed.
    """
    if first_of_second_bank(checkpoint, checkpoint.layers[0]):
        raise MoeqError(
            f"{checkpoint.location.model} has a second bank of experts, which transformers loads only together with "
            "the first, and so not beside packed ones. Load the output of `moeq quantize --scheme bf16` instead."
        )
    check_experts(checkpoint)
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config()):
        for key in (*QUANTIZATION_KEYS, TRANSFORMERS_GUARD):
            vars(part).pop(key, None)
    if options.get("generation_config") is None and model_class.can_generate():
        options["generation_config"] = _generation_config(checkpoint)
    if options.get("dtype", options.get("torch_dtype")) in (None, "auto") and config.dtype is None:
        options["dtype"] = torch.bfloat16  # else it is guessed from the tensors, and dequantized ones are float32
    with_info = options.pop("output_loading_info", False)
    model, info = model_class.from_pretrained(
        None,
        *args,
        config=config,
        state_dict={name: LazyTensor(partial(load_tensor, checkpoint, name)) for name in checkpoint.other_shapes},
        quantization_config=_MoeqConfig(checkpoint, experts_device),
        output_loading_info=True,
        **options,
    )
    missing = sorted(info["missing_keys"])
    if not model_class.can_generate() and model.base_model is not model:
        # A new head, such as a classifier's, may start from random weights.
        missing = [name for name in missing if name.startswith(f"{model.base_model_prefix}.")]
    check_loaded(checkpoint, missing)
    return (model, info) if with_info else model


def _generation_config(checkpoint: Checkpoint) -> Any:
    if not (checkpoint.folder / GENERATION_CONFIG).exists():
        return None
    return GenerationConfig.from_pretrained(checkpoint.folder)


class _MoeqConfig(QuantizationConfigMixin):
    """The quantization config that carries the open checkpoint to `_MoeqQuantizer`."""

    def __init__(self, checkpoint: Checkpoint, device: str | None) -> None:
        self.quant_method, self.checkpoint, self.device = QUANT_METHOD, checkpoint, device

    def __deepcopy__(self, _: Any) -> Self:
        return self

    def to_dict(self) -> dict[str, Any]:
        """Return what the loaded model's config shows as its `quantization_config`."""
        return {
            "quant_method": QUANT_METHOD,
            "schemes": sorted({layer.scheme.name for layer in self.checkpoint.layers}),
        }


@register_quantizer(QUANT_METHOD)
class _MoeqQuantizer(HfQuantizer):
    """The hooks by which transformers puts FusedMoE in place of its own experts, and has the rest rounded."""

    is_trainable = False

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return False

    def validate_environment(self, device_map: Any = None, **_: Any) -> None:
        """Refuse a `device_map` that would offload part of the model."""
        devices = {str(device) for device in device_map.values()} if isinstance(device_map, dict) else set()
        if "disk" in devices or ("cpu" in devices and len(devices) > 1):
            raise MoeqError(
                "Packed experts cannot be offloaded, and this device_map puts part of the model on the CPU or the "
                "disk. Use more GPU memory, or device_map='cpu'."
            )

    def _process_model_before_weight_loading(self, model: nn.Module, **_: Any) -> None:
        checkpoint = self.quantization_config.checkpoint
        for experts in replace_experts(model, checkpoint).values():
            # device_map="auto" counts this buffer, and loading then puts it on the device that it chose.
            placeholder = torch.empty(stored_bytes(experts.layer), dtype=torch.uint8, device="meta")
            experts.register_buffer("placeholder", placeholder, persistent=False)

    def _process_model_after_weight_loading(self, model: nn.Module, **_: Any) -> None:
        config = self.quantization_config
        for experts in [module for module in model.modules() if isinstance(module, RoutedExperts)]:
            device = torch.device(config.device or experts.get_buffer("placeholder").device)
            del experts.placeholder
            experts.run = load_packed_experts(
                config.checkpoint, experts.layer, device, weight_on_input=experts.weight_on_input, backend="auto"
            )
        if any(isinstance(module, MoELayer) and module.backend == "cpu" for module in model.modules()):
            from moeq.runtime.backends.cpu.linear import speed_up_linears

            speed_up_linears(model)
        checkpoint = config.checkpoint
        rounding = DenseRounding(checkpoint, model)
        rounding.round_inputs({linear.scheme: linear.scheme for linear in checkpoint.linears.values()})
        if checkpoint.kv_cache and checkpoint.kv_cache.spec.is_static_fp8:
            rounding.round_cache()
