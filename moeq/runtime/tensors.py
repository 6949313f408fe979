"""Experts and routers from a caller's own tensors: checked, then quantized."""

import math
from collections.abc import Sequence
from dataclasses import replace
from operator import itemgetter

import torch
from torch import Tensor

from moeq.errors import MoeqError, suggestion
from moeq.formats.casts import TORCH_DTYPES, unquantized
from moeq.formats.moe import Activation, Routing
from moeq.formats.schemes import PLAIN, Scheme, scheme_named
from moeq.formats.tensor import PROJECTIONS, Expert, stack
from moeq.quantizers.rtn import quantize_expert
from moeq.runtime.activations import FUNCTIONS
from moeq.runtime.experts import Experts
from moeq.runtime.routing import SCORES

FLOATS = [TORCH_DTYPES[element] for element in PLAIN]
VALUES_AT_ONCE = 2**24
"""Of one projection. The float32 temporaries of a whole layer would be many times its size."""


def check_shape(name: str, tensor: Tensor | None, *shape: int) -> None:
    if tensor is not None and tensor.shape != shape:
        raise MoeqError(f"{name} has shape {list(tensor.shape)}, but this layer needs {list(shape)}.")


def check_tensor(name: str, tensor: Tensor | None, *shape: int) -> None:
    """Refuse a caller's tensor that has another shape, or that is not finite."""
    check_shape(name, tensor, *shape)
    if tensor is not None and not all(end.isfinite() for end in tensor.detach().aminmax()):
        raise MoeqError(f"{name} holds NaN or infinite values. Load or compute it again.")


def chosen_scheme(name: str | None, group_size: int | None, static: bool) -> Scheme | None:
    """None keeps the weights as they are."""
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


def check_rules(routing: Routing | None, activation: Activation, experts: int) -> None:
    if activation.function not in FUNCTIONS:
        raise MoeqError(f"Unknown activation {activation.function!r}. {suggestion(activation.function, FUNCTIONS)}")
    if not (math.isfinite(activation.alpha) and math.isfinite(activation.up_offset)):
        raise MoeqError(f"alpha and up_offset must be finite, not {activation.alpha} and {activation.up_offset}.")
    if activation.limit is not None and math.isnan(activation.limit):
        raise MoeqError("limit is NaN. Give a number, or None for no clamp.")
    if routing is None:
        return
    if not math.isfinite(routing.scale):
        raise MoeqError(f"routed_scale must be finite, not {routing.scale}.")
    if routing.scoring not in SCORES:
        raise MoeqError(f"Unknown scoring {routing.scoring!r}. {suggestion(routing.scoring, SCORES)}")
    groups, kept = routing.groups, routing.top_groups
    if not 1 <= kept <= groups or experts % groups or (groups > 1 and experts // groups < routing.group_best):
        raise MoeqError(
            f"Cannot keep {kept} of {groups} equal groups of {experts} experts. Change groups or top_groups."
        )
    if not 1 <= routing.top_k <= experts // groups * kept:
        raise MoeqError(f"top_k is {routing.top_k}, but must be from 1 to {experts // groups * kept}.")


def build_experts(
    weights: Sequence[Tensor | None],
    biases: Sequence[Tensor | None] | None,
    scheme: Scheme | None,
    activation: Activation,
    input_scales: Sequence[float] | None = None,
) -> Experts:
    """`weights` are gate (or None) and up [E, I, H] and down [E, H, I]; `biases` are [E, I], [E, I] and [E, H]."""
    plain = _checked(weights, biases or (None, None, None))
    if scheme is None:
        return Experts(plain, PLAIN[plain.up.spec.element], activation)
    count, hidden, inner = len(plain.up.codes), *plain.down.shape
    if reason := scheme.weights.element.unpackable_reason(hidden, inner):
        raise MoeqError(f"These experts cannot be packed as {scheme.name}: {reason}. Use 8 bits.")
    step = max(VALUES_AT_ONCE // (hidden * inner), 1)
    batches = [plain.map(itemgetter(slice(start, start + step))) for start in range(0, count, step)]
    matrices = stack([quantize_expert(batch, scheme) for batch in batches], torch.cat).projections
    if input_scales is not None:
        if len(input_scales) != 2 or not all(0 < scale < torch.inf for scale in input_scales):
            raise MoeqError("input_scales must be two positive numbers: the scale of x and that of down's input.")
        for name, matrix in matrices.items():
            scale = torch.full((count, 1, 1), float(input_scales[name == "down"]), device=matrix.codes.device)
            matrices[name] = replace(matrix, input_scale=scale)
    return Experts(Expert.of(matrices), scheme, activation)


def _checked(weights: Sequence[Tensor | None], biases: Sequence[Tensor | None]) -> Expert[Tensor]:
    if len(weights) != 3 or len(biases) != 3 or weights[1] is None or weights[2] is None:
        raise MoeqError("Weights and biases come in threes: gate (None if there is none), up and down.")
    up = weights[1]
    if up.dim() != 3 or not up.numel() or up.dtype not in FLOATS:
        raise MoeqError(f"up is {up.dtype} {list(up.shape)}, but must be bf16, fp16 or fp32 [experts, I, H].")
    count, inner, hidden = up.shape
    matrices = {}
    for name, weight, bias in zip(PROJECTIONS, weights, biases, strict=True):
        if weight is None:
            continue
        rows, columns = (hidden, inner) if name == "down" else (inner, hidden)
        if (weight.dtype, weight.device) != (up.dtype, up.device):
            raise MoeqError(f"{name} is {weight.dtype} on {weight.device}, but up is {up.dtype} on {up.device}.")
        check_tensor(name, weight, count, rows, columns)
        check_tensor(f"The bias of {name}", bias, count, rows)
        matrices[name] = unquantized(weight.detach(), None if bias is None else bias.detach().to(up.device))
    return Expert.of(matrices)
