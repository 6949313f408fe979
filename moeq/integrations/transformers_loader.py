"""A whole transformers model in memory, with its experts kept packed in FusedMoE."""

import copy
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import GenerationConfig
from transformers.quantizers import HfQuantizer, register_quantizer

from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.to_torch import load_tensor
from moeq.engines import TRANSFORMERS_GUARD
from moeq.errors import MoeqError
from moeq.modeling.adapter import QuantizationConfigMixin
from moeq.modeling.config import QUANTIZATION_KEYS
from moeq.modeling.experts_check import check_experts
from moeq.modeling.meta_model import check_loaded, stored_names
from moeq.modeling.replace_experts import RoutedExperts, packed_experts, replace_experts, stored_bytes

METHOD = "moeq"
GENERATION_CONFIG = "generation_config.json"


def load_pretrained(
    kind: Any, checkpoint: Checkpoint, config: Any, *args: Any, experts_device: str | None = None, **options: Any
) -> Any:
    """Returns what `kind.from_pretrained` does with these options, for a checkpoint in any format or layout.

    `experts_device` sends the experts straight there, which `device_map` does only if accelerate is installed.
    """
    check_experts(checkpoint)
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config()):
        for key in (*QUANTIZATION_KEYS, TRANSFORMERS_GUARD):
            vars(part).pop(key, None)
    if options.get("generation_config") is None and kind.can_generate():
        saved = (checkpoint.folder / GENERATION_CONFIG).exists()
        options["generation_config"] = GenerationConfig.from_pretrained(checkpoint.folder) if saved else None
    if options.get("dtype", options.get("torch_dtype")) in (None, "auto") and config.dtype is None:
        options["dtype"] = torch.bfloat16  # else it is guessed from the tensors, and dequantized ones are float32
    with_info = options.pop("output_loading_info", False)
    model, info = kind.from_pretrained(
        None,
        *args,
        config=config,
        state_dict={name: _LazyTensor(checkpoint, name) for name in stored_names(checkpoint)},
        quantization_config=_Config(checkpoint, experts_device),
        output_loading_info=True,
        **options,
    )
    # Only a new head, such as a classifier's, may start from random weights.
    body = "" if kind.can_generate() or model.base_model is model else f"{model.base_model_prefix}."
    check_loaded(checkpoint, sorted(name for name in info["missing_keys"] if name.startswith(body)))
    return (model, info) if with_info else model


class _LazyTensor:
    """A stand-in for a safetensors slice, which reads a tensor only on its way to its device."""

    def __init__(self, checkpoint: Checkpoint, name: str) -> None:
        self.checkpoint, self.name = checkpoint, name

    def __getitem__(self, index: Any) -> Tensor:
        return load_tensor(self.checkpoint, self.name)[index]


class _Config(QuantizationConfigMixin):
    """The quantization config that carries the open checkpoint to `_Quantizer`."""

    def __init__(self, checkpoint: Checkpoint, device: str | None) -> None:
        self.quant_method, self.checkpoint, self.device = METHOD, checkpoint, device

    def __deepcopy__(self, _: Any) -> Self:
        return self

    def to_dict(self) -> dict[str, Any]:
        return {
            "quant_method": METHOD,
            "schemes": sorted({layer.scheme.name for layer in self.checkpoint.layers}),
        }


@register_quantizer(METHOD)
class _Quantizer(HfQuantizer):
    """The hooks by which transformers puts FusedMoE in place of its own experts."""

    is_trainable = False

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return False

    def validate_environment(self, device_map: Any = None, **_: Any) -> None:
        places = {str(place) for place in device_map.values()} if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise MoeqError(
                "Packed experts cannot be offloaded, and this device_map puts part of the model on the CPU or the "
                "disk. Use more GPU memory, or device_map='cpu'."
            )

    def _process_model_before_weight_loading(self, model: nn.Module, **_: Any) -> None:
        checkpoint = self.quantization_config.checkpoint
        for place in replace_experts(model, checkpoint).values():
            # device_map="auto" counts this buffer, and loading then puts it on the device that it chose.
            size = stored_bytes(place.layer)
            place.register_buffer("placeholder", torch.empty(size, dtype=torch.uint8, device="meta"), persistent=False)

    def _process_model_after_weight_loading(self, model: nn.Module, **_: Any) -> None:
        for place in [module for module in model.modules() if isinstance(module, RoutedExperts)]:
            device = torch.device(self.quantization_config.device or place.get_buffer("placeholder").device)
            del place.placeholder
            place.run = MovableExperts(self.quantization_config.checkpoint, place, device)


class MovableExperts(nn.Module):
    """A layer's packed experts, which can move between the CPU and a GPU.

    The two backends pack weights differently, so such a move reads the files again.
    """

    def __init__(self, checkpoint: Checkpoint, place: RoutedExperts, device: torch.device) -> None:
        super().__init__()
        self.checkpoint, self.layer, self.weight_on_input = checkpoint, place.layer, place.weight_on_input
        self.packed = packed_experts(checkpoint, self.layer, self.weight_on_input, device)

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return self.packed(x, ids, weights)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        probe = next(self.buffers()).new_empty(0)
        device = fn(probe).device
        if device.type == probe.device.type or device.type == "meta":
            return super()._apply(fn, recurse)
        self.packed = packed_experts(self.checkpoint, self.layer, self.weight_on_input, device)
        return self
