"""Grants a request, or refuses it with the changes of a flag that would work."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from moeq.engines.base import HARDWARE_OF_TARGET, TP_SIZES, CheckpointTraits
from moeq.engines.resolve import Choice, Request, Unsupported, candidates, resolve, usual_hardware
from moeq.engines.support import ALIASES, ENGINES, SERVING_ENGINES
from moeq.errors import MoeqError, look_up
from moeq.formats.schemes import SCHEMES, Scheme

SUGGESTED_SCHEMES = 3


def choose(request: Request) -> Choice:
    """Returns the choice for a request. What cannot be written or would not load is refused, with what would work."""
    if request.tp < 1:
        raise MoeqError(f"--tp is {request.tp}, but must be 1 or more.")
    distinct = replace(request, layers=list(dict.fromkeys(request.layers)))
    try:
        choice = resolve(distinct)
    except Unsupported as error:
        suggestions = "; ".join(_suggestions(distinct))
        way_out = f"What works: {suggestions}." if suggestions else "See `moeq list engines`."
        raise MoeqError(f"{error}. {way_out}") from None
    chosen = dict(zip(distinct.layers, choice.schemes, strict=True))
    return replace(choice, schemes=[chosen[layer] for layer in request.layers])


def serving_flags(traits: CheckpointTraits, target: str) -> dict[str, str] | None:
    """Returns the flags with which `convert` hands kernel-ready experts to an engine, on the same chip if possible."""
    if any(scheme.down_rotation for scheme in traits.schemes):
        return None
    lossless = Request(
        traits.model_type,
        traits.layers,
        lossless=True,
        shared_expert_differs=traits.shared_expert_differs,
        shared_expert_quantized=traits.shared_expert_quantized,
    )
    for hardware, engine in product((target, None), SERVING_ENGINES):
        request = replace(lossless, target=hardware, engine=engine.name)
        if (choice := _try_resolve(request)) and request.keeps_weights(choice.schemes):
            return {"engine": engine.name, "target": hardware} if hardware else {"engine": engine.name}
    return None


def _try_resolve(request: Request) -> Choice | None:
    try:
        return resolve(request)
    except Unsupported:
        return None


def _suggestions(request: Request) -> Iterator[str]:
    """Yields the single changes of a flag under which the request is granted."""
    if sizes := [str(size) for size in TP_SIZES if _try_resolve(replace(request, tp=size))]:
        yield f"--tp {' or '.join(sizes)}"
    for suggestion in _scheme_suggestions(request):
        yield f"`moeq quantize` with {suggestion}" if request.lossless else suggestion
    if request.engine:
        if names := [name for name in ENGINES if _try_resolve(replace(request, engine=name))]:
            yield f"--engine {' or '.join(names)}"
        if names := [name for name in HARDWARE_OF_TARGET if _try_resolve(replace(request, target=name))]:
            yield f"--target {' or '.join(names)}"
    if request.format and _try_resolve(replace(request, format=None)):
        yield "no --format"


def _scheme_suggestions(request: Request) -> Iterator[str]:
    """Yields the group sizes, kinds of activation scales and other schemes under which the request is granted."""
    asked = next((scheme for scheme, _ in request.layers if scheme.quantized), request.layers[0][0])
    usual = SCHEMES.get(asked.name, asked)
    if asked.weights.element.is_integer:
        groups = [str(size) for size in (128, 64, 32) if _grants(request, asked.with_group(size))]
        if groups:
            yield f"--group-size {' or '.join(groups)}"
    if asked.activations and not asked.static and _grants(request, asked.with_static_activations()):
        yield "--static-activations"
    if asked.static and not usual.static and _grants(request, replace(asked, activations=usual.activations)):
        yield "no --static-activations"
    others = [one for one in SCHEMES.values() if one.name != asked.name and (one.quantized or request.format)]
    others.sort(key=lambda one: _distance(one, asked))
    if names := [one.name for one in others if _grants(request, one)]:
        yield f"--scheme {' or '.join(names[:SUGGESTED_SCHEMES])}"


def _grants(request: Request, scheme: Scheme) -> bool:
    """Returns whether the request works with `scheme` in every layer, on the same hardware and with its group size."""
    changed = replace(request, layers=[(scheme, shape) for _, shape in request.layers])
    if request.engine and not request.target:
        engine = look_up("engine", request.engine, ENGINES, ALIASES)
        found, _ = candidates(changed, engine, usual_hardware(request, engine))
        if not found:
            return False
    choice = _try_resolve(changed)
    return choice is not None and (scheme in SCHEMES.values() or changed.keeps_weights(choice.schemes))


def _distance(one: Scheme, other: Scheme) -> tuple[bool, ...]:
    """Returns a sort key that puts schemes of the same width first, then those with the same weights or activations."""
    ours, theirs = ((scheme.activations.element.bits if scheme.activations else 16) for scheme in (one, other))
    mine, yours = one.weights, other.weights
    return mine.element.bits != yours.element.bits, mine != yours, ours != theirs, mine.element != yours.element
