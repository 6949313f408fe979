"""Searching an engine's rows for the formats and schemes in which it would load a request."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product

from moeq.engines.chips import CHIPS, VENDORS
from moeq.engines.engine import Engine
from moeq.engines.request import FormatRequest
from moeq.engines.row import Support
from moeq.engines.support import SERVING_ENGINES
from moeq.engines.traits import CheckpointTraits
from moeq.errors import look_up
from moeq.formats.checkpoints.base import CheckpointFormat
from moeq.formats.checkpoints.registry import FORMATS
from moeq.formats.schemes import SCHEMES, Scheme


@dataclass
class Candidate:
    """A format and a scheme for each layer, in which an engine would load a request."""

    traits: CheckpointTraits
    row_index: int
    """The position, among the engine's rows, of the row that loads the first layer."""
    chips: list[str] = field(default_factory=list)

    @property
    def schemes(self) -> list[Scheme]:
        return [scheme for scheme, _ in self.traits.layers]


@dataclass(frozen=True)
class CandidateSearch:
    """The outcome of searching an engine's rows for a request."""

    candidates: list[Candidate]
    rejections: list[str]
    """The reasons for which formats were rejected although the engine has rows for the requested schemes."""


def find_candidates(request: FormatRequest, engine: Engine, chips: Sequence[str]) -> CandidateSearch:
    """Return the formats and schemes in which an engine computes a request rightly, on any of `chips`.

    A checkpoint that is made for an engine must be right there even if a flag is forgotten, so no known bug may hit it.
    """
    candidates: dict[tuple[str, tuple[Scheme, ...]], Candidate] = {}
    rejections = []
    formats = [look_up("format", request.format, FORMATS).name] if request.format else engine.formats
    for format, chip in product(formats, chips):
        rows = engine.rows_for(request.traits(format), chip)
        schemes = tuple(_nearest_variant(request, rows, scheme) for scheme, _ in request.layers)
        traits = request.traits(format, schemes)
        match = engine.match(traits, chip, request.tp)
        if not match.loads:
            if match.reason:
                rejections.append(match.reason)
        elif bugs := engine.bugs(traits, chip if request.target else None):
            rejections.append(f"{bugs[0].reason}. It can if you leave out --engine, and serve it with {bugs[0].flag}")
        elif reason := unwritable_reason(traits, FORMATS[format].for_ranks(request.tp)):
            rejections.append(reason)
        else:
            candidate = candidates.setdefault((format, schemes), Candidate(traits, engine.rows.index(match.rows[0])))
            candidate.chips.append(chip)
    return CandidateSearch(list(candidates.values()), rejections)


def default_chips(request: FormatRequest, engine: Engine) -> Sequence[str]:
    """Return the chips to write for when no `--target` is given: those of the first vendor with rows for the schemes.

    A vendor counts even if its rows are rejected, so that the TP size never picks the vendor.
    """
    for chips in VENDORS:
        search = find_candidates(request, engine, chips)
        if search.candidates or search.rejections:
            return chips
    return tuple(CHIPS)


def unwritable_reason(traits: CheckpointTraits, format: CheckpointFormat) -> str | None:
    """Return why moeq must not write a checkpoint in `format`, or None if it may.

    Either the format cannot hold the checkpoint, or an engine would misread it and no flag or guard prevents that.
    """
    if format.needs_quantized_layer and not any(scheme.quantized for scheme in traits.schemes):
        return "nothing is quantized"
    if format.model_types and traits.model_type not in format.model_types:
        return f"it is only for {' and '.join(format.model_types)} models"
    for scheme, shape in traits.layers:
        if reason := format.unsupported_reason(scheme, shape):
            return reason
    if reason := format.unsupported_mixture_reason(traits.schemes):
        return reason
    linears = list(dict.fromkeys(scheme for scheme, _ in traits.linears))
    if reason := format.unsupported_linears_reason(linears, traits.schemes):
        return reason
    if roles := sorted(traits.roles.intersection(format.unquantized_roles)):
        return f"engines take its {roles[0]} to be unquantized"
    if traits.kv_cache and (reason := format.unsupported_cache_reason(traits.kv_cache)):
        return reason
    for engine in SERVING_ENGINES:
        for bug in engine.bugs(traits):
            if not bug.flag and not bug.guard:
                return f"{engine.name} would compute it wrongly, since {bug.reason}"
    return None


def _nearest_variant(request: FormatRequest, rows: Sequence[Support], scheme: Scheme) -> Scheme:
    """Return the variant of `scheme` that one of `rows` takes, preferring `scheme` as it is, or else `scheme`."""
    exact_first = sorted(rows, key=lambda row: row.variant(scheme) != scheme)
    for row in exact_first:
        variant = row.variant(scheme)
        if variant is None:
            continue
        if row.converts_to and request.target and not request.lossless:
            return SCHEMES[row.converts_to]
        return variant
    return scheme
