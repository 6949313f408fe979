"""The keywords that `from_tensors` and `from_quantized` share: all of a layer but its routed experts' weights."""

from dataclasses import dataclass

from torch import Tensor

from moeq.errors import MoeqError
from moeq.formats.moe import Activation, Routing
from moeq.loading.from_floats import GateUpDown
from moeq.runtime.backends.registry import BackendRequest
from moeq.runtime.checks import check_activation, check_routing, check_tensor
from moeq.runtime.expert_stack import ExpertStack
from moeq.runtime.layer import RoutingFunction
from moeq.runtime.router import Router


@dataclass(frozen=True, kw_only=True)
class LayerOptions:
    """The keywords of `from_tensors` and `from_quantized` for the activation, router, shared expert and backend.

    activation                  "silu", "gelu", "gelu_tanh", "relu", "relu2" or "situ"
    alpha, limit, up_offset     clamped SwiGLU; gpt-oss has 1.702, 7 and 1
    top_k                       the experts for each token; without it the layer has no router
    router_weight, router_bias  [E, H] and [E]; without a weight, pass the logits to each call
    correction_bias             [E], added to the scores only to choose the experts
    scoring                     "softmax", "sigmoid" or "sqrtsoftplus"
    renormalize, routed_scale   whether the chosen weights are made to add up to 1, and a factor on them
    groups, top_groups          grouped top-k; a group ranks by its best expert, or with `correction_bias` its best two
    weight_on_input             weights each expert's input and not its output, as Llama-4 does
    routing_function            maps (x, logits) to (ids, weights), in place of the router's choice
    shared, shared_gate         a shared expert's gate, up and down, and a sigmoid gate [1, H] on its output
    quantize_shared             gives the shared expert the routed ones' scheme
    expert_map                  each expert's place in these tensors, or -1 where it is absent
    count_tokens                keeps each expert's number of tokens in `expert_counts`
    backend                     "auto", "torch", "triton", "cpu" or "aiter"
    """

    activation: str = "silu"
    alpha: float = 1.0
    limit: float | None = None
    up_offset: float = 0.0
    top_k: int | None = None
    router_weight: Tensor | None = None
    router_bias: Tensor | None = None
    correction_bias: Tensor | None = None
    scoring: str = "softmax"
    renormalize: bool = True
    routed_scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    weight_on_input: bool = False
    routing_function: RoutingFunction | None = None
    shared: GateUpDown | None = None
    shared_gate: Tensor | None = None
    quantize_shared: bool = False
    expert_map: Tensor | None = None
    count_tokens: bool = False
    backend: BackendRequest = "auto"

    def build_activation(self) -> Activation:
        """Return the experts' activation, after checking it."""
        activation = Activation(self.activation, self.alpha, self.limit, up_offset=self.up_offset)
        check_activation(activation)
        return activation

    def build_router(self, routed: ExpertStack) -> Router | None:
        """Return the router, after checking its tensors against the experts' sizes, or None if there is no `top_k`."""
        parts = (self.router_weight, self.router_bias, self.correction_bias)
        if self.top_k is None:
            if self.weight_on_input or any(part is not None for part in parts):
                raise MoeqError("A router needs top_k, the number of experts for each token.")
            return None
        routing = Routing(
            self.top_k,
            self.scoring,
            self.renormalize,
            scale=self.routed_scale,
            groups=self.groups,
            top_groups=self.top_groups,
            group_best=1 if self.correction_bias is None else 2,  # as in the grouped top-k of vLLM and SGLang
            weight_on_input=self.weight_on_input,
        )
        num_experts = routed.num_experts if self.expert_map is None else len(self.expert_map)
        check_routing(routing, num_experts)
        check_tensor("router_weight", self.router_weight, num_experts, routed.hidden_size)
        check_tensor("router_bias", self.router_bias, num_experts)
        check_tensor("correction_bias", self.correction_bias, num_experts)
        weight, bias, correction_bias = (None if part is None else part.detach() for part in parts)
        return Router(routing, weight, bias, correction_bias)

    def build_shared_gate(self, routed: ExpertStack) -> Tensor | None:
        """Return the shared expert's gate, after checking it."""
        if self.shared_gate is None:
            return None
        check_tensor("shared_gate", self.shared_gate, 1, routed.hidden_size)
        if self.shared is None:
            raise MoeqError("shared_gate weights a shared expert. Give shared=(gate, up, down) as well.")
        return self.shared_gate.detach()
