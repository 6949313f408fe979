"""Layer sensitivity: the KL that rounding each layer adds, estimated for all from one pass forward and one back.

A small change d in the logits adds dᵀ F d / 2, where F is the Fisher matrix of the source's distribution. A random
vector with covariance F, sent backwards, gives a gradient g at each layer's output, and an error e there then adds
(g · e)² / 2 on average.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from moeq.checkpoint.reader import Checkpoint
from moeq.errors import RunError
from moeq.formats.schemes import Scheme
from moeq.modeling.failures import unsupported_on_failure
from moeq.modeling.layerwise import HiddenStates, LayerActivations, LayerwiseModel
from moeq.modeling.source_experts import gather_inputs, read_mlp, rounded_output, run_source_experts, tokens_by_expert
from moeq.modeling.threads import map_experts


class Flow(NamedTuple):
    """A tensor and the gradient that flows back into it, if any does."""

    tensor: Tensor
    gradient: Tensor | None


def sensitivities(
    model: LayerwiseModel, windows: Tensor, schemes: Sequence[Scheme], first_tokens: bool = True
) -> Iterator[tuple[int, list[float]]]:
    """Yield each MoE layer's index, last first, and the KL per token that RTN to each of `schemes` would add there.

    Without `first_tokens`, the errors at each window's first token are left out. The backward pass runs each layer
    again from its saved input, so that only one layer's graph is ever held.
    """
    source, visited = model.checkpoint, []
    with model.start(windows) as forward:
        for activations in forward:
            activations.output = run_source_experts(source, activations)
            visited.append((activations.hidden_states, activations.output))
        later = _as_leaves(forward.hidden_states)
    _probe_logits(model, windows, later)

    while visited:
        hidden_states, output = visited.pop()
        hidden_states = _as_leaves(hidden_states)
        with (
            model.start(windows, hidden_states, until=later.layer_index, gradients=True) as forward,
            torch.enable_grad(),
        ):
            for activations in forward:
                activations.output = output.requires_grad_()
            ends = _floats(forward.hidden_states)
        flows = [Flow(end, leaf.grad) for end, leaf in zip(ends, _floats(later), strict=True)]
        _backward(source, flows, [output], retain_graph=True)
        assert output.grad is not None
        costs, input_flows = _through_experts(source, activations, output.grad, schemes)
        _backward(source, [*flows, *input_flows], _floats(hidden_states))
        by_position = costs.view(len(schemes), *windows.shape, -1).sum((1, 3))
        counted = by_position if first_tokens else by_position[:, 1:]
        yield activations.layer.index, (counted.sum(1) / (2 * windows.numel())).tolist()
        later = hidden_states


def _as_leaves(hidden_states: HiddenStates) -> HiddenStates:
    """Return the hidden states cut from their graph, as leaves that collect gradients."""
    outputs = tree_map_only(Tensor, lambda t: t.detach().requires_grad_(t.is_floating_point()), hidden_states.outputs)
    return replace(hidden_states, outputs=outputs)


def _floats(hidden_states: HiddenStates) -> list[Tensor]:
    leaves = tree_leaves(hidden_states.outputs)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()]


def _backward(source: Checkpoint, flows: Sequence[Flow], leaves: list[Tensor], retain_graph: bool = False) -> None:
    """Send the gradients of `flows` backwards, and add them to the `grad` of `leaves`."""
    live = [flow for flow in flows if flow.tensor.requires_grad and flow.gradient is not None]
    if leaves:
        with unsupported_on_failure(source, "take gradients through", RunError):
            tensors, gradients = zip(*live, strict=True)
            torch.autograd.backward(tensors, gradients, retain_graph=retain_graph, inputs=leaves)


def _probe_logits(model: LayerwiseModel, windows: Tensor, last: HiddenStates) -> None:
    """Send a random vector, whose covariance is the Fisher matrix, from the logits back to the last hidden states."""
    generator = torch.Generator().manual_seed(0)
    with model.start(windows, last, gradients=True) as forward, torch.enable_grad():
        for chunk in forward.logits():
            probs = chunk.values.detach().softmax(1)
            signs = torch.randint(2, probs.shape, generator=generator, dtype=torch.int8).to(probs.device) * 2 - 1
            noise = probs.sqrt() * signs
            flow = Flow(chunk.values, noise - probs * noise.sum(1, keepdim=True))
            # The chunks share the final norm's graph.
            _backward(model.checkpoint, [flow], _floats(last), retain_graph=True)


def _through_experts(
    source: Checkpoint, activations: LayerActivations, gradient: Tensor, schemes: Sequence[Scheme]
) -> tuple[Tensor, list[Flow]]:
    """Return the sums [schemes, T] of (g · e)² over a layer's experts, and the gradients of the experts' inputs.

    `gradient` [T, H] is g, at the experts' output. A thread holds only one expert's graph at a time.
    """
    routed_by_expert = tokens_by_expert(activations)

    def run(index: int) -> tuple[Tensor, Tensor, Tensor]:
        routed, mlp = routed_by_expert[index], read_mlp(source, activations.layer, index, gradient.device)
        x = activations.x.detach()[routed.tokens].requires_grad_()
        topk_weights = activations.topk_weights.detach()[routed][:, None].requires_grad_()
        with torch.enable_grad():
            own = replace(activations, x=x, topk_weights=topk_weights, topk_ids=torch.zeros_like(topk_weights))
            rows, output_weights = gather_inputs(own, tokens_by_expert(own)[0])
            output = mlp(rows)
            x_grad, weights_grad = torch.autograd.grad(
                output * output_weights, (x, topk_weights), gradient[routed.tokens]
            )
        rows, output = rows.detach(), output.detach()
        output_grad = gradient[routed.tokens] * output_weights.detach()
        effects = [((rounded_output(mlp, rows, scheme) - output) * output_grad).sum(1) for scheme in schemes]
        return torch.stack(effects).double().square(), x_grad, weights_grad

    costs = gradient.new_zeros(len(schemes), len(gradient), dtype=torch.float64)
    x_grads, weights_grads = torch.zeros_like(activations.x), torch.zeros_like(activations.topk_weights)
    results = map_experts(activations.layer, gradient.device, run, range(len(routed_by_expert)))
    with source.prefetch(source.expert_ranges(activations.layer)):
        for routed, (cost, x_grad, weights_grad) in zip(routed_by_expert, results, strict=True):
            costs.index_add_(1, routed.tokens, cost)
            x_grads.index_add_(0, routed.tokens, x_grad)
            weights_grads[routed] = weights_grad[:, 0]
    return costs, [Flow(activations.x, x_grads), Flow(activations.topk_weights, weights_grads)]
