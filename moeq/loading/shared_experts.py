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
    """Return the shared experts of the MoE block `block` as a stack [S, ...], which is nearly always of one.

    Quantized weights stay packed if one scheme covers them all, and are otherwise dequantized to bf16.
    """
    modules = {weight_name: tensor_name(block, weight_name.stem) for weight_name in weight_names}
    scheme = _common_scheme(checkpoint, modules)
    matrices: dict[str, QuantizedTensor[Tensor]] = {}
    for weight_name, module in modules.items():
        if scheme is None:
            matrix = unquantized(_load_float_weight(checkpoint, module, weight_name))
        else:
            matrix = checkpoint.read_linear(module).map(as_tensor)
        if module + weight_name.bias in checkpoint.tensors:
            matrix = replace(matrix, bias=load_tensor(checkpoint, module + weight_name.bias).float()[..., None])
        matrices |= _split_fused(matrix, weight_name.projections)
    intermediate_size, hidden_size = matrices["up"].shape
    for name, matrix in matrices.items():
        wanted = (hidden_size, intermediate_size) if name == "down" else (intermediate_size, hidden_size)
        check_shape(f"The shared {name} of {block}", torch.empty(matrix.shape, device="meta"), *wanted)
    stacked = Expert.of(matrices).map(lambda part: part.reshape(-1, *part.shape[-2:]).contiguous().to(device))
    return ExpertStack(stacked, scheme or PLAIN[stacked.up.spec.element], activation)


def _common_scheme(checkpoint: Checkpoint, modules: dict[WeightName, str]) -> Scheme | None:
    """Return the one scheme in which all of these modules can stay packed, or None if there is none."""
    schemes = set()
    for weight_name, module in modules.items():
        linear = checkpoint.linears.get(module)
        if linear is None:
            return None
        block_rows = linear.scheme.weights.block[0] or 1
        if len(weight_name.projections) > 1 and linear.shape[0] // 2 % block_rows:
            return None  # a block of scales straddles gate and up
        schemes.add(linear.scheme)
    return schemes.pop() if len(schemes) == 1 else None


def _load_float_weight(checkpoint: Checkpoint, module: str, weight_name: WeightName) -> Tensor:
    """Return a module's weight [..., N, K] as floats, with all of gate's rows before up's."""
    weight = load_tensor(checkpoint, module + weight_name.weight)
    if module in checkpoint.linears:
        weight = weight.bfloat16()
    if weight_name.interleaved:
        weight = torch.cat([weight[..., ::2, :], weight[..., 1::2, :]], -2)
    return weight


def _split_fused(matrix: QuantizedTensor[Tensor], projections: Sequence[str]) -> dict[str, QuantizedTensor[Tensor]]:
    """Return each projection's matrix, from one that holds their rows one after another."""
    rows = matrix.shape[0] // len(projections)
    return {name: matrix.rows(index * rows, (index + 1) * rows) for index, name in enumerate(projections)}
