"""The CPU kernels behind the `Backend` interface. They read the torch backend's own tensors."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from moeq.errors import MoeqError
from moeq.formats.tensor import QuantizedTensor
from moeq.runtime.activations import activate
from moeq.runtime.backends import reference
from moeq.runtime.backends.base import PackedWeights
from moeq.runtime.backends.cpu.decode_weights import WORD_BITS
from moeq.runtime.backends.cpu.kernel import Matmul
from moeq.runtime.backends.cpu.launch import Rows, cut_into_tiles, grouped_matmul
from moeq.runtime.backends.cpu.processor import host
from moeq.runtime.backends.matmul_inputs import Slots, w2_input, w13_input
from moeq.runtime.expert_stack import ExpertStack
from moeq.runtime.tokens import Tokens


def supports(experts: ExpertStack) -> tuple[bool, str]:
    """Return whether the kernels can run these experts on their device, and if not, why."""
    if experts.device.type != "cpu":
        return False, "it needs the weights on the CPU"
    if not host().has_vectors:
        return False, "it needs an x86 processor with AVX2, or a 64-bit Arm"
    for matmul in map(_matmul, experts.weights.projections.values()):
        if WORD_BITS % matmul.spec.element.bits:
            return False, f"it has no kernel for {matmul.spec.element.name} weights"
        if math.gcd(matmul.K, matmul.group_size) % matmul.codes_per_word:
            return False, f"it needs rows and groups of a multiple of {matmul.codes_per_word} weights"
    return True, ""


def _matmul(matrix: QuantizedTensor[Tensor]) -> Matmul:
    return Matmul(matrix.spec, *matrix.shape, matrix.bias is not None, host())


def fused_experts(
    x: Tokens,
    packed: PackedWeights,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    expert_map: Tensor | None = None,
    weight_on_input: bool = False,
) -> Tensor:
    """Return the weighted sum [T, H] of the chosen experts' outputs. An id out of range is refused.

    The torch backend stands in where autograd must follow, and once the layer has been moved off the CPU.
    """
    needs_gradient = torch.is_grad_enabled() and (x.requires_grad or topk_weights.requires_grad)
    if needs_gradient or x.device.type != "cpu" or not all(tensor.is_cpu for tensor in packed.tensors.values()):
        return reference.fused_experts(
            x, packed, topk_ids, topk_weights, expert_map=expert_map, weight_on_input=weight_on_input
        )
    run = torch.compiler.disable(_run_experts) if torch.compiler.is_compiling() else _run_experts
    return run(x.detach(), packed, topk_ids, topk_weights.detach(), expert_map, weight_on_input)


def _run_experts(
    x: Tokens,
    packed: PackedWeights,
    topk_ids: Tensor,
    topk_weights: Tensor,
    expert_map: Tensor | None,
    weight_on_input: bool,
) -> Tensor:
    experts = packed.template
    matrices = experts.weights.projections
    ids, slots = _sort_by_expert(topk_ids, expert_map, experts.num_experts)
    tokens, weights = slots // max(topk_ids.shape[1], 1), topk_weights.float().numpy().ravel()[slots]
    tiles, own_rows, ones = cut_into_tiles(ids, host().tile[0]), np.arange(len(ids)), np.ones_like(weights)
    sorted_slots = Slots(*map(torch.from_numpy, (tokens, ids, weights[:, None])))

    def project(name: str, inputs: Tensor, rows: Rows, num_outputs: int) -> Tensor:
        parts = {part: packed.tensors[f"{name}.{part}"] for part in matrices[name].parts if part != "input_scale"}
        return grouped_matmul(_matmul(matrices[name]), parts, inputs, rows, num_outputs)

    inputs, input_rows = w13_input(x, packed, topk_ids, sorted_slots, weight_on_input)
    into = Rows(tiles, input_rows.numpy(), own_rows, ones)
    gate = project("gate", inputs, into, len(ids)) if "gate" in matrices else None
    activated = activate(gate, project("up", inputs, into, len(ids)), experts.activation)
    out_of = Rows(tiles, own_rows, tokens, ones if weight_on_input else weights)
    return project("down", w2_input(activated, packed, sorted_slots, x.dtype), out_of, len(x)).to(x.dtype)


def _sort_by_expert(topk_ids: Tensor, expert_map: Tensor | None, num_experts: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the local experts [R] of the slots that have one, in rising order, and those slots [R]."""
    ids = _checked(topk_ids.numpy().ravel(), num_experts if expert_map is None else len(expert_map))
    if expert_map is not None:
        ids = _checked(np.where(ids < 0, -1, expert_map.numpy()[ids]), num_experts)
    slots = ids.argsort(kind="stable")[np.count_nonzero(ids < 0) :]
    return ids[slots], slots


def _checked(ids: np.ndarray, count: int) -> np.ndarray:
    if ((ids < -1) | (ids >= count)).any():
        raise MoeqError(f"Expert ids must be from 0 to {count - 1}, or -1 for none.")
    return ids


BACKEND = replace(reference.BACKEND, name="cpu", supports=supports, fused_experts=fused_experts)
