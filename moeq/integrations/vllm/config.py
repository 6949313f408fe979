"""The quantization config `moeq`, which tells vLLM what runs each layer of a model."""

from typing import TYPE_CHECKING, Any

import torch
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig, QuantizeMethodBase

from moeq.integrations.vllm.versions import check_version

if TYPE_CHECKING:
    from vllm.model_executor.models.utils import WeightsMapper


class MoeqConfig(QuantizationConfig):
    """The config of a kernel-ready checkpoint, or of any other under `--quantization moeq`.

    vLLM pickles it for its workers, so it holds only where the checkpoint is. Each worker opens that for itself.
    """

    def __init__(self, kv_cache_scheme: dict[str, Any] | None = None) -> None:
        super().__init__()
        check_version()
        self.kv_cache_scheme = kv_cache_scheme
        """The declaration by which vLLM's attention layers turn the FP8 cache on."""
        self.model = ""
        self.revision: str | None = None
        self.mappers: list[WeightsMapper] = []
        """The renamings, in order, that take a tensor's name in the checkpoint to its name in vLLM's model."""

    @classmethod
    def get_name(cls) -> str:
        return "moeq"

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "MoeqConfig":
        return cls(config.get("kv_cache_scheme"))

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        """Claim a checkpoint of another format, but only when the user asked for moeq."""
        return user_quant if user_quant == cls.get_name() else None

    def maybe_update_config(self, model_name: str, hf_config: Any = None, revision: str | None = None) -> None:
        self.model, self.revision = model_name, revision

    def apply_vllm_mapper(self, hf_to_vllm_mapper: "WeightsMapper") -> None:
        self.mappers.append(hf_to_vllm_mapper)

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase | None:
        """Return what runs a layer, or None to leave it to vLLM."""
        # Imported here, so that a server of another model never loads moeq's reader and kernels.
        from vllm.model_executor.layers.attention import Attention, MLAAttention
        from vllm.model_executor.layers.fused_moe import RoutedExperts
        from vllm.model_executor.layers.linear import LinearBase

        from moeq.integrations.vllm import experts, kv_cache, linears, names, source, weights

        weights.hook_loader(self.get_name())
        checkpoint = source.open_source(self.model, self.revision)
        if isinstance(layer, RoutedExperts):
            return experts.moe_method(layer, prefix, checkpoint)
        if isinstance(layer, LinearBase):
            quantized = names.vllm_names(checkpoint, self.mappers)
            modules = names.joined_modules(prefix, quantized, self.packed_modules_mapping)
            return linears.linear_method(layer, prefix, modules, checkpoint)
        if isinstance(layer, (Attention, MLAAttention)):
            return kv_cache.cache_method(self, checkpoint)
        return None
