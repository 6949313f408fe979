"""The facts about a checkpoint that the support table is asked about."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from moeq.families import shared_expert_differs, shared_expert_module
from moeq.families.roles import Role, role_of
from moeq.formats.checkpoints.kv_cache import KVCache
from moeq.formats.checkpoints.output_manifest import OutputManifest
from moeq.formats.moe import ExpertShape
from moeq.formats.schemes import Scheme

LayerSchemes = Sequence[tuple[Scheme, ExpertShape]]
"""The scheme and the shape of the routed experts, for each of some layers."""


@dataclass(frozen=True)
class CheckpointTraits:
    """The facts about a checkpoint that decide whether an engine loads it."""

    model_type: str
    format: str
    layers: LayerSchemes
    linears: Sequence[tuple[Scheme, tuple[int, ...]]] = ()
    """The scheme and stored shape of each quantized module outside the routed experts."""
    linear_roles: frozenset[Role] = frozenset()
    """The roles of those modules."""
    shared_expert_differs: bool = False
    """Whether a shared expert has another scheme than the routed experts of its layer."""
    shared_expert_quantized: bool = False
    """Whether a shared expert is quantized, in any scheme."""
    kv_cache: KVCache | None = None

    @classmethod
    def of(cls, model_type: str, format: str, manifest: OutputManifest) -> Self:
        """Return the traits of a written or planned checkpoint, with equal layers and modules listed once."""
        layers = [(codec.scheme, codec.shape) for codec in manifest.layers.values()]
        linears = []
        for module, scheme in manifest.linears.items():
            weight = manifest.tensors.get(f"{module}.weight")
            linears.append((scheme, weight.shape if weight else ()))
        routed = {block: codec.scheme for block, codec in manifest.layers.items()}
        return cls(
            model_type,
            format,
            layers=list(dict.fromkeys(layers)),
            linears=list(dict.fromkeys(linears)),
            linear_roles=frozenset(map(role_of, manifest.linears)),
            shared_expert_differs=shared_expert_differs(routed, manifest.linears, manifest.tensors),
            shared_expert_quantized=any(map(shared_expert_module, manifest.linears)),
            kv_cache=manifest.kv_cache,
        )

    @property
    def base_type(self) -> str:
        """The model type as the support table spells it, where a text-only model goes by its multimodal type."""
        return self.model_type.removesuffix("_text")

    @property
    def schemes(self) -> list[Scheme]:
        """The distinct schemes of the routed experts."""
        return list(dict.fromkeys(scheme for scheme, _ in self.layers))
