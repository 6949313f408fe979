"""What an engine is, and the words that the support table is written in."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from moeq.formats.dialects.base import Json
from moeq.formats.dialects.codec import ExpertShape
from moeq.formats.dialects.table import DIALECTS
from moeq.formats.schemes import SCHEMES, Grid, Scheme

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
IMPLIED = {"w4afp8": "fp8"}
"""The dialect whose rules these follow outside the experts."""


def _base_type(model_type: str) -> str:
    """The table names a text-only model by its multimodal type."""
    return model_type.removesuffix("_text")


def _among(model_type: str, models: Sequence[str]) -> bool:
    """No names at all stand for every model."""
    return not models or _base_type(model_type) in models


@dataclass(frozen=True)
class Row:
    """One engine loads `scheme` from `dialect` on `hardware`."""

    scheme: str
    dialect: str
    hardware: tuple[str, ...]
    static: tuple[bool, ...] = (False,)
    """Whether with `--static-activations`."""
    groups: tuple[int, ...] = ()
    """The inputs that may share a scale, the usual number first. If empty, only the scheme's own."""
    inputs: Grid | None = None
    """The dynamic activations that it computes with, if not the scheme's own."""
    multiples: tuple[int, int] = (1, 1)
    """Of H, and of I per rank, beyond the group size."""
    models: tuple[str, ...] = ()
    """If only some model types."""
    prefers: str | None = None
    """The scheme that the engine would round this one to as it loads."""
    flags: str = ""
    """For the engine's command: options, and environment variables as NAME=VALUE."""
    note: str = ""
    run: str | None = None
    """The hardware on which tests/engines/ compared its values with ours. Everything else was read from source."""

    def variant(self, scheme: Scheme) -> Scheme | None:
        """The nearest to `scheme` that this row takes, if it is a row for that scheme."""
        if not scheme.quantized:
            return None if SCHEMES[self.scheme].quantized else scheme
        usual = SCHEMES[self.scheme]
        if scheme.name != self.scheme or (scheme.static and not usual.static) not in self.static:
            return None
        blocks = [(1, group) for group in self.groups] or [usual.weights.block]
        weights = replace(usual.weights, block=scheme.weights.block if scheme.weights.block in blocks else blocks[0])
        if scheme.activations is None and usual.activations is not None:
            return None
        return Scheme(self.scheme, weights, scheme.activations if scheme.static else self.inputs or usual.activations)

    def size_refusal(self, scheme: Scheme, shape: ExpertShape, tp: int) -> str | None:
        rows, group = scheme.weights.block
        hidden, intermediate = (math.lcm(size, group if rows == 1 and group else 1) for size in self.multiples)
        if shape.hidden % hidden:
            return f"the hidden size {shape.hidden} is no multiple of {hidden}"
        if shape.intermediate % (intermediate * tp):
            share = f"{shape.intermediate / tp:g}"
            return f"each rank would have {share} of the {shape.intermediate} channels, no multiple of {intermediate}"
        return None


@dataclass(frozen=True)
class Misreading:
    """Checkpoints that an engine gets wrong, whatever its rows say. Empty fields match everything."""

    reason: str
    dialects: tuple[str, ...]
    schemes: tuple[str, ...] = ()
    models: tuple[str, ...] = ()
    mixed: bool = False
    """Only where the layers differ."""
    silent: bool = True
    """It raises nothing, and computes garbage."""


@dataclass(frozen=True, eq=False)
class Engine:
    name: str
    version: str
    """That was read or run."""
    command: str
    rows: Sequence[Row]
    mixes: tuple[str, ...] = ()
    """The dialects in which its quantized layers may differ."""
    leaves_layers: tuple[str, ...] = ()
    """The dialects in which some layers may stay unquantized."""
    families: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Model types that it loads only in these dialects."""
    misreadings: tuple[Misreading, ...] = ()
    remedy: str = ""
    """What the user can do to have it load any checkpoint."""
    tp_sizes: tuple[int, ...] | None = None
    """If it cannot take every size that divides the experts."""
    names_in_full: bool = False
    edit: Callable[[Json], Json] | None = None
    """It loads a checkpoint only with this change to config.json."""

    @property
    def dialects(self) -> list[str]:
        return list(dict.fromkeys(row.dialect for row in self.rows))

    def dialects_for(self, model_type: str) -> list[str]:
        return [name for name in self.dialects if name in self.families.get(_base_type(model_type), [name])]

    def misreading(self, model_type: str, dialect: str, schemes: Sequence[Scheme]) -> Misreading | None:
        for case in self.misreadings:
            named = not case.schemes or any(scheme.name in case.schemes for scheme in schemes)
            applies = _among(model_type, case.models) and len(set(schemes)) > case.mixed
            if dialect in case.dialects and named and applies:
                return case
        return None

    def rows_for(self, model_type: str, dialect: str, hardware: str) -> list[Row]:
        if dialect not in self.dialects_for(model_type) or not _among(model_type, DIALECTS[dialect].model_types):
            return []
        rows = (row for row in self.rows if row.dialect == dialect and hardware in row.hardware)
        return [row for row in rows if _among(model_type, row.models)]

    def loads_linear(self, model_type: str, dialect: str, hardware: str, scheme: Scheme) -> bool:
        """It takes modules outside the experts in the schemes in which it takes experts."""
        rows = self.rows_for(model_type, dialect, hardware)
        rows += [row for row in self.rows if row.dialect == IMPLIED.get(dialect) and hardware in row.hardware]
        return any((variant := row.variant(scheme)) and variant.weights == scheme.weights for row in rows)

    def match(self, model_type: str, dialect: str, hardware: str, layers: Layers, tp: int) -> list[Row] | str | None:
        """The row that loads each layer as it is; or why not; or None if some layer has no row at all."""
        schemes = [scheme for scheme, _ in layers]
        rows, found = self.rows_for(model_type, dialect, hardware), []
        for scheme, shape in layers:
            if not scheme.quantized and dialect in self.leaves_layers:
                continue
            row = next((row for row in rows if row.variant(scheme) == scheme), None)
            if row is None:
                return None if scheme.quantized or not rows else f"no layer can stay unquantized in format {dialect}"
            if refusal := row.size_refusal(scheme, shape, tp):
                return refusal
            found.append(row)
        if len({scheme for scheme in schemes if scheme.quantized}) > 1 and dialect not in self.mixes:
            return f"its layers cannot differ in format {dialect}"
        if self.tp_sizes and tp not in self.tp_sizes:
            return f"it takes TP {'/'.join(map(str, self.tp_sizes))}"
        if case := self.misreading(model_type, dialect, schemes):
            return case.reason
        return found or None
