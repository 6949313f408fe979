"""The request for an output that the user's flags make, and the format and schemes that it resolves to."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from moeq.engines.traits import CheckpointTraits, LayerSchemes, ModuleSchemes
from moeq.families.roles import Role
from moeq.formats.checkpoints.base import CheckpointFormat
from moeq.formats.checkpoints.kv_cache import KVCache
from moeq.formats.checkpoints.output_manifest import WriteOptions
from moeq.formats.schemes import Scheme


@dataclass(frozen=True)
class FormatRequest:
    """The layers that are to be written, with the flags that decide their format, as the user typed them."""

    model_type: str
    layers: LayerSchemes
    linears: Sequence[tuple[Scheme, Role]] = ()
    """The schemes and roles of the source's quantized modules outside the routed experts, which may be widened."""
    dense: ModuleSchemes = field(default_factory=dict)
    """The modules outside the routed experts that must be quantized."""
    target: str | None = None
    engine: str | None = None
    format: str | None = None
    tp: int = 1
    lossless: bool = False
    """Whether the weights must keep their codes, so that no variant is picked only because it would be better."""
    shared_expert_differs: bool = False
    """Whether the source has a shared expert in another scheme than is asked for its layer."""
    shared_expert_quantized: bool = False
    """Whether the source has a quantized shared expert."""
    shared_expert_pinned: bool = False
    """Whether the recipe gives the shared experts a scheme of their own, which no engine's need may change."""
    kv_cache: KVCache | None = None
    """The source's quantized KV cache, if the output must hold it."""

    @property
    def scheme_names(self) -> str:
        """The requested schemes as a message names them, such as "w4a16 with w8a16"."""
        return " with ".join(dict.fromkeys(str(scheme) for scheme, _ in (*self.layers, *self.dense.values())))

    def dense_variants(self, schemes: Sequence[Scheme]) -> dict[Scheme, Scheme]:
        """Return what each scheme of `dense` becomes where the layers get `schemes`.

        One that is also asked of experts gets their variant, since some formats hold a single scheme.
        """
        of_experts = {asked: scheme for (asked, _), scheme in zip(self.layers, schemes, strict=True)}
        return {asked: of_experts.get(asked, asked).without_kernel_traits() for asked, _ in self.dense.values()}

    def traits(self, format: str, schemes: Sequence[Scheme] | None = None) -> CheckpointTraits:
        """Return the traits that the output would have in `format`, with `schemes` in place of those asked for."""
        layers = self.layers
        if schemes is not None:
            layers = [(scheme, shape) for scheme, (_, shape) in zip(schemes, self.layers, strict=True)]
        # A shared expert can be given its layer's scheme only by rounding it.
        shared_expert_stays = self.lossless or self.shared_expert_pinned
        variants = self.dense_variants([scheme for scheme, _ in layers])
        return CheckpointTraits(
            self.model_type,
            format,
            layers,
            modules={module: (variants[scheme], shape) for module, (scheme, shape) in self.dense.items()},
            shared_expert_differs=self.shared_expert_differs and shared_expert_stays,
            shared_expert_quantized=self.shared_expert_quantized,
            kv_cache=self.kv_cache,
        )

    def keeps_weights(self, schemes: Sequence[Scheme]) -> bool:
        """Return whether `schemes`, one for each layer, round the weights as was asked."""
        return [scheme.weights for scheme in schemes] == [scheme.weights for scheme, _ in self.layers]

    def keeps_codes(self, schemes: Sequence[Scheme]) -> bool:
        """Return whether `schemes`, one for each layer, hold the very codes that the requested ones do."""
        rotations = [scheme.down_rotation for scheme, _ in self.layers]
        return self.keeps_weights(schemes) and [scheme.down_rotation for scheme in schemes] == rotations


@dataclass(frozen=True)
class FormatChoice:
    """The format and the schemes that a `FormatRequest` resolves to."""

    format: CheckpointFormat
    schemes: list[Scheme]
    """The scheme of each layer of the request, as the format, target and engine need it."""
    engine: str | None = None
    """The requested engine's own name, never an alias."""
    options: WriteOptions = field(default_factory=WriteOptions)
    widened: frozenset[tuple[Scheme, Role]] = frozenset()
    """The schemes and roles of linear modules that the format or the engine cannot take, and that become bf16."""
    dense: dict[Scheme, Scheme] = field(default_factory=dict)
    """The variant of each scheme that was asked of modules outside the routed experts."""

    def keeps(self, linear: Scheme, role: Role) -> bool:
        """Return whether a module of `role` outside the routed experts can stay in the scheme `linear`."""
        return (linear, role) not in self.widened and self.format.keeps(linear, [*self.schemes, *self.dense.values()])
