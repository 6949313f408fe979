"""The module that holds experts as one backend packs them, and saves and loads their state in plain order."""

import json
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from moeq.errors import MoeqError
from moeq.formats.schemes import QuantSpec, Scheme
from moeq.runtime.backends.base import Backend, PackedWeights, refusal_of_codes
from moeq.runtime.expert_stack import ExpertStack
from moeq.runtime.gradients import refuse_backward
from moeq.runtime.tokens import QuantizedTokens, Tokens, quantize_tokens

SCHEME_KEY = "scheme"
"""The key under which a state holds the description of its scheme."""


class FusedExperts(nn.Module):
    """A stack of experts that is packed for one backend, and that runs on it.

    Its `state_dict` is the same in every backend: the tensors of `ExpertStack.tensors`, and under `scheme` the bytes
    of a JSON text that says what they mean. That is a tensor too, so that safetensors can save a state.
    """

    def __init__(self, packed: PackedWeights, backend: Backend, weight_on_input: bool = False) -> None:
        super().__init__()
        self.backend, self.weight_on_input = backend, weight_on_input
        self.buffer_names: dict[str, str] = {}
        self._hold(packed, in_place=False)

    def forward(self, x: Tokens, topk_ids: Tensor, topk_weights: Tensor, expert_map: Tensor | None = None) -> Tensor:
        """Return the weighted sum [T, H] of the chosen experts' outputs, from the backend's `fused_experts`."""
        tracked = x.requires_grad or topk_weights.requires_grad
        if tracked and not (self.backend.differentiable and self.template.scheme.activations is None):
            out = self.forward(x.detach(), topk_ids, topk_weights.detach(), expert_map)
            return refuse_backward(out, x if isinstance(x, Tensor) else None, topk_weights)
        return self.backend.fused_experts(
            x, self.packed, topk_ids, topk_weights, expert_map=expert_map, weight_on_input=self.weight_on_input
        )

    @property
    def token_spec(self) -> QuantSpec | None:
        """The spec to which tokens can be rounded ahead of a call, with the same result for every expert, or None."""
        return None if self.refusal_of_codes or self.template.has_own_input_scales else self.template.scheme.activations

    def quantize(self, x: Tensor, absmax: Tensor | None = None) -> QuantizedTokens:
        """Round tokens to `token_spec`. `absmax` stands in for their own where one dynamic scale covers them all."""
        spec = self.token_spec
        if spec is None:
            reason = self.refusal_of_codes or "each expert has its own static scale"
            raise MoeqError(f"This layer's tokens cannot be quantized ahead of a call: {reason}. Give x as floats.")
        input_scale = self.packed.tensors["up.input_scale"].view(torch.float32).max() if spec.static else None
        return quantize_tokens(x, spec, input_scale, absmax)

    @property
    def packed(self) -> PackedWeights:
        """The weights as the backend reads them, on whichever device the module has been moved to."""
        buffers: dict[str, Any] = self._buffers  # as attributes, each would take a microsecond to find
        tensors = {name: buffers[buffer] for name, buffer in self.buffer_names.items()}
        return PackedWeights(self.template, tensors, self.metadata)

    @property
    def device(self) -> torch.device:
        """The device that the weights are on."""
        return cast(Tensor, next(iter(self._buffers.values()))).device

    def unpack(self) -> ExpertStack:
        """Return the experts as they were before packing."""
        return self.backend.unpack(self.packed)

    def pack(self, experts: ExpertStack, in_place: bool = False) -> None:
        """Hold `experts` from now on. With `in_place`, a buffer whose shape stays is overwritten, not replaced."""
        self._hold(self.backend.pack(experts), in_place)

    def _hold(self, packed: PackedWeights, in_place: bool) -> None:
        held = dict(self.named_buffers(remove_duplicate=False))
        for buffer in held:
            delattr(self, buffer)
        self.template, self.metadata = packed.template, packed.metadata
        self.buffer_names = {name: name.replace(".", "_") for name in packed.tensors}
        for name, buffer in self.buffer_names.items():
            tensor = packed.tensors[name]
            if in_place and buffer in held and held[buffer].shape == tensor.shape:
                tensor = held[buffer].copy_(tensor)
            self.register_buffer(buffer, tensor, persistent=False)
        self.refusal_of_codes = refusal_of_codes(self.backend, packed, self.weight_on_input)
        """The reason why the experts take no `QuantizedTokens`, or None if they do."""

    def check_state(self, state: Mapping[str, Tensor], prefix: str) -> None:
        """Refuse a state whose tensors under `prefix` are of another scheme or shape."""
        wanted = {prefix + name: like for name, like in self.template.tensors.items() if prefix + name in state}
        ours = self.template.scheme
        if prefix + SCHEME_KEY in state:
            saved = json.loads(bytes(state[prefix + SCHEME_KEY].tolist()))
            if saved != _describe_scheme(self.template):
                theirs = str(Scheme.from_json(saved))
                if theirs == str(ours):
                    theirs = f"another variant of {ours}"
                raise MoeqError(
                    f"The state is of {theirs}, but this layer is {ours}. Load it into a layer like its own."
                )
        elif wanted:
            raise MoeqError(
                f"The state has no {prefix}{SCHEME_KEY}, so its codes could be of any scheme. "
                "Build the layer from its checkpoint or tensors, and save its state_dict again."
            )
        for key, like in wanted.items():
            if (state[key].dtype, state[key].shape) != (like.dtype, like.shape):
                raise MoeqError(
                    f"{key} is {state[key].dtype} {list(state[key].shape)} in the state, but this layer needs "
                    f"{like.dtype} {list(like.shape)}. Load it into a layer like its own."
                )

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        """Add the scheme and the unpacked tensors to a state, in place of the packed buffers."""
        text = json.dumps(_describe_scheme(self.template))
        destination[prefix + SCHEME_KEY] = torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")
        for name, tensor in self.unpack().tensors.items():
            destination[prefix + name] = tensor

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Tensor],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Pack a state's tensors for this backend. Any that the state lacks keep their present values."""
        self.check_state(state_dict, prefix)
        given = {key.removeprefix(prefix): tensor for key, tensor in state_dict.items() if key.startswith(prefix)}
        names = list(self.template.tensors)
        missing_keys += [prefix + name for name in (SCHEME_KEY, *names) if name not in given]
        unexpected_keys += [prefix + name for name in given if name not in (SCHEME_KEY, *names)]

        tensors = {name: given[name].detach() for name in names if name in given}
        if not tensors:
            return
        assign = local_metadata.get("assign_to_params_buffers", False)
        if not assign:
            tensors = {name: tensor.to(self.device) for name, tensor in tensors.items()}
        if len(tensors) < len(names):
            tensors = self.unpack().tensors | tensors
        self.pack(self.template.with_tensors(tensors), in_place=not assign)


def _describe_scheme(experts: ExpertStack) -> dict[str, Any]:
    """Return the scheme as JSON, with each matrix's element type, which can differ, and which inputs are smoothed."""
    elements = {name: matrix.spec.element.name for name, matrix in experts.weights.projections.items()}
    smoothed = {"smoothed": list(experts.smooth_scales)} if experts.smooth_scales else {}
    return experts.scheme.to_json() | {"elements": elements} | smoothed
