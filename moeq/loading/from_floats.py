"""The parts of a layer, made from a caller's float tensors: checked, and then quantized by RTN."""

from collections.abc import Sequence
from dataclasses import replace
from operator import itemgetter

import torch
from torch import Tensor

from moeq.errors import MoeqError
from moeq.formats.casts import unquantized
from moeq.formats.moe import Activation
from moeq.formats.schemes import PLAIN, Scheme, scheme_named
from moeq.formats.tensor import PROJECTIONS, Expert, stack
from moeq.quantizers.rtn import quantize_expert
from moeq.runtime.checks import FLOAT_DTYPES, check_shape, check_tensor
from moeq.runtime.expert_stack import ExpertStack

GateUpDown = Sequence[Tensor | None]
"""Three tensors, one for each of the gate, up and down projections."""

VALUES_AT_ONCE = 2**24
"""The most weights of one projection to quantize together, since float32 temporaries are many times their size."""


def chosen_scheme(name: str | None, group_size: int | None, static: bool) -> Scheme | None:
    """Return the scheme that a caller asked for, or None if the weights are to stay as they are."""
    scheme = None if name is None else scheme_named(name)
    if group_size is not None:
        if scheme is None or not scheme.takes_group_size(group_size):
            raise MoeqError("group_size needs an integer scheme, and is even, or 0 for one scale per row.")
        scheme = scheme.with_group(group_size)
    if static:
        if scheme is None or scheme.activations is None:
            raise MoeqError("input_scales needs a scheme that quantizes activations, such as fp8-tensor.")
        return scheme.with_static_activations()
    if scheme is not None and scheme.static:
        raise MoeqError(f"{scheme.name} has static activation scales. Give input_scales=(of x, of down's input).")
    return scheme


def build_experts(
    weights: GateUpDown,
    biases: GateUpDown | None,
    scheme: Scheme | None,
    activation: Activation,
    input_scales: Sequence[float] | None = None,
) -> ExpertStack:
    """Return a stack of experts from float weights, quantized to `scheme` if there is one.

    `weights` are gate (or None) and up [E, I, H], and down [E, H, I]. `biases` are [E, I], [E, I] and [E, H].
    `input_scales` are the static scales of x and of down's input.
    """
    plain = _checked_weights(weights, biases or (None, None, None))
    if scheme is None:
        return ExpertStack(plain, PLAIN[plain.up.spec.element], activation)
    quantized = _quantize_in_batches(plain, scheme)
    if input_scales is not None:
        quantized = with_input_scales(quantized, input_scales)
    return ExpertStack(quantized, scheme, activation)


def build_shared_expert(
    weights: GateUpDown, routed: ExpertStack, scheme: Scheme | None = None, input_scales: Sequence[float] | None = None
) -> ExpertStack:
    """Return a shared expert as a stack of one beside `routed`, from gate and up [I, H] and down [H, I]."""
    stacked = [None if weight is None else weight[None].to(routed.device) for weight in weights]
    shared = build_experts(stacked, None, scheme, routed.activation, input_scales)
    check_shape("The shared expert's up", weights[1], shared.intermediate_size, routed.hidden_size)
    return shared


def _checked_weights(weights: GateUpDown, biases: GateUpDown) -> Expert[Tensor]:
    """Return a caller's weights and biases as unquantized experts, after checking their shapes, types and values."""
    if len(weights) != 3 or len(biases) != 3 or weights[1] is None or weights[2] is None:
        raise MoeqError("Weights and biases come in threes: gate (None if there is none), up and down.")
    up = weights[1]
    if up.dim() != 3 or not up.numel() or up.dtype not in FLOAT_DTYPES:
        raise MoeqError(f"up is {up.dtype} {list(up.shape)}, but must be bf16, fp16 or fp32 [experts, I, H].")
    num_experts, intermediate_size, hidden_size = up.shape
    matrices = {}
    for name, weight, bias in zip(PROJECTIONS, weights, biases, strict=True):
        if weight is None:
            continue
        rows, columns = (hidden_size, intermediate_size) if name == "down" else (intermediate_size, hidden_size)
        if (weight.dtype, weight.device) != (up.dtype, up.device):
            raise MoeqError(f"{name} is {weight.dtype} on {weight.device}, but up is {up.dtype} on {up.device}.")
        check_tensor(name, weight, num_experts, rows, columns)
        check_tensor(f"The bias of {name}", bias, num_experts, rows)
        matrices[name] = unquantized(weight.detach(), None if bias is None else bias.detach().to(up.device))
    return Expert.of(matrices)


def _quantize_in_batches(plain: Expert[Tensor], scheme: Scheme) -> Expert[Tensor]:
    """Return a stack of unquantized experts rounded to `scheme`, a few experts at a time."""
    hidden_size, intermediate_size = plain.down.shape
    if reason := scheme.weights.element.unpackable_reason(hidden_size, intermediate_size):
        raise MoeqError(f"These experts cannot be packed as {scheme.name}: {reason}. Use 8 bits.")
    batch_size = max(VALUES_AT_ONCE // (hidden_size * intermediate_size), 1)
    batches = []
    for start in range(0, len(plain.up.codes), batch_size):
        batch = plain.map(itemgetter(slice(start, start + batch_size)))
        batches.append(quantize_expert(batch, scheme))
    return stack(batches, torch.cat)


def with_input_scales(experts: Expert[Tensor], input_scales: Sequence[float]) -> Expert[Tensor]:
    """Return a stack in which every expert has the given static scales, of x and of down's input."""
    if len(input_scales) != 2 or not all(0 < scale < torch.inf for scale in input_scales):
        raise MoeqError("input_scales must be two positive numbers: the scale of x and that of down's input.")
    x_scale, down_scale = input_scales
    matrices = {}
    for name, matrix in experts.projections.items():
        scale = float(down_scale if name == "down" else x_scale)
        input_scale = torch.full((len(matrix.codes), 1, 1), scale, device=matrix.codes.device)
        matrices[name] = replace(matrix, input_scale=input_scale)
    return Expert.of(matrices)
