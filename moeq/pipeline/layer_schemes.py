"""The choice of the output's format, and of the scheme of each layer's routed experts."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from moeq.checkpoint.reader import Checkpoint
from moeq.engines import ENGINES, CheckpointTraits, FormatChoice, FormatRequest, choose_format
from moeq.errors import MoeqError
from moeq.families import shared_expert_differs, shared_expert_module
from moeq.families.roles import Role, role_of
from moeq.formats.schemes import SCHEMES, Scheme, rotation_between
from moeq.formats.widening import WIDENED
from moeq.pipeline.cache_scales import output_kv_cache
from moeq.pipeline.module_rules import AskedModules
from moeq.pipeline.recipe import FP8_KV_CACHE, Recipe


def choose_for_quantizing(source: Checkpoint, recipe: Recipe, modules: AskedModules) -> FormatChoice:
    """Return the format and the layers' schemes that a recipe leads to, or refuse a recipe that cannot be met."""
    for index in recipe.layers:
        source.layer(index)  # refuses a layer that has no experts
    asked = [recipe.scheme_of(layer.index) for layer in source.layers]
    if recipe.static_activations and not any(scheme.static for scheme in (*asked, *modules.schemes.values())):
        raise MoeqError(f"{recipe.scheme} leaves activations in 16 bits. Leave out --static-activations.")
    for layer, scheme in zip(source.layers, asked, strict=True):
        if reason := scheme.weights.element.unpackable_reason(layer.shape.hidden, layer.shape.intermediate):
            raise MoeqError(f"The experts of {layer.name} cannot be packed: {reason}. Use 8 bits.")
    choice = _choose_for(source, recipe, asked, modules)
    for layer, scheme in zip(source.layers, choice.schemes, strict=True):
        rotation_between(layer.scheme, scheme)  # refuses two rotations of different sizes
    return choice


def choose_for_converting(source: Checkpoint, recipe: Recipe, modules: AskedModules) -> FormatChoice:
    """Return the format that a recipe leads to, or refuse one that cannot hold the source's codes as they are."""
    if recipe.kv_cache == FP8_KV_CACHE:
        raise MoeqError(
            "`convert` carries a KV cache's scales over, and measures none. Leave out --kv-cache, or give it to "
            "`moeq quantize` with the same scheme, which keeps the experts' codes."
        )
    if widened := next((layer for layer in source.layers if layer.scheme == WIDENED), None):
        raise MoeqError(
            f"No one scheme describes the experts of {widened.name} as they are stored, so `convert` cannot carry "
            "them over. Use `moeq quantize`, which reads them as float32."
        )
    schemes = [_with_preset_activations(layer.scheme) for layer in source.layers]
    choice = _choose_for(source, recipe, schemes, modules, lossless=True)
    for layer, new in zip(source.layers, choice.schemes, strict=True):
        old = layer.scheme
        if (old.weights, old.down_rotation) != (new.weights, new.down_rotation) or (new.static and not old.static):
            raise MoeqError(
                f"{layer.name} holds {old}, and that output needs {new}. `convert` never rounds again: "
                f"run `moeq quantize` with --scheme {new.name} on the original model."
            )
    return choice


def _with_preset_activations(scheme: Scheme) -> Scheme:
    """Return `scheme` with its preset's dynamic activations, where a target had picked a variant of them.

    Dynamic activations leave nothing on disk, so one target's variant does not bind the next.
    """
    preset = SCHEMES.get(scheme.name, scheme)
    if scheme.activations is None or preset.activations is None or scheme.static or preset.static:
        return scheme
    if scheme.preset is None or scheme.weights.block[0] > 1 or scheme.activations.element != preset.activations.element:
        return scheme
    return replace(scheme, activations=preset.activations)


def _choose_for(
    source: Checkpoint, recipe: Recipe, schemes: Sequence[Scheme], modules: AskedModules, lossless: bool = False
) -> FormatChoice:
    """Return the format that the recipe's flags lead to, and the variants of `schemes` that it needs."""
    carried = [(source.linears[module].scheme, role_of(module)) for module in _not_asked(source.linears, modules)]
    dense = {
        module: (scheme, shape)
        for group, scheme in modules.schemes.items()
        for module, shape in zip(group.modules, group.shapes, strict=True)
        if scheme.quantized
    }
    request = FormatRequest(
        source.model_type,
        layers=[(scheme, layer.shape) for scheme, layer in zip(schemes, source.layers, strict=True)],
        linears=list(dict.fromkeys(carried)),
        dense=dense,
        target=recipe.target,
        engine=recipe.engine,
        format=recipe.format,
        tp=recipe.tp,
        lossless=lossless,
        shared_expert_differs=_shared_expert_differs(source, schemes, modules),
        shared_expert_quantized=_shared_expert_quantized(source, modules),
        shared_expert_pinned=_shared_expert_pinned(modules),
        kv_cache=output_kv_cache(source, recipe),
    )
    return choose_format(request)


def _not_asked(names: Iterable[str], modules: AskedModules) -> list[str]:
    asked = {module for group in modules.schemes for module in group.modules}
    return [name for name in names if name not in asked]


def _linear_schemes(source: Checkpoint, modules: AskedModules) -> dict[str, Scheme]:
    """Return the scheme of each linear module that is asked to be quantized, or that the source quantized."""
    schemes = {module: source.linears[module].scheme for module in _not_asked(source.linears, modules)}
    for group, scheme in modules.schemes.items():
        if scheme.quantized:
            schemes |= dict.fromkeys(group.modules, scheme)
    return schemes


def _shared_expert_differs(source: Checkpoint, schemes: Sequence[Scheme], modules: AskedModules) -> bool:
    """Return whether a shared expert would be in another scheme than `schemes` gives its layer."""
    routed = {layer.name: scheme for layer, scheme in zip(source.layers, schemes, strict=True)}
    return shared_expert_differs(routed, _linear_schemes(source, modules), source.tensors)


def _shared_expert_quantized(source: Checkpoint, modules: AskedModules) -> bool:
    return any(map(shared_expert_module, _linear_schemes(source, modules)))


def _shared_expert_pinned(modules: AskedModules) -> bool:
    return any(group.role == Role.SHARED for group in modules.by_rule)


def engine_fuses_shared_expert(source: Checkpoint, choice: FormatChoice, modules: AskedModules) -> bool:
    """Return whether the chosen engine would misread the shared experts, unless they get their layers' schemes."""
    if choice.engine is None or _shared_expert_pinned(modules):
        return False
    if not _shared_expert_differs(source, choice.schemes, modules):
        return False
    layers = [(scheme, layer.shape) for scheme, layer in zip(choice.schemes, source.layers, strict=True)]
    traits, engine = CheckpointTraits(source.model_type, choice.format.name, layers), ENGINES[choice.engine]
    quantized = _shared_expert_quantized(source, modules)
    differing = replace(traits, shared_expert_differs=True, shared_expert_quantized=quantized)
    return engine.bugs(differing) != engine.bugs(traits)
