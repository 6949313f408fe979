"""FusedMoE: a router, routed experts and shared experts as one module."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from moeq.errors import MoeqError
from moeq.formats.moe import Activation, Routing
from moeq.runtime.backends.registry import choose_backend
from moeq.runtime.experts import Experts, with_shared
from moeq.runtime.fused_experts import FusedExperts
from moeq.runtime.router import Router
from moeq.runtime.tensors import FLOATS, build_experts, check_rules, check_shape, check_tensor, chosen_scheme

RoutingFunction = Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor]]
"""Tokens [T, H] and their logits [T, E], where there are any, to ids and weights [T, k]."""

Projections = Sequence[Tensor | None]
"""Of gate, up and down."""


class FusedMoE(nn.Module):
    """One MoE layer, for inference. Build it with `from_checkpoint` or `from_tensors`; the constructor is internal."""

    shared_gate: Tensor | None
    expert_map: Tensor | None

    def __init__(
        self,
        routed: Experts,
        router: Router | None = None,
        shared: Experts | None = None,
        shared_gate: Tensor | None = None,
        backend: str = "auto",
        *,
        expert_map: Tensor | None = None,
        routing_function: RoutingFunction | None = None,
    ) -> None:
        """`shared` is a stack of one expert; `shared_gate` [1, H] weights it by a sigmoid of the token.

        `expert_map` [all experts] gives each one's place in `routed`, or -1 where it is absent.
        """
        super().__init__()
        chosen = choose_backend(backend, [routed] if shared is None else [routed, shared])
        self.backend, self.input_dtypes, self._route = chosen.name, chosen.input_dtypes, chosen.route
        self.router, self.routing_function = router, routing_function
        self.hidden_size = routed.hidden_size
        self.num_experts = routed.count if expert_map is None else len(expert_map)
        on_input = router is not None and router.rule.weight_on_input
        expert_map = None if expert_map is None else _checked_map(expert_map, routed)

        self.fused_shared = 0
        """How many extra experts, after the routed ones, stand for the shared expert."""
        if shared is not None and expert_map is None and not on_input and (both := with_shared(routed, shared)):
            self.fused_shared = both.count - routed.count
            routed, shared = both, None
            expert_map = torch.arange(self.num_experts, dtype=torch.int32, device=routed.device)  # hides them
        self.routed: nn.Module = FusedExperts(routed, chosen, on_input)
        self.shared = None if shared is None else FusedExperts(shared, chosen)
        self.register_buffer("shared_gate", shared_gate)
        self.register_buffer("expert_map", expert_map)

    @classmethod
    def from_checkpoint(
        cls,
        path: str | os.PathLike[str],
        layer: int = 0,
        device: str | torch.device | None = None,
        backend: str = "auto",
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
        """One MoE layer of a folder or Hub id, in any layout or format. The device defaults to the GPU, if any.

        The keywords from `tp` on share the layer out among ranks, as docs/parallel.md describes.
        """
        from moeq.loading.block import load_moe, opened

        arguments = opened(path, revision), layer, _checked_device(device), backend, routing_function
        if tp == ep == 1 and all(option is None for option in (dispatch, capacity, placement, group)):
            return load_moe(*arguments)
        from moeq.loading.parallel import load_parallel

        return load_parallel(*arguments, tp, ep, dispatch, capacity, placement, group)

    @classmethod
    def from_tensors(
        cls,
        gate: Tensor | None,
        up: Tensor,
        down: Tensor,
        *,
        biases: Projections | None = None,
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
        shared: Projections | None = None,
        shared_gate: Tensor | None = None,
        quantize_shared: bool = False,
        expert_map: Tensor | None = None,
        backend: str = "auto",
    ) -> "FusedMoE":
        """A layer on the device of gate and up [E, I, H] and down [E, H, I], quantized to `scheme` if one is named.

        docs/fused-moe.md describes each option.
        """
        rule = Activation(activation, alpha, limit, up_offset=up_offset)
        rounding = chosen_scheme(scheme, group_size, input_scales is not None)
        routed = build_experts((gate, up, down), biases, rounding, rule, input_scales)
        count, hidden = routed.count if expert_map is None else len(expert_map), routed.hidden_size

        router_parts = (router_weight, router_bias, correction_bias)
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
            router = Router(routing, *(None if part is None else part.detach() for part in router_parts))
        elif weight_on_input or any(part is not None for part in router_parts):
            raise MoeqError("A router needs top_k, the number of experts for each token.")
        check_rules(router.rule if router else None, rule, count)
        check_tensor("router_weight", router_weight, count, hidden)
        check_tensor("router_bias", router_bias, count)
        check_tensor("correction_bias", correction_bias, count)
        check_tensor("shared_gate", shared_gate, 1, hidden)

        always = None
        if shared is not None:
            stacked = [None if weight is None else weight[None].to(routed.device) for weight in shared]
            scheme_and_scales = (rounding, input_scales) if quantize_shared else (None, None)
            always = build_experts(stacked, None, scheme_and_scales[0], rule, scheme_and_scales[1])
            check_shape("The shared expert's up", shared[1], always.intermediate_size, hidden)
        elif shared_gate is not None:
            raise MoeqError("shared_gate weights a shared expert. Give shared=(gate, up, down) as well.")
        shared_gate = None if shared_gate is None else shared_gate.detach()
        moe = cls(
            routed, router, always, shared_gate, backend, expert_map=expert_map, routing_function=routing_function
        )
        return moe.to(routed.device)

    def forward(self, x: Tensor, router_logits: Tensor | None = None) -> Tensor:
        """x [..., H], and optionally logits [..., E], to [..., H]."""
        tokens = self._tokens(x)
        if router_logits is not None:
            router_logits = _rows("router_logits", router_logits, tokens, self.num_experts)
        ids, weights = self._choose(tokens, router_logits)
        if self.shared is None and not self.fused_shared:
            return self.routed(tokens, ids, weights, self.expert_map).view(x.shape)

        gate = tokens.new_ones(len(tokens), 1, dtype=torch.float32)
        if self.shared_gate is not None:
            gate = (tokens @ self.shared_gate.T.to(x.dtype)).sigmoid().float()
        if self.shared is not None:
            out = self.routed(tokens, ids, weights, self.expert_map)
            return (out + self.shared(tokens, torch.zeros_like(gate, dtype=torch.int32), gate)).view(x.shape)
        extra = torch.arange(self.num_experts, self.num_experts + self.fused_shared, dtype=ids.dtype, device=x.device)
        ids = torch.cat([ids, extra.expand(len(ids), -1)], dim=1)
        weights = torch.cat([weights, gate.expand(-1, self.fused_shared)], dim=1)
        return self.routed(tokens, ids, weights).view(x.shape)

    def run_experts(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        """The routed experts alone: x [..., H], ids and weights [..., k], to [..., H]. An id of -1 adds nothing."""
        tokens = self._tokens(x)
        return self.routed(tokens, *_checked_choice(topk_ids, topk_weights, tokens), self.expert_map).view(x.shape)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *others: Any) -> None:
        """Check the experts' part of a state before any of it is loaded, so that a refusal leaves the layer whole."""
        for name, module in self.named_modules():
            if isinstance(module, FusedExperts):
                module.check_state(state_dict, f"{prefix}{name}.")
        super()._load_from_state_dict(state_dict, prefix, *others)

    def _tokens(self, x: Tensor) -> Tensor:
        if x.dim() == 0 or x.shape[-1] != self.hidden_size or x.dtype not in FLOATS:
            raise MoeqError(f"x is {x.dtype} {list(x.shape)}, but must be floats of shape [..., {self.hidden_size}].")
        if x.device != (device := next(self.routed.buffers()).device):
            raise MoeqError(f"x is on {x.device}, but the layer is on {device}. Move one of them with .to().")
        return x.reshape(-1, self.hidden_size)

    def _choose(self, tokens: Tensor, logits: Tensor | None) -> tuple[Tensor, Tensor]:
        router = self.router
        if self.routing_function is not None:
            if logits is None and router is not None and router.weight is not None:
                logits = router.logits(tokens)
            return _checked_choice(*self.routing_function(tokens, logits), tokens)
        if router is None:
            raise MoeqError("This layer has no known router. Call run_experts with your own ids and weights.")
        if logits is None and router.weight is None:
            raise MoeqError("This layer has no router weight. Pass router_logits after x.")
        return self._route(router, tokens, logits)


def _rows(name: str, tensor: Tensor, tokens: Tensor, width: int) -> Tensor:
    """[..., width] as one row for each token."""
    if tensor.dim() == 0 or tensor.shape[-1] != width or tensor.numel() != len(tokens) * width:
        raise MoeqError(f"{name} has shape {list(tensor.shape)}, but {len(tokens)} tokens need {width} values each.")
    if tensor.device != tokens.device:
        raise MoeqError(f"{name} is on {tensor.device}, but x is on {tokens.device}. Move it with .to().")
    return tensor.reshape(len(tokens), width)


def _checked_choice(ids: Tensor, weights: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    if ids.dtype not in (torch.int32, torch.int64) or not weights.is_floating_point() or ids.dim() == 0:
        raise MoeqError(f"Give int32 or int64 ids [..., k], then float weights; not {ids.dtype}, then {weights.dtype}.")
    return _rows("topk_ids", ids, tokens, ids.shape[-1]), _rows("topk_weights", weights, tokens, ids.shape[-1])


def _checked_map(expert_map: Tensor, routed: Experts) -> Tensor:
    valid = expert_map.dim() == 1 and not expert_map.is_floating_point()
    if not valid or ((expert_map < -1) | (expert_map >= routed.count)).any():
        raise MoeqError(f"expert_map must hold one integer for each expert: 0 to {routed.count - 1}, or -1 if absent.")
    return expert_map.to(routed.device, torch.int32).contiguous()


def _checked_device(device: str | torch.device | None) -> torch.device:
    try:
        chosen = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device in (None, "auto") else device)
    except RuntimeError:
        raise MoeqError(f"Unknown device {device!r}. Use 'cpu', 'cuda' or 'cuda:N'.") from None
    if chosen.type == "cuda" and (chosen.index or 0) >= torch.cuda.device_count():
        raise MoeqError(f"There is no GPU {chosen} on this machine. Use device='cpu'.")
    return chosen
