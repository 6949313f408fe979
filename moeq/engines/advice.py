"""Granting a request for an output, or refusing it with the changes of one flag that would work."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product, starmap

from moeq.engines.candidates import default_chips, find_candidates
from moeq.engines.chips import CHIPS_OF_TARGET
from moeq.engines.engine import TP_SIZES
from moeq.engines.request import FormatChoice, FormatRequest
from moeq.engines.resolve import UnsupportedRequest, resolve
from moeq.engines.support import ALIASES, ENGINES, SERVING_ENGINES
from moeq.engines.traits import CheckpointTraits, distinct_modules
from moeq.errors import MoeqError, look_up
from moeq.families.roles import role_of
from moeq.formats.checkpoints.registry import FORMATS
from moeq.formats.elements import E8M0
from moeq.formats.schemes import SCHEMES, Scheme

SUGGESTED_GROUP_SIZES = (128, 64, 32)
MAX_SUGGESTED_SCHEMES = 3


def choose_format(request: FormatRequest) -> FormatChoice:
    """Return the format and schemes for a request.

    An output that cannot be written or would not load is refused, with the flags that would work.
    """
    if request.tp < 1:
        raise MoeqError(f"--tp is {request.tp}, but must be 1 or more.")
    distinct = replace(request, layers=list(dict.fromkeys(request.layers)), dense=distinct_modules(request.dense))
    try:
        choice = resolve(distinct)
    except UnsupportedRequest as error:
        if refusal := _cache_refusal(distinct, error):
            raise MoeqError(refusal) from None
        suggestions = "; ".join(_suggestions(distinct))
        way_out = f"What works: {suggestions}." if suggestions else "See `moeq list engines`."
        raise MoeqError(f"{error}. {way_out}") from None
    chosen = dict(zip(distinct.layers, choice.schemes, strict=True))
    return replace(
        choice, schemes=[chosen[layer] for layer in request.layers], dense=distinct.dense_variants(choice.schemes)
    )


def serving_flags(traits: CheckpointTraits, target: str) -> dict[str, str] | None:
    """Return the flags with which `convert` hands a kernel-ready checkpoint to an engine, or None if none can.

    An engine on the chips of `target`, for which the checkpoint was laid out, is preferred.
    """
    linears = [(scheme, role_of(module)) for module, (scheme, _) in traits.modules.items()]
    inexact = [(scheme, role) for scheme, role in linears if scheme.weights.scale != E8M0]  # widening would round them
    conversion = FormatRequest(
        traits.model_type,
        traits.layers,
        inexact,
        lossless=True,
        shared_expert_differs=traits.shared_expert_differs,
        shared_expert_quantized=traits.shared_expert_quantized,
        kv_cache=traits.kv_cache,
    )
    # A later release may have written a target that this one lacks.
    targets = [target, None] if target in CHIPS_OF_TARGET else [None]
    for tried_target, engine in product(targets, SERVING_ENGINES):
        choice = _try_resolve(replace(conversion, target=tried_target, engine=engine.name))
        if choice is not None and conversion.keeps_codes(choice.schemes) and all(starmap(choice.keeps, inexact)):
            return {"engine": engine.name, "target": target} if tried_target else {"engine": engine.name}
    return None


def _try_resolve(request: FormatRequest) -> FormatChoice | None:
    try:
        return resolve(request)
    except UnsupportedRequest:
        return None


def _cache_refusal(request: FormatRequest, error: UnsupportedRequest) -> str | None:
    """Return the message for a request that is refused only for its KV cache, or None if that is not the cause."""
    choice = _try_resolve(replace(request, kv_cache=None))
    if choice is None or request.kv_cache is None:
        return None
    reason = choice.format.unsupported_cache_reason(request.kv_cache)
    cause = f"Cannot write format {choice.format.name}: {reason}" if reason else str(error)
    way_out = "Give --kv-cache none to drop the cache and its scales"
    if formats := list(_formats_that_hold(request)):
        way_out += f", or keep it with --format {' or '.join(formats)}"
        if request.engine or request.target:
            way_out += " and no --engine or --target"
    return f"{cause}. {way_out}."


def _formats_that_hold(request: FormatRequest) -> Iterator[str]:
    """Yield each standard format that holds a request as it is, whatever engines make of it."""
    for name, format in FORMATS.items():
        if not format.kernel_ready:
            choice = _try_resolve(replace(request, format=name, engine=None, target=None))
            if choice is not None and request.keeps_weights(choice.schemes):
                yield name


def _suggestions(request: FormatRequest) -> Iterator[str]:
    """Yield each change of a single flag under which a refused request is granted."""
    if sizes := [str(size) for size in TP_SIZES if _try_resolve(replace(request, tp=size))]:
        yield f"--tp {' or '.join(sizes)}"
    if request.dense and _try_resolve(replace(request, dense={})):
        yield from _dense_suggestions(request)
    for suggestion in _scheme_suggestions(request):
        yield f"`moeq quantize` with {suggestion}" if request.lossless else suggestion
    if request.engine:
        if engines := [name for name in ENGINES if _try_resolve(replace(request, engine=name))]:
            yield f"--engine {' or '.join(engines)}"
        if targets := [name for name in CHIPS_OF_TARGET if _try_resolve(replace(request, target=name))]:
            yield f"--target {' or '.join(targets)}"
        elif request.target and _try_resolve(replace(request, target=None)):
            yield "no --target"
    if request.format and _try_resolve(replace(request, format=None)):
        yield "no --format"


def _scheme_suggestions(request: FormatRequest) -> Iterator[str]:
    """Yield the group sizes, kinds of activation scales and other schemes under which a refused request is granted."""
    asked = next((scheme for scheme, _ in request.layers if scheme.quantized), request.layers[0][0])
    preset = SCHEMES.get(asked.name, asked)
    if asked.weights.element.is_integer:
        sizes = [str(size) for size in SUGGESTED_GROUP_SIZES if _works_with(request, asked.with_group(size))]
        if sizes:
            yield f"--group-size {' or '.join(sizes)}"
    if asked.activations and not asked.static and _works_with(request, asked.with_static_activations()):
        yield "--static-activations"
    if asked.static and not preset.static and _works_with(request, replace(asked, activations=preset.activations)):
        yield "no --static-activations"

    others = [scheme for scheme in SCHEMES.values() if scheme.name != asked.name]
    if not request.format:
        others = [scheme for scheme in others if scheme.quantized]
    others.sort(key=lambda scheme: distance(scheme, asked))
    if names := [scheme.name for scheme in others if _works_with(request, scheme)]:
        yield f"--scheme {' or '.join(names[:MAX_SUGGESTED_SCHEMES])}"


def _dense_suggestions(request: FormatRequest) -> Iterator[str]:
    """Yield the schemes outside the experts under which a request is granted that is refused only for those."""

    def works(scheme: Scheme) -> bool:
        dense = {module: (scheme, shape) for module, (_, shape) in request.dense.items()}
        return _try_resolve(replace(request, dense=dense)) is not None

    asked, _ = next(iter(request.dense.values()))
    if asked.activations and asked.activations.per_tensor and works(asked.with_static_activations()):
        yield "--static-activations"
    others = sorted((scheme for scheme in SCHEMES.values() if scheme.quantized), key=lambda one: distance(one, asked))
    if names := [scheme.name for scheme in others if works(scheme)]:
        yield f"--dense {' or '.join(names[:MAX_SUGGESTED_SCHEMES])}"
    yield "no --dense, and fewer `modules`"


def _works_with(request: FormatRequest, scheme: Scheme) -> bool:
    """Return whether a request is granted with `scheme` in every layer.

    A grant on another vendor's chips, or in another group size than a suggested one, does not count.
    """
    changed = replace(request, layers=[(scheme, shape) for _, shape in request.layers])
    if request.engine and not request.target:
        engine = look_up("engine", request.engine, ENGINES, ALIASES)
        if not find_candidates(changed, engine, default_chips(request, engine)).candidates:
            return False
    choice = _try_resolve(changed)
    if choice is None:
        return False
    has_usual_weights = scheme.weights == SCHEMES.get(scheme.name, scheme).weights
    return has_usual_weights or changed.keeps_weights(choice.schemes)


def distance(scheme: Scheme, asked: Scheme) -> tuple[bool, ...]:
    """Return a sort key that puts the schemes most like `asked` first."""
    return (
        scheme.weights.element.bits != asked.weights.element.bits,
        scheme.weights != asked.weights,
        _activation_bits(scheme) != _activation_bits(asked),
        scheme.weights.element != asked.weights.element,
    )


def _activation_bits(scheme: Scheme) -> int:
    return scheme.activations.element.bits if scheme.activations else 16
