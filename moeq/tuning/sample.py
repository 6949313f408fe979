"""Seeded tokens for a layer, with what the torch backend makes of them and how far a kernel may stray from that."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moeq.formats.elements import FP16
from moeq.formats.schemes import QuantSpec
from moeq.runtime.backends import reference
from moeq.runtime.backends.self_check import NUM_TOKENS, error_bound, token_errors
from moeq.runtime.expert_stack import ExpertStack


@dataclass(frozen=True)
class Traffic:
    """How tokens reach a stack of experts."""

    top_k: int
    num_global_experts: int
    """The number of experts that tokens choose among. Under expert parallelism, the stack holds only some."""
    weight_on_input: bool = False
    num_shared: int = 0
    """The number of experts, at the stack's end, that every token takes. They count in `top_k`."""
    skewed: bool = False
    """Whether the experts' popularity follows Zipf's law. If not, all are equally likely."""


class Sample:
    """Gaussian tokens with their routing and their expected outputs. A call of n tokens takes the first n.

    The output that is expected has unrounded activations, since any valid rounding is equally near to that. Static
    scales may clip, so under those it is the output with activations rounded.
    """

    def __init__(self, experts: ExpertStack, traffic: Traffic, max_tokens: int) -> None:
        self.traffic = traffic
        self.x, self.topk_ids, self.topk_weights = random_inputs(experts, traffic, max(max_tokens, NUM_TOKENS))
        self.expert_map = _expert_map(self.topk_ids, experts.num_experts, traffic.num_global_experts)

        spec = experts.scheme.activations
        self.expected = self._reference(experts, None)
        rounding_error = 0.0
        if spec is not None:
            rounding_error = self.error_of(self._reference(experts, replace(spec, static=False)))
        if experts.scheme.static:
            self.expected = self._reference(experts, spec)
        self.bound = error_bound(rounding_error, traffic.top_k)
        """The relative error in a token that rounding to bf16, and to the scheme's activations, can explain."""

    def inputs(self, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return x, `topk_ids` and `topk_weights` for a call of so many tokens."""
        return self.x[:tokens], self.topk_ids[:tokens], self.topk_weights[:tokens]

    def error_of(self, result: Tensor) -> float:
        """Return the relative L2 error of a call's worst token."""
        return float(token_errors(result, self.expected[: len(result)].float()).max())

    def _reference(self, experts: ExpertStack, activations: QuantSpec | None) -> Tensor:
        """Return the torch backend's output for all the tokens, with activations rounded to this spec."""
        return reference.fused_experts(
            self.x,
            reference.pack(replace(experts, scheme=replace(experts.scheme, activations=activations))),
            self.topk_ids,
            self.topk_weights,
            expert_map=self.expert_map,
            weight_on_input=self.traffic.weight_on_input,
        )


def random_inputs(experts: ExpertStack, traffic: Traffic, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return Gaussian x, with the int32 `topk_ids` and float32 `topk_weights` of Gaussian logits."""
    generator = torch.Generator(experts.device).manual_seed(0)

    def gaussian(columns: int) -> Tensor:
        return torch.randn(tokens, columns, generator=generator, dtype=torch.float32, device=experts.device)

    logits = gaussian(traffic.num_global_experts)
    if traffic.skewed:
        logits -= torch.arange(1, traffic.num_global_experts + 1, device=experts.device).log()
    scores = logits.clone()
    scores[:, traffic.num_global_experts - traffic.num_shared :] = torch.inf
    topk_ids = scores.topk(traffic.top_k).indices
    dtype = torch.float16 if experts.weights.up.spec.element == FP16 else torch.bfloat16
    return gaussian(experts.hidden_size).to(dtype), topk_ids.int(), logits.gather(1, topk_ids).softmax(-1)


def _expert_map(topk_ids: Tensor, num_experts: int, num_global_experts: int) -> Tensor | None:
    """Return the map of a rank that holds the first token's best expert, so that even one token gives it work."""
    if num_experts == num_global_experts:
        return None
    places = (torch.arange(num_global_experts, device=topk_ids.device) - topk_ids[0, 0]) % num_global_experts
    return places.masked_fill(places >= num_experts, -1).int()
