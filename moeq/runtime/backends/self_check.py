"""The check of a backend against the torch backend, on a few of a layer's own experts, for kernels that are untried.

The backend runs on the whole packed layer, so it picks the kernels that it will serve with. The tokens go to a few
experts only, and those alone are decoded for the torch backend.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from moeq.errors import is_out_of_memory
from moeq.formats.schemes import QuantSpec
from moeq.runtime.backends import reference
from moeq.runtime.backends.base import Backend, PackedWeights, refusal_of_codes
from moeq.runtime.expert_stack import ExpertStack
from moeq.runtime.stored_stack import AnyStack
from moeq.runtime.tokens import Tokens, quantize_tokens

NUM_TOKENS = 32
"""The number of different tokens. A larger call repeats them, and a smaller one takes them in turns."""
FEWEST_EXPERTS = 4
TOKEN_SIZES = (1.0, 0.25, 4.0)
"""The tokens' standard deviations. A missing bias shows in small tokens, and a missing clamp in large ones."""
ROUNDINGS_TO_BF16 = 6
"""How often a kernel may round to bf16 on the way to one expert's output: each matmul's weights, input and sum."""
ALLOWANCE = 1.5
"""The factor by which a kernel's rounding of activations may cost more than the torch backend's.

It may take other scales, such as a power of two above ours, and 32 tokens measure either cost only roughly.
"""


class Call(NamedTuple):
    """How a layer calls `fused_experts`, as far as that sways the choice of kernels."""

    top_k: int
    has_absent_experts: bool = False
    """Whether there is an expert map that is longer than the stack, as under expert parallelism."""
    weight_on_input: bool = False
    sends_codes: bool = False
    """Whether tokens come quantized if the backend takes them so, as from an all-to-all."""


@dataclass(frozen=True)
class Outcome:
    """What a self-check found."""

    failure: str | None
    """What went wrong, or None if the backend passed."""
    error: float | None = None
    """The largest relative error at any number of tokens, or None if the backend raised or gave NaN."""
    bound: float | None = None


def self_check(backend: Backend, experts: AnyStack, packed: PackedWeights, call: Call) -> Outcome:
    """Run `packed`, which holds `experts`, at each of the backend's numbers of tokens, and compare with torch."""
    if call.sends_codes and (
        refusal_of_codes(backend, packed, call.weight_on_input) or packed.template.has_own_input_scales
    ):
        return Outcome(None)
    probe = _Probe(experts, backend.served_scheme(experts.outline).activations, call)
    worst = 0.0
    for count in backend.self_check_tokens(experts.device):
        tokens = f"{count} token{'s' if count > 1 else ''}"
        try:
            error = probe.error_of(backend, packed, count)
        except Exception as raised:
            if is_out_of_memory(raised):
                raise
            return Outcome(f"at {tokens} it raised {type(raised).__name__}: {raised}")
        if not error <= probe.bound:
            failure = f"at {tokens} its error is {error:.3g}, and rounding explains {probe.bound:.3g}"
            return Outcome(failure, error if math.isfinite(error) else None, probe.bound)
        worst = max(worst, error)
    return Outcome(None, worst, probe.bound)


class _Probe:
    """Seeded tokens that are routed to a sample of the experts, with the torch backend's outputs for them.

    A kernel passes if it is near the output with activations rounded as it says that it rounds them, or near the one
    with no rounding. Near means within what that rounding itself costs, and what bf16 does.
    """

    def __init__(self, experts: AnyStack, spec: QuantSpec | None, call: Call) -> None:
        self.call, self.num_experts = call, experts.outline.num_experts
        count = min(max(call.top_k + 1, FEWEST_EXPERTS), self.num_experts)
        indexes = [position * (self.num_experts - 1) // max(count - 1, 1) for position in range(count)]
        sample = _with_layers_input_scales(experts.select(indexes), experts.outline)
        self.x, positions, self.topk_weights = _random_inputs(sample, call.top_k)
        self.input_scale = sample.weights.up.shared_input_scale
        self.topk_ids = positions.new_tensor([*indexes, -1])[positions]

        def expected(activations: QuantSpec | None) -> Tensor:
            packed = reference.pack(replace(sample, scheme=replace(sample.scheme, activations=activations)))
            return reference.fused_experts(
                self.x.float(), packed, positions, self.topk_weights, weight_on_input=call.weight_on_input
            )

        self.unrounded = expected(None)
        self.rounded = self.unrounded if spec is None else expected(spec)
        # A static scale may clip these tokens, which is no part of what the format's precision costs.
        unclipped = expected(replace(spec, static=False)) if spec is not None and spec.static else self.rounded
        self.bound = error_bound(_relative_error(unclipped, self.unrounded), call.top_k)

    def error_of(self, backend: Backend, packed: PackedWeights, count: int) -> float:
        """Return the backend's relative error in calls of `count` tokens."""
        topk_ids, expert_map = self.topk_ids, None
        if self.call.has_absent_experts:  # the first global id is of an absent expert, and stands in for some of the -1
            expert_map = torch.arange(-1, self.num_experts, dtype=torch.int32, device=topk_ids.device)
            topk_ids = (topk_ids + 1).masked_fill((topk_ids < 0).all(1, keepdim=True), -1)
        repeats = math.lcm(count, NUM_TOKENS) // NUM_TOKENS
        batches = (tensor.repeat(repeats, 1).split(count) for tensor in (self.x, topk_ids, self.topk_weights))
        outputs = [
            backend.fused_experts(
                self._as_sent(x, packed),
                packed,
                ids,
                weights,
                expert_map=expert_map,
                weight_on_input=self.call.weight_on_input,
            )
            for x, ids, weights in zip(*batches, strict=True)
        ]
        out = torch.cat(outputs).view(repeats, *self.x.shape)
        return min(_relative_error(out, self.rounded), _relative_error(out, self.unrounded))

    def _as_sent(self, x: Tensor, packed: PackedWeights) -> Tokens:
        spec = packed.template.scheme.activations
        return quantize_tokens(x, spec, self.input_scale) if spec and self.call.sends_codes else x


def _with_layers_input_scales(sample: ExpertStack, layer: ExpertStack) -> ExpertStack:
    """Return a sample with the static input scales that its layer runs on, which may be those of another expert."""
    if layer.has_own_input_scales:
        return sample
    largest = {
        name: scales.max().expand(sample.num_experts, 1, 1)
        for name, scales in layer.tensors.items()
        if name.endswith(".input_scale")
    }
    return sample.with_tensors(sample.tensors | largest)


def _random_inputs(experts: ExpertStack, top_k: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return bf16 tokens, and top-k ids and weights. The last token is padding, and the one before it has a -1."""
    random = torch.Generator().manual_seed(0)

    def uniform(columns: int) -> Tensor:
        return torch.rand(NUM_TOKENS, columns, generator=random, dtype=torch.float32, device="cpu")

    x = uniform(experts.hidden_size).normal_(generator=random)
    x *= x.new_tensor(TOKEN_SIZES).repeat(NUM_TOKENS)[:NUM_TOKENS, None]
    spec, input_scale = experts.scheme.activations, experts.weights.up.shared_input_scale
    if spec is not None and input_scale is not None and not spec.has_global_scale:
        x *= min(float(input_scale) * spec.element.max / float(x.abs().max()), 1)

    topk_ids = uniform(max(experts.num_experts, top_k)).argsort(1)[:, :top_k].int()
    topk_ids[topk_ids >= experts.num_experts] = -1
    topk_ids[-2, 0] = topk_ids[-1] = -1
    topk_weights = (0.25 + uniform(top_k)) / top_k
    return x.bfloat16().to(experts.device), topk_ids.to(experts.device), topk_weights.to(experts.device)


def error_bound(rounding_error: float, top_k: int) -> float:
    """Return the relative error that bf16 explains, together with what rounding activations costs the torch backend."""
    bf16_error = torch.finfo(torch.bfloat16).eps / 2 * math.sqrt(ROUNDINGS_TO_BF16 + top_k)
    return math.hypot(ALLOWANCE * rounding_error, bf16_error)


def token_errors(out: Tensor, expected: Tensor) -> Tensor:
    """Return each token's relative L2 error [..., T]. A token that should be zero must be. NaN becomes infinity."""
    errors = (out - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=torch.finfo(torch.float32).tiny)
    return errors.nan_to_num(math.inf, math.inf)


def _relative_error(out: Tensor, expected: Tensor) -> float:
    """Return the root mean square of the tokens' relative errors, in the worst repeat of `out` [..., T, H]."""
    return float(token_errors(out, expected).square().mean(-1).sqrt().max())
