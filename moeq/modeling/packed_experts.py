"""A layer's routed experts in FusedMoE, with the routing left to the transformers model."""

from collections.abc import Callable
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor, nn

from moeq.checkpoint.layers import Layer
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.to_torch import load_experts
from moeq.families import activation_of
from moeq.formats.casts import dequantize
from moeq.formats.moe import Routing
from moeq.formats.schemes import Scheme
from moeq.formats.tensor import Expert
from moeq.loading.fused_moe import FusedMoE
from moeq.quantizers.hadamard import rotate
from moeq.runtime.backends.registry import BackendRequest
from moeq.runtime.expert_stack import ExpertStack
from moeq.runtime.router import Router


class PackedExperts(nn.Module):
    """A layer's experts in FusedMoE, which take x of any float type and can move between the CPU and a GPU."""

    def __init__(self, experts: ExpertStack, weight_on_input: bool, backend: BackendRequest) -> None:
        super().__init__()
        self.weight_on_input, self.backend_request = weight_on_input, backend
        self.pack(experts)

    def pack(self, experts: ExpertStack) -> None:
        """Hold `experts` from now on, packed for the first requested backend that runs on their device."""
        router = Router(Routing(1, weight_on_input=True), None) if self.weight_on_input else None
        self.moe = FusedMoE(experts, router, backend=self.backend_request)

    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        """Return the experts' weighted sum [T, H], in the type of `x`."""
        inputs = x
        if x.dtype == torch.float32 and x.dtype not in self.moe.input_dtypes:
            inputs = x.bfloat16()
        return self.moe.run_experts(inputs, topk_ids, topk_weights).to(x.dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Carry out `.to()` and its kin. On another kind of device, the experts are packed for its backend."""
        probe = next(self.buffers()).new_empty(0)
        device = fn(probe).device
        if device.type == probe.device.type or probe.is_meta:
            return super()._apply(fn, recurse)
        experts = self.moe.routed.unpack()  # type: ignore[operator]
        self.pack(replace(experts, weights=experts.weights.map(lambda part: part.to(device))))
        return self


def load_packed_experts(
    checkpoint: Checkpoint,
    layer: Layer,
    device: torch.device | str,
    *,
    weight_on_input: bool,
    backend: BackendRequest,
    weights: Expert[Tensor] | None = None,
    scheme: Scheme | None = None,
) -> PackedExperts:
    """Return FusedMoE on the checkpoint's experts of `layer`, or else on the stacked `weights` of `scheme`."""
    weights = weights or load_experts(checkpoint, layer, device=device)
    experts = ExpertStack(weights, scheme or layer.scheme, activation_of(checkpoint.config, layer.index))
    return PackedExperts(experts, weight_on_input, backend)


def float_weights(expert: Expert[Tensor], scheme: Scheme) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return an expert's float32 weights [N, K], with any rotation undone, and biases [N, 1], by projection."""
    weights = {name: dequantize(matrix) for name, matrix in expert.projections.items()}
    weights["down"] = rotate(weights["down"], scheme.down_rotation)
    return weights, {name: matrix.bias for name, matrix in expert.projections.items() if matrix.bias is not None}
