"""An engine as the support table knows it, and the answer to whether it loads a checkpoint."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property

from moeq.engines.cache_support import CacheSupport
from moeq.engines.known_bug import KnownBug
from moeq.engines.row import Support
from moeq.engines.traits import CheckpointTraits
from moeq.families.roles import Role, role_of, split_size
from moeq.families.table import BY_MODEL_TYPE
from moeq.formats.checkpoints.fp8_blocks import is_blocked
from moeq.formats.checkpoints.output_manifest import WriteOptions
from moeq.formats.checkpoints.registry import FORMATS, READ_FORMATS
from moeq.formats.schemes import Scheme
from moeq.json_types import Json

TP_SIZES = (1, 2, 4, 8, 16)
"""The tensor-parallel sizes that moeq tries when it lists or suggests some."""


@dataclass(frozen=True)
class Flag:
    """An option or an environment variable that an engine needs on some chips, in every standard format or in some."""

    text: str
    """The option, or the variable as NAME=VALUE."""
    chips: tuple[str, ...]
    _: KW_ONLY
    formats: tuple[str, ...] = ()
    model_types: tuple[str, ...] = ()
    reason: str
    """What the engine does without the flag, as a clause in which "it" is the engine."""

    def is_needed(self, format: str, chip: str, model_type: str | None) -> bool:
        if chip not in self.chips or FORMATS[format].kernel_ready:
            return False
        return (not self.formats or format in self.formats) and (not self.model_types or model_type in self.model_types)


@dataclass(frozen=True)
class Padding:
    """The multiples to which an engine pads the hidden size and a rank's intermediate size as it loads a scheme."""

    scheme: str
    format: str
    chips: tuple[str, ...]
    multiples: tuple[int, int]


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
    is_parsed: bool = False
    """Whether the tests give a checkpoint of each row to the engine's own code, on a CPU."""
    model_types: tuple[str, ...]
    """The model types of moeq's families for which the engine has a model."""
    unlisted_formats: tuple[str, ...] = ()
    """The formats in which the engine may load a type that no family of moeq lists, as it has many more models."""
    chip_flags: tuple[Flag, ...] = ()
    mixed_formats: tuple[str, ...] = ()
    """The formats in which the engine takes layers of different quantized schemes."""
    partial_formats: tuple[str, ...] = ()
    """The formats in which the engine takes a model with some layers left unquantized."""
    formats_by_model_type: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The model types that the engine loads only in some formats, each with those formats."""
    known_bugs: tuple[KnownBug, ...] = ()
    shared_expert_flag: str = ""
    """The option that keeps the engine from loading a shared expert as one more routed expert."""
    kv_cache: CacheSupport = field(default_factory=CacheSupport)
    linear_rows: Sequence[Support] = ()
    """What the engine loads outside the routed experts, beside what `rows` say."""
    parses_linears: bool = False
    """Whether the tests give the engine's own code a checkpoint for each row that holds outside the routed experts."""
    unchecked_rows: Sequence[Support] = ()
    """What the engine's config parser takes, while only some of its models may load the tensors."""
    remedy: str = ""
    """What the user can do to have the engine load any checkpoint."""
    other_ways: Mapping[str, str] = field(default_factory=dict)
    """What to say of a scheme, by its name, where a request has no row although the engine can compute it."""
    tp_sizes: tuple[int, ...] | None = None
    """The tensor-parallel sizes that the engine takes. None stands for all that divide the experts."""
    paddings: tuple[Padding, ...] = ()
    """Where the engine pads experts otherwise than the chip's target does."""
    widens_weights: bool = False
    """Whether the engine holds the weights in 16 bits wherever it computes in 16 bits, and the KV cache always."""
    write_options: WriteOptions = field(default_factory=WriteOptions)
    """What the engine asks of the config of a checkpoint that is written for it."""
    edit_config: Callable[[Json], Json] | None = None
    """The change to config.json without which the engine does not load a checkpoint. It is idempotent."""

    @cached_property
    def formats(self) -> list[str]:
        """The standard formats that the engine has a row for, in the order of its rows."""
        return list(dict.fromkeys(row.format for row in self.rows if not FORMATS[row.format].kernel_ready))

    def formats_for(self, model_type: str) -> list[str]:
        """Return the formats in which the engine loads a model type."""
        if model_type in self.model_types:
            allowed = self.formats_by_model_type.get(model_type, self.formats)
        else:
            allowed = () if model_type in BY_MODEL_TYPE else self.unlisted_formats
        return [name for name in self.formats if name in allowed]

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
        return [row for row in self._rows_in(traits.format, chip) if row.holds_for(traits)]

    def row_for(self, traits: CheckpointTraits, chip: str, scheme: Scheme) -> Support | None:
        """Return the row by which the engine loads a checkpoint's layers of `scheme` as they are, if it has one."""
        return _row_taking(scheme, self.rows_for(traits, chip))

    def linear_row_for(
        self, traits: CheckpointTraits, chip: str, scheme: Scheme, role: Role | None = None
    ) -> Support | None:
        """Return the row by which the engine loads a module of `role`, or of any, in `scheme`, if it has one."""
        rows = [row for row in self.linear_rows if row.format == traits.format and chip in row.chips]
        rows += [row for row in self.rows_for(traits, chip) if not row.experts_only]
        rows = [row for row in rows if row.holds_for(traits) and (not role or not row.roles or role in row.roles)]
        return next((row for row in rows if (taken := row.variant(scheme)) and taken.weights == scheme.weights), None)

    def match(self, traits: CheckpointTraits, chip: str, tp: int) -> Match:
        """Return the rows by which the engine loads a checkpoint as it is, given its `flags`, or why it does not."""
        rows = self.rows_for(traits, chip)
        matched = []
        for scheme, shape in traits.layers:
            if not scheme.quantized and traits.format in self.partial_formats:
                continue
            row = _row_taking(scheme, rows)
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

    def padding_for(self, format: str, scheme: Scheme, chip: str) -> tuple[int, int] | None:
        """Return the multiples of the engine's own padding of a scheme, if it has one on `chip`."""
        alike = (one for one in self.paddings if (one.format, one.scheme) == (format, scheme.name))
        return next((one.multiples for one in alike if chip in one.chips), None)

    def safety_flags(self, traits: CheckpointTraits, chip: str) -> list[str]:
        """Return the options without which the engine would compute a checkpoint wrongly."""
        flags = [bug.flag for bug in self.bugs(traits, chip)]
        if traits.shared_expert_differs:
            flags.append(self.shared_expert_flag)
        return [flag for flag in dict.fromkeys(flags) if flag]

    def row_flags(self, row: Support, chip: str, model_type: str | None = None) -> list[str]:
        """Return the options and environment variables that the engine needs for one of its rows on `chip`."""
        return [*(flag.text for flag in self.chip_flags if flag.is_needed(row.format, chip, model_type)), row.flags]

    def command_with(self, flags: Iterable[str], tp: int) -> str:
        """Return the engine's command, with the variables among `flags` before it and the options after it."""
        distinct = [flag for flag in dict.fromkeys(flags) if flag]
        options = [flag for flag in distinct if flag.startswith("-")]
        variables = [flag for flag in distinct if flag not in options]
        return " ".join([*variables, self.command.format(model="{model}", tp=tp), *options])

    def _rows_in(self, format: str, chip: str) -> list[Support]:
        return [row for row in self.rows if row.format == format and chip in row.chips]

    def _unsupported_model_reason(self, traits: CheckpointTraits, chip: str, tp: int) -> str | None:
        """Return why the engine does not load a checkpoint although it has a row for each layer, or None if it does."""
        quantized = [scheme for scheme in traits.schemes if scheme.quantized]
        if len(quantized) > 1 and traits.format not in self.mixed_formats:
            return f"its layers cannot differ in format {traits.format}"
        if traits.cut_for not in (None, tp):
            return f"the files are cut for TP {traits.cut_for}"
        if self.tp_sizes and tp not in self.tp_sizes:
            return f"it takes TP {'/'.join(map(str, self.tp_sizes))}"
        for bug in self.bugs(traits, chip):
            if not bug.flag:
                return bug.reason
        return self._unsupported_linears_reason(traits, chip, tp)

    def _unsupported_linears_reason(self, traits: CheckpointTraits, chip: str, tp: int) -> str | None:
        """Return why the engine does not load the quantized modules outside the routed experts, or None if it does."""
        for module, (scheme, _) in traits.modules.items():
            if self.linear_row_for(traits, chip, scheme) is None:
                return f"it does not load {scheme} outside the experts"
            if self.linear_row_for(traits, chip, scheme, role_of(module)) is None:
                return f"it does not load {scheme} in {module}"
        if READ_FORMATS[traits.format].kernel_ready:  # the plug-in widens what the engine cannot run
            return None
        if Role.ROUTER in traits.roles:
            return "it is not known to load a quantized router"
        for module, (scheme, shape) in traits.modules.items():
            size = split_size(module, shape) if tp > 1 and shape and is_blocked(scheme) else None
            if size and size % (tp * scheme.weights.block[0]):
                return f"each rank would have {size / tp:g} of the {size} channels of {module}, which splits a block"
        return None


def _row_taking(scheme: Scheme, rows: Iterable[Support]) -> Support | None:
    return next((row for row in rows if row.variant(scheme) == scheme), None)
