"""The facts about a checkpoint that the support table is asked about."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from moeq.families import shared_expert_differs, shared_expert_module
from moeq.families.roles import Role, role_of
from moeq.formats.checkpoints.kv_cache import KVCache
from moeq.formats.checkpoints.output_manifest import OutputManifest
from moeq.formats.checkpoints.registry import READ_FORMATS
from moeq.formats.moe import ExpertShape
from moeq.formats.schemes import Scheme

LayerSchemes = Sequence[tuple[Scheme, ExpertShape]]
"""The scheme and the shape of the routed experts, for each of some layers."""
ModuleSchemes = Mapping[str, tuple[Scheme, tuple[int, ...]]]
"""The scheme and the shape of some quantized modules outside the routed experts, by their names."""


def distinct_modules(modules: ModuleSchemes) -> ModuleSchemes:
    """Return one of each set of modules that differ only in the numbers in their names."""
    names = {(re.sub(r"\.\d+\.", ".", name), traits): name for name, traits in reversed(list(modules.items()))}
    return {name: traits for (_, traits), name in names.items()}


@dataclass(frozen=True)
class CheckpointTraits:
    """The facts about a checkpoint that decide whether an engine loads it."""

    model_type: str
    format: str
    layers: LayerSchemes
    modules: ModuleSchemes = field(default_factory=dict)
    """The quantized modules outside the routed experts. A shape is that of the stored codes, or empty if unknown."""
    shared_expert_differs: bool = False
    """Whether a shared expert has another scheme than the routed experts of its layer."""
    shared_expert_quantized: bool = False
    """Whether a shared expert is quantized, in any scheme."""
    kv_cache: KVCache | None = None
    cut_for: int | None = None
    """The only tensor-parallel size at which the files load, if their format cuts the whole model as it is written."""

    @classmethod
    def of(cls, model_type: str, format: str, manifest: OutputManifest) -> Self:
        """Return the traits of a written or planned checkpoint, with equal layers and modules listed once."""
        layers = [(codec.scheme, codec.shape) for codec in manifest.layers.values()]
        modules = {}
        for module, scheme in manifest.linears.items():
            weight = manifest.tensors.get(f"{module}.weight")
            modules[module] = scheme, weight.shape if weight else ()
        routed = {block: codec.scheme for block, codec in manifest.layers.items()}
        return cls(
            model_type,
            format,
            layers=list(dict.fromkeys(layers)),
            modules=distinct_modules(modules),
            shared_expert_differs=shared_expert_differs(routed, manifest.linears, manifest.tensors),
            shared_expert_quantized=any(map(shared_expert_module, manifest.linears)),
            kv_cache=manifest.kv_cache,
            cut_for=max(codec.tp for codec in manifest.layers.values()) if READ_FORMATS[format].cuts_ranks else None,
        )

    @property
    def base_type(self) -> str:
        """The model type as the support table spells it, where a text-only model goes by its multimodal type."""
        return self.model_type.removesuffix("_text")

    @property
    def linears(self) -> list[tuple[Scheme, tuple[int, ...]]]:
        """The distinct schemes and shapes of `modules`."""
        return list(dict.fromkeys(self.modules.values()))

    @property
    def roles(self) -> set[Role]:
        """The roles of `modules`."""
        return set(map(role_of, self.modules))

    @property
    def schemes(self) -> list[Scheme]:
        """The distinct schemes of the routed experts."""
        return list(dict.fromkeys(scheme for scheme, _ in self.layers))
