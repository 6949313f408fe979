"""How much KL each layer's rounding adds, for all layers from one pass forward and one back.

A small change d in the logits adds dᵀ F d / 2, where F is the Fisher matrix of the source's distribution. A random
vector with covariance F, sent backwards, gives a gradient g at each layer's output, and an error e there then adds
(g · e)² / 2 on average.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from moeq.checkpoint.reader import Checkpoint
from moeq.errors import RunError
from moeq.formats.casts import dequantize, unquantized
from moeq.formats.schemes import Scheme
from moeq.modeling.failures import unsupported_on_failure
from moeq.modeling.layerwise import HiddenStates, LayerActivations, LayerwiseModel
from moeq.modeling.source_experts import Mlp, gather_inputs, run_source_experts, tokens_by_expert
from moeq.modeling.threads import map_experts
from moeq.quantizers.rtn import quantize_mlp


def sensitivities(
    model: LayerwiseModel, windows: Tensor, schemes: Sequence[Scheme]
) -> Iterator[tuple[int, list[float]]]:
    """From the last layer back: its index, and the KL a token that nearest rounding to each scheme there would add."""
    source, visited = model.checkpoint, []
    with model.start(windows) as run:
        for step in run:
            step.output = run_source_experts(source, step)
            visited.append((step.hidden_states, step.output))
        later = _as_leaves(run.hidden_states)
    _probe_logits(model, windows, later)

    while visited:
        saved, output = visited.pop()
        saved = _as_leaves(saved)
        with model.start(windows, saved, until=later.layer_index, gradients=True) as run, torch.enable_grad():
            for step in run:
                step.output = output.requires_grad_()
            ends = _floats(run.hidden_states)
        flows = [(end, leaf.grad) for end, leaf in zip(ends, _floats(later), strict=True)]
        _backward(source, flows, [output], keep=True)
        assert output.grad is not None
        costs, inputs = _through_experts(source, step, output.grad, schemes)
        _backward(source, [*flows, *inputs], _floats(saved))
        yield step.layer.index, (costs / (2 * windows.numel())).tolist()
        later = saved


def _as_leaves(saved: HiddenStates) -> HiddenStates:
    outputs = tree_map_only(Tensor, lambda t: t.detach().requires_grad_(t.is_floating_point()), saved.outputs)
    return replace(saved, outputs=outputs)


def _floats(saved: HiddenStates) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(saved.outputs) if isinstance(leaf, Tensor) and leaf.is_floating_point()]


def _backward(
    source: Checkpoint, flows: Sequence[tuple[Tensor, Tensor | None]], leaves: list[Tensor], keep: bool = False
) -> None:
    """Each flow is a tensor and its gradient. They add to the `grad` of `leaves`."""
    live = [(tensor, gradient) for tensor, gradient in flows if tensor.requires_grad and gradient is not None]
    if leaves:
        with unsupported_on_failure(source, "take gradients through", RunError):
            tensors, gradients = zip(*live, strict=True)
            torch.autograd.backward(tensors, gradients, retain_graph=keep, inputs=leaves)


def _probe_logits(model: LayerwiseModel, windows: Tensor, last: HiddenStates) -> None:
    generator = torch.Generator().manual_seed(0)
    with model.start(windows, last, gradients=True) as run, torch.enable_grad():
        for chunk in run.logits():
            chances = chunk.values.detach().softmax(1)
            signs = torch.randint(2, chances.shape, generator=generator, dtype=torch.int8).to(chances.device) * 2 - 1
            noise = chances.sqrt() * signs
            flow = (chunk.values, noise - chances * noise.sum(1, keepdim=True))
            _backward(model.checkpoint, [flow], _floats(last), keep=True)  # the chunks share the final norm's graph


def _through_experts(
    source: Checkpoint, step: LayerActivations, gradient: Tensor, schemes: Sequence[Scheme]
) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
    """Each scheme's sum of (g · e)², and the gradients of the step's inputs. Only one expert's graph is ever held."""
    visits = tokens_by_expert(step)

    def run(index: int) -> tuple[Tensor, ...]:
        mlp, wanted = Mlp.read(source, step.layer, index, gradient.device), gradient[visits[index].tokens]
        x, weights = step.x.detach()[visits[index].tokens], step.topk_weights.detach()[visits[index]][:, None]
        with torch.enable_grad():
            own = replace(
                step, x=x.requires_grad_(), topk_weights=weights.requires_grad_(), topk_ids=torch.zeros_like(weights)
            )
            rows, gains = gather_inputs(own, tokens_by_expert(own)[0])
            output = mlp(rows)
            inputs = torch.autograd.grad(output * gains, (x, weights), wanted)
        rows, output, wanted = rows.detach(), output.detach(), wanted * gains.detach()
        effects = [((_rounded_output(mlp, rows, scheme) - output) * wanted).sum(1) for scheme in schemes]
        return torch.stack(effects).double().square().sum(1), *inputs

    costs = gradient.new_zeros(len(schemes), dtype=torch.float64)
    by_x, by_weight = torch.zeros_like(step.x), torch.zeros_like(step.topk_weights)
    results = map_experts(step.layer, gradient.device, run, range(len(visits)))
    for visit, (cost, x, weights) in zip(visits, results, strict=True):
        costs += cost
        by_x.index_add_(0, visit.tokens, x)
        by_weight[visit] = weights[:, 0]
    return costs, [(step.x, by_x), (step.topk_weights, by_weight)]


def _rounded_output(mlp: Mlp, rows: Tensor, scheme: Scheme) -> Tensor:
    """Static activation scales are not known yet, so dynamic ones stand in."""
    matrices = quantize_mlp({name: unquantized(weight) for name, weight in mlp.weights.items()}, scheme)
    rounded = replace(mlp, weights={name: dequantize(matrix) for name, matrix in matrices.items()})
    return rounded(rows, scheme.activations and replace(scheme.activations, static=False), scheme.down_rotation)
