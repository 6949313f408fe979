"""Warnings of an output that is valid but hardly what its user expects, with the flags that would do better."""

import logging
from collections.abc import Iterator
from dataclasses import replace

from moeq.display.text import size_text
from moeq.engines.advice import SUGGESTED_GROUP_SIZES, distance
from moeq.engines.chips import CHIPS, chips_named
from moeq.engines.engine import TP_SIZES
from moeq.engines.support import SERVING_ENGINES
from moeq.errors import MoeqError
from moeq.formats.checkpoints.registry import STANDARD
from moeq.formats.codec import ExpertCodec
from moeq.formats.schemes import SCHEMES, WHOLE
from moeq.json_types import Json
from moeq.pipeline.job import Job, make_job
from moeq.pipeline.mixed_precision import candidate_schemes
from moeq.pipeline.plan import Plan, make_plan, tensor_bytes
from moeq.pipeline.summary import describe_planned_experts

log = logging.getLogger("moeq")

NOTABLE_PADDING = 1.2
"""The growth by padding that is worth a warning. That of gpt-oss, from 2880 to 3072 on both axes, is less."""
NOTABLE_GROWTH = 1.05
"""The growth of a whole checkpoint that is more than wider scales account for."""
AFFORDABLE_GROWTH = 1.2
"""The most that a suggested flag may grow the output by, as smaller groups do."""


def warn_of_surprises(plan: Plan) -> None:
    """Log all that is surprising in a plan's output as one warning, and each caution about its engines as another."""
    experts = describe_planned_experts(plan)
    if sentences := _surprises(plan, experts):
        better = " or ".join(_better_flags(plan.job))
        way_out = f"Better: {better}." if better else "`moeq plan` ranks the choices for your GPUs."
        log.warning(" ".join([*sentences, way_out]))
    for caution in experts["cautions"]:
        log.warning(caution)


def _surprises(plan: Plan, experts: Json) -> list[str]:
    job, codecs = plan.job, dict.fromkeys(plan.manifest.layers.values())
    sentences = [
        *(_swelling(codec, job.format.name) for codec in codecs),
        _other_group_size(job),
        _growth(job),
        _no_server(job, experts),
    ]
    return [sentence for sentence in dict.fromkeys(sentences) if sentence]


def _swelling(codec: ExpertCodec, format: str) -> str | None:
    """Return why a layer's experts take many more bits than their scheme has, if they do."""
    shape, weights, (hidden, channels) = codec.shape, codec.scheme.weights, codec.padded
    causes = []
    if hidden * channels * codec.tp > NOTABLE_PADDING * shape.hidden * shape.intermediate:
        whose = f"At --tp {codec.tp}, each rank's share of an expert" if codec.tp > 1 else "Each expert"
        causes.append(f"{whose} is padded from {shape.hidden} x {len(codec.channels[0])} to {hidden} x {channels}")
    down = codec.matrices[codec.weight_names[-1]]
    if weights.element.bits < 8 and max(stored.nbytes for stored in down.types.values()) >= hidden * channels:
        causes.append(f"Format {format} stores each {weights.element.bits}-bit code of {codec.scheme.name} in a byte")
    stored_bits = 8 * codec.expert_bytes / shape.weights_each
    effect = f"so {weights.bits_per_weight:.2f} bits per weight become {stored_bits:.2f}"
    return f"{'. '.join(causes)}, {effect}." if causes else None


def _other_group_size(job: Job) -> str | None:
    """Return that the kernel's group size has taken the place of the one that was asked for, if it has."""
    if job.recipe.group_size is None:
        return None
    for layer in job.source.layers:
        asked, given = job.recipe.scheme_of(layer.index).weights.block, job.schemes[layer.name].weights.block
        if asked == (1, job.recipe.group_size) and given != asked:
            groups = "one scale per row" if given[1] == WHOLE else f"groups of {given[1]}"
            return f"This output cannot have --group-size {job.recipe.group_size}, and gets {groups}."
    return None


def _growth(job: Job) -> str | None:
    before, after = job.source.nbytes, tensor_bytes(job)
    if after > NOTABLE_GROWTH * before:
        return f"The output, {size_text(after)}, is larger than its source, {size_text(before)}."
    return None


def _no_server(job: Job, experts: Json) -> str | None:
    """Return that no engine serves the output on an accelerator, if so. With `--engine`, a caution says that."""
    loader = experts["serve_with"]
    if loader and loader["hardware"] == CHIPS["cpu"]:
        return f"{loader['engine']} serves this output only on a CPU."
    if loader or job.engine:
        return None
    if target := job.kernel_target:
        return f"No engine serves kernel-ready output on {' or '.join(CHIPS[chip] for chip in chips_named(target))}."
    return f"No engine is known to serve this output, in format {job.format.name}."


def _better_flags(job: Job) -> Iterator[str]:
    """Yield each flag with the first of its values that is accepted, has no surprise, and costs little more room."""
    most_bytes = AFFORDABLE_GROWTH * tensor_bytes(job)
    for key, values in _values_to_try(job).items():
        for value in values:
            other = _plan_with(job, {key: value})
            if other is None or (nbytes := tensor_bytes(other.job)) > most_bytes:
                continue
            experts = describe_planned_experts(other)
            if not _surprises(other, experts) and not experts["cautions"]:
                yield f"--{key.replace('_', '-')} {value} ({size_text(nbytes)})"
                break


def _values_to_try(job: Job) -> dict[str, list]:
    """Return other values for the recipe's keys, the nearest first. A scheme gets no fewer bits than was asked for.

    The exception is the width of the source itself, from which nothing is gained by widening.
    """
    recipe = job.recipe
    values: dict[str, list] = {
        "tp": [size for size in reversed(TP_SIZES) if size < recipe.tp],
        "engine": [engine.name for engine in SERVING_ENGINES if engine.name != job.engine],
        "format": [format.name for format in STANDARD if format.name != job.format.name],
    }
    if recipe.group_size is not None:
        values["group_size"] = [size for size in (*sorted(SUGGESTED_GROUP_SIZES), WHOLE) if size != recipe.group_size]
    if not job.lossless:
        asked = recipe.scheme_of()
        source_bits = max(layer.scheme.weights.element.bits for layer in job.source.layers)
        widths = asked.weights.element.bits, min(asked.weights.element.bits, source_bits)
        alike = [scheme for scheme in SCHEMES.values() if scheme.weights.element.bits in widths]
        alike.sort(key=lambda scheme: distance(scheme, asked))
        values["scheme"] = [one.name for one in alike if one.name != asked.name and (job.reads_text or not one.static)]
    return values


def _plan_with(job: Job, changes: Json) -> Plan | None:
    """Return the plan of a job whose recipe is changed, or None if that would be refused."""
    recipe = replace(job.recipe, **changes)
    try:
        if recipe.bits:
            candidate_schemes(job.source, recipe)
        return make_plan(make_job(job.source, recipe, job.lossless))
    except MoeqError:
        return None
