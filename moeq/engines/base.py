"""The types that the support table is written in: an engine, what it supports, and its known bugs."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from moeq.families import shared_expert_differs, shared_expert_module
from moeq.formats.checkpoints.output_manifest import OutputManifest
from moeq.formats.checkpoints.registry import FORMATS
from moeq.formats.moe import ExpertShape
from moeq.formats.schemes import SCHEMES, QuantSpec, Scheme
from moeq.json_types import Json

Layers = Sequence[tuple[Scheme, ExpertShape]]

HARDWARE = {
    "ampere": "Ampere",
    "hopper": "Hopper",
    "blackwell": "Blackwell",
    "mi300": "MI300",
    "mi355": "MI355",
    "ascend": "Ascend",
    "cpu": "CPU",
}
HARDWARE_OF_TARGET = {
    "rocm": ("mi355",),
    "rocm-mi300": ("mi300",),
    "hopper": ("hopper",),
    "blackwell": ("blackwell",),
    "blackwell-trtllm": ("blackwell",),
    "ascend": ("ascend",),
    "paddle": ("ampere", "hopper"),
}
VENDORS = (("ampere", "hopper", "blackwell"), ("mi300", "mi355"), ("ascend",), ("cpu",))
TP_SIZES = (1, 2, 4, 8, 16)
LINEAR_FORMAT = {"w4afp8": "fp8"}
"""For a format, the other one whose rules it follows outside the experts."""


@dataclass(frozen=True)
class CheckpointTraits:
    """The facts about a checkpoint that decide whether an engine loads it."""

    model_type: str
    format: str
    layers: Layers
    linears: Sequence[tuple[Scheme, tuple[int, ...]]] = ()
    """The scheme and stored shape of the quantized modules outside the routed experts."""
    shared_expert_differs: bool = False
    """Whether a shared expert has another scheme than the routed experts of its layer."""
    shared_expert_quantized: bool = False
    """Whether a shared expert is quantized, in any scheme."""

    @classmethod
    def of(cls, model_type: str, format: str, manifest: OutputManifest) -> Self:
        """Returns the spec of what is written or planned, with equal layers and modules named once."""
        layers = dict.fromkeys((codec.scheme, codec.shape) for codec in manifest.layers.values())
        linears: dict[tuple[Scheme, tuple[int, ...]], None] = {}
        for module, scheme in manifest.linears.items():
            weight = manifest.tensors.get(f"{module}.weight")
            linears[scheme, weight.shape if weight else ()] = None
        routed = {block: codec.scheme for block, codec in manifest.layers.items()}
        shared_differs = shared_expert_differs(routed, manifest.linears, manifest.tensors)
        shared_quantized = any(map(shared_expert_module, manifest.linears))
        return cls(model_type, format, list(layers), list(linears), shared_differs, shared_quantized)

    @property
    def family(self) -> str:
        """The model type as the table spells it, where a text-only model goes by its multimodal type."""
        return self.model_type.removesuffix("_text")

    @property
    def schemes(self) -> list[Scheme]:
        """The distinct schemes of the routed experts."""
        return list(dict.fromkeys(scheme for scheme, _ in self.layers))


@dataclass(frozen=True)
class Support:
    """A row of the support table: an engine loads `scheme` from `format` on `hardware`."""

    scheme: str
    format: str
    hardware: tuple[str, ...]
    static: tuple[bool, ...] = (False,)
    """The values of `--static-activations` that it computes with."""
    groups: tuple[int, ...] = ()
    """The group sizes that it takes, the usual one first. If empty, it takes only the scheme's own."""
    inputs: QuantSpec | None = None
    """The dynamic activations that it computes with, if not the scheme's own."""
    multiples: tuple[int, int] = (1, 1)
    """What must divide the hidden size and each rank's intermediate size, beside the group size."""
    models: tuple[str, ...] = ()
    """The model types that the row holds for. If empty, it holds for all."""
    prefers: str | None = None
    """The scheme that the engine turns this one into as it loads."""
    flags: str = ""
    """The options that the engine's command needs, and its environment variables as NAME=VALUE."""
    note: str = ""
    run: str | None = None
    """The hardware on which tests/interop/ compared its values with ours. Everything else was read from source."""

    def variant(self, scheme: Scheme) -> Scheme | None:
        """Returns the variant of `scheme` that this row takes, or None if it is no row for that scheme."""
        usual = SCHEMES[self.scheme]
        if not scheme.quantized:
            return None if usual.quantized else scheme
        if scheme.name != self.scheme or (scheme.static and not usual.static) not in self.static:
            return None
        if scheme.activations is None and usual.activations is not None:
            return None
        blocks = [(1, group) for group in self.groups] or [usual.weights.block]
        weights = replace(usual.weights, block=scheme.weights.block if scheme.weights.block in blocks else blocks[0])
        return Scheme(self.scheme, weights, scheme.activations if scheme.static else self.inputs or usual.activations)

    def size_refusal(self, scheme: Scheme, shape: ExpertShape, tp: int) -> str | None:
        """Returns why experts of this shape do not fit the kernel, or None if they do."""
        rows, group = scheme.weights.block
        hidden, intermediate = (math.lcm(size, group if rows == 1 and group else 1) for size in self.multiples)
        if shape.hidden % hidden:
            return f"the hidden size {shape.hidden} is no multiple of {hidden}"
        if shape.intermediate % (intermediate * tp):
            share = f"{shape.intermediate / tp:g}"
            return f"each rank would have {share} of the {shape.intermediate} channels, no multiple of {intermediate}"
        return None


@dataclass(frozen=True)
class KnownBug:
    """A kind of checkpoint that an engine gets wrong, whatever its rows say. An empty field matches everything.

    A serving engine's bug has a `flag` or a `guard`, or else moeq refuses to write such a checkpoint.
    """

    reason: str
    formats: tuple[str, ...] = ()
    schemes: tuple[str, ...] = ()
    models: tuple[str, ...] = ()
    except_models: tuple[str, ...] = ()
    hardware: tuple[str, ...] = ()
    when: Callable[[CheckpointTraits], bool] | None = None
    """A further condition, which `reason` puts into words."""
    silent: bool = True
    """Whether the engine computes wrong values. If not, it raises."""
    flag: str = ""
    """The option with which the engine computes rightly."""
    guard: Json | None = None
    """The keys of quantization_config that make this engine raise, and that the others ignore."""

    def affects(self, traits: CheckpointTraits, hardware: str | None = None) -> bool:
        """Returns whether the bug hits that checkpoint, on `hardware` or else on any."""
        if self.formats and traits.format not in self.formats:
            return False
        if self.schemes and not any(scheme.name in self.schemes for scheme in traits.schemes):
            return False
        if (self.models and traits.family not in self.models) or traits.family in self.except_models:
            return False
        if hardware and self.hardware and hardware not in self.hardware:
            return False
        return self.when is None or self.when(traits)


@dataclass(frozen=True)
class Match:
    """The answer to whether an engine loads a checkpoint."""

    rows: tuple[Support, ...] = ()
    """The row that loads each layer. It is empty if the engine does not load the checkpoint."""
    reason: str | None = None
    """Why it does not, where there is more to say than that the table has no row."""


@dataclass(frozen=True, eq=False)
class Engine:
    """A program that loads checkpoints, and all that the table knows of it."""

    name: str
    version: str
    """The release or commit that was read or run."""
    command: str
    rows: Sequence[Support]
    mixes: tuple[str, ...] = ()
    """The formats in which its quantized layers may differ."""
    leaves_layers: tuple[str, ...] = ()
    """The formats in which some layers may stay unquantized."""
    families: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For a model type, the only formats in which it is loaded."""
    other_families: tuple[str, ...] | None = None
    """The only formats for a model type that `families` lacks. None stands for all."""
    known_bugs: tuple[KnownBug, ...] = ()
    shared_expert_flag: str = ""
    """The option that keeps it from loading a shared expert as one more routed expert."""
    extra_linears: tuple[tuple[str, str], ...] = ()
    """Each format and scheme that it loads outside the routed experts only."""
    unchecked_formats: tuple[str, ...] = ()
    """The formats that it reads, in schemes that nobody has checked."""
    remedy: str = ""
    """What the user can do to have it load any checkpoint."""
    tp_sizes: tuple[int, ...] | None = None
    """The tensor-parallel sizes that it takes. None stands for all that divide the experts."""
    names_in_full: bool = False
    """Whether it needs each unquantized module named, since it misreads a catch-all pattern."""
    edit: Callable[[Json], Json] | None = None
    """The change to config.json without which it loads nothing. A second call changes nothing more."""

    @property
    def formats(self) -> list[str]:
        return list(dict.fromkeys(row.format for row in self.rows))

    def formats_for(self, family: str) -> list[str]:
        """Returns the formats in which it loads that model type."""
        allowed = self.families.get(family, self.other_families)
        return [name for name in self.formats if allowed is None or name in allowed]

    def bugs(self, traits: CheckpointTraits, hardware: str | None = None) -> list[KnownBug]:
        """Returns the known bugs that hit that checkpoint, on `hardware` or else on any."""
        return [bug for bug in self.known_bugs if bug.affects(traits, hardware)]

    def rows_for(self, traits: CheckpointTraits, hardware: str) -> list[Support]:
        """Returns the rows for that checkpoint's model type and format, in every scheme."""
        owners = FORMATS[traits.format].model_types
        if traits.format not in self.formats_for(traits.family) or (owners and traits.family not in owners):
            return []
        rows = (row for row in self.rows if row.format == traits.format and hardware in row.hardware)
        return [row for row in rows if not row.models or traits.family in row.models]

    def loads_linear(self, traits: CheckpointTraits, hardware: str, scheme: Scheme) -> bool:
        """Returns whether it has a row for `scheme`, which it then takes outside the experts too."""
        rows = self.rows_for(traits, hardware)
        rows += [
            row for row in self.rows if row.format == LINEAR_FORMAT.get(traits.format) and hardware in row.hardware
        ]
        return any((variant := row.variant(scheme)) and variant.weights == scheme.weights for row in rows)

    def match(self, traits: CheckpointTraits, hardware: str, tp: int) -> Match:
        """Returns the rows by which it loads that checkpoint as it is, given its `flags`, or why it does not."""
        rows, found = self.rows_for(traits, hardware), []
        for scheme, shape in traits.layers:
            if not scheme.quantized and traits.format in self.leaves_layers:
                continue
            row = next((row for row in rows if row.variant(scheme) == scheme), None)
            if row is None and rows and not scheme.quantized:
                return Match(reason=f"no layer can stay unquantized in format {traits.format}")
            if row is None:
                return Match()
            if refusal := row.size_refusal(scheme, shape, tp):
                return Match(reason=refusal)
            found.append(row)
        if sum(scheme.quantized for scheme in traits.schemes) > 1 and traits.format not in self.mixes:
            return Match(reason=f"its layers cannot differ in format {traits.format}")
        if self.tp_sizes and tp not in self.tp_sizes:
            return Match(reason=f"it takes TP {'/'.join(map(str, self.tp_sizes))}")
        for bug in self.bugs(traits, hardware):
            if not bug.flag:
                return Match(reason=bug.reason)
        for scheme, _ in traits.linears:
            if (traits.format, scheme.name) not in self.extra_linears and not self.loads_linear(
                traits, hardware, scheme
            ):
                return Match(reason=f"it does not load {scheme} outside the experts")
        return Match(tuple(found))

    def flags(self, traits: CheckpointTraits, hardware: str, rows: Sequence[Support]) -> list[str]:
        """Returns the options and environment variables that its command needs for that checkpoint."""
        flags = [row.flags for row in rows] + [bug.flag for bug in self.bugs(traits, hardware)]
        if traits.shared_expert_differs:
            flags.append(self.shared_expert_flag)
        return [flag for flag in dict.fromkeys(flags) if flag]
