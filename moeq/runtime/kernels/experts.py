"""The Triton backend as a module, and as a custom op for torch.compile."""

import json
from dataclasses import asdict
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from moeq.checkpoint.rules import Activation
from moeq.errors import MoeqError
from moeq.formats.numbers import E2M1, E4M3, E8M0, FP32, INT8
from moeq.formats.schemes import WHOLE, Grid, Scheme
from moeq.formats.tensor import Expert
from moeq.runtime.experts import Experts
from moeq.runtime.kernels.launch import MODEL_TYPES, Call, Spec
from moeq.runtime.kernels.packing import Form, Packed, group_of, operand_of, pack, padded, static_scale
from moeq.runtime.kernels.primitives import INTERPRETED
from moeq.runtime.kernels.rows import FUNCTIONS, Rounding
from moeq.runtime.kernels.slots import Choice
from moeq.runtime.kernels.tiles import H100, Card, Matmul, plan_for

PARTS = [f"{matmul}_{part}" for matmul in ("first", "second") for part in (*Packed._fields, "input_scale")]


def refusal(experts: Experts) -> str | None:
    """Why these kernels cannot run these experts, if they cannot."""
    weights, activations = experts.weights.up.grid, experts.scheme.activations
    operand = operand_of(activations)
    if not INTERPRETED:
        if experts.device.type != "cuda" or torch.version.hip:
            return "it needs the weights on an NVIDIA GPU"
        if torch.cuda.get_device_capability(experts.device) < (
            (8, 9) if E4M3.name in (operand, weights.element.name) else (8, 0)
        ):
            return "it needs compute capability 8.0, or 8.9 for FP8"
    if experts.activation.function not in FUNCTIONS:
        return f"it has no {experts.activation.function} activation"
    if weights.element == FP32 or len({matrix.grid for matrix in experts.weights.projections.values()}) > 1:
        return "it takes no float32 weights, and no mix of types"
    if activations is not None and not _has_arithmetic(weights, activations):
        return f"it has no arithmetic for this variant of {experts.scheme.name}"
    smallest = 16 if operand == "bf16" and (weights.element.bits > 4 or weights.scale != FP32) else 32
    if 0 < group_of(weights, max(experts.hidden_size, experts.intermediate_size)) < smallest:
        return f"it needs groups of a multiple of {smallest} weights"
    return None


def _has_arithmetic(weights: Grid, activations: Grid) -> bool:
    element, (rows, group) = activations.element, activations.block
    if element == E2M1:
        scales = (E4M3, True, True) if activations.outer else (E8M0, False, False)
        return group in (16, 32) and rows == 1 and scales == (activations.scale, activations.outer, activations.static)
    blocks = activations.per_tensor or (rows == 1 and (group == WHOLE or (group >= 32 and group.bit_count() == 1)))
    scales_known = activations.scale == FP32 or (activations.scale, element) == (E8M0, E4M3)
    pair = weights.element == element or (weights.element.bits == 4 and (weights.element, element) != (E2M1, INT8))
    return element in (E4M3, INT8) and blocks and scales_known and pair and not activations.outer


class TritonExperts(nn.Module):
    """The routed experts of one layer, called as `TorchExperts` is. An id out of range counts as -1."""

    def __init__(self, experts: Expert[Tensor], scheme: Scheme, activation: Activation, weight_on_input: bool) -> None:
        super().__init__()
        grid, parts, matmuls = scheme.activations, [], []
        rounding = None if grid is None else Rounding.of(grid)
        x_group = rounding.group if rounding and not rounding.emulated else 0
        for matrices in ([experts.up] if experts.gate is None else [experts.gate, experts.up], [experts.down]):
            form, packed = pack(matrices, grid)
            parts += [*packed, static_scale(matrices[-1], grid)]
            (rows, columns), element = matrices[0].shape, matrices[0].grid.element
            sizes = element.bits, padded(rows) * len(matrices), padded(columns)
            matmuls.append(Matmul(form, operand_of(grid), x_group, *sizes))
        first, second = matmuls
        rules = activation, experts.gate is not None, rounding, scheme.down_rotation, weight_on_input
        # A custom op takes only tensors and plain values.
        dtypes = [part if part is None else str(part.dtype).removeprefix("torch.") for part in parts]
        self.spec = json.dumps([asdict(Spec(first, second, len(experts.up.codes), *rules)), dtypes])
        for name, part in zip(PARTS, parts, strict=True):  # held as bytes, which `.half()` on a parent cannot round
            self.register_buffer(name, None if part is None else torch.atleast_1d(part).contiguous().view(torch.uint8))

    @property
    def parts(self) -> list[Tensor | None]:
        return [self._buffers[name] for name in PARTS]

    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, expert_map: Tensor | None = None) -> Tensor:
        if x.dtype not in MODEL_TYPES:
            raise MoeqError(f"The triton backend takes bf16 or fp16 x, not {x.dtype}. Cast x, or use backend='torch'.")
        if x.device.type == "cpu" and not INTERPRETED:
            raise MoeqError("This layer was built for a GPU. Build it on the CPU, or with backend='torch'.")
        run = _run_as_op if torch.compiler.is_compiling() else run_experts
        return run(x.detach(), topk_ids, topk_weights.detach(), expert_map, self.parts, self.spec)


@cache
def read_spec(text: str) -> tuple[Spec, list[torch.dtype | None]]:
    fields, dtypes = json.loads(text)
    for name in ("first", "second"):
        fields[name] = Matmul(**fields[name] | {"form": Form(**fields[name]["form"])})
    fields["activation"] = Activation(**fields["activation"])
    fields["rounding"] = fields["rounding"] and Rounding(**fields["rounding"])
    return Spec(**fields), [name and getattr(torch, name) for name in dtypes]


@cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":  # the interpreter takes the paths that an H100 would
        return H100
    card: Any = torch.cuda.get_device_properties(device)
    return Card(card.major == 9, card.multi_processor_count, card.shared_memory_per_block_optin)


def run_experts(
    x: Tensor, ids: Tensor, weights: Tensor, expert_map: Tensor | None, parts: list[Tensor | None], spec: str
) -> Tensor:
    if not ids.numel():
        return x.new_zeros(x.shape)
    layer, dtypes = read_spec(spec)
    plan = plan_for(layer.first, layer.second, layer.experts, ids.numel(), card_of(x.device))
    call = Call(layer, plan, x.contiguous(), Choice(ids.contiguous(), expert_map), weights.contiguous())
    with torch.cuda.device_of(x):
        return call.run(*typed(parts, dtypes))


def typed(parts: list[Tensor | None], dtypes: list[Any]) -> tuple[Packed, Packed, tuple[Tensor | None, Tensor | None]]:
    """A module's buffers as the weights of both matmuls, and their static input scales."""
    views: list = [None if part is None else part.view(dtype) for part, dtype in zip(parts, dtypes, strict=True)]
    return Packed(*views[:4]), Packed(*views[5:9]), (views[4], views[9])


_run_as_op = torch.library.custom_op("moeq::run_experts", run_experts, mutates_args=())
_run_as_op.register_fake(lambda x, *_: x.new_empty(x.shape))
