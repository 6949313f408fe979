"""One MoE block, read from a checkpoint. `layer` is the index of the decoder layer that holds it."""

import os

import torch

from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.to_torch import has_tensor, load_experts, load_tensor
from moeq.errors import NotFinite
from moeq.families import activation_rules, layer_config
from moeq.families.family import tensor_name
from moeq.formats.moe import Activation, Routing
from moeq.loading.shared_experts import load_shared
from moeq.runtime.composed import ComposedMoE, MoEBlockParts, Stage
from moeq.runtime.experts import Experts
from moeq.runtime.layer import FusedMoE, RoutingFunction
from moeq.runtime.router import ROUTERS, Router
from moeq.runtime.tensors import check_rules, check_shape

Device = torch.device | str
Source = str | os.PathLike[str] | Checkpoint


def opened(source: Source, revision: str | None = None) -> Checkpoint:
    return source if isinstance(source, Checkpoint) else Checkpoint.open(os.fspath(source), revision)


def activation_of(checkpoint: Checkpoint, layer: int) -> Activation:
    """Of the routed experts. An unlisted model's comes from hidden_act and swiglu_limit."""
    read = checkpoint.family.activation if checkpoint.family else activation_rules.clamped
    return read(layer_config(checkpoint.config, layer))


def routing_of(checkpoint: Checkpoint, layer: int) -> Routing | None:
    return checkpoint.family.routing(layer_config(checkpoint.config, layer)) if checkpoint.family else None


def load_router(checkpoint: Checkpoint, layer: int, device: Device = "cpu") -> Router | None:
    family, rule, found = checkpoint.family, routing_of(checkpoint, layer), checkpoint.layer(layer)
    if family is None or rule is None:
        return None
    count, kind = found.shape.count, ROUTERS[rule.variant]
    check_rules(rule, Activation(), count)
    name = tensor_name(found.name, family.router)
    weight = _load_part(checkpoint, name)
    # Only the config says whether rows past the routed experts belong there.
    settings = layer_config(checkpoint.config, layer)
    extra = settings.integer("n_shared_experts" if rule.variant == "with-shared" else "zero_expert_num", 0)
    check_shape(name, weight, count + extra, weight.shape[-1] if family.before else found.shape.hidden)
    parts = {}
    for key, relative in family.router_parts.items():
        name = tensor_name(found.name, relative)
        if key in kind.parts and _has(checkpoint, layer, relative, name):
            parts[key] = _load_part(checkpoint, name)
    return kind(rule, weight, **parts).to(device)


def load_block_parts(checkpoint: Checkpoint, layer: int, device: Device = "cpu") -> MoEBlockParts:
    family, block = checkpoint.family, checkpoint.layer(layer).name
    settings = layer_config(checkpoint.config, layer)
    if family is None:
        return MoEBlockParts()
    router = load_router(checkpoint, layer, device)
    before, after = (_stages(checkpoint, layer, modules, device) for modules in (family.before, family.after))
    shared = family.shared
    if shared is None or not _has(
        checkpoint, layer, "shared", tensor_name(block, f"{shared.weight_names[-1].stem}.weight")
    ):
        return MoEBlockParts(router, before=before, after=after)
    experts = load_shared(
        checkpoint, block, shared.weight_names, (shared.activation or family.activation)(settings), device
    )
    gate = _load_part(checkpoint, tensor_name(block, shared.gate)).to(device) if shared.gate else None
    return MoEBlockParts(router, experts, gate, shared.weight(settings), before, after)


def load_routed(checkpoint: Checkpoint, layer: int, device: Device = "cpu") -> Experts:
    found = checkpoint.layer(layer)
    return Experts(load_experts(checkpoint, found, device=device), found.scheme, activation_of(checkpoint, layer))


def load_moe(
    checkpoint: Checkpoint,
    layer: int,
    device: Device = "cpu",
    backend: str = "auto",
    routing_function: RoutingFunction | None = None,
) -> FusedMoE:
    parts, routed = load_block_parts(checkpoint, layer, device), load_routed(checkpoint, layer, device)
    router, family = parts.router, checkpoint.family
    extra_choices = router is not None and router.weight is not None and len(router.weight) > routed.count
    # Where some layers hash token ids all take them, so that a caller can treat the layers alike.
    takes_token_ids = family is not None and "table" in family.router_parts
    if extra_choices or takes_token_ids or parts.before or parts.after or parts.shared_weight != 1:
        return ComposedMoE(routed, parts, backend, routing_function)
    return FusedMoE(routed, router, parts.shared, parts.shared_gate, backend, routing_function=routing_function)


def _load_part(checkpoint: Checkpoint, name: str) -> torch.Tensor:
    """A tensor of the block outside its experts. NaN is refused, since in a router it would only sway the choice."""
    tensor = load_tensor(checkpoint, name)
    if tensor.isnan().any():
        raise NotFinite(name)
    return tensor


def _has(checkpoint: Checkpoint, layer: int, part: str, tensor: str) -> bool:
    """Whether to load a part. One that the family or the config promises is loaded, and so reported if missing."""
    assert checkpoint.family is not None
    key = checkpoint.family.optional.get(part)
    return key is None or bool(layer_config(checkpoint.config, layer).get(key)) or has_tensor(checkpoint, tensor)


def _stages(checkpoint: Checkpoint, layer: int, modules: tuple[str, ...], device: Device) -> list[Stage]:
    stages, epsilon = [], layer_config(checkpoint.config, layer).number("rms_norm_eps", 1e-6)
    for relative in modules:
        module = tensor_name(checkpoint.layer(layer).name, relative)
        if _has(checkpoint, layer, relative, f"{module}.weight"):
            bias = _load_part(checkpoint, f"{module}.bias") if has_tensor(checkpoint, f"{module}.bias") else None
            stages.append(Stage(_load_part(checkpoint, f"{module}.weight"), bias, epsilon).to(device))
    return stages
