"""A stack of experts made from a caller's codes and scales, which are checked but never rounded."""

from collections.abc import Sequence

import torch
from torch import Tensor

from moeq.errors import MoeqError
from moeq.formats.casts import decode, round_to
from moeq.formats.elements import E4M3, E8M0, ElementType
from moeq.formats.moe import Activation
from moeq.formats.schemes import PLAIN_FLOATS, WHOLE, QuantSpec, Scheme
from moeq.formats.tensor import Expert, QuantizedTensor
from moeq.loading.from_floats import InputScales, Pair, checked_smooth_scales, with_input_scales
from moeq.runtime.checks import check_tensor
from moeq.runtime.expert_stack import ExpertStack
from moeq.runtime.tokens import CODE_DTYPES


def experts_from_codes(
    codes: Sequence[Tensor],
    scales: Pair,
    global_scales: Pair,
    biases: Pair,
    scheme: Scheme,
    activation: Activation,
    input_scales: InputScales | None,
    smooth_scales: Pair,
) -> ExpertStack:
    """Return a stack of experts from w13 [E, 2I, H], gate first, or [E, I, H] with no gate, and w2 [E, H, I]."""
    if len(global_scales) != 2 or len(biases) != 2:
        raise MoeqError("global_scales and biases come in pairs: that of w13, and that of w2.")
    spec = scheme.weights
    w13, w2 = (_as_bytes(name, one, spec.element) for name, one in zip(("w13", "w2"), codes, strict=True))
    hidden_size, intermediate_size = QuantizedTensor(spec, w2).shape
    rows, columns = QuantizedTensor(spec, w13).shape
    if (len(w13), w13.device, columns) != (len(w2), w2.device, hidden_size) or rows / intermediate_size not in (1, 2):
        raise MoeqError(
            f"w13 holds {[len(w13), rows, columns]} codes and w2 {[len(w2), hidden_size, intermediate_size]}, but they "
            "must be [E, 2I, H] and [E, H, I], on one device. Check the scheme, and undo any transpose or padding."
        )
    *gate, up = _projections("w13", w13, rows // intermediate_size, scales[0], global_scales[0], biases[0], spec)
    (down,) = _projections("w2", w2, 1, scales[1], global_scales[1], biases[1], spec)
    weights = Expert(gate[0] if gate else None, up, down)
    if input_scales is not None:
        weights = with_input_scales(weights, input_scales)
    return ExpertStack(weights, scheme, activation, checked_smooth_scales(smooth_scales, weights, scheme))


def _as_bytes(name: str, codes: Tensor, element: ElementType) -> Tensor:
    """Return codes as uint8 [E, N, bytes of a row], after checking their type and that none is NaN."""
    dtypes = [CODE_DTYPES[element.name]] if element.name in CODE_DTYPES else []
    if element not in PLAIN_FLOATS:
        dtypes.append(torch.uint8)
    if codes.dim() != 3 or not codes.numel() or codes.dtype not in dtypes:
        wanted = " or ".join(map(str, dtypes))
        raise MoeqError(f"{name} is {codes.dtype} {list(codes.shape)}, but {element} codes are {wanted}, with 3 axes.")
    packed = codes.detach().contiguous().view(torch.uint8)
    if not element.is_always_finite:
        for expert in packed:
            values = decode(expert, element)
            check_tensor(name, values, *values.shape)
    return packed


def _projections(
    name: str,
    codes: Tensor,
    count: int,
    scales: Tensor | None,
    global_scale: Tensor | None,
    bias: Tensor | None,
    spec: QuantSpec,
) -> list[QuantizedTensor[Tensor]]:
    """Return the `count` matrices whose rows lie one after another in `codes`."""
    num_experts, all_rows, _ = codes.shape
    rows, columns = all_rows // count, QuantizedTensor(spec, codes).shape[1]
    _check_given(f"{name}_scale", scales, spec.scale is not None)
    _check_given(f"The global scale of {name}", global_scale, spec.has_global_scale)

    parts: dict[str, Sequence[Tensor]] = {"codes": codes.chunk(count, dim=1)}
    if scales is not None and spec.scale is not None:
        values, shape = _scale_values(f"{name}_scale", scales, spec.scale), spec.scales_shape(rows, columns)
        parts["scales"] = _split(f"{name}_scale", values, num_experts, count, shape, spec.block[0] == WHOLE)
    if global_scale is not None:
        parts["global_scale"] = _split(f"The global scale of {name}", global_scale, num_experts, count, (1, 1), True)
    if bias is not None:
        parts["bias"] = _split(f"The bias of {name}", bias, num_experts, count, (rows, 1), False)
    return [
        QuantizedTensor(spec, **{part: pieces[index].to(codes.device) for part, pieces in parts.items()})
        for index in range(count)
    ]


def _check_given(name: str, tensor: Tensor | None, needed: bool) -> None:
    if (tensor is not None) != needed:
        raise MoeqError(f"{name} is {'missing' if needed else 'given, but this scheme has none'}. Check the scheme.")


def _scale_values(name: str, scales: Tensor, element: ElementType) -> Tensor:
    """Return scales as float32. E8M0 and E4M3 scales may come as their bytes, and must be exact in their type."""
    is_byte = element in (E8M0, E4M3)
    if is_byte and scales.dtype == torch.uint8:
        return decode(scales, element)
    if not scales.is_floating_point():
        raise MoeqError(f"{name} is {scales.dtype}, but this scheme's scales are {element}. Check the scheme.")
    values = scales.detach().float()
    if is_byte and not torch.equal(round_to(values, element), values):
        raise MoeqError(f"{name} holds values that are not {element}, the type of this scheme's scales. Check it.")
    return values


def _split(
    name: str, part: Tensor, num_experts: int, count: int, shape: tuple[int, int], may_share: bool
) -> Sequence[Tensor]:
    """Return a part as float32 [E, *shape] for each of `count` matrices. Axes of length 1 may be left out of it."""
    if may_share and part.numel() == num_experts:
        return [_split(name, part, num_experts, 1, shape, False)[0]] * count
    wanted = (num_experts, count * shape[0], shape[1])
    fits = part.squeeze().shape == tuple(size for size in wanted if size != 1)
    part = part.detach().float().reshape(wanted if fits else part.shape)
    check_tensor(name, part, *wanted)
    return part.chunk(count, dim=1)
