"""The replacement of a transformers model's routed experts. The model keeps its routers and shared experts."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from moeq.checkpoint.layers import BESIDE_THE_MODEL, IN_ATTENTION, LAYER_NUMBER, Layer
from moeq.checkpoint.reader import Checkpoint
from moeq.errors import MoeqError
from moeq.modeling import adapter
from moeq.modeling.failures import WITHOUT_THE_MODEL, UnsupportedModel

RunExperts = Callable[[Tensor, Tensor, Tensor], Tensor]
"""A function from x [T, H] and top-k ids and weights [T, k] to the experts' sum [T, H]. An id of -1 adds nothing."""


class RoutedExperts(nn.Module):
    """The stand-in for a transformers experts module. `run` does the work, and is set once there are weights."""

    run: RunExperts

    def __init__(self, block: "TransformersBlock") -> None:
        super().__init__()
        self.layer, self.num_experts = block.layer, block.layer.shape.count
        self.weight_on_input = adapter.has_weight_on_input(block.module)
        self.has_identity_experts = adapter.has_identity_experts(block.experts)
        self.output_norm = adapter.move_output_norm(block.experts, self)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Return the experts' weighted sum. The arguments have the names that transformers' own experts give them."""
        x = hidden_states.flatten(0, -2)
        topk_ids, topk_weights = top_k_index.reshape(len(x), -1), top_k_weights.reshape(len(x), -1)
        if self.output_norm is not None:
            return self._normed_sum(self.output_norm, x, topk_ids, topk_weights).view(hidden_states.shape)
        if not self.has_identity_experts:
            return self.run(x, topk_ids, topk_weights).view(hidden_states.shape)
        is_identity = topk_ids >= self.num_experts  # such an expert has no weights, and returns its input
        out = self.run(x, topk_ids.masked_fill(is_identity, -1), topk_weights)
        out = out + x * (topk_weights * is_identity).sum(1, keepdim=True)
        return out.to(x.dtype).view(hidden_states.shape)

    def _normed_sum(self, norm: adapter.OutputNorm, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        """Run each of a token's k choices as a token of its own, so that its output is normalised before the sum."""
        ids, weights = topk_ids.reshape(-1, 1), topk_weights.reshape(-1, 1)
        outputs = self.run(x.repeat_interleave(topk_ids.shape[1], 0), ids, torch.ones_like(weights))
        return (norm(outputs, ids[:, 0]) * weights).unflatten(0, topk_ids.shape).sum(1).to(x.dtype)


class TransformersBlock(NamedTuple):
    """An MoE block as transformers built it, with the checkpoint's layer that belongs in it."""

    name: str
    module: nn.Module
    experts: nn.Module
    layer: Layer


def find_blocks(model: nn.Module, checkpoint: Checkpoint) -> list[TransformersBlock]:
    """Return the MoE blocks of `model` in order, or raise if FusedMoE cannot stand in for their experts."""
    names, built = [], []
    for name, _ in model.named_modules():
        number = LAYER_NUMBER.search(name)
        if number and name.endswith(".experts") and not (BESIDE_THE_MODEL.search(name) or IN_ATTENTION.search(name)):
            names.append(name.removesuffix(".experts"))
            built.append(int(number[1]))
    stored = [layer.index for layer in checkpoint.layers]
    if not built and any(map(adapter.runs_experts_inline, model.modules())):
        raise UnsupportedModel(
            f"{type(model).__name__} routes and runs its experts in one function, so FusedMoE cannot stand in for "
            f"them. {WITHOUT_THE_MODEL}"
        )
    if built != stored:
        raise MoeqError(
            f"transformers builds {checkpoint.location.model} with experts in layers {built}, but the files have them "
            f"in layers {stored}. Restore the config that came with these weights."
        )
    blocks = []
    for name, layer in zip(names, checkpoint.layers, strict=True):
        experts = model.get_submodule(f"{name}.experts")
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
        stand_in = RoutedExperts(block)
        adapter.set_experts(block.module, stand_in)
        replaced[f"{block.name}.experts"] = stand_in
    return replaced


def stored_bytes(layer: Layer) -> int:
    """Return the size of a layer's routed experts in the files."""
    return sum(tensor.nbytes for tensor in layer.codec.tensors(layer.name).values())
