"""Shared experts, which checkpoints store as ordinary linear modules, quantized or not."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.to_torch import as_tensor, load_tensor
from moeq.families.family import tensor_name
from moeq.formats.casts import unquantized
from moeq.formats.moe import Activation
from moeq.formats.naming import WeightName
from moeq.formats.schemes import PLAIN, Scheme
from moeq.formats.tensor import Expert, QuantizedTensor
from moeq.runtime.checks import check_shape
from moeq.runtime.expert_stack import ExpertStack


def load_shared_experts(
    checkpoint: Checkpoint,
    block: str,
    weight_names: Sequence[WeightName],
    activation: Activation,
    device: torch.device | str,
) -> ExpertStack:
    """A stack [S, ...], nearly always of one. It stays packed if one scheme covers it, and is widened if not."""
    modules = {weight_name: tensor_name(block, weight_name.stem) for weight_name in weight_names}
    scheme = _packed_scheme(checkpoint, modules)
    matrices: dict[str, QuantizedTensor[Tensor]] = {}
    for weight_name, module in modules.items():
        if scheme is None:
            matrix = unquantized(_plain_weight(checkpoint, module, weight_name))
        else:
            matrix = checkpoint.read_linear(module).map(as_tensor)
        if module + weight_name.bias in checkpoint.tensors:
            matrix = replace(matrix, bias=load_tensor(checkpoint, module + weight_name.bias).float()[..., None])
        matrices |= dict(zip(weight_name.projections, _halves(matrix, len(weight_name.projections)), strict=True))
    inner, hidden = matrices["up"].shape
    for name, matrix in matrices.items():
        wanted = (hidden, inner) if name == "down" else (inner, hidden)
        check_shape(f"The shared {name} of {block}", torch.empty(matrix.shape, device="meta"), *wanted)
    stacked = Expert.of(matrices).map(lambda part: part.reshape(-1, *part.shape[-2:]).contiguous().to(device))
    return ExpertStack(stacked, scheme or PLAIN[stacked.up.spec.element], activation)


def _packed_scheme(checkpoint: Checkpoint, modules: dict[WeightName, str]) -> Scheme | None:
    schemes = set()
    for weight_name, module in modules.items():
        if (linear := checkpoint.linears.get(module)) is None:
            return None
        block_rows = linear.scheme.weights.block[0] or 1
        if len(weight_name.projections) > 1 and linear.shape[0] // 2 % block_rows:
            return None  # a block of scales straddles gate and up
        schemes.add(linear.scheme)
    return schemes.pop() if len(schemes) == 1 else None


def _plain_weight(checkpoint: Checkpoint, module: str, weight_name: WeightName) -> Tensor:
    """[..., N, K], with all of gate's rows before up's."""
    weight = load_tensor(checkpoint, module + weight_name.weight)
    weight = weight.bfloat16() if module in checkpoint.linears else weight
    return torch.cat([weight[..., ::2, :], weight[..., 1::2, :]], -2) if weight_name.interleaved else weight


def _halves(matrix: QuantizedTensor[Tensor], count: int) -> list[QuantizedTensor[Tensor]]:
    rows = matrix.shape[0] // count
    return [matrix.rows(piece * rows, (piece + 1) * rows) for piece in range(count)]
