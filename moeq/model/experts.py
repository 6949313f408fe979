"""Our routed experts in the place of transformers' own. It keeps the router, the shared experts and the rest."""

from collections.abc import Callable
from dataclasses import replace
from types import MethodType

import torch
from torch import Tensor, nn

from moeq.checkpoint.layers import BESIDE_THE_MODEL, LAYER_NUMBER, Layer
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.rules import Routing
from moeq.checkpoint.to_torch import load_experts
from moeq.errors import MoeqError
from moeq.formats.schemes import Scheme
from moeq.formats.tensor import Expert
from moeq.runtime.experts import Experts
from moeq.runtime.layer import FusedMoE
from moeq.runtime.load import activation_of
from moeq.runtime.router import Router

RunExperts = Callable[[Tensor, Tensor, Tensor], Tensor]
"""x [T, H], ids and weights [T, k], to the weighted sum [T, H]. An id of -1 adds nothing."""


class UnsupportedModel(MoeqError):
    """transformers cannot build or run this model with our experts in it."""


class RoutedExperts(nn.Module):
    """Called as transformers calls its experts. `run` does the work, and is set once there are weights."""

    run: RunExperts

    def __init__(self, layer: Layer, weight_on_input: bool, identities: bool) -> None:
        super().__init__()
        self.layer, self.weight_on_input, self.identities = layer, weight_on_input, identities
        self.num_experts = layer.codec.shape.count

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
"""Blocks that give every expert every token, scaled by its score: and a forward that routes instead."""


def replace_experts(model: nn.Module, checkpoint: Checkpoint) -> dict[str, RoutedExperts]:
    """Put an empty `RoutedExperts` in each MoE block, and give them by module name."""
    found = [
        (name, int(number[1]), module)
        for name, module in model.named_modules()
        if name.endswith(".experts") and (number := LAYER_NUMBER.search(name)) and not BESIDE_THE_MODEL.search(name)
    ]
    built, stored = [index for _, index, _ in found], [layer.index for layer in checkpoint.layers]
    if built != stored:
        raise UnsupportedModel(
            f"transformers builds {checkpoint.location.model} with experts in layers {built}, but the files have them "
            f"in layers {stored}. Restore the config that came with these weights."
        )
    replaced = {}
    for (name, _, module), layer in zip(found, checkpoint.layers, strict=True):
        if getattr(module, "has_post_expert_norm", False):
            raise UnsupportedModel(f"{type(module).__name__} normalises each expert's output, which FusedMoE cannot.")
        if isinstance(module, nn.ModuleList):
            raise UnsupportedModel(
                f"{type(model).__name__} calls its experts one by one, so FusedMoE cannot stand in for them. "
                "If that is the checkpoint's own code, leave out trust_remote_code."
            )
        block = model.get_submodule(name.removesuffix(".experts"))
        if forward := WEIGHTED_INPUT_BLOCKS.get(type(block).__name__):
            block.forward = MethodType(forward, block)
        identities = bool(getattr(module, "zero_expert_num", 0))
        block.experts = replaced[name] = RoutedExperts(layer, forward is not None, identities)
    return replaced


def stored_bytes(layer: Layer) -> int:
    return sum(tensor.nbytes for tensor in layer.codec.tensors(layer.name).values())


class PackedExperts(nn.Module):
    """`RunExperts` on FusedMoE, for x of any float type."""

    def __init__(self, experts: Experts, weight_on_input: bool) -> None:
        super().__init__()
        self.moe = FusedMoE(experts, Router(Routing(1, weight_on_input=True), None) if weight_on_input else None)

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
    """The checkpoint's experts of `layer`, or else the stacked `weights` of `scheme`."""
    weights = weights or load_experts(checkpoint, layer, device=device)
    scheme = scheme or layer.codec.scheme
    if weights_only:
        scheme = replace(scheme, activations=None)
    return PackedExperts(Experts(weights, scheme, activation_of(checkpoint, layer.index)), weight_on_input)
