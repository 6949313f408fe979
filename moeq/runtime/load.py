"""The parts of one MoE block, read from a checkpoint. `layer` is the index of the decoder layer that holds it."""

import os

import torch
from torch import Tensor

from moeq.checkpoint.families import language_config
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.rules import Activation, Routing
from moeq.checkpoint.to_torch import has_tensor, load_experts, load_tensor
from moeq.formats.tensor import PROJECTIONS
from moeq.runtime.experts import Experts
from moeq.runtime.router import Router
from moeq.runtime.tensors import build_experts

Device = torch.device | str


def activation_of(checkpoint: Checkpoint, layer: int) -> Activation:
    return Activation(language_config(checkpoint.config).get("hidden_act", "silu"))


def routing_of(checkpoint: Checkpoint, layer: int) -> Routing | None:
    return checkpoint.family and checkpoint.family.routing(language_config(checkpoint.config))


def load_router(checkpoint: Checkpoint, layer: int, device: Device = "cpu") -> Router | None:
    family, rule, block = checkpoint.family, routing_of(checkpoint, layer), checkpoint.layer(layer).name
    if family is None or rule is None:
        return None
    correction = load_tensor(checkpoint, f"{block}.{family.correction_bias}") if family.correction_bias else None
    return Router(rule, load_tensor(checkpoint, f"{block}.{family.router}"), None, correction).to(device)


def load_layer(
    path: str | os.PathLike[str] | Checkpoint, layer: int, device: Device = "cpu", revision: str | None = None
) -> tuple[Experts, Router | None, Experts | None, Tensor | None]:
    """The routed experts, the router, the shared expert and its gate."""
    checkpoint = path if isinstance(path, Checkpoint) else Checkpoint.open(os.fspath(path), revision)
    found, family, activation = checkpoint.layer(layer), checkpoint.family, activation_of(checkpoint, layer)
    routed = Experts(load_experts(checkpoint, found, device=device), found.codec.scheme, activation)
    shared = gate = None
    if family and has_tensor(checkpoint, f"{found.name}.{family.shared}.down_proj.weight"):
        names = [f"{found.name}.{family.shared}.{projection}_proj.weight" for projection in PROJECTIONS]
        shared = build_experts(
            [load_tensor(checkpoint, name)[None].to(device) for name in names], None, None, activation
        )
        gate = load_tensor(checkpoint, f"{found.name}.{family.shared_gate}").to(device) if family.shared_gate else None
    return routed, load_router(checkpoint, layer, device), shared, gate
