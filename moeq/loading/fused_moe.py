"""The public `moeq.FusedMoE`: the runtime's MoE layer, with the two ways to build one."""

import os
from collections.abc import Sequence

import torch
from torch import Tensor

from moeq.checkpoint.reader import Checkpoint
from moeq.device import choose_device
from moeq.errors import MoeqError
from moeq.formats.moe import Activation, Routing
from moeq.loading.block import load_block_parts, load_routed
from moeq.loading.from_floats import GateUpDown, build_experts, build_router, build_shared_expert, chosen_scheme
from moeq.loading.parallel import all_reduce_input_scales, load_share, parallel_context
from moeq.runtime.backends.registry import BackendRequest
from moeq.runtime.checks import check_activation, check_tensor
from moeq.runtime.layer import MoELayer, RoutingFunction


class FusedMoE(MoELayer):
    """One MoE layer for inference. Build it with `from_checkpoint` or `from_tensors`; the constructor is internal."""

    @classmethod
    def from_checkpoint(
        cls,
        path: str | os.PathLike[str] | Checkpoint,
        layer: int = 0,
        device: str | torch.device | None = None,
        backend: BackendRequest = "auto",
        *,
        revision: str | None = None,
        routing_function: RoutingFunction | None = None,
        tp: int = 1,
        ep: int = 1,
        dispatch: str | None = None,
        capacity: int | None = None,
        placement: Sequence[Sequence[int]] | None = None,
        group: "torch.distributed.ProcessGroup | None" = None,
    ) -> "FusedMoE":
        """Load one MoE layer from a folder or a Hub id, in any format and layout.

        The device defaults to the GPU, if there is one. The keywords from `tp` on share the layer out among ranks,
        as docs/parallel.md describes; every rank of the group must then make this call, with the same arguments.
        """
        checkpoint = path if isinstance(path, Checkpoint) else Checkpoint.open(os.fspath(path), revision)
        device = _checked_device(device)
        parallel = None
        if tp != 1 or ep != 1 or any(option is not None for option in (dispatch, capacity, placement, group)):
            parallel = parallel_context(
                checkpoint.layer(layer),
                tp=tp,
                ep=ep,
                dispatch=dispatch,
                capacity=capacity,
                placement=placement,
                group=group,
            )
        parts = load_block_parts(checkpoint, layer, device)
        if parallel is None:
            routed = load_routed(checkpoint, layer, device)
        else:
            share = load_share(checkpoint, layer, parallel.partition, parallel.rank, device)
            routed = all_reduce_input_scales(share, group)
        return cls(
            routed,
            parts.router,
            parts.shared,
            parts.shared_gate,
            backend,
            shared_weight=parts.shared_weight,
            fuse_shared=parts.fuse_shared,
            before=parts.before,
            after=parts.after,
            routing_function=routing_function,
            parallel=parallel,
        )

    @classmethod
    def from_tensors(
        cls,
        gate: Tensor | None,
        up: Tensor,
        down: Tensor,
        *,
        biases: GateUpDown | None = None,
        scheme: str | None = None,
        group_size: int | None = None,
        input_scales: tuple[float, float] | None = None,
        activation: str = "silu",
        alpha: float = 1.0,
        limit: float | None = None,
        up_offset: float = 0.0,
        top_k: int | None = None,
        router_weight: Tensor | None = None,
        router_bias: Tensor | None = None,
        correction_bias: Tensor | None = None,
        scoring: str = "softmax",
        renormalize: bool = True,
        routed_scale: float = 1.0,
        groups: int = 1,
        top_groups: int = 1,
        weight_on_input: bool = False,
        routing_function: RoutingFunction | None = None,
        shared: GateUpDown | None = None,
        shared_gate: Tensor | None = None,
        quantize_shared: bool = False,
        expert_map: Tensor | None = None,
        backend: BackendRequest = "auto",
    ) -> "FusedMoE":
        """Build a layer from float weights, on their device: gate and up [E, I, H], and down [E, H, I].

        They are quantized by RTN if a `scheme` is named. docs/fused-moe.md describes each keyword.
        """
        expert_activation = Activation(activation, alpha, limit, up_offset=up_offset)
        check_activation(expert_activation)
        expert_scheme = chosen_scheme(scheme, group_size, static=input_scales is not None)
        routed = build_experts((gate, up, down), biases, expert_scheme, expert_activation, input_scales)

        router = None
        if top_k is not None:
            routing = Routing(
                top_k,
                scoring,
                renormalize,
                scale=routed_scale,
                groups=groups,
                top_groups=top_groups,
                group_best=1 if correction_bias is None else 2,  # as in the grouped top-k of vLLM and SGLang
                weight_on_input=weight_on_input,
            )
            num_experts = routed.num_experts if expert_map is None else len(expert_map)
            router = build_router(routing, router_weight, router_bias, correction_bias, num_experts, routed.hidden_size)
        elif weight_on_input or any(part is not None for part in (router_weight, router_bias, correction_bias)):
            raise MoeqError("A router needs top_k, the number of experts for each token.")

        shared_expert = None
        if shared is not None and quantize_shared:
            shared_expert = build_shared_expert(shared, routed, expert_scheme, input_scales)
        elif shared is not None:
            shared_expert = build_shared_expert(shared, routed)
        if shared_gate is not None:
            check_tensor("shared_gate", shared_gate, 1, routed.hidden_size)
            if shared is None:
                raise MoeqError("shared_gate weights a shared expert. Give shared=(gate, up, down) as well.")
            shared_gate = shared_gate.detach()

        moe = cls(
            routed,
            router,
            shared_expert,
            shared_gate,
            backend,
            expert_map=expert_map,
            routing_function=routing_function,
        )
        return moe.to(routed.device)


def _checked_device(requested: str | torch.device | None) -> torch.device:
    """Return the device for a layer, after checking that this machine has it."""
    if requested is None or requested == "auto":
        # Only the type is taken, so that the layer is on the GPU that the caller's `torch.cuda.set_device` chose.
        return torch.device(torch.device(choose_device("auto")).type)
    try:
        device = torch.device(requested)
    except RuntimeError:
        raise MoeqError(f"Unknown device {requested!r}. Use 'cpu', 'cuda' or 'cuda:N'.") from None
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise MoeqError(f"There is no GPU {device} on this machine. Use device='cpu'.")
    return device
