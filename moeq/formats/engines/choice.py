"""From the flags to a dialect, and to the variant of each scheme that it and the engine need."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import NamedTuple

from moeq.errors import MoeqError, look_up
from moeq.formats.dialects.base import Contents, Dialect, Json
from moeq.formats.dialects.codec import ExpertShape, rank_channels
from moeq.formats.dialects.native import Native
from moeq.formats.dialects.table import DIALECTS, STANDARD, UNQUANTIZED
from moeq.formats.engines.base import HARDWARE, HARDWARE_OF_TARGET, TP_SIZES, VENDORS, Engine, Layers, Row
from moeq.formats.engines.table import ALIASES, ENGINES
from moeq.formats.schemes import SCHEMES, Scheme
from moeq.formats.targets import target_named

SUGGESTED_SCHEMES = 3


@dataclass(frozen=True)
class Request:
    """What is to be written, and the flags as the user typed them."""

    model_type: str
    layers: Layers
    linears: Sequence[Scheme] = ()
    """Of the source's quantized modules outside the experts."""
    target: str | None = None
    engine: str | None = None
    format: str | None = None
    tp: int = 1
    lossless: bool = False
    """The weights are not rounded again, so a variant that would only be better is not picked."""


@dataclass(frozen=True)
class Choice:
    dialect: Dialect
    schemes: list[Scheme]
    """One for each layer of the request, as the dialect, target and engine need it."""
    engine: str | None = None
    """Its canonical name."""


class Way(NamedTuple):
    """A way for an engine to load a request. `rank` is the place of its row in the table."""

    dialect: Dialect
    schemes: tuple[Scheme, ...]
    rank: int


def choose(request: Request) -> Choice:
    """Refuses, with the nearest choice that works, what cannot be written or would not load."""
    if request.tp < 1:
        raise MoeqError(f"--tp is {request.tp}, but must be 1 or more.")
    distinct = replace(request, layers=list(dict.fromkeys(request.layers)))
    outcome = _attempt(distinct)
    if isinstance(outcome, str):
        options = "; ".join(_options(distinct))
        raise MoeqError(f"{outcome}. {f'What works: {options}.' if options else 'See `moeq list engines`.'}")
    chosen = dict(zip(distinct.layers, outcome.schemes, strict=True))
    return replace(outcome, schemes=[chosen[layer] for layer in request.layers])


def serving_flags(model_type: str, contents: Contents, target: str) -> dict[str, str] | None:
    """The flags with which `convert` hands kernel-ready experts to an engine, on the same hardware if any can."""
    layers = list(dict.fromkeys((codec.scheme, codec.shape) for codec in contents.layers.values()))
    if any(scheme.down_rotation for scheme, _ in layers):
        return None
    needing_it = [name for name, engine in ENGINES.items() if not engine.remedy]
    for hardware, engine in product((target, None), needing_it):
        request = Request(model_type, layers, target=hardware, engine=engine, lossless=True)
        if isinstance(outcome := _attempt(request), Choice) and _kept(request, outcome.schemes):
            return {"engine": engine, "target": hardware} if hardware else {"engine": engine}
    return None


def edit_config(config: Json, model_type: str, contents: Contents) -> Json:
    """config.json, with its quantization_config in place, as the family and the chosen engine need it."""
    for dialect in DIALECTS.values():
        if model_type in dialect.model_types:
            config = config | dialect.model_keys(contents)
    edit = ENGINES[contents.engine].edit if contents.engine else None
    return edit(config) if edit else config


def _attempt(request: Request) -> Choice | str:
    """A choice, or why there is none. Flags that contradict one another raise."""
    engine = look_up("engine", request.engine, ENGINES, ALIASES) if request.engine else None
    target = target_named(request.target) if request.target else None
    named = look_up("format", request.format, DIALECTS) if request.format else None
    if isinstance(named, Native) and (engine or not target):
        raise MoeqError("Format moeq is kernel-ready, and no engine loads it. Give --target, and no --engine.")
    if target and not engine:
        if named and not isinstance(named, Native):
            raise MoeqError(f"--target alone writes format moeq, not {named.name}. Add --engine, or leave one out.")
        return _written(request, Native(target, request.tp))
    if engine:
        hardware = HARDWARE_OF_TARGET[target.name] if target else _usual_hardware(request, engine)
        return _for_engine(request, engine, hardware, named)
    own = [dialect for dialect in DIALECTS.values() if request.model_type in dialect.model_types]
    outcomes = [_written(request, dialect) for dialect in ([named] if named else [*own, UNQUANTIZED, *STANDARD])]
    choices = [outcome for outcome in outcomes if isinstance(outcome, Choice)]
    if not choices:
        return outcomes[-1]
    best = max(choices, key=lambda one: (_kept(request, one.schemes), one.dialect in own, _engine_count(request, one)))
    if request.tp > 1 and not _engine_count(request, best):
        return f"No engine loads {_what(request)} as {best.dialect.name} at --tp {request.tp}"
    return best


def _written(request: Request, dialect: Dialect) -> Choice | str:
    """The request in that dialect, whatever engines make of it."""
    layers = [(dialect.adapt(scheme, shape), shape) for scheme, shape in request.layers]
    schemes = [scheme for scheme, _ in layers]
    refusals = [*(dialect.refusal(*layer) for layer in layers), dialect.mixture_refusal(schemes)]
    if request.model_type not in (dialect.model_types or [request.model_type]):
        refusals.insert(0, f"it is only for {' and '.join(dialect.model_types)} models")
    if isinstance(dialect, Native):
        refusals += [_rank_refusal(scheme, shape, request.tp) for scheme, shape in layers]
    elif dialect.quant_method and not any(scheme.quantized for scheme in schemes):
        refusals.insert(0, "nothing is quantized")
    refusal = next(filter(None, refusals), None)
    return f"Cannot write format {dialect.name}: {refusal}" if refusal else Choice(dialect, schemes)


def _rank_refusal(scheme: Scheme, shape: ExpertShape, tp: int) -> str | None:
    try:
        rank_channels(shape.intermediate, scheme, tp)
    except MoeqError:
        return f"{shape.intermediate} channels of {scheme} would leave a rank empty at --tp {tp}"
    return None


def _for_engine(request: Request, engine: Engine, hardware: Sequence[str], named: Dialect | None) -> Choice | str:
    """Of the dialects that it loads, the one that changes least, then runs on most hardware, then comes first."""
    ways, reason = _ways(request, engine, hardware, [named.name] if named else engine.dialects)
    if not ways and named:
        outcome = _written(request, named)
        return outcome if isinstance(outcome, str) else _spelled_for(engine, outcome, frozenset())
    if not ways:
        where = f" on {' or '.join(HARDWARE[chip] for chip in hardware)}" if request.target or reason else ""
        size = f" at --tp {request.tp}" if request.tp > 1 else ""
        remedy = f". It can if you leave out --engine, and {engine.remedy}" if engine.remedy else ""
        cause = reason or _without_row(request, engine)
        return f"{engine.name} cannot load {_what(request)}{where}{size}: {cause}{remedy}"

    def widened(way: Way) -> frozenset[Scheme]:
        loads = partial(engine.loads_linear, request.model_type, way.dialect.name)
        kept = [linear for linear in request.linears if way.dialect.keeps(linear, way.schemes)]
        return frozenset(request.linears) - {one for one in kept if any(loads(chip, one) for chip in ways[way])}

    best = max(ways, key=lambda way: (_kept(request, way.schemes), len(ways[way]), -len(widened(way)), -way.rank))
    return _spelled_for(engine, Choice(best.dialect, list(best.schemes)), widened(best))


def _ways(
    request: Request, engine: Engine, hardware: Sequence[str], dialects: Sequence[str]
) -> tuple[dict[Way, list[str]], str | None]:
    """Each way with the hardware that it works on, and the first reason why another does not."""
    ways: dict[tuple[str, tuple[Scheme, ...]], tuple[Way, list[str]]] = {}
    reasons: list[str] = []
    for name, chip in product(dialects, hardware):
        rows = engine.rows_for(request.model_type, name, chip)
        layers = [(_variant(request, rows, scheme), shape) for scheme, shape in request.layers]
        found = engine.match(request.model_type, name, chip, layers, request.tp)
        if isinstance(found, str):
            reasons.append(found)
        elif found and isinstance(outcome := _written(replace(request, layers=layers), DIALECTS[name]), str):
            reasons.append(outcome.partition(": ")[2])
        elif found:
            way = Way(DIALECTS[name], tuple(scheme for scheme, _ in layers), engine.rows.index(found[0]))
            ways.setdefault((name, way.schemes), (way, []))[1].append(chip)
    return dict(ways.values()), next(iter(reasons), None)


def _usual_hardware(request: Request, engine: Engine) -> Sequence[str]:
    """That of the first vendor with a row for these schemes, so that another TP size never means another vendor."""
    found = (chips for chips in VENDORS if any(_ways(request, engine, chips, engine.dialects)))
    return next(found, tuple(HARDWARE))


def _spelled_for(engine: Engine, choice: Choice, widened: frozenset[Scheme]) -> Choice:
    return Choice(choice.dialect.but(widened=widened, names_in_full=engine.names_in_full), choice.schemes, engine.name)


def _variant(request: Request, rows: Sequence[Row], scheme: Scheme) -> Scheme:
    for row in sorted(rows, key=lambda row: row.variant(scheme) != scheme):
        if variant := row.variant(scheme):
            return SCHEMES[row.prefers] if row.prefers and request.target and not request.lossless else variant
    return scheme


def _kept(request: Request, schemes: Sequence[Scheme]) -> bool:
    return [scheme.weights for scheme in schemes] == [scheme.weights for scheme, _ in request.layers]


def _engine_count(request: Request, choice: Choice) -> int:
    layers = [(scheme, shape) for scheme, (_, shape) in zip(choice.schemes, request.layers, strict=True)]

    def loads(engine: Engine, chip: str) -> bool:
        return isinstance(engine.match(request.model_type, choice.dialect.name, chip, layers, request.tp), list)

    return sum(any(loads(engine, chip) for chip in HARDWARE) for engine in ENGINES.values())


def _what(request: Request) -> str:
    return " with ".join(dict.fromkeys(str(scheme) for scheme, _ in request.layers))


def _without_row(request: Request, engine: Engine) -> str:
    dialects = engine.dialects_for(request.model_type)
    if not dialects:
        return f"it is not known to load {request.model_type} models"
    if dialects != engine.dialects:
        return f"it loads {request.model_type} models only as {' or '.join(dialects)}"
    return "it has no loader for that"


def _options(request: Request) -> Iterator[str]:
    """Single changes of a flag under which the request is granted."""

    def works(**changes: object) -> bool:
        return isinstance(_attempt(replace(request, **changes)), Choice)  # type: ignore[arg-type]

    def granted(scheme: Scheme) -> bool:
        """Unchanged in its weights and its hardware, so that no suggestion is another in disguise."""
        changed = replace(request, layers=[(scheme, shape) for _, shape in request.layers])
        if request.engine and not request.target:
            engine = look_up("engine", request.engine, ENGINES, ALIASES)
            if not _ways(changed, engine, _usual_hardware(request, engine), engine.dialects)[0]:
                return False
        outcome = _attempt(changed)
        return isinstance(outcome, Choice) and (scheme in SCHEMES.values() or _kept(changed, outcome.schemes))

    if sizes := [str(size) for size in TP_SIZES if works(tp=size)]:
        yield f"--tp {' or '.join(sizes)}"
    asked = next((scheme for scheme, _ in request.layers if scheme.quantized), request.layers[0][0])
    usual, again = SCHEMES.get(asked.name, asked), "`moeq quantize` with " * request.lossless
    if asked.weights.element.is_integer and (
        groups := [str(size) for size in (128, 64, 32) if granted(asked.with_group(size))]
    ):
        yield f"{again}--group-size {' or '.join(groups)}"
    if asked.activations and not asked.static and granted(asked.with_static_activations()):
        yield f"{again}--static-activations"
    if asked.static and not usual.static and granted(replace(asked, activations=usual.activations)):
        yield f"{again}no --static-activations"
    others = sorted((one for one in SCHEMES.values() if one.name != asked.name), key=lambda one: _distance(one, asked))
    if names := [one.name for one in others if (one.quantized or request.format) and granted(one)][:SUGGESTED_SCHEMES]:
        yield f"{again}--scheme {' or '.join(names)}"
    if request.engine and (names := [name for name in ENGINES if works(engine=name)]):
        yield f"--engine {' or '.join(names)}"
    if request.engine and (names := [name for name in HARDWARE_OF_TARGET if works(target=name)]):
        yield f"--target {' or '.join(names)}"
    if request.format and works(format=None):
        yield "no --format"


def _distance(one: Scheme, other: Scheme) -> tuple[bool, ...]:
    ours, theirs = ((scheme.activations.element.bits if scheme.activations else 16) for scheme in (one, other))
    mine, yours = one.weights, other.weights
    return mine.element.bits != yours.element.bits, mine != yours, ours != theirs, mine.element != yours.element
