"""What an output says of itself: its origin, and the recipe that makes it again from there."""

from dataclasses import replace
from statistics import mode

from moeq.checkpoint.record import Record, read_record
from moeq.errors import MoeqError
from moeq.formats.schemes import SCHEMES, Scheme
from moeq.json_types import Json
from moeq.pipeline.plan import Plan
from moeq.pipeline.recipe import Recipe, load_recipe
from moeq.version import __version__


def record_of(plan: Plan) -> Record:
    """A conversion rounds nothing, so it keeps the origin of the checkpoint that it read."""
    origin, earlier = plan.source.location, _earlier_record(plan)
    through_links = {*plan.source.side_files.linked, *(earlier.linked_files if earlier else ())}
    linked = [name for name in plan.side_files if name in through_links]
    if plan.lossless and earlier:
        rounding = replace(load_recipe(**earlier.recipe), calibration=earlier.recipe.get("calibration"))
        recipe = _as_written(plan, rounding)
        return replace(
            earlier, scheme=str(recipe.scheme), recipe=recipe.to_json(), moeq_version=__version__, linked_files=linked
        )
    recipe = _as_written(plan, plan.recipe)
    method = "unknown" if plan.lossless else recipe.chosen_method
    return Record(
        origin.model,
        origin.revision,
        str(recipe.scheme),
        method,
        plan.calibration_sha256,
        recipe.to_json(),
        shards={},
        linked_files=linked,
    )


def _earlier_record(plan: Plan) -> Record | None:
    """Return the source's own record. Only a conversion relies on it: to `quantize`, moeq.json may be any file."""
    try:
        return read_record(plan.source.folder)
    except MoeqError:
        if plan.lossless:
            raise
        return None


def _as_written(plan: Plan, rounding: Recipe) -> Recipe:
    """With all that a target or an engine picked spelled out, so that it holds whatever later tables would pick."""
    schemes = {layer.index: plan.manifest.layers[layer.name].scheme for layer in plan.source.layers}
    usual = mode([scheme for index, scheme in schemes.items() if index not in rounding.layers] or schemes.values())
    base, layers = _settings(usual), {index: _settings(scheme) for index, scheme in schemes.items() if scheme != usual}
    for index, own in layers.items():
        if own["scheme"] == base["scheme"]:  # it would inherit the group size
            own["group_size"] = schemes[index].weights.block[1]
    target = plan.format.target
    newly_quantized = plan.manifest.linears.keys() - plan.source.linears.keys()
    return replace(
        rounding,
        shared_experts=rounding.shared_experts or bool(newly_quantized),
        scheme=base["scheme"],
        group_size=base.get("group_size"),
        layers=layers,
        static_activations=any(scheme.static and not SCHEMES[scheme.name].static for scheme in schemes.values()),
        target=target.name if target else plan.recipe.target,
        engine=plan.manifest.engine,
        format=None if target else plan.format.name,
        tp=plan.recipe.tp,
        max_shard_size=plan.recipe.max_shard_size,
    )


def _settings(scheme: Scheme) -> Json:
    row = SCHEMES.get(scheme.name, SCHEMES["bf16"])
    regrouped = row.weights.element.is_integer and scheme.weights.block != row.weights.block
    return {"scheme": row.name} | ({"group_size": scheme.weights.block[1]} if regrouped else {})
