"""The parts of one MoE block, read from a checkpoint. `layer` is always the index of the block's decoder layer."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.to_torch import has_tensor, load_experts, load_tensor
from moeq.errors import NotFinite
from moeq.families import Family, activation_of, layer_config, routing_of
from moeq.families.family import tensor_name
from moeq.formats.moe import Routing
from moeq.loading.shared_experts import load_shared_experts
from moeq.runtime.checks import check_routing, check_shape
from moeq.runtime.dense import LatentProjection, RMSNorm
from moeq.runtime.expert_stack import ExpertStack
from moeq.runtime.router import ROUTERS, Router

Device = torch.device | str


@dataclass(frozen=True)
class MoEBlockParts:
    """All of an MoE block but its routed experts, under the names by which `MoELayer` takes them."""

    router: Router | None = None
    shared: ExpertStack | None = None
    shared_gate: Tensor | None = None
    shared_weight: float = 1.0
    fuse_shared: bool = True
    before: Sequence[nn.Module] = ()
    after: Sequence[nn.Module] = ()


def load_routed(checkpoint: Checkpoint, layer: int, device: Device = "cpu") -> ExpertStack:
    """Return all the routed experts of a layer, still quantized."""
    found = checkpoint.layer(layer)
    weights = load_experts(checkpoint, found, device=device)
    return ExpertStack(weights, found.scheme, activation_of(checkpoint.config, layer))


def load_block_parts(checkpoint: Checkpoint, layer: int, device: Device = "cpu") -> MoEBlockParts:
    """Return all of a layer's MoE block but its routed experts. With no rule of routing, no part is known."""
    routing = routing_of(checkpoint.config, layer)
    if checkpoint.family is None or routing is None:
        return MoEBlockParts()
    return _BlockReader(checkpoint, checkpoint.family, layer, device).read(routing)


def routed_only_parts(checkpoint: Checkpoint, layer: int) -> MoEBlockParts:
    """Return no tensors, but the family's rule of routing, which says where the top-k weights apply."""
    routing = routing_of(checkpoint.config, layer)
    return MoEBlockParts(Router(routing, weight=None) if routing else None)


class _BlockReader:
    """A reader of the tensors that a family's row names in one MoE block."""

    def __init__(self, checkpoint: Checkpoint, family: Family, layer: int, device: Device) -> None:
        self.checkpoint, self.family, self.device = checkpoint, family, device
        self.layer, self.config = checkpoint.layer(layer), layer_config(checkpoint.config, layer)

    def read(self, routing: Routing) -> MoEBlockParts:
        router = self._router(routing)
        before, after = self._dense_modules(self.family.before), self._dense_modules(self.family.after)
        spec = self.family.shared
        if spec is None or not self._is_expected("shared", f"{spec.weight_names[-1].stem}.weight"):
            return MoEBlockParts(router, before=before, after=after)
        activation = (spec.activation or self.family.activation)(self.config)
        return MoEBlockParts(
            router,
            shared=load_shared_experts(self.checkpoint, self.layer.name, spec.weight_names, activation, self.device),
            shared_gate=None if spec.gate is None else self._tensor(spec.gate),
            shared_weight=spec.weight(self.config),
            fuse_shared=spec.fuse,
            before=before,
            after=after,
        )

    def _router(self, routing: Routing) -> Router:
        family, shape = self.family, self.layer.shape
        check_routing(routing, shape.count)
        weight = self._tensor(family.router)
        width = weight.shape[-1] if family.before else shape.hidden  # the experts may run in a narrower latent space
        check_shape(self._full_name(family.router), weight, family.router_rows(self.config, shape.count), width)

        router_class = ROUTERS[routing.variant]
        parts = {}
        for keyword, name in family.router_parts.items():
            if keyword in router_class.parts and self._is_expected(name, name):
                parts[keyword] = self._tensor(name)
        return router_class(routing, weight, **parts)

    def _dense_modules(self, names: Sequence[str]) -> list[nn.Module]:
        return [self._dense_module(name) for name in names if self._is_expected(name, f"{name}.weight")]

    def _dense_module(self, name: str) -> nn.Module:
        """Return the named module as an RMS norm if its weight is a vector, and as a projection if it is a matrix."""
        weight = self._tensor(f"{name}.weight")
        if weight.dim() == 1:
            return RMSNorm(weight, self.config.number("rms_norm_eps", 1e-6))
        return LatentProjection(weight, self._tensor(f"{name}.bias") if self._is_stored(f"{name}.bias") else None)

    def _tensor(self, name: str) -> Tensor:
        """Load a tensor of the block. NaN is refused, since in a router it would only sway the choice of experts."""
        tensor = load_tensor(self.checkpoint, self._full_name(name))
        if tensor.isnan().any():
            raise NotFinite(self._full_name(name))
        return tensor.to(self.device)

    def _is_expected(self, part: str, name: str) -> bool:
        """Return whether to load a part, whose tensor is `name`. One that is promised but missing is then reported."""
        return self.family.promises(part, self.config) or self._is_stored(name)

    def _is_stored(self, name: str) -> bool:
        return has_tensor(self.checkpoint, self._full_name(name))

    def _full_name(self, name: str) -> str:
        return tensor_name(self.layer.name, name)
