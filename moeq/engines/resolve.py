"""Resolving the flags to a format, and to the variant of each scheme that the format and the engine need."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from moeq.engines.candidates import Candidate, default_chips, find_candidates, unwritable_reason
from moeq.engines.chips import CHIPS, chips_named, kernel_target_named
from moeq.engines.engine import Engine
from moeq.engines.request import FormatChoice, FormatRequest
from moeq.engines.support import ALIASES, ENGINES
from moeq.errors import MoeqError, look_up
from moeq.families.roles import Role
from moeq.formats.checkpoints.base import CheckpointFormat
from moeq.formats.checkpoints.native import Native
from moeq.formats.checkpoints.registry import FORMATS, STANDARD, UNQUANTIZED
from moeq.formats.schemes import SCHEMES, Scheme


class UnsupportedRequest(Exception):
    """A request for an output that cannot be written or would not load, and that other flags might mend."""


def resolve(request: FormatRequest) -> FormatChoice:
    """Return the format and schemes for a request, or raise UnsupportedRequest.

    Unknown names, and flags that contradict one another, raise MoeqError.
    """
    engine = look_up("engine", request.engine, ENGINES, ALIASES) if request.engine else None
    chips = chips_named(request.target) if request.target else ()
    format = look_up("format", request.format, FORMATS) if request.format else None
    if format and format.kernel_ready and (engine or not chips):
        raise MoeqError("Format moeq is kernel-ready. Give --target and no --engine; vLLM serves it by moeq's plug-in.")

    if engine:
        return _for_engine(request, engine, chips or default_chips(request, engine), format)
    if request.target:
        if format and not format.kernel_ready:
            raise MoeqError(f"--target alone writes format moeq, not {format.name}. Add --engine, or leave one out.")
        return _in_format(request, Native(kernel_target_named(request.target), request.tp))

    choice = _in_format(request, format) if format else _in_default_format(request)
    if request.tp > 1 and _count_engines(request, choice) == 0:
        raise UnsupportedRequest(f"No engine loads {request.scheme_names} as {choice.format.name} at --tp {request.tp}")
    return choice


def _in_format(request: FormatRequest, format: CheckpointFormat) -> FormatChoice:
    """Return the choice that writes a request in `format`, whether or not an engine loads it."""
    format = format.for_ranks(request.tp)
    schemes = [format.adapt(scheme, shape) for scheme, shape in request.layers]
    if reason := unwritable_reason(request.traits(format.name, schemes), format):
        raise UnsupportedRequest(f"Cannot write format {format.name}: {reason}")
    return FormatChoice(format, schemes)


def _in_default_format(request: FormatRequest) -> FormatChoice:
    """Return the best choice for a request that names no format, engine or target.

    The best keeps the weights as asked, then is the model's own format, then widens the fewest schemes outside the
    experts of those that any engine loads, then loads in the most engines.
    """
    own_formats = [one for one in FORMATS.values() if request.model_type in one.model_types and not one.cuts_ranks]
    choices, errors = [], []
    for format in (*own_formats, UNQUANTIZED, *STANDARD):
        try:
            choices.append(_in_format(request, format))
        except UnsupportedRequest as error:
            errors.append(error)
    if not choices and request.kv_cache and request.kv_cache.format:  # a vendor's own kind can stay in its format
        return _in_format(request, FORMATS[request.kv_cache.format])
    if not choices:
        raise errors[-1]

    def merit(choice: FormatChoice) -> tuple[bool, bool, int, int]:
        kept = {str(scheme): (scheme, ()) for scheme, role in request.linears if choice.keeps(scheme, role)}
        loads_kept = _count_engines(replace(request, dense={**request.dense, **kept}), choice) > 0
        is_own, engines = choice.format in own_formats, _count_engines(request, choice)
        return request.keeps_weights(choice.schemes), is_own, len(kept) if loads_kept else 0, engines

    return max(choices, key=merit)


def _count_engines(request: FormatRequest, choice: FormatChoice) -> int:
    """Return how many engines would load the output of `choice`, on any chip."""
    traits = request.traits(choice.format.name, choice.schemes)
    count = 0
    for engine in ENGINES.values():
        if any(engine.match(traits, chip, request.tp).loads for chip in CHIPS):
            count += 1
    return count


def _for_engine(
    request: FormatRequest, engine: Engine, chips: Sequence[str], format: CheckpointFormat | None
) -> FormatChoice:
    """Return the choice that `engine` loads on `chips`, in `format` if the user named one."""
    options = engine.write_options
    search = find_candidates(request, engine, chips)
    if search.candidates:
        best = _best_candidate(request, engine, search.candidates)
        widened = _widened_linears(request, engine, best)
        chosen = FORMATS[best.traits.format].for_ranks(request.tp)
        return FormatChoice(chosen, best.schemes, engine.name, options, widened)
    if format:
        choice = _in_format(request, format)
        if _may_load_unchecked(request, engine, chips, format):
            return replace(choice, engine=engine.name, options=options)
    raise UnsupportedRequest(_refusal(request, engine, chips, search.rejections))


def _best_candidate(request: FormatRequest, engine: Engine, candidates: Sequence[Candidate]) -> Candidate:
    """Return the candidate that serves a request best.

    The best keeps the weights as asked, then runs on the most chips, then widens the fewest schemes outside the
    experts, then comes first in the engine's rows.
    """

    def merit(candidate: Candidate) -> tuple[bool, int, int, int]:
        widened = _widened_linears(request, engine, candidate)
        return request.keeps_weights(candidate.schemes), len(candidate.chips), -len(widened), -candidate.row_index

    return max(candidates, key=merit)


def _widened_linears(request: FormatRequest, engine: Engine, candidate: Candidate) -> frozenset[tuple[Scheme, Role]]:
    """Return those of the request's `linears` that a candidate's format or the engine cannot take."""
    format = FORMATS[candidate.traits.format]

    def is_kept(linear: Scheme, role: Role) -> bool:
        traits = replace(candidate.traits, modules={**candidate.traits.modules, "": (linear, ())})
        chips = [chip for chip in candidate.chips if engine.linear_row_for(traits, chip, linear, role)]
        loads = any(engine.row_for(traits, chip, scheme) for chip in chips for scheme in candidate.schemes)
        return loads and format.keeps(linear, candidate.schemes)

    return frozenset(linear for linear in request.linears if not is_kept(*linear))


def _may_load_unchecked(request: FormatRequest, engine: Engine, chips: Sequence[str], format: CheckpointFormat) -> bool:
    """Return whether an engine has the model, and parses `format` in the requested schemes on one of `chips`."""
    traits = request.traits(format.name)
    rows = [row for row in engine.unchecked_rows if row.format == format.name and set(row.chips) & set(chips)]
    quantized = [scheme for scheme in traits.schemes if scheme.quantized]
    is_parsed = all(any(row.variant(scheme) == scheme for row in rows) for scheme in quantized)
    return is_parsed and engine.formats_for(traits.base_type) == engine.formats


def _refusal(request: FormatRequest, engine: Engine, chips: Sequence[str], rejections: Sequence[str]) -> str:
    """Return the sentence that says that an engine cannot load a request, and why."""
    sentence = f"{engine.name} cannot load {request.scheme_names}"
    if request.format:
        sentence += f" as {request.format}"
    if request.target or rejections:
        sentence += f" on {' or '.join(CHIPS[chip] for chip in chips)}"
    if request.tp > 1:
        sentence += f" at --tp {request.tp}"
    reason = rejections[0] if rejections else _missing_row_reason(request, engine, chips)
    sentence += f": {reason}"
    if engine.remedy:
        sentence += f". It can if you leave out --engine, and {engine.remedy}"
    return sentence


def _missing_row_reason(request: FormatRequest, engine: Engine, chips: Sequence[str]) -> str:
    """Return the clause that explains why an engine has no row for a request."""
    formats = engine.formats_for(request.traits(UNQUANTIZED.name).base_type)
    if not formats:
        return f"it is not known to load {request.model_type} models"
    for scheme, _ in request.layers:
        if scheme.name in engine.other_ways:
            return engine.other_ways[scheme.name]
    general_formats = [name for name in engine.formats if not FORMATS[name].model_types]
    if any(name not in formats for name in general_formats) and request.format not in formats:
        return f"it loads {request.model_type} models only as {' or '.join(formats)}"
    for format, chip in product(formats, chips):
        traits = request.traits(format)
        guarded_bugs = [bug for bug in engine.bugs(traits, chip) if bug.guard]
        weights = {SCHEMES[row.scheme].weights for row in engine.rows if row.format == format and chip in row.chips}
        if guarded_bugs and any(scheme.weights in weights for scheme in traits.schemes):
            return guarded_bugs[0].reason
    return "it has no loader for that"
