"""The parts of a layer, made from a caller's float tensors: checked, and then quantized by RTN."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from moeq.errors import MoeqError
from moeq.formats.casts import dequantize, unquantized
from moeq.formats.moe import Activation
from moeq.formats.schemes import PLAIN, Scheme, scheme_named
from moeq.formats.tensor import PROJECTIONS, Expert, stack
from moeq.quantizers.rtn import quantize_expert
from moeq.runtime.checks import FLOAT_DTYPES, check_shape, check_tensor
from moeq.runtime.expert_stack import ExpertStack

GateUpDown = Sequence[Tensor | None]
"""Three tensors, one for each of the gate, up and down projections."""
Pair = Sequence[Tensor | None]
"""Two tensors: that of w13, and that of w2."""
InputScales = Sequence[float | Tensor]
"""The static scales of x and of down's input: each a number, or a tensor [E] of every expert's own."""

VALUES_AT_ONCE = 2**24
"""The most weights of one projection to quantize together, since float32 temporaries are many times their size."""


def chosen_scheme(name: str | None, group_size: int | None, input_scales: InputScales | None) -> Scheme | None:
    """Return the scheme that a caller asked for, or None if the weights are to stay as they are."""
    scheme = None if name is None else scheme_named(name)
    if group_size is not None:
        if scheme is None or not scheme.takes_group_size(group_size):
            raise MoeqError("group_size needs an integer scheme or fp8-channel. It is even, or 0 for a whole row.")
        scheme = scheme.with_group(group_size)
    if input_scales is not None:
        if scheme is None or scheme.activations is None:
            raise MoeqError("input_scales needs a scheme that quantizes activations, such as fp8-tensor.")
        by_expert = any(torch.as_tensor(scale).numel() > 1 for scale in _pair("input_scales", input_scales))
        return replace(scheme.with_static_activations(), expert_input_scales=by_expert)
    if scheme is not None and scheme.static:
        raise MoeqError(f"{scheme.name} has static activation scales. Give input_scales=(of x, of down's input).")
    return scheme


def build_experts(
    weights: GateUpDown,
    biases: GateUpDown | None,
    scheme: Scheme | None,
    activation: Activation,
    input_scales: InputScales | None = None,
    smooth_scales: Pair = (None, None),
) -> ExpertStack:
    """Return a stack of experts from float weights, quantized to `scheme` if there is one.

    `weights` are gate (or None) and up [E, I, H], and down [E, H, I]. `biases` are [E, I], [E, I] and [E, H].
    Their columns are divided by `smooth_scales` before they are rounded, so the experts compute the same function.
    """
    plain = _checked_weights(weights, biases or (None, None, None))
    smoothing = checked_smooth_scales(smooth_scales, plain, scheme)
    if scheme is None:
        return ExpertStack(plain, PLAIN[plain.up.spec.element], activation)
    quantized = _quantize_in_batches(ExpertStack(plain, scheme, activation, smoothing))
    if input_scales is not None:
        quantized = with_input_scales(quantized, input_scales)
    return ExpertStack(quantized, scheme, activation, smoothing)


def build_shared_expert(weights: GateUpDown, routed: ExpertStack, scheme: Scheme | None = None) -> ExpertStack:
    """Return a shared expert as a stack of one beside `routed`, from gate and up [I, H] and down [H, I].

    Under a static `scheme`, it takes the largest input scales of the routed experts.
    """
    input_scales = None
    if scheme is not None and scheme.static:
        if routed.smooth_scales:
            raise MoeqError("Static scales of smoothed inputs do not fit the shared expert. Leave out quantize_shared.")
        input_scales = [matrix.parts["input_scale"].max() for matrix in (routed.weights.up, routed.weights.down)]
        scheme = replace(scheme, expert_input_scales=False)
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


def check_packable(scheme: Scheme, hidden_size: int, intermediate_size: int) -> None:
    """Refuse a scheme whose codes do not fill whole bytes in matrices of these sizes."""
    if reason := scheme.weights.element.unpackable_reason(hidden_size, intermediate_size):
        raise MoeqError(f"These experts cannot be packed as {scheme.name}: {reason}. Use 8 bits.")


def _quantize_in_batches(plain: ExpertStack) -> Expert[Tensor]:
    """Return the weights of unquantized experts, smoothed and rounded to their scheme, a few experts at a time."""
    check_packable(plain.scheme, plain.hidden_size, plain.intermediate_size)
    batches = plain.batches(max(VALUES_AT_ONCE // (plain.hidden_size * plain.intermediate_size), 1))
    rounded = [quantize_expert(_smoothed(batch.weights, batch.smooth_scales), plain.scheme) for batch in batches]
    return stack(rounded, torch.cat)


def _smoothed(experts: Expert[Tensor], smooth_scales: Mapping[str, Tensor]) -> Expert[Tensor]:
    """Return unquantized experts with each column divided by the factor that multiplies its input."""
    matrices = experts.projections
    for name, matrix in matrices.items():
        if (scales := smooth_scales.get("down" if name == "down" else "up")) is not None:
            matrices[name] = replace(unquantized(dequantize(matrix) / scales[:, None]), bias=matrix.bias)
    return Expert.of(matrices)


def checked_smooth_scales(smooth_scales: Pair, experts: Expert[Tensor], scheme: Scheme | None) -> dict[str, Tensor]:
    """Return a caller's smoothing scales, [E, K] or [E, 1, K], as `ExpertStack.smooth_scales`."""
    checked = {}
    for name, scales in zip(("up", "down"), _pair("smooth_scales", smooth_scales), strict=True):
        if scales is None:
            continue
        if scheme is None or not scheme.quantized:
            raise MoeqError("smooth_scales needs a scheme that quantizes, such as w8a8.")
        matrix = experts.projections[name]
        scales = torch.as_tensor(scales).detach().to(matrix.codes.device, torch.float32)
        checked[name] = (scales.squeeze(1) if scales.dim() == 3 else scales).contiguous()
        check_tensor(f"The smoothing scale of {name}", checked[name], len(matrix.codes), matrix.shape[1])
        if not (scales > 0).all():
            raise MoeqError(f"The smoothing scale of {name} must be positive. Use 1 for a channel that stays as it is.")
    return checked


def checked_input_scales(input_scales: InputScales, num_experts: int) -> dict[str, Tensor]:
    """Return each projection's static input scales, float32 [E, 1, 1] on the CPU."""
    pair = [
        torch.as_tensor(one).detach().float().cpu().reshape(-1, 1, 1) for one in _pair("input_scales", input_scales)
    ]
    if not all(len(scales) in (1, num_experts) and ((scales > 0) & scales.isfinite()).all() for scales in pair):
        raise MoeqError(
            "input_scales must be two positive numbers, the scale of x and that of down's input, "
            f"or two tensors [{num_experts}] of each expert's own."
        )
    of_x, of_down = (scales.expand(num_experts, 1, 1) for scales in pair)
    return {"gate": of_x, "up": of_x, "down": of_down}


def with_input_scales(experts: Expert[Tensor], input_scales: InputScales) -> Expert[Tensor]:
    """Return a stack whose experts have the given static scales."""
    scales = checked_input_scales(input_scales, len(experts.up.codes))
    matrices = {
        name: replace(matrix, input_scale=scales[name].to(matrix.codes.device).clone())
        for name, matrix in experts.projections.items()
    }
    return Expert.of(matrices)


def _pair(name: str, given: Sequence) -> Sequence:
    if not hasattr(given, "__len__") or len(given) != 2:
        raise MoeqError(f"{name} must be two things: that of x, and that of down's input.")
    return given
