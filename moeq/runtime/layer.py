"""The MoE layer: a router, routed experts and shared experts as one module."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from moeq.errors import MoeqError
from moeq.runtime.arguments import batched_ids, checked_topk, experts_input, float_tokens, row_per_token
from moeq.runtime.backends.choice import Workload, choose_and_pack
from moeq.runtime.backends.registry import BackendRequest
from moeq.runtime.backends.route_check import checked_route
from moeq.runtime.backends.self_check import Call
from moeq.runtime.checks import check_shape
from moeq.runtime.expert_stack import ExpertStack, cut_shared_expert
from moeq.runtime.fused_experts import FusedExperts
from moeq.runtime.parallel.dispatch import AllReduce, Dispatch, ParallelContext, ParallelExperts, PartialSum
from moeq.runtime.router import HashRouter, Router
from moeq.runtime.stored_stack import AnyStack
from moeq.runtime.tokens import Tokens
from moeq.runtime.warm_up import warm_up

RoutingFunction = Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor]]
"""A function from tokens [T, H] and their logits [T, E], where there are any, to top-k ids and weights [T, k]."""
USUAL_TOP_K = 2
"""The top-k at which a backend checks itself for a layer that has no router."""


class MoELayer(nn.Module):
    """One MoE layer for inference, which computes after(routed experts(before(x))) + shared experts(x).

    A router may score more experts than are routed. The ids past the routed experts stand for the shared experts where
    there are any, and otherwise for zero-computation experts, which return their input.
    """

    shared_gate: Tensor | None
    expert_map: Tensor | None
    expert_counts: Tensor | None
    """The number of this rank's tokens, int64 [E], that chose each routed expert, if the layer counts them."""

    def __init__(
        self,
        experts: AnyStack,
        router: Router | None = None,
        shared: ExpertStack | None = None,
        shared_gate: Tensor | None = None,
        backend: BackendRequest = "auto",
        *,
        shared_weight: float = 1.0,
        fuse_shared: bool = True,
        before: Sequence[nn.Module] = (),
        after: Sequence[nn.Module] = (),
        routing_function: RoutingFunction | None = None,
        expert_map: Tensor | None = None,
        parallel: ParallelContext | None = None,
        count_tokens: bool = False,
    ) -> None:
        """Pack the routed `experts` and the shared ones for a backend that can run them all.

        shared_gate    [1, H]; the sigmoid of its product with a token multiplies the shared expert's output
        shared_weight  a constant that multiplies the shared expert's output too
        fuse_shared    whether the shared expert may run among the routed ones, as extra experts
        expert_map     [all experts]; each one's place in `experts`, or -1 where it is absent
        parallel       the group of ranks, where `experts` is one rank's share, as `shared` is with its `cut_shared`
        count_tokens   whether each call adds to `expert_counts`
        """
        super().__init__()
        routed = experts.outline
        self.router, self.routing_function, self.shared_weight = router, routing_function, shared_weight
        self.before, self.after = nn.ModuleList(before), nn.ModuleList(after)

        self.hidden_size = routed.hidden_size
        """The width of the routed experts' input, which `before` can make other than that of the layer's input."""
        self.num_experts = routed.num_experts
        """The number of routed experts, those on other ranks and those absent from `expert_map` included."""
        if parallel is not None:
            self.num_experts = parallel.partition.num_experts
        elif expert_map is not None:
            expert_map = _checked_expert_map(expert_map, routed)
            self.num_experts = len(expert_map)
        self.num_logits, self.input_size = self.num_experts, self.hidden_size
        if router is not None and router.weight is not None:
            self.num_logits, self.input_size = router.weight.shape

        weight_on_input = router is not None and router.routing.weight_on_input
        all_local = expert_map is None and parallel is None
        plain = not (before or after or weight_on_input) and self.num_logits == self.num_experts and shared_weight == 1
        may_fuse = fuse_shared and all_local and plain
        pieces = cut_shared_expert(shared, routed) if shared is not None and may_fuse else None
        self.num_fused_shared = 0 if pieces is None else pieces.num_experts
        """The number of extra experts, after the routed ones, that stand for the shared expert."""
        if pieces is not None:
            experts, shared = experts.followed_by(pieces), None
            expert_map = torch.arange(self.num_experts, dtype=torch.int32, device=routed.device)  # hides the extra ones

        top_k = USUAL_TOP_K if router is None else router.routing.top_k
        has_absent = self.num_experts > routed.num_experts if parallel is None else parallel.has_absent_experts
        calls = {Call(k, has_absent, weight_on_input) for k in (top_k, top_k + self.num_fused_shared)}
        if parallel is not None and parallel.sends_quantized_tokens:
            calls.add(Call(top_k, True, weight_on_input, sends_codes=True))
        workloads = [Workload(experts, sorted(calls))]
        if shared is not None:
            workloads.append(Workload(shared, [Call(top_k if self.num_logits > self.num_experts else 1)]))
        chosen, packed = choose_and_pack(backend, workloads)
        self.backend, self.input_dtypes = chosen.name, chosen.input_dtypes
        self._backend_route = checked_route(chosen, router, self.num_logits, routed.device)
        self.capturable = chosen.capturable

        local = FusedExperts(packed[0], chosen, weight_on_input)
        self.routed: nn.Module = local if parallel is None else ParallelExperts(local, parallel)
        self.parallel = parallel
        self.shared = None if shared is None else FusedExperts(packed[1], chosen)
        self.register_buffer("shared_gate", shared_gate)
        self.register_buffer("expert_map", expert_map)
        with torch.inference_mode(False):  # or else only inference mode could add to the counts
            counts = torch.zeros(self.num_experts, dtype=torch.int64, device=routed.device) if count_tokens else None
        self.register_buffer("expert_counts", counts, persistent=False)

    def forward(
        self,
        x: Tensor,
        router_logits: Tensor | None = None,
        *,
        token_ids: Tensor | None = None,
        dispatch: str | None = None,
    ) -> Tensor:
        """Return the layer's output [..., H] for x [..., H].

        `router_logits` [..., E] replace the router's own. Only a hash router reads `token_ids` [...]. Among ranks,
        `dispatch` replaces the layer's own for this call.
        """
        tokens, chosen = float_tokens(x, self.input_size, self._local_experts.device), self._dispatch_named(dispatch)
        if router_logits is not None:
            router_logits = row_per_token("router_logits", router_logits, tokens, self.num_logits)
        topk_ids, topk_weights = self._select_experts(tokens, router_logits, token_ids)
        self._count(topk_ids)
        if self.num_fused_shared:
            return self._run_with_fused_shared(tokens, topk_ids, topk_weights).view(x.shape)

        extra_ids = None
        if self.num_logits > self.num_experts:
            extra_ids = (topk_ids - self.num_experts).clamp(min=-1)
            topk_ids = topk_ids.masked_fill(extra_ids >= 0, -1)
        sums_last = chosen is AllReduce and self.parallel is not None and self.parallel.cut_shared
        out = self._run_block(tokens, topk_ids, topk_weights, PartialSum if sums_last else chosen)
        if self.shared is not None:
            shared_ids, shared_weights = extra_ids, topk_weights
            if shared_ids is None:
                shared_weights = self._shared_weights(tokens)
                shared_ids = torch.zeros_like(shared_weights, dtype=torch.int32)
            out = out + self.shared(tokens, shared_ids, shared_weights)
        elif extra_ids is not None:
            identity_weights = topk_weights.masked_fill(extra_ids < 0, 0).sum(-1, keepdim=True)
            out = out + tokens * identity_weights.to(out.dtype)
        if sums_last:  # one all-reduce serves the routed experts and the shared one
            out = cast(ParallelExperts, self.routed).all_reduce(out)
        return out.view(x.shape)

    def run_experts(
        self,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        *,
        x_scale: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
        dispatch: str | None = None,
    ) -> Tensor:
        """Return the routed experts' output [..., H] alone, for x [..., H] and top-k ids and weights [..., k].

        An id of -1 adds nothing. With `x_scale` [..., groups], x holds codes, which are used as they are, and the
        output is of `out_dtype`, or else bf16.
        """
        tokens = experts_input(x, x_scale, out_dtype, self._local_experts)
        topk_ids, topk_weights = checked_topk(topk_ids, topk_weights, tokens)
        out = self._run_routed(tokens, topk_ids, topk_weights, self._dispatch_named(dispatch))
        self._count(topk_ids)
        return out if x.dim() == 2 else out.view(*x.shape[:-1], self.hidden_size)

    def run_batched(
        self, x: Tensor, counts: Tensor, *, x_scale: Tensor | None = None, out_dtype: torch.dtype | None = None
    ) -> Tensor:
        """Return each local expert's unweighted output [E, capacity, H] for the first `counts` [E] of its rows of x.

        This is for a caller whose own low-latency dispatch has filled x [E, capacity, H]. The other rows give zeros.
        """
        experts = self._local_experts
        ids = batched_ids(x, counts, experts.template.num_experts - self.num_fused_shared)
        out = experts(experts_input(x, x_scale, out_dtype, experts), ids, torch.ones_like(ids, dtype=torch.float32))
        return out.view(*x.shape[:-1], self.hidden_size)

    def quantize_input(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the codes and the `x_scale` [..., groups] to which the routed experts would round x [..., H]."""
        experts = self._local_experts
        tokens = experts.quantize(float_tokens(x, self.hidden_size, experts.device).detach())
        codes, scales = (part.view(*x.shape[:-1], part.shape[1]) for part in (tokens.typed_codes, tokens.scales))
        return codes, scales

    def warm_up(self, max_tokens: int, top_k: int, dtype: torch.dtype = torch.bfloat16) -> None:
        """Compile every kernel that `run_experts` needs for up to `max_tokens`, with int32 ids and float32 weights."""
        if self.parallel is not None and self.parallel.dispatch is not PartialSum:
            raise MoeqError("warm_up moves no tokens between ranks. Use it on a layer with reduce_results=False.")
        experts, expert_map = self._local_experts, self.expert_map
        topk_ids = torch.full((max_tokens, top_k), -1, dtype=torch.int32, device=experts.device)
        if isinstance(self.routed, ParallelExperts):
            topk_ids, expert_map = self.routed.replicas.local_ids(topk_ids)
        warm_up(experts, topk_ids, expert_map, dtype)

    @property
    def overflowed(self) -> int:
        """The number of this rank's tokens that found no room in a masked dispatch. Reading it waits for the GPU."""
        overflowed = self.routed.overflowed if isinstance(self.routed, ParallelExperts) else None
        return 0 if overflowed is None else int(overflowed)

    @property
    def _local_experts(self) -> FusedExperts:
        """The routed experts that this rank holds."""
        routed = self.routed
        return cast(FusedExperts, routed.experts if isinstance(routed, ParallelExperts) else routed)

    def _dispatch_named(self, name: str | None) -> type[Dispatch] | None:
        """Return a call's dispatch, or None if the layer is whole."""
        if self.parallel is not None:
            return self.parallel.dispatch_named(name)
        if name is not None:
            raise MoeqError("dispatch= is for a layer that ranks share. Give from_checkpoint tp= or ep=.")
        return None

    def _count(self, topk_ids: Tensor) -> None:
        """Add a call's choices of routed experts to `expert_counts`. Unlike `bincount`, this never waits for a GPU."""
        if (counts := self.expert_counts) is not None:
            ids = topk_ids.flatten().long()
            known = ids.clamp(0, self.num_experts - 1)
            counts.scatter_add_(0, known, (known == ids).long())

    def _select_experts(self, tokens: Tensor, logits: Tensor | None, token_ids: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the top-k ids and weights [T, k], from the caller's routing function or else from the router."""
        router = self.router
        if self.routing_function is not None:
            if logits is None and router is not None and router.weight is not None:
                logits = router.logits(tokens)
            topk_ids, topk_weights = self.routing_function(tokens, logits)
            return checked_topk(topk_ids, topk_weights, tokens)
        if router is None:
            raise MoeqError("This layer has no known router. Call run_experts with your own ids and weights.")
        if logits is None and router.weight is None:
            raise MoeqError("This layer has no router weight. Pass router_logits after x.")
        if token_ids is not None and isinstance(router, HashRouter):
            check_shape("token_ids", token_ids.flatten(), len(tokens))
            return router.look_up(router.logits(tokens) if logits is None else logits, token_ids.flatten())
        return self._backend_route(router, tokens, logits)

    def _run_routed(
        self, tokens: Tokens, topk_ids: Tensor, topk_weights: Tensor, dispatch: type[Dispatch] | None
    ) -> Tensor:
        """Return the routed experts' output, from this rank's alone or through a dispatch."""
        if dispatch is None:
            return self.routed(tokens, topk_ids, topk_weights, self.expert_map)
        return self.routed(tokens, topk_ids, topk_weights, dispatch)

    def _run_block(
        self, tokens: Tensor, topk_ids: Tensor, topk_weights: Tensor, dispatch: type[Dispatch] | None
    ) -> Tensor:
        """Return after(routed experts(before(tokens)))."""
        if self.before:
            for module in self.before:
                tokens = module(tokens)
            tokens = float_tokens(tokens, self.hidden_size, self._local_experts.device)
        out = self._run_routed(tokens, topk_ids, topk_weights, dispatch)
        for module in self.after:
            out = module(out)
        return out

    def _run_with_fused_shared(self, tokens: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        """Return the routed and shared experts' sum from one call, in which every token takes the extra experts too."""
        first, count = self.num_experts, self.num_fused_shared
        shared_ids = torch.arange(first, first + count, dtype=topk_ids.dtype, device=tokens.device)
        topk_ids = torch.cat([topk_ids, shared_ids.expand(len(tokens), -1)], dim=1)
        topk_weights = torch.cat([topk_weights, self._shared_weights(tokens).expand(-1, count)], dim=1)
        return self.routed(tokens, topk_ids, topk_weights)

    def _shared_weights(self, tokens: Tensor) -> Tensor:
        """Return the weight, float32 [T, 1], of the shared expert's output for each token."""
        if self.shared_gate is None:
            return tokens.new_full((len(tokens), 1), self.shared_weight, dtype=torch.float32)
        gate = (tokens @ self.shared_gate.T.to(tokens.dtype)).sigmoid().float()
        return gate * self.shared_weight

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *others: Any) -> None:
        """Check the experts' part of a state before any of it is loaded, so that a refusal leaves the layer whole."""
        for name, module in self.named_modules():
            if isinstance(module, FusedExperts):
                module.check_state(state_dict, f"{prefix}{name}.")
        super()._load_from_state_dict(state_dict, prefix, *others)


def _checked_expert_map(expert_map: Tensor, routed: ExpertStack) -> Tensor:
    """Return a caller's expert map as int32 on the experts' device, after checking its values."""
    is_integer_vector = expert_map.dim() == 1 and not expert_map.is_floating_point()
    if not is_integer_vector or ((expert_map < -1) | (expert_map >= routed.num_experts)).any():
        last = routed.num_experts - 1
        raise MoeqError(f"expert_map must hold one integer for each expert: 0 to {last}, or -1 if absent.")
    return expert_map.to(routed.device, torch.int32).contiguous()
