"""Resolves the flags to a format, and to the variant of each scheme that the format and the engine need."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import product

from moeq.engines.base import HARDWARE, HARDWARE_OF_TARGET, VENDORS, CheckpointTraits, Engine, Layers, Support
from moeq.engines.support import ALIASES, ENGINES, SERVING_ENGINES
from moeq.errors import MoeqError, look_up
from moeq.formats.checkpoints.base import CheckpointFormat
from moeq.formats.checkpoints.native import Native
from moeq.formats.checkpoints.output_manifest import WriteOptions
from moeq.formats.checkpoints.registry import FORMATS, STANDARD, UNQUANTIZED
from moeq.formats.schemes import SCHEMES, Scheme
from moeq.formats.targets import target_named


@dataclass(frozen=True)
class Request:
    """What is to be written, and the flags as the user typed them."""

    model_type: str
    layers: Layers
    linears: Sequence[Scheme] = ()
    """The schemes of the source's quantized modules outside the experts."""
    target: str | None = None
    engine: str | None = None
    format: str | None = None
    tp: int = 1
    lossless: bool = False
    """Whether the weights keep their codes. If so, a variant that would only be better is not picked."""
    shared_expert_differs: bool = False
    """Whether the source has a shared expert in another scheme than is asked for its layer."""
    shared_expert_quantized: bool = False
    """Whether the source has a quantized shared expert."""

    def traits(self, format: str, schemes: Sequence[Scheme] | None = None) -> CheckpointTraits:
        """Returns the checkpoint that this would be in `format`, with `schemes` in place of those asked for."""
        layers = self.layers
        if schemes is not None:
            layers = [(scheme, shape) for scheme, (_, shape) in zip(schemes, self.layers, strict=True)]
        # A shared expert can be given its layer's scheme only by rounding it, and only without static scales.
        must_stay = self.lossless or any(scheme.static for scheme, _ in layers)
        return CheckpointTraits(
            self.model_type,
            format,
            layers,
            shared_expert_differs=self.shared_expert_differs and must_stay,
            shared_expert_quantized=self.shared_expert_quantized,
        )

    def keeps_weights(self, schemes: Sequence[Scheme]) -> bool:
        """Returns whether `schemes` round the weights as was asked."""
        return [scheme.weights for scheme in schemes] == [scheme.weights for scheme, _ in self.layers]


@dataclass(frozen=True)
class Choice:
    """What a request resolves to."""

    format: CheckpointFormat
    schemes: list[Scheme]
    """The scheme of each layer of the request, as the format, target and engine need it."""
    engine: str | None = None
    """The engine's canonical name."""
    options: WriteOptions = field(default_factory=WriteOptions)
    widened: frozenset[Scheme] = frozenset()
    """The schemes of linear modules that the format or the engine cannot take, and that become bf16."""

    def keeps(self, linear: Scheme) -> bool:
        """Return whether a module outside the routed experts can stay in the scheme `linear`."""
        return linear not in self.widened and self.format.keeps(linear, self.schemes)


@dataclass
class Candidate:
    """A format and schemes in which an engine would load a request."""

    traits: CheckpointTraits
    row_index: int
    """The place of its first row in the engine's table."""
    hardware: list[str] = field(default_factory=list)

    @property
    def schemes(self) -> list[Scheme]:
        return [scheme for scheme, _ in self.traits.layers]


class Unsupported(Exception):
    """A request that cannot be written or would not load, and that other flags might mend."""


def resolve(request: Request) -> Choice:
    """Returns the choice for a request, or raises Unsupported. Flags that contradict one another raise MoeqError."""
    engine = look_up("engine", request.engine, ENGINES, ALIASES) if request.engine else None
    target = target_named(request.target) if request.target else None
    named = look_up("format", request.format, FORMATS) if request.format else None
    if named and named.kernel_ready and (engine or not target):
        raise MoeqError("Format moeq is kernel-ready, and no engine loads it. Give --target, and no --engine.")
    if engine:
        hardware = HARDWARE_OF_TARGET[target.name] if target else usual_hardware(request, engine)
        return _for_engine(request, engine, hardware, named)
    if target:
        if named and not named.kernel_ready:
            raise MoeqError(f"--target alone writes format moeq, not {named.name}. Add --engine, or leave one out.")
        return _in_format(request, Native(target, request.tp))
    choice = _in_format(request, named) if named else _in_default_format(request)
    if request.tp > 1 and not _engine_count(request, choice):
        raise Unsupported(f"No engine loads {_scheme_names(request)} as {choice.format.name} at --tp {request.tp}")
    return choice


def _in_default_format(request: Request) -> Choice:
    """Returns the choice that keeps the weights as asked, then is the family's own, then loads in most engines."""
    own = [format for format in FORMATS.values() if request.model_type in format.model_types]
    choices, errors = [], []
    for format in (*own, UNQUANTIZED, *STANDARD):
        try:
            choices.append(_in_format(request, format))
        except Unsupported as error:
            errors.append(error)
    if not choices:
        raise errors[-1]
    return max(
        choices, key=lambda one: (request.keeps_weights(one.schemes), one.format in own, _engine_count(request, one))
    )


def _in_format(request: Request, format: CheckpointFormat) -> Choice:
    """Returns the request in that format, whether or not an engine loads it."""
    schemes = [format.adapt(scheme, shape) for scheme, shape in request.layers]
    if reason := _unwritable_reason(request.traits(format.name, schemes), format):
        raise Unsupported(f"Cannot write format {format.name}: {reason}")
    return Choice(format, schemes)


def _unwritable_reason(traits: CheckpointTraits, format: CheckpointFormat) -> str | None:
    """Returns why the format cannot hold that checkpoint, or why an engine would misread it with no guard."""
    if format.needs_quantized_layer and not any(scheme.quantized for scheme in traits.schemes):
        return "nothing is quantized"
    if format.model_types and traits.model_type not in format.model_types:
        return f"it is only for {' and '.join(format.model_types)} models"
    reasons = [format.unsupported_reason(scheme, shape) for scheme, shape in traits.layers]
    reasons.append(format.unsupported_mixture_reason(traits.schemes))
    for engine in SERVING_ENGINES:
        unguarded = [bug for bug in engine.bugs(traits) if not bug.flag and not bug.guard]
        reasons += [f"{engine.name} would compute it wrongly, since {bug.reason}" for bug in unguarded]
    return next(filter(None, reasons), None)


def _for_engine(request: Request, engine: Engine, hardware: Sequence[str], named: CheckpointFormat | None) -> Choice:
    """Returns the choice that changes the weights least, then runs on most hardware, then comes first in the table."""
    options = WriteOptions(names_in_full=engine.names_in_full)
    found, reason = candidates(request, engine, hardware)
    if not found and named:
        choice = _in_format(request, named)
        if _may_load(request, engine, hardware, named):
            return replace(choice, engine=engine.name, options=options)
    if not found:
        raise Unsupported(_cannot_load(request, engine, hardware, reason))

    def merit(one: Candidate) -> tuple[bool, int, int, int]:
        widened = _widened_linears(request, engine, one)
        return request.keeps_weights(one.schemes), len(one.hardware), -len(widened), -one.row_index

    best = max(found, key=merit)
    widened = _widened_linears(request, engine, best)
    return Choice(FORMATS[best.traits.format], best.schemes, engine.name, options, widened)


def _may_load(request: Request, engine: Engine, hardware: Sequence[str], format: CheckpointFormat) -> bool:
    """Returns whether the engine reads the format in unchecked schemes, and has that model type and hardware."""
    runs_there = any(chip in row.hardware for row in engine.rows for chip in hardware)
    takes_any_format = engine.formats_for(request.traits(format.name).family) == engine.formats
    return format.name in engine.unchecked_formats and runs_there and takes_any_format


def candidates(request: Request, engine: Engine, hardware: Sequence[str]) -> tuple[list[Candidate], str | None]:
    """Returns the candidates that the engine computes rightly, and the first reason why it does not take another.

    A checkpoint that is made for an engine must be right there even if a flag is forgotten, so no known bug may hit it.
    """
    found: dict[tuple[str, tuple[Scheme, ...]], Candidate] = {}
    reasons: list[str] = []
    formats = [look_up("format", request.format, FORMATS).name] if request.format else engine.formats
    for name, chip in product(formats, hardware):
        rows = engine.rows_for(request.traits(name), chip)
        schemes = tuple(_variant(request, rows, scheme) for scheme, _ in request.layers)
        traits = request.traits(name, schemes)
        match = engine.match(traits, chip, request.tp)
        if not match.rows:
            if match.reason:
                reasons.append(match.reason)
        elif bugs := engine.bugs(traits, chip if request.target else None):
            reasons.append(f"{bugs[0].reason}. It can if you leave out --engine, and serve it with {bugs[0].flag}")
        elif reason := _unwritable_reason(traits, FORMATS[name]):
            reasons.append(reason)
        else:
            found.setdefault((name, schemes), Candidate(traits, engine.rows.index(match.rows[0]))).hardware.append(chip)
    return list(found.values()), next(iter(reasons), None)


def usual_hardware(request: Request, engine: Engine) -> Sequence[str]:
    """Returns the chips of the first vendor with a row for these schemes, so that the TP size never picks a vendor."""
    for chips in VENDORS:
        found, reason = candidates(request, engine, chips)
        if found or reason:
            return chips
    return tuple(HARDWARE)


def _variant(request: Request, rows: Sequence[Support], scheme: Scheme) -> Scheme:
    """Returns the nearest variant of `scheme` that one of `rows` takes, or `scheme` itself."""
    for row in sorted(rows, key=lambda row: row.variant(scheme) != scheme):
        if variant := row.variant(scheme):
            return SCHEMES[row.prefers] if row.prefers and request.target and not request.lossless else variant
    return scheme


def _widened_linears(request: Request, engine: Engine, candidate: Candidate) -> frozenset[Scheme]:
    """Returns the schemes of the modules outside the experts that the format or the engine cannot take."""
    format = FORMATS[candidate.traits.format]

    def is_kept(linear: Scheme) -> bool:
        loads = any(engine.loads_linear(candidate.traits, chip, linear) for chip in candidate.hardware)
        return loads and format.keeps(linear, candidate.schemes)

    return frozenset(linear for linear in request.linears if not is_kept(linear))


def _engine_count(request: Request, choice: Choice) -> int:
    traits = request.traits(choice.format.name, choice.schemes)
    return sum(any(engine.match(traits, chip, request.tp).rows for chip in HARDWARE) for engine in ENGINES.values())


def _cannot_load(request: Request, engine: Engine, hardware: Sequence[str], reason: str | None) -> str:
    """Returns the sentence that refuses a request for an engine."""
    sentence = f"{engine.name} cannot load {_scheme_names(request)}"
    if request.format:
        sentence += f" as {request.format}"
    if request.target or reason:
        sentence += f" on {' or '.join(HARDWARE[chip] for chip in hardware)}"
    if request.tp > 1:
        sentence += f" at --tp {request.tp}"
    sentence += f": {reason or _missing_row_reason(request, engine, hardware)}"
    if engine.remedy:
        sentence += f". It can if you leave out --engine, and {engine.remedy}"
    return sentence


def _missing_row_reason(request: Request, engine: Engine, hardware: Sequence[str]) -> str:
    formats = engine.formats_for(request.traits(UNQUANTIZED.name).family)
    if not formats:
        return f"it is not known to load {request.model_type} models"
    if any(name not in formats and not FORMATS[name].model_types for name in engine.formats):
        return f"it loads {request.model_type} models only as {' or '.join(formats)}"
    for name, chip in product(formats, hardware):
        traits = request.traits(name)
        if engine.rows_for(traits, chip) and (bugs := [bug for bug in engine.bugs(traits, chip) if bug.guard]):
            return bugs[0].reason
    return "it has no loader for that"


def _scheme_names(request: Request) -> str:
    return " with ".join(dict.fromkeys(str(scheme) for scheme, _ in request.layers))
