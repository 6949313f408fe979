"""From a recipe and a source to the dialect, and the scheme of every layer and module."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace

from moeq.checkpoint.layers import Linear
from moeq.checkpoint.reader import Checkpoint
from moeq.errors import MoeqError
from moeq.formats.dialects.base import Dialect
from moeq.formats.dialects.fields import linear_codec, plain_weight
from moeq.formats.dialects.storage import LINEAR
from moeq.formats.engines import Choice, Request, choose
from moeq.formats.numbers import BF16, E8M0
from moeq.formats.schemes import PLAIN, SCHEMES, Scheme
from moeq.pipeline.recipe import Recipe
from moeq.pipeline.tasks import rotation_between

log = logging.getLogger("moeq")

SHARED_WEIGHT = re.compile(r"(.*\.(?:shared_experts?|share_expert|shared_mlp))\.(\w+)")
SHARED_DOWNS = ("down_proj", "w2", "output_linear")


def choose_for(source: Checkpoint, recipe: Recipe, schemes: Sequence[Scheme], lossless: bool = False) -> Choice:
    layers = [(scheme, layer.codec.shape) for scheme, layer in zip(schemes, source.layers, strict=True)]
    linears = list(dict.fromkeys(linear.scheme for linear in source.linears.values()))
    flags = recipe.target, recipe.engine, recipe.format, recipe.tp
    return choose(Request(source.model_type, layers, linears, *flags, lossless))


def choose_for_quantizing(source: Checkpoint, recipe: Recipe) -> Choice:
    for index in recipe.layers:
        source.layer(index)
    asked = [recipe.scheme_of(layer.index) for layer in source.layers]
    if recipe.static_activations and not any(scheme.static for scheme in asked):
        raise MoeqError(f"{recipe.scheme} leaves activations in 16 bits. Leave out --static-activations.")
    for layer, scheme in zip(source.layers, asked, strict=True):
        if scheme.weights.element.bits == 4 and (layer.codec.shape.hidden % 2 or layer.codec.shape.intermediate % 2):
            raise MoeqError(f"The experts of {layer.name} have an odd size, which 4-bit codes cannot pack. Use 8 bits.")
    choice = choose_for(source, recipe, asked)
    for layer, scheme in zip(source.layers, choice.schemes, strict=True):
        rotation_between(layer.codec.scheme, scheme)
    return choice


def choose_for_converting(source: Checkpoint, recipe: Recipe) -> Choice:
    schemes = [_usual_activations(layer.codec.scheme) for layer in source.layers]
    choice = choose_for(source, recipe, schemes, lossless=True)
    for layer, new in zip(source.layers, choice.schemes, strict=True):
        old = layer.codec.scheme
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


def choose_linears(source: Checkpoint, recipe: Recipe, choice: Choice, lossless: bool) -> list[dict[str, Linear]]:
    """How modules outside the routed experts are written, where they are not copied. Each group shares outer scales."""
    groups = _shared_experts(source, choice) if recipe.shared_experts and not lossless else []
    taken = {module for group in groups for module in group}
    kept = {linear.scheme for linear in source.linears.values()}
    kept = {scheme for scheme in kept if choice.dialect.keeps(scheme, choice.schemes)}
    for module, linear in source.linears.items():
        if module in taken:
            continue
        scheme, grid = linear.scheme if linear.scheme in kept else PLAIN[BF16], linear.scheme.weights
        if lossless and not scheme.quantized and grid.scale != E8M0:
            raise MoeqError(
                f"Format {choice.dialect.name} cannot declare {module} ({linear.scheme.name}), and widening it to "
                "bf16 would round again. `moeq quantize` with the same scheme does that, and keeps the experts' codes."
            )
        groups.append({module: _linear(choice.dialect, scheme, linear.shape)})
    return groups


def _linear(dialect: Dialect, scheme: Scheme, shape: tuple[int, int]) -> Linear:
    fields = dialect.fields(scheme, LINEAR) if scheme.quantized else (plain_weight(LINEAR, BF16),)
    return Linear(scheme, shape, linear_codec(fields, scheme, *shape))


def _shared_experts(source: Checkpoint, choice: Choice) -> list[dict[str, Linear]]:
    shapes = {name.removesuffix(".weight"): source.tensors[name].shape for name in source.others}
    shapes |= {module: linear.shape for module, linear in source.linears.items()}
    groups: dict[tuple[str, bool], dict[str, Linear]] = {}
    for layer, scheme in zip(source.layers, choice.schemes, strict=True):
        scheme, inside = replace(scheme, down_rotation=0), f"{layer.name.rpartition('.')[0]}."
        inside = inside if inside.endswith(f"{layer.index}.") else f"{layer.name}."
        for module, shape in shapes.items():
            match = module.startswith(inside) and SHARED_WEIGHT.fullmatch(module)
            if not match or len(shape) != 2 or not scheme.quantized:
                continue
            sizes = replace(layer.codec.shape, hidden=shape[0], intermediate=shape[1])
            if (
                scheme.static
                or not choice.dialect.keeps(scheme, choice.schemes)
                or choice.dialect.refusal(scheme, sizes)
            ):
                raise MoeqError(
                    f"Format {choice.dialect.name} cannot hold {module} as {scheme}. Leave out --shared-experts."
                )
            group = groups.setdefault((match[1], match[2] in SHARED_DOWNS), {})
            group[module] = _linear(choice.dialect, scheme, (shape[0], shape[1]))
    if not groups:
        log.warning("--shared-experts changes nothing: no quantized layer of this model has shared experts.")
    return list(groups.values())
