"""The types that the support table is written in: an engine, what it supports, and its known bugs."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace

from moeq.engines.arithmetic import Arithmetic
from moeq.engines.cache_support import CacheSupport
from moeq.engines.traits import CheckpointTraits
from moeq.formats.checkpoints.registry import FORMATS, READ_FORMATS
from moeq.formats.moe import ExpertShape
from moeq.formats.schemes import SCHEMES, QuantSpec, Scheme
from moeq.json_types import Json

TP_SIZES = (1, 2, 4, 8, 16)
"""The tensor-parallel sizes that moeq tries when it lists or suggests some."""
LINEAR_FORMAT = {"w4afp8": "fp8"}
"""The formats that follow another format's rules outside the routed experts, each with that other format."""


@dataclass(frozen=True)
class Support:
    """A row of the support table, which says that an engine loads `scheme` from `format` on `chips`."""

    scheme: str
    format: str
    chips: tuple[str, ...]
    _: KW_ONLY
    static: tuple[bool, ...] = (False,)
    """The values of `--static-activations` that the engine computes with."""
    group_sizes: tuple[int, ...] = ()
    """The group sizes that the engine takes, the usual one first. If empty, it takes only the scheme's own."""
    activations: QuantSpec | None = None
    """The dynamic activations that the checkpoint must declare, if they are not the scheme's own."""
    computes: tuple[Arithmetic, ...] = ()
    """What the engine computes with where that is not the scheme itself. The first that holds is the one."""
    alignment: tuple[int, int] = (1, 1)
    """The numbers that must divide the hidden size and each rank's intermediate size, beside the group size."""
    model_types: tuple[str, ...] = ()
    """The model types that the row holds for. If empty, it holds for all."""
    converts_to: str | None = None
    """The scheme that the engine turns this row's scheme into as it loads, which `quantize` then writes instead."""
    flags: str = ""
    """The options that the engine's command needs, and its environment variables as NAME=VALUE."""
    note: str = ""
    run_on: str | None = None
    """The chip on which tests/interop/ compared the engine's values with moeq's. Other chips were read from source."""

    def variant(self, scheme: Scheme) -> Scheme | None:
        """Return the variant of `scheme` that this row takes, or None if the row is for another scheme."""
        preset = SCHEMES[self.scheme]
        if not scheme.quantized:
            return None if preset.quantized else scheme
        asks_for_static = scheme.static and not preset.static
        if FORMATS[self.format].kernel_ready:  # moeq's own kernels take every variant
            return scheme if scheme.name == self.scheme else None
        if scheme.name != self.scheme or asks_for_static not in self.static:
            return None
        if scheme.activations is None and preset.activations is not None:
            return None

        blocks = [(1, size) for size in self.group_sizes] or [preset.weights.block]
        block = scheme.weights.block if scheme.weights.block in blocks else blocks[0]
        dynamic_activations = self.activations or preset.activations
        activations = scheme.activations if scheme.static else dynamic_activations
        return Scheme(self.scheme, replace(preset.weights, block=block), activations)

    def arithmetic_for(self, scheme: Scheme, model_type: str, chip: str) -> Arithmetic | None:
        """Return what the engine computes a stored `scheme` with, or None if that is the scheme itself."""
        arithmetic = next((one for one in self.computes if one.holds_for(model_type, chip)), None)
        return arithmetic if arithmetic and arithmetic.apply(scheme) != scheme else None

    def misaligned_reason(self, scheme: Scheme, shape: ExpertShape, tp: int) -> str | None:
        """Return why experts of `shape` do not fit this row's kernel on `tp` ranks, or None if they do."""
        if FORMATS[self.format].kernel_ready:  # moeq's own loader cuts by whole blocks, and pads
            return None
        block_rows, block_columns = scheme.weights.block
        group_size = block_columns if block_rows == 1 and block_columns else 1
        hidden, intermediate = (math.lcm(multiple, group_size) for multiple in self.alignment)
        if shape.hidden % hidden:
            return f"the hidden size {shape.hidden} is no multiple of {hidden}"
        if shape.intermediate % (intermediate * tp):
            share = f"{shape.intermediate / tp:g}"
            return f"each rank would have {share} of the {shape.intermediate} channels, no multiple of {intermediate}"
        return None


@dataclass(frozen=True)
class KnownBug:
    """A kind of checkpoint that an engine gets wrong, whatever its rows say.

    An empty field matches everything. A serving engine's bug has a `flag` or a `guard`, or else moeq refuses to write
    such a checkpoint.
    """

    reason: str
    """What the engine does wrong, as a clause in which "it" is the engine."""
    _: KW_ONLY
    formats: tuple[str, ...] = ()
    schemes: tuple[str, ...] = ()
    model_types: tuple[str, ...] = ()
    except_model_types: tuple[str, ...] = ()
    chips: tuple[str, ...] = ()
    when: Callable[[CheckpointTraits], bool] | None = None
    """A further condition on the checkpoint, which `reason` puts into words."""
    silent: bool = True
    """Whether the engine computes wrong values without an error. If not, it raises."""
    flag: str = ""
    """The option with which the engine avoids the bug."""
    guard: Json | None = None
    """The keys of quantization_config that make this engine raise, and that the other engines ignore."""

    def affects(self, traits: CheckpointTraits, chip: str | None = None) -> bool:
        """Return whether the bug hits a checkpoint, on `chip` or else on any."""
        if self.formats and traits.format not in self.formats:
            return False
        if self.schemes and not any(scheme.name in self.schemes for scheme in traits.schemes):
            return False
        if self.model_types and traits.base_type not in self.model_types:
            return False
        if traits.base_type in self.except_model_types:
            return False
        if chip and self.chips and chip not in self.chips:
            return False
        return self.when is None or self.when(traits)


@dataclass(frozen=True)
class Match:
    """The answer to whether an engine loads a checkpoint."""

    rows: tuple[Support, ...] = ()
    """The row of the support table that loads each layer, or none if the engine does not load the checkpoint."""
    reason: str | None = None
    """Why the engine does not load the checkpoint, where there is more to say than that the table has no row."""

    @property
    def loads(self) -> bool:
        return bool(self.rows)


@dataclass(frozen=True, eq=False, kw_only=True)
class Engine:
    """A program that loads checkpoints, with all that the support table knows of it."""

    name: str
    version: str
    """The release or commit of the engine that was read or run to make its rows."""
    command: str
    """The command that serves a checkpoint, with `{model}` and `{tp}` to be filled in."""
    rows: Sequence[Support]
    """What the engine loads. Of two rows that serve a request equally well, the earlier is chosen."""
    mixed_formats: tuple[str, ...] = ()
    """The formats in which the engine takes layers of different quantized schemes."""
    partial_formats: tuple[str, ...] = ()
    """The formats in which the engine takes a model with some layers left unquantized."""
    formats_by_model_type: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The model types that the engine loads only in some formats, each with those formats."""
    default_formats: tuple[str, ...] | None = None
    """The only formats in which the engine loads a type that `formats_by_model_type` lacks. None stands for all."""
    known_bugs: tuple[KnownBug, ...] = ()
    shared_expert_flag: str = ""
    """The option that keeps the engine from loading a shared expert as one more routed expert."""
    kv_cache: CacheSupport = field(default_factory=CacheSupport)
    extra_linears: tuple[tuple[str, str], ...] = ()
    """The pairs of a format and a scheme that the engine loads only outside the routed experts."""
    unchecked_formats: tuple[str, ...] = ()
    """The formats that the engine reads, in schemes that nobody has checked."""
    remedy: str = ""
    """What the user can do to have the engine load any checkpoint."""
    tp_sizes: tuple[int, ...] | None = None
    """The tensor-parallel sizes that the engine takes. None stands for all that divide the experts."""
    names_in_full: bool = False
    """Whether the engine needs each unquantized module named, since it misreads a catch-all pattern."""
    edit_config: Callable[[Json], Json] | None = None
    """The change to config.json without which the engine loads nothing. A second call must change nothing more."""

    @property
    def formats(self) -> list[str]:
        """The standard formats that the engine has a row for, in the order of its rows."""
        return list(dict.fromkeys(row.format for row in self.rows if not FORMATS[row.format].kernel_ready))

    def formats_for(self, model_type: str) -> list[str]:
        """Return the formats in which the engine loads a model type."""
        allowed = self.formats_by_model_type.get(model_type, self.default_formats)
        return [name for name in self.formats if allowed is None or name in allowed]

    def bugs(self, traits: CheckpointTraits, chip: str | None = None) -> list[KnownBug]:
        """Return the engine's known bugs that hit a checkpoint, on `chip` or else on any."""
        return [bug for bug in self.known_bugs if bug.affects(traits, chip)]

    def rows_for(self, traits: CheckpointTraits, chip: str) -> list[Support]:
        """Return the engine's rows on `chip` for a checkpoint's model type and format, in every scheme."""
        formats = self.formats_for(traits.base_type)
        if not (formats if READ_FORMATS[traits.format].kernel_ready else traits.format in formats):
            return []
        format_owners = READ_FORMATS[traits.format].model_types
        if format_owners and traits.base_type not in format_owners:
            return []
        rows = self._rows_in(traits.format, chip)
        return [row for row in rows if not row.model_types or traits.base_type in row.model_types]

    def row_for(self, traits: CheckpointTraits, chip: str, scheme: Scheme) -> Support | None:
        """Return the row by which the engine loads a checkpoint's layers of `scheme` as they are, if it has one."""
        return next((row for row in self.rows_for(traits, chip) if row.variant(scheme) == scheme), None)

    def loads_linear(self, traits: CheckpointTraits, chip: str, scheme: Scheme) -> bool:
        """Return whether the engine loads a module outside the routed experts in `scheme`.

        The table has no rows for such modules: an engine is taken to load them in the schemes of its experts.
        """
        rows = self.rows_for(traits, chip)
        if traits.format in LINEAR_FORMAT:
            rows += self._rows_in(LINEAR_FORMAT[traits.format], chip)
        variants = (row.variant(scheme) for row in rows)
        return any(variant is not None and variant.weights == scheme.weights for variant in variants)

    def match(self, traits: CheckpointTraits, chip: str, tp: int) -> Match:
        """Return the rows by which the engine loads a checkpoint as it is, given its `flags`, or why it does not."""
        rows = self.rows_for(traits, chip)
        matched = []
        for scheme, shape in traits.layers:
            if not scheme.quantized and traits.format in self.partial_formats:
                continue
            row = self.row_for(traits, chip, scheme)
            if row is None and rows and not scheme.quantized:
                return Match(reason=f"no layer can stay unquantized in format {traits.format}")
            if row is None:
                return Match()
            if reason := row.misaligned_reason(scheme, shape, tp):
                return Match(reason=reason)
            matched.append(row)
        if reason := self._unsupported_model_reason(traits, chip, tp):
            return Match(reason=reason)
        return Match(tuple(matched))

    def flags(self, traits: CheckpointTraits, chip: str, rows: Sequence[Support]) -> list[str]:
        """Return the options and environment variables that the engine needs to load a checkpoint by `rows`."""
        flags = [row.flags for row in rows] + [bug.flag for bug in self.bugs(traits, chip)]
        if traits.shared_expert_differs:
            flags.append(self.shared_expert_flag)
        flags.append(self.kv_cache.flag_for(traits.kv_cache))
        return [flag for flag in dict.fromkeys(flags) if flag]

    def _rows_in(self, format: str, chip: str) -> list[Support]:
        return [row for row in self.rows if row.format == format and chip in row.chips]

    def _unsupported_model_reason(self, traits: CheckpointTraits, chip: str, tp: int) -> str | None:
        """Return why the engine does not load a checkpoint although it has a row for each layer, or None if it does."""
        quantized = [scheme for scheme in traits.schemes if scheme.quantized]
        if len(quantized) > 1 and traits.format not in self.mixed_formats:
            return f"its layers cannot differ in format {traits.format}"
        if self.tp_sizes and tp not in self.tp_sizes:
            return f"it takes TP {'/'.join(map(str, self.tp_sizes))}"
        for bug in self.bugs(traits, chip):
            if not bug.flag:
                return bug.reason
        for scheme, _ in traits.linears:
            is_extra = (traits.format, scheme.name) in self.extra_linears
            if not is_extra and not self.loads_linear(traits, chip, scheme):
                return f"it does not load {scheme} outside the experts"
        return None
