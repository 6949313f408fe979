"""Our routed experts in the place of transformers' own. It keeps the router, the shared experts and the rest."""

from collections.abc import Callable
from dataclasses import replace
from types import MethodType
from typing import NamedTuple

import torch
from torch import Tensor, nn

from moeq.checkpoint.layers import BESIDE_THE_MODEL, LAYER_NUMBER, Layer
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.to_torch import load_experts
from moeq.errors import MoeqError
from moeq.families import activation_of
from moeq.formats.casts import dequantize
from moeq.formats.moe import Routing
from moeq.formats.schemes import Scheme
from moeq.formats.tensor import Expert
from moeq.modeling.failures import WITHOUT_THE_MODEL
from moeq.modeling.failures import UnsupportedModel as UnsupportedModel
from moeq.quantizers.hadamard import rotate
from moeq.runtime.expert_stack import ExpertStack
from moeq.runtime.layer import MoELayer
from moeq.runtime.router import Router

RunExperts = Callable[[Tensor, Tensor, Tensor], Tensor]
"""A function from x [T, H], ids and weights [T, k], to the experts' weighted sum [T, H]. An id of -1 adds nothing."""


class RoutedExperts(nn.Module):
    """The stand-in for a transformers experts module. `run` does the work, and is set once there are weights."""

    run: RunExperts

    def __init__(self, layer: Layer, weight_on_input: bool, identities: bool) -> None:
        super().__init__()
        self.layer, self.weight_on_input, self.identities = layer, weight_on_input, identities
        self.num_experts = layer.shape.count

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x = hidden_states.flatten(0, -2)
        ids, weights = top_k_index.reshape(len(x), -1), top_k_weights.reshape(len(x), -1)
        if not self.identities:
            return self.run(x, ids, weights).view(hidden_states.shape)
        identity = ids >= self.num_experts  # such an expert has no weights, and returns its input
        out = self.run(x, ids.masked_fill(identity, -1), weights) + x * (weights * identity).sum(1, keepdim=True)
        return out.to(x.dtype).view(hidden_states.shape)


def _llama4_forward(block: nn.Module, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    x = hidden_states.flatten(0, -2)
    scores, logits = block.router(x)  # type: ignore[operator]
    ids = logits.topk(block.top_k).indices
    return block.shared_expert(x) + block.experts(x, ids, scores.gather(1, ids)), logits  # type: ignore[operator]


WEIGHTED_INPUT_BLOCKS = {"Llama4TextMoe": _llama4_forward}
"""A forward that routes, for each block class that would give every expert every token, scaled by its score."""


class TransformersBlock(NamedTuple):
    """An MoE block as transformers built it, with the checkpoint's layer that belongs in it."""

    name: str
    module: nn.Module
    experts: nn.Module
    layer: Layer

    @property
    def weight_on_input(self) -> bool:
        return type(self.module).__name__ in WEIGHTED_INPUT_BLOCKS


def find_blocks(model: nn.Module, checkpoint: Checkpoint) -> list[TransformersBlock]:
    """The MoE blocks of `model`, in order. Raises if FusedMoE cannot stand in for their experts."""
    found = [
        (name.removesuffix(".experts"), int(number[1]), module)
        for name, module in model.named_modules()
        if name.endswith(".experts") and (number := LAYER_NUMBER.search(name)) and not BESIDE_THE_MODEL.search(name)
    ]
    built, stored = [index for _, index, _ in found], [layer.index for layer in checkpoint.layers]
    if built != stored:
        raise MoeqError(
            f"transformers builds {checkpoint.location.model} with experts in layers {built}, but the files have them "
            f"in layers {stored}. Restore the config that came with these weights."
        )
    blocks = []
    for (name, _, experts), layer in zip(found, checkpoint.layers, strict=True):
        if getattr(experts, "has_post_expert_norm", False):
            raise MoeqError(
                f"{type(experts).__name__} normalises each expert's output, which FusedMoE cannot. {WITHOUT_THE_MODEL}"
            )
        if isinstance(experts, nn.ModuleList):
            raise MoeqError(
                f"{type(model).__name__} calls its experts one by one, so FusedMoE cannot stand in for them. "
                "If that is the checkpoint's own code, leave out trust_remote_code."
            )
        blocks.append(TransformersBlock(name, model.get_submodule(name), experts, layer))
    return blocks


def replace_experts(model: nn.Module, checkpoint: Checkpoint) -> dict[str, RoutedExperts]:
    """Put an empty `RoutedExperts` in each MoE block, and return them by module name."""
    replaced = {}
    for block in find_blocks(model, checkpoint):
        if block.weight_on_input:
            block.module.forward = MethodType(WEIGHTED_INPUT_BLOCKS[type(block.module).__name__], block.module)
        identities = bool(getattr(block.experts, "zero_expert_num", 0))
        stand_in = RoutedExperts(block.layer, block.weight_on_input, identities)
        block.module.experts = replaced[f"{block.name}.experts"] = stand_in
    return replaced


def stored_bytes(layer: Layer) -> int:
    """The size of a layer's routed experts in the files."""
    return sum(tensor.nbytes for tensor in layer.codec.tensors(layer.name).values())


def float_weights(expert: Expert[Tensor], scheme: Scheme) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """One expert's float32 weights [N, K], with any rotation undone, and its biases [N, 1], both by projection."""
    weights = {name: dequantize(matrix) for name, matrix in expert.projections.items()}
    weights["down"] = rotate(weights["down"], scheme.down_rotation)
    return weights, {name: matrix.bias for name, matrix in expert.projections.items() if matrix.bias is not None}


class PackedExperts(nn.Module):
    """A layer's experts in FusedMoE, as a `RunExperts` that takes x of any float type."""

    def __init__(self, experts: ExpertStack, weight_on_input: bool) -> None:
        super().__init__()
        self.moe = MoELayer(experts, Router(Routing(1, weight_on_input=True), None) if weight_on_input else None)

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        narrow = self.moe.backend != "torch" and x.dtype == torch.float32  # the kernels take 16-bit floats only
        return self.moe.run_experts(x.bfloat16() if narrow else x, ids, weights).to(x.dtype)


def packed_experts(
    checkpoint: Checkpoint,
    layer: Layer,
    weight_on_input: bool,
    device: torch.device | str,
    weights: Expert[Tensor] | None = None,
    scheme: Scheme | None = None,
    weights_only: bool = False,
) -> PackedExperts:
    """FusedMoE on the checkpoint's experts of `layer`, or else on the stacked `weights` of `scheme`."""
    weights = weights or load_experts(checkpoint, layer, device=device)
    scheme = scheme or layer.scheme
    if weights_only:
        scheme = replace(scheme, activations=None)
    return PackedExperts(ExpertStack(weights, scheme, activation_of(checkpoint.config, layer.index)), weight_on_input)
