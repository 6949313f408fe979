"""The MoE method that runs a layer's routed experts by `moeq.FusedMoE`. vLLM keeps the router and all else."""

import os
from typing import Any

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode, get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from moeq.checkpoint.layers import Layer
from moeq.checkpoint.reader import Checkpoint
from moeq.integrations.vllm.checks import check_layer
from moeq.integrations.vllm.names import decoder_layer
from moeq.integrations.vllm.sharding import sharding_for
from moeq.integrations.vllm.versions import log
from moeq.loading.fused_moe import FusedMoE

BACKEND_VARIABLE = "MOEQ_BACKEND"


class MoeqMoEMethod(FusedMoEMethodBase):
    """One rank's share of the experts of `source`. It has no parameters: moeq's reader loads every expert or raises."""

    def __init__(self, layer: RoutedExperts, checkpoint: Checkpoint, source: Layer) -> None:
        super().__init__(layer.moe_config)
        check_layer(layer, checkpoint, source)
        self.checkpoint, self.source = checkpoint, source
        self.sharding = sharding_for(layer, source)

    def create_weights(self, *sizes: Any, **attributes: Any) -> None:
        pass

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        return None

    def maybe_roundup_sizes(self, hidden_size: int, intermediate_size: int, *others: Any) -> tuple[int, int]:
        """Return the sizes as they are, since each backend pads for itself."""
        return hidden_size, intermediate_size

    @property
    def topk_indices_dtype(self) -> torch.dtype:
        return torch.int32

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        """Read this rank's experts, and compile their kernels for every batch that the scheduler can send."""
        backend = os.environ.get(BACKEND_VARIABLE, "torch" if self.moe.in_dtype == torch.float32 else "auto")
        layer.fused_moe = moe = FusedMoE.from_checkpoint(
            self.checkpoint, self.source.index, self.moe.device, backend, routed_only=True, **self.sharding
        )
        log.info_once("moeq runs the %s experts on its %s backend.", str(self.source.scheme), moe.backend)
        if not moe.capturable:
            _turn_off_cuda_graphs(moe.backend)
        # The runner gathers the batches of data-parallel ranks, each padded for sequence parallelism.
        max_tokens = self.moe.dp_size * self.moe.pcp_size * (self.moe.max_num_tokens + self.moe.sp_size - 1)
        moe.warm_up(max_tokens, self.moe.experts_per_token, self.moe.in_dtype)

    def apply(self, layer: RoutedExperts, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared: Any) -> Tensor:
        """Return this rank's part of the routed sum. vLLM's runner adds the shared experts and the other ranks."""
        if torch.compiler.is_compiling():  # only on a CPU; elsewhere this call is inside one of vLLM's custom ops
            return _run_experts_op(x, topk_ids, topk_weights, layer.layer_name)
        return layer.fused_moe.run_experts(x, topk_ids.int(), topk_weights.float())


def moe_method(layer: RoutedExperts, prefix: str, checkpoint: Checkpoint) -> MoeqMoEMethod | None:
    """Return the method for vLLM's layer `prefix`, or None for one that moeq keeps as it is, such as an MTP layer."""
    index = decoder_layer(prefix)
    source = next((source for source in checkpoint.layers if source.index == index), None)
    return None if source is None else MoeqMoEMethod(layer, checkpoint, source)


def _turn_off_cuda_graphs(backend: str) -> None:
    compilation = get_current_vllm_config().compilation_config
    if compilation.cudagraph_mode != CUDAGraphMode.NONE:
        log.warning("CUDA graphs are off, since moeq's %s backend waits for the device.", backend)
        compilation.cudagraph_mode = CUDAGraphMode.NONE


@torch.library.custom_op("moeq::vllm_run_experts", mutates_args=())
def _run_experts_op(x: Tensor, topk_ids: Tensor, topk_weights: Tensor, layer_name: str) -> Tensor:
    layer = get_forward_context().no_compile_layers[layer_name].routed_experts
    return layer.quant_method.apply(layer, x, topk_weights, topk_ids)


_run_experts_op.register_fake(lambda x, *_: x.new_empty(x.shape))
