"""The CPU kernels behind the `Backend` interface. They read the torch backend's own tensors."""

import math
import weakref
from array import array
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from moeq.errors import MoeqError
from moeq.formats.tensor import QuantizedTensor
from moeq.runtime.activations import activate
from moeq.runtime.backends import reference
from moeq.runtime.backends.base import PackedWeights
from moeq.runtime.backends.cpu.decode_weights import WORD_BITS
from moeq.runtime.backends.cpu.kernel import ARRAYS, Matmul
from moeq.runtime.backends.cpu.launch import Kernel, Rows, compiled, cut_into_tiles
from moeq.runtime.backends.cpu.processor import host
from moeq.runtime.backends.matmul_inputs import Slots, w2_input, w13_input
from moeq.runtime.expert_stack import ExpertStack
from moeq.runtime.tokens import Tokens


class _Projection(NamedTuple):
    kernel: Kernel
    keys: dict[str, str]
    """The key in `PackedWeights.tensors` of each part that the kernel reads."""


_PROJECTIONS: dict[int, dict[str, _Projection]] = {}
"""Each live layer's projections, by the id of its template. Held in the layer, they would keep it from being copied."""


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
    return run(x.detach(), packed, topk_ids, topk_weights, expert_map, weight_on_input)


def _run_experts(
    x: Tokens,
    packed: PackedWeights,
    topk_ids: Tensor,
    topk_weights: Tensor,
    expert_map: Tensor | None,
    weight_on_input: bool,
) -> Tensor:
    experts = packed.template
    projections = _projections(experts)
    ids, slots = _sort_by_expert(topk_ids, expert_map, experts.num_experts)
    top_k, all_weights = topk_ids.shape[1], _flat_list(topk_weights)
    tokens, weights = [slot // top_k for slot in slots], [all_weights[slot] for slot in slots]
    sorted_slots = Slots(_tensor(tokens, np.int64), _tensor(ids, np.int64), _tensor(weights, np.float32)[:, None])
    tiles, own_rows, ones = cut_into_tiles(ids, host().tile[0]), array("q", range(len(ids))), array("f", [1]) * len(ids)

    def project(names: Sequence[str], inputs: Tensor, rows: Rows, num_outputs: int) -> dict[str, Tensor]:
        """Multiply the same inputs by each of the named matrices that the experts have."""
        outputs, reordered = {}, {}
        for name in filter(projections.__contains__, names):
            kernel, keys = projections[name]
            if kernel.steps not in reordered:
                reordered[kernel.steps] = kernel.reordered(inputs)
            parts = {part: packed.tensors[key] for part, key in keys.items()}
            outputs[name] = kernel(parts, reordered[kernel.steps], rows, num_outputs)
        return outputs

    inputs, input_rows = w13_input(x, packed, topk_ids, sorted_slots, weight_on_input)
    w13 = project(("gate", "up"), inputs, Rows(tiles, array("q", input_rows.tolist()), own_rows, ones), len(ids))
    intermediate = w2_input(activate(w13.get("gate"), w13["up"], experts.activation), packed, sorted_slots, x.dtype)
    out_of = Rows(tiles, own_rows, array("q", tokens), ones if weight_on_input else array("f", weights))
    return project(("down",), intermediate, out_of, x.shape[0])["down"].to(x.dtype)


def _projections(template: ExpertStack) -> dict[str, _Projection]:
    """Return how to run each matrix of a layer, which is worked out once for as long as the layer lives."""
    if id(template) not in _PROJECTIONS:
        _PROJECTIONS[id(template)] = {
            name: _Projection(
                compiled(_matmul(matrix)), {part: f"{name}.{part}" for part in matrix.parts if part in ARRAYS}
            )
            for name, matrix in template.weights.projections.items()
        }
        weakref.finalize(template, _PROJECTIONS.pop, id(template), None)
    return _PROJECTIONS[id(template)]


def _sort_by_expert(topk_ids: Tensor, expert_map: Tensor | None, num_experts: int) -> tuple[list[int], list[int]]:
    """Return the local experts [R] of the slots that have one, in rising order, and those slots [R]."""
    ids = _checked(_flat_list(topk_ids), num_experts if expert_map is None else len(expert_map))
    if expert_map is not None:
        local_ids = [*expert_map.tolist(), -1]  # so that -1 stays -1
        ids = _checked([local_ids[expert] for expert in ids], num_experts)
    slots = sorted((slot for slot, expert in enumerate(ids) if expert >= 0), key=ids.__getitem__)
    return [ids[slot] for slot in slots], slots


def _checked(ids: list[int], count: int) -> list[int]:
    if ids and (min(ids) < -1 or max(ids) >= count):
        raise MoeqError(f"Expert ids must be from 0 to {count - 1}, or -1 for none.")
    return ids


def _flat_list(matrix: Tensor) -> list[Any]:
    return [value for row in matrix.tolist() for value in row]


def _tensor(values: Sequence[float], dtype: type) -> Tensor:
    return torch.from_numpy(np.array(values, dtype))


BACKEND = replace(reference.BACKEND, name="cpu", supports=supports, fused_experts=fused_experts)
