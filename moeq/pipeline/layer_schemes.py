"""From a recipe and a source to the format, and the scheme of every layer and module."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from moeq.checkpoint.layers import Linear
from moeq.checkpoint.reader import CONFIG, Checkpoint
from moeq.engines import ENGINES, CheckpointTraits, FormatChoice, FormatRequest, choose_format
from moeq.errors import MoeqError
from moeq.families import shared_expert_differs, shared_expert_module
from moeq.formats.checkpoints.base import CheckpointFormat
from moeq.formats.checkpoints.metadata import CheckpointMetadata
from moeq.formats.elements import BF16, E8M0
from moeq.formats.fields import linear_codec, plain_weight
from moeq.formats.schemes import PLAIN, SCHEMES, Scheme, rotation_between
from moeq.json_types import Json
from moeq.pipeline.recipe import Recipe

log = logging.getLogger("moeq")


def choose_for(source: Checkpoint, recipe: Recipe, schemes: Sequence[Scheme], lossless: bool = False) -> FormatChoice:
    """Returns the format and the schemes that the recipe's flags lead to."""
    request = FormatRequest(
        source.model_type,
        layers=[(scheme, layer.shape) for scheme, layer in zip(schemes, source.layers, strict=True)],
        linears=list(dict.fromkeys(linear.scheme for linear in source.linears.values())),
        target=recipe.target,
        engine=recipe.engine,
        format=recipe.format,
        tp=recipe.tp,
        lossless=lossless,
        shared_expert_differs=_shared_expert_differs(source, schemes),
        shared_expert_quantized=_shared_expert_quantized(source),
    )
    if kv_cache := source.format.read_kv_cache(CheckpointMetadata(source.documents, source.tensors)):
        return _choose_with_kv_cache(source, request, kv_cache)
    return choose_format(request)


def _choose_with_kv_cache(source: Checkpoint, request: FormatRequest, kv_cache: Json) -> FormatChoice:
    """Returns a choice that carries the source's KV-cache declaration, which only the source's own format can."""
    choice, own = choose_format(request), source.format.name
    if choice.format.name != own and not request.format:
        with suppress(MoeqError):
            choice = choose_format(replace(request, format=own))
    if choice.format.name != own:
        keys = [key for key in kv_cache if "." not in key and key != "layer_quant_config"]
        files = " and ".join([CONFIG, *source.format.side_files])
        raise MoeqError(
            f"{source.location.model} declares a quantized KV cache, which moeq cannot carry from format {own} to "
            f"{choice.format.name}. Write format {own}; or, for a 16-bit cache, take a copy of the model and "
            f"empty {', '.join(keys)} in its {files}."
        )
    return replace(choice, options=replace(choice.options, kv_cache=kv_cache))


def _shared_expert_differs(source: Checkpoint, schemes: Sequence[Scheme]) -> bool:
    """Returns whether a shared expert of the source is in another scheme than `schemes` gives its layer."""
    routed = {layer.name: scheme for layer, scheme in zip(source.layers, schemes, strict=True)}
    linears = {module: linear.scheme for module, linear in source.linears.items()}
    return shared_expert_differs(routed, linears, source.tensors)


def _shared_expert_quantized(source: Checkpoint) -> bool:
    return any(map(shared_expert_module, source.linears))


def _engine_fuses_shared_expert(source: Checkpoint, choice: FormatChoice) -> bool:
    """Returns whether the chosen engine would misread the shared experts, unless they get their layers' schemes."""
    if choice.engine is None or not _shared_expert_differs(source, choice.schemes):
        return False
    layers = [(scheme, layer.shape) for scheme, layer in zip(choice.schemes, source.layers, strict=True)]
    traits, engine = CheckpointTraits(source.model_type, choice.format.name, layers), ENGINES[choice.engine]
    differing = replace(traits, shared_expert_differs=True, shared_expert_quantized=_shared_expert_quantized(source))
    return engine.bugs(differing) != engine.bugs(traits)


def choose_for_quantizing(source: Checkpoint, recipe: Recipe) -> FormatChoice:
    for index in recipe.layers:
        source.layer(index)
    asked = [recipe.scheme_of(layer.index) for layer in source.layers]
    if recipe.static_activations and not any(scheme.static for scheme in asked):
        raise MoeqError(f"{recipe.scheme} leaves activations in 16 bits. Leave out --static-activations.")
    for layer, scheme in zip(source.layers, asked, strict=True):
        if reason := scheme.weights.element.unpackable_reason(layer.shape.hidden, layer.shape.intermediate):
            raise MoeqError(f"The experts of {layer.name} cannot be packed: {reason}. Use 8 bits.")
    choice = choose_for(source, recipe, asked)
    for layer, scheme in zip(source.layers, choice.schemes, strict=True):
        rotation_between(layer.scheme, scheme)
    return choice


def choose_for_converting(source: Checkpoint, recipe: Recipe) -> FormatChoice:
    schemes = [_usual_activations(layer.scheme) for layer in source.layers]
    choice = choose_for(source, recipe, schemes, lossless=True)
    for layer, new in zip(source.layers, choice.schemes, strict=True):
        old = layer.scheme
        if (old.weights, old.down_rotation) != (new.weights, new.down_rotation) or (new.static and not old.static):
            raise MoeqError(
                f"{layer.name} holds {old}, and that output needs {new}. `convert` never rounds again: "
                f"run `moeq quantize` with --scheme {new.name} on the original model."
            )
    return choice


def _usual_activations(scheme: Scheme) -> Scheme:
    """Dynamic activations leave nothing on disk, so one target's variant of them does not bind the next."""
    usual = SCHEMES.get(scheme.name, scheme).activations
    if scheme.static or scheme.weights.block[0] > 1 or not (usual and scheme.activations) or usual.static:
        return scheme
    return replace(scheme, activations=usual) if usual.element == scheme.activations.element else scheme


def wider_schemes(source: Checkpoint, recipe: Recipe) -> list[Scheme]:
    """What `--bits` may choose from: the recipe's scheme, and the best of each greater width that loads beside it."""
    base = recipe.scheme_of()
    candidates = {base.weights.element.bits: choose_for_quantizing(source, recipe).schemes[0]}

    def unlike(scheme: Scheme) -> tuple[bool, bool]:
        inputs, ours = (one.activations and one.activations.element for one in (scheme, base))
        return inputs != ours, scheme.weights.block[0] != 1

    for scheme in sorted(SCHEMES.values(), key=unlike):
        if (width := scheme.weights.element.bits) > base.weights.element.bits and width not in candidates:
            mixed = replace(recipe, layers={source.layers[0].index: {"scheme": scheme.name}})
            try:
                candidates[width] = choose_for_quantizing(source, mixed).schemes[0]
            except MoeqError:
                continue
    if len(candidates) == 1:
        raise MoeqError(f"This output cannot mix {base.name} with any wider scheme, so --bits has nothing to choose.")
    return [candidates[width] for width in sorted(candidates)]


def choose_linears(source: Checkpoint, recipe: Recipe, choice: FormatChoice, lossless: bool) -> list[dict[str, Linear]]:
    """How modules outside the routed experts are written, unless they are copied. A group shares global scales."""
    groups = []
    if not lossless and (recipe.shared_experts or _engine_fuses_shared_expert(source, choice)):
        flag = "--shared-experts" if recipe.shared_experts else "--engine"
        groups = _shared_experts(source, choice, flag)
    taken = {module for group in groups for module in group}
    kept = {linear.scheme for linear in source.linears.values()}
    kept = {scheme for scheme in kept if choice.keeps(scheme)}
    for module, linear in source.linears.items():
        if module in taken:
            continue
        scheme, spec = linear.scheme if linear.scheme in kept else PLAIN[BF16], linear.scheme.weights
        if lossless and not scheme.quantized and spec.scale != E8M0:
            raise MoeqError(
                f"Format {choice.format.name} cannot declare {module} ({linear.scheme.name}), and widening it to "
                "bf16 would round again. `moeq quantize` with the same scheme does that, and keeps the experts' codes."
            )
        groups.append({module: _linear(choice.format, scheme, linear.shape)})
    return groups


def _linear(format: CheckpointFormat, scheme: Scheme, shape: tuple[int, int]) -> Linear:
    fields = format.fields(scheme) if scheme.quantized else (plain_weight(BF16),)
    return Linear(scheme, shape, linear_codec(fields, scheme, *shape))


def _shared_experts(source: Checkpoint, choice: FormatChoice, flag: str) -> list[dict[str, Linear]]:
    """Returns the shared experts' modules in their layers' schemes. `flag` is the one that asked for that."""
    shapes = {name.removesuffix(".weight"): source.tensors[name].shape for name in source.others}
    shapes |= {module: linear.shape for module, linear in source.linears.items()}
    groups: dict[tuple[str, bool], dict[str, Linear]] = {}
    for layer, scheme in zip(source.layers, choice.schemes, strict=True):
        scheme, inside = replace(scheme, down_rotation=0), f"{layer.name.rpartition('.')[0]}."
        inside = inside if inside.endswith(f"{layer.index}.") else f"{layer.name}."
        for module, shape in shapes.items():
            shared = shared_expert_module(module) if module.startswith(inside) else None
            if shared is None or shared.name != module or len(shape) != 2 or not scheme.quantized:
                continue
            sizes = replace(layer.shape, hidden=shape[0], intermediate=shape[1])
            if scheme.static or not choice.keeps(scheme) or choice.format.unsupported_reason(scheme, sizes):
                raise MoeqError(f"Format {choice.format.name} cannot hold {module} as {scheme}. Leave out {flag}.")
            group = groups.setdefault((shared.expert, shared.is_down), {})
            group[module] = _linear(choice.format, scheme, (shape[0], shape[1]))
    if not groups:
        log.warning("--shared-experts changes nothing: no quantized layer of this model has shared experts.")
    return list(groups.values())
